"""A step's gradient from the unmodified model's own `forward`, a sample at a time."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from plait.core.errors import RowError
from plait.core.parts import IMAGE_GENERATOR
from plait.data.samples import SampleReader
from plait.models.family import Source


def backpropagate(
    module: Any, source: Source, reader: SampleReader, rows: Sequence[int], seed: int, step: int
) -> tuple[float, int]:
    """Gives the loss and the number of samples. `step` counts from 0."""
    samples = [each for row in rows for each in _arguments(source, reader, row, [seed, step, row])]
    tokens, targets = sum(each[1] for each in samples), sum(each[2] for each in samples)
    total = 0.0
    for arguments, supervised, drawn in samples:
        output = module(**arguments)
        loss = getattr(output, "text_loss", output.loss) * (supervised / tokens) if supervised else 0.0
        if drawn:
            loss += module.generators[IMAGE_GENERATOR].loss_weight * output.generator_loss * (drawn / targets)
        if isinstance(loss, torch.Tensor):
            loss.backward()
            total += loss.item()
    return total, len(samples)


def _arguments(
    source: Source, reader: SampleReader, row: int, key: list[int]
) -> Iterator[tuple[dict[str, Any], int, int]]:
    """For each of its samples, with the counts of supervised tokens and targets. A bad row has none."""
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
        place += drawn
        yield arguments, sample.shape.supervised, drawn
