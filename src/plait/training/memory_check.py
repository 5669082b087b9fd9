"""Runs the heaviest step on dummy data, so that a run that would run out of memory does so at once."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

from plait.core.parts import PartSize
from plait.core.shapes import BatchShape, SampleShape
from plait.cost.memory import usable_bytes
from plait.devices import describe
from plait.executor.executor import Executor
from plait.executor.out_of_memory import OutOfMemory
from plait.loader import tasks
from plait.loader.data_loader import PreparedStep, computed_in
from plait.loader.dummy_inputs import dummy_inputs
from plait.loader.heaviest_step import Heaviest, Scales
from plait.loader.workers import Workers
from plait.planner.settle import is_settled
from plait.recipe import Recipe
from plait.simulator.memory import peak_bytes
from plait.training.oom_retry import MemoryFallback, StepTooLarge

_NOTHING = BatchShape.of([])
# Each fallback gives up this share of the memory beside the weights.
_GIVEN_UP, _MOST_FALLBACKS = 1 / 3, 3
_IF_NO_SUCH_ROWS = " If the data has no such rows, parallel.memory_check=false skips the trial."


@dataclass(frozen=True)
class MemoryCheck:
    recipe: Recipe
    """The recipe as it was given, with `auto` unresolved."""
    sizes: Mapping[str, PartSize]
    scales: Scales
    fallback: MemoryFallback

    def run(
        self,
        executor: Executor,
        steps: range,
        typical: Sequence[SampleShape],
        memory: int,
        warn: Callable[[str], None],
    ) -> None:
        """Checks these `steps` in `memory` bytes. Every rank must call this. Raises `StepTooLarge`."""
        workers, wanted, device = (
            self.scales.workers,
            self.recipe.parallel.memory_check,
            describe(executor.world.device),
        )
        if not (steps and typical and (device.is_gpu if wanted == "auto" else wanted)):
            return
        heaviest = self.scales.heaviest(steps, typical, None if self.fallback.to_real_rows else memory, warn)
        executor.world.watchdog.doing("tries the heaviest step")
        step = _dummy_step(heaviest, executor, workers)
        try:
            with _keeping_state(device.generator), _keeping_state(torch.default_generator):
                executor.run(step, {}, seed="").read()
        except OutOfMemory as error:
            tried = (
                f"made-up rows as large as data.max_length ({workers.reader.max_length:,}) allows"
                if heaviest.step is None
                else f"the shapes of step {heaviest.step + 1:,}"
            )
            remedy = _IF_NO_SUCH_ROWS if heaviest.step is None else ""
            failure = StepTooLarge(f"in a trial with {tried}, {error}{remedy}")
            failure.fallback = self._next_fallback(heaviest, executor, memory)
            raise failure from error
        device.release_memory()
        device.forget_peak()

    def _next_fallback(self, heaviest: Heaviest, executor: Executor, memory: int) -> MemoryFallback | None:
        parallel, last, world = self.recipe.parallel, self.fallback, executor.world
        if heaviest.step is None:
            return replace(last, to_real_rows=True)
        if last.count == _MOST_FALLBACKS or (
            parallel.microbatch_tokens != "auto" and is_settled(parallel, self.sizes)
        ):
            return None
        state = peak_bytes(world.rank, [], _NOTHING, executor.plan, describe(world.device).kind)
        return MemoryFallback(
            int(memory - _GIVEN_UP * max(0.0, usable_bytes(memory) - state)),
            to_real_rows=True,
            count=last.count + 1,
        )


def _dummy_step(heaviest: Heaviest, executor: Executor, workers: Workers) -> PreparedStep:
    """A step in which no sample counts, as if every row had failed to decode. So no part is updated."""
    table, batch, world, reader = (
        heaviest.table,
        heaviest.table.batch,
        executor.world,
        workers.reader,
    )
    compiled = workers.submit(tasks.compile_step, batch, executor.plan, world.rank, False).result()
    inputs = dummy_inputs(computed_in(compiled.actions), table, reader.preprocessor, world.device)

    def place_of(sample: int) -> tuple[str, int]:
        return reader.dataset.locate(table.rows.item(sample))

    return PreparedStep(compiled, batch, _NOTHING, inputs, [], 0, None if heaviest.step is None else place_of)


@contextmanager
def _keeping_state(generator: torch.Generator) -> Iterator[None]:
    state = generator.get_state()
    yield
    generator.set_state(state)
