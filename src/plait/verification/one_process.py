"""A step's gradient from the unmodified model's own `forward`, a sample at a time."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from plait.core.errors import RowError
from plait.core.parts import IMAGE_GENERATOR
from plait.core.sample.preprocessor import Weights
from plait.data.samples import SampleReader
from plait.models.interface import ModelSource
from plait.models.reference import stock_arguments


class _StockCall(NamedTuple):
    arguments: dict[str, Any]
    supervised: int
    targets: int
    phases: set[str]
    weights: Weights | None


def backpropagate(
    module: Any, source: ModelSource, reader: SampleReader, rows: Sequence[int], seed: int, step: int
) -> tuple[float, list[set[str]]]:
    """Return the loss and the phases that each sample reached. `step` counts from 0."""
    samples = [each for row in rows for each in _arguments(source, reader, row, [seed, step, row])]
    tokens, targets = sum(each.supervised for each in samples), sum(each.targets for each in samples)
    total = 0.0
    for arguments, supervised, images, _, weights in samples:
        output = module(**arguments)
        loss = _text_loss(output, arguments["labels"], weights, supervised) / tokens if supervised else 0.0
        if images:
            loss += (
                module.generators[IMAGE_GENERATOR].loss_weight * output.generator_loss * (images / targets)
            )
        if isinstance(loss, torch.Tensor):
            loss.backward()
            total += loss.item()
    return total, [each.phases for each in samples]


def _text_loss(output: Any, labels: torch.Tensor, weights: Weights | None, supervised: int) -> Any:
    """Sum the loss over a sample's tokens. The model's own loss takes no token weights."""
    if weights is None:
        return getattr(output, "text_loss", output.loss) * supervised
    losses = torch.nn.functional.cross_entropy(output.logits[0, :-1].float(), labels[0, 1:], reduction="none")
    return losses @ torch.from_numpy(weights[1:])


def _arguments(source: ModelSource, reader: SampleReader, row: int, key: list[int]) -> Iterator[_StockCall]:
    """Yield a call for each of a row's samples. A bad row has none."""
    try:
        samples = reader.samples(row)
        decoded = [
            {
                phase: reader.payloads(row, [(phase, item) for item in items])
                for phase, items in each.items.items()
            }
            for each in samples
        ]
    except RowError:
        return
    place = 0
    for sample, items in zip(samples, decoded, strict=True):
        arguments = stock_arguments(source, sample, items) | {"labels": torch.from_numpy(sample.labels)[None]}
        if images := len(items.get(IMAGE_GENERATOR, ())):
            keys = (np.random.SeedSequence([*key, at]) for at in range(place, place + images))
            arguments |= {"noise_seeds": [int(each.generate_state(1, np.uint64)[0]) for each in keys]}
            arguments["target_weights"] = list(map(sample.weight_of, sample.items[IMAGE_GENERATOR]))
        place += images
        phases = {phase for phase in items if items[phase]}
        yield _StockCall(arguments, sample.shape.supervised, images, phases, sample.weights)
