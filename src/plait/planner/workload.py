"""The batches that a plan is judged on."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from plait.core.arithmetic import ceil_div
from plait.core.parts import PHASE_NAMES
from plait.core.sampler.batches import Batches
from plait.core.shapes import BatchShape, SampleShape

_STEPS = 3
# Batches of so many samples are alike enough for one to stand for all.
_LARGE_BATCH = 1024


@dataclass(frozen=True)
class Workload:
    batches: Sequence[BatchShape]
    """The first steps', which a plan is timed on."""
    heavy: BatchShape
    """An epoch's heaviest, with the data's largest samples in it, which a plan must have memory for."""

    @classmethod
    def of(cls, shapes: Sequence[SampleShape], size: int, seed: int = 0, shuffle: bool = True) -> "Workload":
        """Whole batches, also from fewer samples than they take."""
        steps = 1 if size >= _LARGE_BATCH else _STEPS
        order, count = (
            Batches(len(shapes), len(shapes), seed, shuffle),
            max(steps, ceil_div(len(shapes), size)),
        )
        drawn = [row for epoch in range(ceil_div(count * size, len(shapes))) for row in order.indices(epoch)]
        rows = np.array(drawn[: count * size]).reshape(count, size)
        totals, largest = _weights(BatchShape.of(shapes))
        relative = np.sum([each / each.mean() for each in totals], axis=0)
        heaviest = rows[relative[rows].sum(axis=1).argmax()].tolist()
        extremes = {int(each.argmax()) for each in (*totals, *largest)} - set(heaviest)
        heavy = [*sorted(extremes), *sorted(heaviest, key=lambda row: -relative[row])][:size]
        # In the order in which they were drawn, or dealing them in turn would balance them.
        place = {row: at for at, row in enumerate(heaviest)}
        batches = [*rows[:steps].tolist(), sorted(heavy, key=lambda row: place.get(row, 0))]
        *typical, worst = (BatchShape.of([shapes[row] for row in batch]) for batch in batches)
        return cls(typical, worst)


def _weights(samples: BatchShape) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """For each phase, each sample's tokens there, and those of its largest item."""
    totals, largest = [samples.tokens], []
    for items in (samples.items[name] for name in PHASE_NAMES if name in samples.items):
        totals.append(np.bincount(items.sample, items.tokens, len(samples)))
        largest.append(np.zeros(len(samples), dtype=np.int64))
        np.maximum.at(largest[-1], items.sample, items.tokens)
    return totals, largest
