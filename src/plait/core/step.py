"""The metrics of a step, as callbacks receive them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class StepMetrics:
    """A line of `metrics.jsonl`. A loss or the norm is None without an accepted row, or if not finite."""

    step: int
    loss: float | None
    text_loss: float | None
    generator_loss: float | None
    """The loss before it is weighted, or None in a step without a target image."""
    grad_norm: float | None
    lr: float
    samples: int
    backbone_tokens: int
    supervised_tokens: int
    step_s: float
    data_wait_s: float
    mfu: float


@dataclass(frozen=True)
class Step(StepMetrics):
    """A step that has just ended."""

    total_steps: int
    val_loss: float | None
    """The validation loss, or None unless the model was validated after this step."""
