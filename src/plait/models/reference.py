"""Calls the unmodified model on one sample, which is the reference for plait's packed and split passes."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from plait.core.sample.preprocessor import Payload, Sample
from plait.models.interface import ModelSource


def stock_arguments(
    source: ModelSource, sample: Sample, payloads: Mapping[str, Sequence[Payload]]
) -> dict[str, Any]:
    """Return the arguments of the model's own `forward` for a batch of one sample, without labels."""
    input_ids = torch.from_numpy(sample.input_ids)[None]
    items = {phase: list(map(torch.from_numpy, listed)) for phase, listed in payloads.items()}
    text = {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)}
    return text | source.forward_arguments(sample, items)


def gradient_floor(gradients: Iterable[Tensor]) -> float:
    """The least norm to divide an error by, since some gradients, such as key biases', are only rounding."""
    return 1e-3 * max(float(each.norm()) for each in gradients) or 1.0
