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


class _Call(NamedTuple):
    arguments: dict[str, Any]
    supervised: int
    targets: int
    phases: set[str]
    weights: Weights | None


def backpropagate(
    module: Any, source: ModelSource, reader: SampleReader, rows: Sequence[int], seed: int, step: int
) -> tuple[float, list[set[str]]]:
    """Gives the loss and the phases that each sample reached. `step` counts from 0."""
    samples = [each for row in rows for each in _arguments(source, reader, row, [seed, step, row])]
    tokens, targets = sum(each.supervised for each in samples), sum(each.targets for each in samples)
    total = 0.0
    for arguments, supervised, drawn, _, weights in samples:
        output = module(**arguments)
        loss = _text_loss(output, arguments["labels"], weights, supervised) / tokens if supervised else 0.0
        if drawn:
            loss += module.generators[IMAGE_GENERATOR].loss_weight * output.generator_loss * (drawn / targets)
        if isinstance(loss, torch.Tensor):
            loss.backward()
            total += loss.item()
    return total, [each.phases for each in samples]


def _text_loss(output: Any, labels: torch.Tensor, weights: Weights | None, supervised: int) -> Any:
    """Summed over the sample's tokens. The model's own loss knows no weights."""
    if weights is None:
        return getattr(output, "text_loss", output.loss) * supervised
    losses = torch.nn.functional.cross_entropy(output.logits[0, :-1].float(), labels[0, 1:], reduction="none")
    return losses @ torch.from_numpy(weights[1:])


def _arguments(source: ModelSource, reader: SampleReader, row: int, key: list[int]) -> Iterator[_Call]:
    """One for each of its samples. A bad row has none."""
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
    for sample, payloads in zip(samples, decoded, strict=True):
        input_ids, labels = (torch.from_numpy(each)[None] for each in (sample.input_ids, sample.labels))
        items = {phase: list(map(torch.from_numpy, listed)) for phase, listed in payloads.items()}
        arguments = source.forward_arguments(sample, items)
        arguments |= {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids), "labels": labels}
        if drawn := len(items.get(IMAGE_GENERATOR, ())):
            keys = (np.random.SeedSequence([*key, at]) for at in range(place, place + drawn))
            arguments |= {"noise_seeds": [int(each.generate_state(1, np.uint64)[0]) for each in keys]}
            arguments["target_weights"] = list(map(sample.weight_of, sample.items[IMAGE_GENERATOR]))
        place += drawn
        phases = {phase for phase in items if items[phase]}
        yield _Call(arguments, sample.shape.supervised, drawn, phases, sample.weights)
