"""Computes the loss on `data.validation`, through the executor that trains."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path

from plait.core.errors import PlaitError
from plait.core.shapes import BatchShape
from plait.data.samples import Rejection
from plait.distributed.events import Validation
from plait.executor.executor import Executor
from plait.loader.data_loader import DataLoader, PreparedStep
from plait.loader.data_watch import DataWatch
from plait.loader.fingerprinting import take_fingerprints
from plait.loader.rejections import RejectionCount
from plait.loader.workers import Workers
from plait.parallel.parallelize import PlacedModel
from plait.recipe import Recipe
from plait.schedule.compiler import CompiledStep
from plait.schedule.validation import forward_only, pending_all_gather


class Validator:
    """Goes through an epoch of the rows in file order, with the same noise each time."""

    def __init__(self, recipe: Recipe, workers: Workers, training: Executor, log: Path) -> None:
        self.executor = replace(training, plan=forward_only(training.plan))
        batches = workers.reader.batches(recipe.train.global_batch, recipe.train.seed, shuffle=False)
        self.steps = batches.steps_per_epoch
        world = training.world
        found = take_fingerprints(workers, world, recipe.train.seed)
        watch = DataWatch(workers, world, found, allow_changes=recipe.data.allow_changes)
        self.loader = DataLoader(
            workers, batches, self.executor.plan, world, self.steps, fixed_noise=True, watch=watch
        )
        self.rejections = RejectionCount(batches.rows, recipe.data.max_rejected, log, "validation rows")
        gathering, nothing = pending_all_gather(training.plan, training.world.rank), BatchShape.of([])
        self.catching_up = PreparedStep(CompiledStep(gathering, ""), nothing, nothing, {}, [])

    def run(
        self, steps: Iterable[PreparedStep], tell: Callable[[Rejection], None], stop: object
    ) -> Validation | None:
        """Validates on the next `steps`, which come from `loader`. None if the ranks `stop` first."""
        began, text, generator, tokens, images = time.perf_counter(), 0.0, 0.0, 0, 0
        self.executor.run(self.catching_up, {}, seed="")
        with _without_dropout(self.executor.model):
            for step in islice(steps, self.steps):
                if step.vanished:
                    raise PlaitError(str(step.vanished))
                for rejection in self.rejections.add(step.rejections, accepted=step.accepted_rows):
                    tell(rejection)
                totals = self.executor.run(step, {}, seed="", stop=stop).read()
                if totals.stopping:
                    return None
                text += totals.text * step.supervised_tokens
                generator += totals.generator * step.generated_images
                tokens += int(step.counted.supervised.sum())
                images += step.counted.targets
        if excess := self.rejections.excess(last_step=True):
            raise PlaitError(excess)
        loss = text / max(1, tokens) + self.executor.model.generator_weight * generator / max(1, images)
        if not math.isfinite(loss):
            raise PlaitError(
                f"val_loss is {loss}. Resume with train.precision=fp32 or another data.validation, "
                "or --restart with a lower train.lr."
            )
        return Validation(loss, time.perf_counter() - began)


@contextmanager
def _without_dropout(model: PlacedModel) -> Iterator[None]:
    modules = (module for stage in model.stage_modules.values() for module in stage.part.modules.modules())
    training = [module for module in modules if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True
