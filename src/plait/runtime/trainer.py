"""The loop over the steps."""

import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice

from plait.core.batches import Batches
from plait.core.errors import PlaitError
from plait.core.parts import BACKBONE
from plait.cost.flops import step_flops
from plait.data.samples import Rejection
from plait.recipe import Recipe
from plait.runtime import hardware
from plait.runtime.checkpoints.manifest import Progress
from plait.runtime.checkpoints.saver import Saver
from plait.runtime.events import Event, Listener, Skipped, StepMetrics, Stepped
from plait.runtime.executor import Executor, Outcome, Totals
from plait.runtime.feeder import Feeder, PreparedStep
from plait.runtime.feeding import Feeding
from plait.runtime.rejections import RejectionCount
from plait.runtime.stopping import Stop
from plait.runtime.validation import Validator
from plait.runtime.workers import Workers
from plait.runtime.world import gather_over


class Trainer:
    def __init__(
        self, recipe: Recipe, executor: Executor, saver: Saver, tell: Listener, reported: set[Rejection]
    ) -> None:
        self.recipe, self.executor, self.saver, self.listener = recipe, executor, saver, tell
        self.plan, self.world, self.output = executor.plan, executor.world, saver.output
        self.total, self.reported = saver.run.steps, reported
        dtype = hardware.DTYPES[recipe.train.precision]
        self.peak_rate = sum(self.world.gather(hardware.peak_rate(self.world.device, dtype)))

    def train(self, workers: Workers, batches: Batches, progress: Progress, stop: Stop) -> Progress:
        """To the last step, or to the one in which any rank wishes to `stop`. Either is saved."""
        saved = first = progress.step
        feeder = Feeder(workers, batches, self.plan, self.world, self.total, first)
        held_out = workers.validating
        validator = held_out and Validator(self.recipe, held_out, self.executor, self.output.rejected)

        def order() -> Iterator[tuple[Feeder, int]]:
            for index in range(first, self.total):
                yield feeder, index
                if validator and self._validates(index):
                    yield from ((validator.feeder, at) for at in range(validator.steps))

        steps = Feeding(order(), self.recipe.parallel.schedule.lookahead, self.world.watchdog)
        rejections = RejectionCount(batches.rows, self.recipe.data.max_rejected, self.output.rejected)
        rejections.accepted, rejections.rejected = progress.accepted_rows, progress.rejected_rows
        began, every = time.perf_counter(), self.recipe.checkpoint.every
        for index in range(first, self.total):
            self.world.watchdog.step = index + 1
            asked = time.perf_counter()
            step = next(steps)
            data_wait = time.perf_counter() - asked
            for rejection in rejections.add(step.rejections, accepted=step.accepted_rows):
                self._report(rejection)
            rejections.check(last_step=index + 1 == self.total)
            stepped, stopping = self._step(step, index, began, data_wait, stop)
            began += stepped.metrics.step_s
            if validator and self._validates(index):
                validation = validator.run(islice(steps, validator.steps), self._report, stop)
                stepped, stopping = replace(stepped, validation=validation), stopping or not validation
                began += validation.val_s if validation else 0.0
            self._tell(stepped)
            nonfinite = progress.nonfinite + 1 if stepped.skipped else progress.nonfinite * (not step.counted)
            progress = Progress(index + 1, rejections.accepted, rejections.rejected, nonfinite)
            self._check_finite(stepped, nonfinite)
            self.saver.check()
            if stopping or progress.step == self.total:
                self.saver.save(progress, wait=True)
                break
            # A run that may be diverging does not displace its good checkpoints.
            if every and progress.step // every > saved // every and not nonfinite:
                self.saver.save(progress, wait=False)
                saved = progress.step
        steps.close()
        self.world.watchdog.step = None
        return progress

    def _validates(self, index: int) -> bool:
        return (index + 1) % self.recipe.train.validate_every == 0 or index + 1 == self.total

    def _step(
        self, step: PreparedStep, index: int, began: float, data_wait: float, stop: Stop
    ) -> tuple[Stepped, bool]:
        """Also says whether the ranks have agreed to stop."""
        settings = self.recipe.train
        learning = (part for phase in self.plan.phases.values() for part in phase.trainable)
        rates = {part: settings.learning_rate(part, index, self.total) for part in learning}
        outcome = self.executor.run(step, rates, seed=f"{settings.seed} {index}", stop=stop)
        totals = outcome.read()
        skipped = None if totals.are_finite else self._skipped(step, outcome)
        metrics = self._metrics(index, step, totals, rates, time.perf_counter() - began, data_wait)
        stepped = Stepped(
            metrics, step.compiled.idle_share, step.compiled.idle_share_if_dealt, skipped=skipped
        )
        return stepped, totals.stopping

    def _skipped(self, step: PreparedStep, outcome: Outcome) -> Skipped:
        """Where only the gradient is not finite, it cannot be traced to fewer rows than the step's."""
        suspects = set[int]().union(*gather_over(outcome.trail.suspects(), self.world.tensors))
        assert step.place_of
        rows = dict.fromkeys(map(step.place_of, sorted(suspects) or range(len(step.batch))))
        return Skipped("loss" if suspects else "gradient", [{"file": file, "row": row} for file, row in rows])

    def _check_finite(self, stepped: Stepped, in_a_row: int) -> None:
        step, validation = stepped.metrics.step, stepped.validation
        # A short run must not end as if it had trained.
        if stepped.skipped and in_a_row >= min(self.recipe.train.max_nonfinite, self.total - 1):
            steps = f"step {step - in_a_row + 1} to step {step}" if in_a_row > 1 else f"step {step}"
            finding = f"{steps} had to be skipped (train.max_nonfinite). In the last, {stepped.skipped}"
        elif validation and validation.val_loss is None:
            finding = f"step {step} has a val_loss that is not finite"
        else:
            return
        self.saver.wait()
        raise PlaitError(
            f"{finding}. Mend the rows, set train.precision=fp32, or --restart with a lower train.lr."
        )

    def _metrics(
        self,
        index: int,
        step: PreparedStep,
        totals: Totals,
        rates: Mapping[str, float],
        seconds: float,
        data_wait: float,
    ) -> StepMetrics:
        batch = step.counted

        def known(value: float, present: object = batch) -> float | None:
            return value if present and math.isfinite(value) else None

        return StepMetrics(
            step=index + 1,
            loss=known(totals.text + self.executor.model.generator_weight * totals.generator),
            text_loss=known(totals.text),
            generator_loss=known(totals.generator, batch.generators),
            grad_norm=known(totals.norm),
            lr=rates.get(BACKBONE, max(rates.values())),
            samples=len(batch),
            backbone_tokens=int(batch.tokens.sum()),
            supervised_tokens=int(batch.supervised.sum()),
            step_s=seconds,
            data_wait_s=data_wait,
            mfu=step_flops(batch, self.plan) / (seconds * self.peak_rate),
        )

    def _report(self, rejection: Rejection) -> None:
        """Once, though a row may serve both training and validation, and the run may be resumed."""
        if rejection not in self.reported:
            self.reported.add(rejection)
            self._tell(rejection)

    def _tell(self, event: Event) -> None:
        if self.world.rank == 0:
            self.world.watchdog.doing("writes the logs")
            self.output.record(event)
            self.listener(event)
