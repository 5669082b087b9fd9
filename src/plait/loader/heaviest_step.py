"""Finds the step that needs the most memory: among the run's own, or one that bounds them all."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from plait.core.arithmetic import ceil_div
from plait.core.plan import Plan
from plait.core.sampler.batches import Batches
from plait.core.shape_table import ShapeTable, tabulate
from plait.core.shapes import BatchShape, SampleShape, count_samples
from plait.cost.memory import usable_bytes
from plait.data.largest import largest_shapes
from plait.devices import describe
from plait.distributed.world import World
from plait.loader import tasks
from plait.loader.shapes import begin_shape_table
from plait.loader.workers import Workers
from plait.planner.workload import Workload

# So few are measured in seconds, which says more than any bound.
_FEW_ROWS = 4096
_MEASURING_S = 30.0
_UNBOUNDED = (
    "Rows of data.max_length ({:,} tokens) may not fit in memory. Steps {:,} to {:,} were checked, whose "
    "longest sample has {:,} tokens. A lower data.max_length keeps longer ones out of the later steps."
)


class Heaviest(NamedTuple):
    table: ShapeTable
    step: int | None
    """The step's index from 0, or None for made-up rows that are as large as the limits allow."""


class _Measured(NamedTuple):
    heaviest: Heaviest
    longest: int
    steps: range
    is_complete: bool


@dataclass(frozen=True)
class Scales:
    """Weighs steps by the model of memory. Every rank must call the same methods, and all get the same."""

    workers: Workers
    batches: Batches
    plan: Plan
    world: World

    def fits_typical(self, shapes: Sequence[SampleShape], memory: int) -> bool:
        """Whether the batch does that the planner makes room for."""
        if not shapes:
            return True
        batches = self.batches
        size = count_samples(min(batches.size, batches.rows), shapes)
        return self._peak(Workload.of(shapes, size, batches.seed, batches.shuffle).heavy) <= usable_bytes(
            memory
        )

    def heaviest(
        self, steps: range, typical: Sequence[SampleShape], memory: int | None, warn: Callable[[str], None]
    ) -> Heaviest:
        """Made-up rows are chosen only if they should fit in `memory`, since the data may have none such."""
        few = min(self.batches.rows, len(steps) * self.batches.size) <= _FEW_ROWS
        measured = self._measure(steps) if few else None
        if memory and not (measured and measured.is_complete):
            bound = self._bound(typical)
            if self._peak(bound.batch) <= usable_bytes(memory):
                return Heaviest(bound, None)
        heaviest, longest, seen, is_complete = measured or self._measure(steps)
        if not is_complete:
            warn(_UNBOUNDED.format(self.workers.reader.max_length, seen.start + 1, seen.stop, longest))
        return heaviest

    def _measure(self, steps: range) -> _Measured:
        """To the end of a whole epoch, as far as there is time."""
        epoch, deadline = self.batches.steps_per_epoch, time.monotonic() + _MEASURING_S
        steps = steps[: -steps.start % epoch + epoch]
        begun = (begin_shape_table(self.workers, self.batches.indices(step), self.world) for step in steps)
        upcoming, most, longest = next(begun), -1.0, 0
        for step in steps:
            self.world.watchdog.doing("waits for its data")
            current, upcoming = upcoming, next(begun, upcoming)
            table, _ = current()
            longest = max(longest, int(table.batch.tokens.max(initial=0)))
            if (peak := self._peak(table.batch)) > most:
                most, heaviest = peak, Heaviest(table, step)
            if self.world.gather_nonempty(time.monotonic() > deadline):
                break
        return _Measured(heaviest, longest, range(steps.start, step + 1), step == steps[-1])

    def _bound(self, typical: Sequence[SampleShape]) -> ShapeTable:
        """Each replica gets enough of each kind of sample to fill its pipeline with full microbatches."""
        reader, backbone, pipeline = self.workers.reader, self.plan.backbone, self.plan.pipeline
        budget, own = backbone.microbatch_tokens, ceil_div(self.batches.size, backbone.dp)
        together = min(own, ceil_div(budget, reader.max_length))
        length = reader.max_length if together == 1 else min(reader.max_length, budget // together)
        in_flight = pipeline.depth * min(pipeline.chunks, 2) + 1 if pipeline else 1
        kinds = largest_shapes(reader.preprocessor, length, budget, typical)
        shapes = [shape for shape in kinds for _ in range(backbone.dp * min(own, together * in_flight))]
        return ShapeTable.of(tabulate({at: [shape] for at, shape in enumerate(shapes)}), range(len(shapes)))

    def _peak(self, batch: BatchShape) -> float:
        """The peak bytes of the rank that needs the most."""
        world = self.world
        own = self.workers.submit(tasks.weigh_step, batch, self.plan, world.rank, describe(world.device).kind)
        return float(np.frombuffer(world.join(np.float64(own.result()).tobytes())).max())
