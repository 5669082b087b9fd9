"""What a run tells whoever started it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from plait.cost.cluster import Cluster
from plait.data.samples import Rejection
from plait.recipe import ParallelSettings, Recipe


@dataclass(frozen=True)
class StepMetrics:
    """A line of `metrics.jsonl`. The losses and the norm are None when every row of a step was rejected."""

    step: int
    loss: float | None
    text_loss: float | None
    generator_loss: float | None
    """Before its weight. None in a step without a target image."""
    grad_norm: float | None
    lr: float
    samples: int
    backbone_tokens: int
    supervised_tokens: int
    step_s: float
    data_wait_s: float
    mfu: float


@dataclass(frozen=True)
class Validation:
    """What a step's line gains where the model was validated after it."""

    val_loss: float
    val_s: float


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


@dataclass(frozen=True)
class Stepped:
    metrics: StepMetrics
    idle_share: float | None
    """By the cost model, as is the next. None in a pipeline."""
    idle_share_if_dealt: float | None
    validation: Validation | None = None


Event = Profiling | Profiled | Planned | Started | Stepped | Rejection
Listener = Callable[[Event], None]
