"""One rank's life: set up, run the steps, export."""

import math
import time
from collections.abc import Iterator, Mapping
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace
from itertools import islice
from pathlib import Path

import torch

from plait.core.errors import PlaitError, RankError
from plait.core.parts import BACKBONE
from plait.core.plan import Plan
from plait.core.shapes import BatchShape
from plait.cost.flops import step_flops
from plait.data.samples import Rejection
from plait.models.family import Source
from plait.recipe import Recipe
from plait.runtime import hardware
from plait.runtime.events import Event, Listener, Started, StepMetrics, Stepped
from plait.runtime.executor import Executor
from plait.runtime.export import export
from plait.runtime.feeder import Feeder, PreparedStep, feed
from plait.runtime.optimizer import ShardedOptimizer
from plait.runtime.output import Output
from plait.runtime.placing import place
from plait.runtime.planning import Planning
from plait.runtime.rejections import RejectionCount
from plait.runtime.setting_up import set_up
from plait.runtime.trial import try_sources
from plait.runtime.validation import Validator
from plait.runtime.workers import Workers
from plait.runtime.world import World


def train_rank(recipe: Recipe, listener: Listener, *, restart: bool, rendezvous: Path | None = None) -> None:
    """Only rank 0 writes files and tells the listener."""
    with set_up(recipe, rendezvous) as (recipe, source, workers, world):
        with world.together():
            if world.rank == 0:
                Output(recipe.output).check_free(recipe.model.origins, restart)
        try:
            try_sources(workers, world, recipe.data.max_rejected)
            planning = Planning(recipe, source, world, listener)
            recipe, plan = planning.plan(planning.sample_shapes(workers), len(workers.reader.dataset))
            trainer = Trainer(recipe, source, plan, world, listener)
            trainer.train(workers)
        except torch.OutOfMemoryError as error:
            raise RankError(
                f"rank {world.rank} ran out of memory. Lower parallel.microbatch_tokens or data.max_length, "
                "add parts to model.freeze, or set tp, pp, sharding or recompute in parallel.layout."
            ) from error
        except BrokenProcessPool as error:
            raise RankError(
                f"a data worker of rank {world.rank} died. If memory ran out, lower data.workers."
            ) from error
        trainer.export()


class Trainer:
    def __init__(self, recipe: Recipe, source: Source, plan: Plan, world: World, listener: Listener) -> None:
        self.recipe, self.source, self.plan, self.world, self.listener = recipe, source, plan, world, listener
        self.output = Output(recipe.output)
        self.reported: set[Rejection] = set()
        dtype = hardware.DTYPES[recipe.train.precision]
        self.peak_rate = sum(world.gather(hardware.peak_rate(world.device, dtype)))
        with world.together():
            skeleton = source.skeleton(recipe.train.seed)
        sizes = {name: parameter.numel() for name, parameter in skeleton.module.named_parameters()}
        world.form_groups(plan.groups())
        model = place(skeleton, source.split(skeleton.module), plan, recipe.model.freeze, dtype, world)
        learning = world.gather({name for lot in model.lots for name, _ in lot.weights})
        self.trainable_parameters = sum(sizes[name] for name in set[str]().union(*learning))
        self.optimizer = ShardedOptimizer(model.lots, recipe.train, world.device)
        self.executor = Executor(model, self.optimizer, plan, world)

    def train(self, workers: Workers) -> None:
        settings = self.recipe.train
        batches = workers.reader.batches(
            settings.global_batch, settings.seed, shuffle=self.recipe.data.shuffle
        )
        total = settings.total_steps(batches.steps_per_epoch)
        self._tell(Started(self.recipe, batches.rows, total, self.trainable_parameters))
        feeder = Feeder(workers, batches, self.plan, self.world, total)
        held_out = workers.validating
        validator = held_out and Validator(self.recipe, held_out, self.executor, self.output.rejected)

        def due(index: int) -> bool:
            return (index + 1) % settings.validate_every == 0 or index + 1 == total

        def order() -> Iterator[tuple[Feeder, int]]:
            for index in range(total):
                yield feeder, index
                if validator and due(index):
                    yield from ((validator.feeder, at) for at in range(validator.steps))

        steps = feed(order(), self.recipe.parallel.schedule.lookahead)
        rejections = RejectionCount(batches.rows, self.recipe.data.max_rejected, self.output.rejected)
        began = time.perf_counter()
        for index, step in enumerate(steps):
            data_wait = time.perf_counter() - began
            for rejection in rejections.add(step.rejections, accepted=step.accepted_rows):
                self._report(rejection)
            rejections.check(last_step=index + 1 == total)
            stepped = self._step(step, index, total, began, data_wait)
            began += stepped.metrics.step_s
            if validator and due(index):
                validation = validator.run(islice(steps, validator.steps), self._report)
                _require_finite(
                    validation.val_loss, f"step {index + 1} has a val_loss of {validation.val_loss}"
                )
                stepped = replace(stepped, validation=validation)
                began += validation.val_s
            self._tell(stepped)

    def _step(self, step: PreparedStep, index: int, total: int, began: float, data_wait: float) -> Stepped:
        settings = self.recipe.train
        learning = (part for phase in self.plan.phases.values() for part in phase.trainable)
        rates = {part: settings.learning_rate(part, index, total) for part in learning}
        text, generator, norm = self.executor.run(step, rates, seed=f"{settings.seed} {index}").tolist()
        loss = text + self.executor.model.generator_weight * generator
        _require_finite(loss + norm, f"step {index + 1} has a loss of {loss} and a gradient norm of {norm}")
        seconds = time.perf_counter() - began
        metrics = self._metrics(index, step.counted, (loss, text, generator), norm, rates, seconds, data_wait)
        return Stepped(metrics, step.compiled.idle_share, step.compiled.idle_share_if_dealt)

    def export(self) -> None:
        self.optimizer.drop_state()
        try:
            export(self.optimizer.lots, self.source, self.recipe.train.seed, self.output, self.world)
        finally:
            if self.world.rank == 0:
                self.output.discard_model()

    def _metrics(
        self,
        index: int,
        batch: BatchShape,
        losses: tuple[float, float, float],
        norm: float,
        rates: Mapping[str, float],
        seconds: float,
        data_wait: float,
    ) -> StepMetrics:
        loss, text, generator = losses
        return StepMetrics(
            step=index + 1,
            loss=loss if len(batch) else None,
            text_loss=text if len(batch) else None,
            generator_loss=generator if batch.generators else None,
            grad_norm=norm if len(batch) else None,
            lr=rates.get(BACKBONE, max(rates.values())),
            samples=len(batch),
            backbone_tokens=int(batch.tokens.sum()),
            supervised_tokens=int(batch.supervised.sum()),
            step_s=seconds,
            data_wait_s=data_wait,
            mfu=step_flops(batch, self.plan) / (seconds * self.peak_rate),
        )

    def _report(self, rejection: Rejection) -> None:
        """Once, though a row may serve both training and validation."""
        if rejection not in self.reported:
            self.reported.add(rejection)
            self._tell(rejection)

    def _tell(self, event: Event) -> None:
        if self.world.rank == 0:
            self.output.record(event)
            self.listener(event)


def _require_finite(value: float, finding: str) -> None:
    if not math.isfinite(value):
        raise PlaitError(f"{finding}; lower train.lr, or set train.precision=fp32")
