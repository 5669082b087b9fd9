"""What a run tells whoever started it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from plait.core.redaction import redact
from plait.core.step import StepMetrics
from plait.cost.cluster import Cluster
from plait.data.samples import Rejection
from plait.recipe import ParallelSettings, Recipe

_ROWS_NAMED = 4


@dataclass(frozen=True)
class Validation:
    """What a step's line gains where the model was validated after it."""

    val_loss: float
    val_s: float


@dataclass(frozen=True)
class Skipped:
    """What a step's line gains where it changed no weight."""

    nonfinite: Literal["loss", "gradient"]
    nonfinite_rows: list[dict[str, Any]]
    """Each one's `file` and `row`."""

    def __str__(self) -> str:
        rows = self.nonfinite_rows
        named = "; ".join(f"{each['file']}, row {each['row']}" for each in rows[:_ROWS_NAMED])
        more = f"; and {len(rows) - _ROWS_NAMED} more in metrics.jsonl" * (len(rows) > _ROWS_NAMED)
        return f"the {self.nonfinite} was not finite for {named}{more}"


@dataclass(frozen=True)
class AttentionChosen:
    lines: list[str]


@dataclass(frozen=True)
class DataRead:
    lines: list[str]


@dataclass(frozen=True)
class Profiling:
    """It has begun."""


@dataclass(frozen=True)
class Profiled:
    cluster: Cluster
    file: Path


@dataclass(frozen=True)
class Planned:
    parallel: ParallelSettings
    step_s: float | None
    """None where the devices have not been measured."""
    peak_bytes: float


@dataclass(frozen=True)
class Started:
    recipe: Recipe
    """With every choice filled in."""
    rows: int
    steps: int
    trainable_parameters: int
    resumed_after: int | None = None
    adapted: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The names of each part's Linears that have adapters."""


@dataclass(frozen=True)
class Stepped:
    metrics: StepMetrics
    idle_share: float | None
    """By the cost model, as is the next. None in a pipeline."""
    idle_share_if_dealt: float | None
    validation: Validation | None = None
    skipped: Skipped | None = None


@dataclass(frozen=True)
class Validated:
    """On resuming, after a step whose validation was cut short."""

    step: int
    validation: Validation


@dataclass(frozen=True)
class Warned:
    text: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "text", redact(self.text))


@dataclass(frozen=True)
class RejectionSummary:
    """After the last step, if any rows were rejected: their share and its main cause."""

    text: str


@dataclass(frozen=True)
class Stopped:
    """By a signal, with this step saved."""

    step: int


@dataclass(frozen=True)
class Finished:
    """Before it was started this time."""

    output: Path


@dataclass(frozen=True)
class Stalled:
    """From any rank, which then ends its process."""

    message: str


Event = (
    AttentionChosen
    | DataRead
    | Profiling
    | Profiled
    | Planned
    | Started
    | Stepped
    | Validated
    | Rejection
    | Warned
    | RejectionSummary
    | Stopped
    | Finished
    | Stalled
)
Listener = Callable[[Event], None]
