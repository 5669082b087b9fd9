"""The events that a run reports to whoever started it."""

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
    """The extra metrics of a step after which the model was validated."""

    val_loss: float
    val_s: float


@dataclass(frozen=True)
class Skipped:
    """The extra metrics of a step that was skipped, since its loss or gradient was not finite."""

    nonfinite: Literal["loss", "gradient"]
    nonfinite_rows: list[dict[str, Any]]
    """The `file` and `row` of each row that may be the cause."""

    def __str__(self) -> str:
        rows = self.nonfinite_rows
        named = "; ".join(f"{each['file']}, row {each['row']}" for each in rows[:_ROWS_NAMED])
        if len(rows) > _ROWS_NAMED:
            named += f"; and {len(rows) - _ROWS_NAMED} more in metrics.jsonl"
        return f"the {self.nonfinite} was not finite for {named}"


@dataclass(frozen=True)
class AttentionChosen:
    lines: list[str]


@dataclass(frozen=True)
class DataRead:
    lines: list[str]


@dataclass(frozen=True)
class Profiling:
    """Profiling has begun."""


@dataclass(frozen=True)
class Profiled:
    cluster: Cluster
    file: Path


@dataclass(frozen=True)
class Planned:
    parallel: ParallelSettings
    step_s: float | None
    """The predicted step time, or None if the devices have not been profiled."""
    peak_bytes: float


@dataclass(frozen=True)
class Started:
    recipe: Recipe
    """The recipe with every `auto` resolved."""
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
    """The cost model's idle share, here balanced and below under round-robin. Both are None in a pipeline."""
    round_robin_idle_share: float | None
    validation: Validation | None = None
    skipped: Skipped | None = None


@dataclass(frozen=True)
class Validated:
    """A resumed run has finished the validation that was interrupted after this step."""

    step: int
    validation: Validation


@dataclass(frozen=True)
class Warned:
    text: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "text", redact(self.text))


@dataclass(frozen=True)
class RejectionSummary:
    """Sent after the last step if rows were rejected, with their share and the main cause."""

    text: str


@dataclass(frozen=True)
class Stopped:
    """A signal has stopped the run, and this step is saved."""

    step: int


@dataclass(frozen=True)
class Finished:
    """The run had already finished before this launch."""

    output: Path


@dataclass(frozen=True)
class Stalled:
    """A watchdog has found a stall. Any rank may send this, and then exits."""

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
