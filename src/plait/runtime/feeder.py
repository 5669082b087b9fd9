"""Prepares steps ahead of the executor: shapes first, then the program, and only then media."""

import queue
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from plait.core.batches import Batches
from plait.core.errors import ProgramError
from plait.core.parts import BACKBONE, GENERATORS
from plait.core.plan import Plan
from plait.core.preprocessor import Payload, Sample
from plait.core.program import Forward, Microbatch
from plait.core.shapes import BatchShape, ItemKey, SampleShape
from plait.data.samples import Rejection
from plait.models.family import Bundle
from plait.runtime import tasks
from plait.runtime.collate import (
    collate_items,
    collate_samples,
    collate_targets,
    map_tensors,
    weightless_sample,
)
from plait.runtime.workers import Workers
from plait.runtime.world import World
from plait.schedule.compiler import CompiledStep

T = TypeVar("T")
Measuring = Future[list[SampleShape | Rejection]]


@dataclass(frozen=True, eq=False)
class PreparedStep:
    compiled: CompiledStep
    batch: BatchShape
    """What the program was compiled from."""
    counted: BatchShape
    """The same, less the rows that then failed to decode, and so have no weight."""
    inputs: Mapping[Microbatch, Bundle]
    rejections: Sequence[Rejection]
    """Those of all ranks."""

    @property
    def supervised_tokens(self) -> int:
        """The text loss's divisor, and so at least 1."""
        return max(1, int(self.counted.supervised.sum()))

    @property
    def generated_images(self) -> int:
        """The same for the generator's."""
        return max(1, sum(len(self.counted.items[phase]) for phase in self.counted.generators))


class Feeder:
    """The work is the workers'; this only hands it out, and exchanges the results with the other ranks."""

    def __init__(self, workers: Workers, batches: Batches, plan: Plan, world: World) -> None:
        self.workers, self.batches, self.plan, self.world = workers, batches, plan, world

    def steps(self, count: int, lookahead: int) -> Iterator[PreparedStep]:
        if not lookahead:
            return (self._prepare(step, self._measure(step)) for step in range(count))
        return _run_ahead(self._measuring_early(count), count, lookahead)

    def _measuring_early(self, count: int) -> Iterator[PreparedStep]:
        upcoming = self._measure(0)
        for step in range(count):
            current = upcoming
            if step + 1 < count:
                upcoming = self._measure(step + 1)
            yield self._prepare(step, current)

    def _measure(self, step: int) -> Measuring:
        return self.workers.submit(
            tasks.measure, self.batches.indices(step)[self.world.rank :: self.world.size]
        )

    def _prepare(self, step: int, measuring: Measuring) -> PreparedStep:
        shares, ranks = self.world.gather(measuring.result()), self.world.size
        measured = [
            (row, shares[at % ranks][at // ranks]) for at, row in enumerate(self.batches.indices(step))
        ]
        rejections = [result for _, result in measured if isinstance(result, Rejection)]
        rows = [row for row, result in measured if isinstance(result, SampleShape)]
        shapes = [result for _, result in measured if isinstance(result, SampleShape)]
        batch = BatchShape.of(shapes)

        verify = step == 0 and self.world.rank == 0
        compiled = self.workers.submit(tasks.compile_step, batch, self.plan, self.world.rank, verify).result()
        microbatches = [
            action.microbatch
            for action in compiled.actions
            if isinstance(action, Forward) and action.microbatch.members
        ]
        samples, payloads, failed_here = self._decode(microbatches, rows, shapes, batch)

        failed: dict[int, Rejection] = {}
        for rank, (digest, failures) in enumerate(self.world.gather((compiled.digest, failed_here))):
            if digest != compiled.digest:
                raise ProgramError(f"ranks {self.world.rank} and {rank} assigned step {step + 1} differently")
            failed = failures | failed
        samples |= {sample: weightless_sample(shapes[sample]) for sample in failed.keys() & samples.keys()}
        counted = (
            BatchShape.of([shape for at, shape in enumerate(shapes) if at not in failed]) if failed else batch
        )

        def collate(phase: str, members: Sequence[int]) -> Bundle:
            if phase == BACKBONE:
                return collate_samples(
                    [samples[member] for member in members], batch.encoders, batch.generators
                )
            decoded = [payloads[phase, member] for member in members]
            if phase not in GENERATORS:
                return collate_items(decoded)
            places = [batch.items[phase].locate(member) for member in members]
            seeds = [self._noise_seed(step, rows[sample], place) for sample, place in places]
            return collate_targets(decoded, seeds, [sample not in failed for sample, _ in places])

        inputs = {each: self._pinned(collate(each.phase, each.members)) for each in microbatches}
        return PreparedStep(compiled, batch, counted, inputs, [*rejections, *failed.values()])

    def _decode(
        self,
        microbatches: Sequence[Microbatch],
        rows: Sequence[int],
        shapes: Sequence[SampleShape],
        batch: BatchShape,
    ) -> tuple[dict[int, Sample], dict[ItemKey, Payload], dict[int, Rejection]]:
        """Only what this rank will compute."""
        wanted: dict[int, dict[ItemKey, int]] = {}
        for microbatch in microbatches:
            for member in microbatch.members:
                if microbatch.phase == BACKBONE:
                    wanted.setdefault(member, {})
                else:
                    sample, place = batch.items[microbatch.phase].locate(member)
                    wanted.setdefault(sample, {})[microbatch.phase, member] = place
        decoding = {at: self.workers.submit(tasks.decode, rows[at], shapes[at], wanted[at]) for at in wanted}
        samples, failed = {}, {}
        payloads: dict[ItemKey, Payload] = {}
        for sample, future in decoding.items():
            result = future.result()
            if isinstance(result, Rejection):
                failed[sample] = result
                blank = self.workers.reader.preprocessor.blank
                decoded = {
                    (phase, item): blank(phase, int(batch.items[phase].tokens[item]))
                    for phase, item in wanted[sample]
                }
                result = weightless_sample(shapes[sample]), decoded
            samples[sample] = result[0]
            payloads |= result[1]
        return samples, payloads, failed

    def _noise_seed(self, step: int, row: int, place: int) -> int:
        """By the row and the image's place in it, so that neither the layout nor other rows change it."""
        return int(
            np.random.SeedSequence([self.batches.seed, step, row, place]).generate_state(1, np.uint64)[0]
        )

    def _pinned(self, bundle: Bundle) -> Bundle:
        if self.world.device.type != "cuda":
            return bundle
        # Only a copy from pinned memory leaves the host free. A new thread starts on GPU 0.
        with torch.cuda.device(self.world.device):
            return map_tensors(bundle, Tensor.pin_memory)


def _run_ahead(values: Iterator[T], count: int, lookahead: int) -> Iterator[T]:
    """Draws from `values` in a thread, at most `lookahead` beyond the one in use."""
    ready: queue.SimpleQueue[T | Exception] = queue.SimpleQueue()
    room = threading.Semaphore(lookahead)

    def fill() -> None:
        try:
            for _ in range(count):
                room.acquire()
                ready.put(next(values))
        except Exception as error:
            ready.put(error)

    threading.Thread(target=fill, name="plait-feeder", daemon=True).start()
    for _ in range(count):
        value = ready.get()
        room.release()
        if isinstance(value, Exception):
            raise value
        yield value
