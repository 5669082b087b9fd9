"""The training loop."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NoReturn

import torch.distributed as dist

from plait.checkpoint.manifest import Progress
from plait.core.errors import PlaitError
from plait.core.parts import BACKBONE
from plait.core.redaction import redact
from plait.core.sampler.batches import Batches
from plait.core.step import StepMetrics
from plait.cost.flops import step_flops
from plait.data.samples import Rejection
from plait.distributed import hardware
from plait.distributed.events import Event, Listener, RejectionSummary, Skipped, Stepped, Validated, Warned
from plait.distributed.world import gather_over
from plait.executor.executor import Executor, Outcome, Totals
from plait.loader.data_loader import DataLoader, PreparedStep
from plait.loader.data_watch import DataWatch
from plait.loader.prefetcher import Prefetcher
from plait.loader.rejections import RejectionCount, as_named_now
from plait.loader.workers import Workers
from plait.recipe import Recipe
from plait.training.output.profiler_window import ProfilerWindow
from plait.training.output.trace import TraceRecorder
from plait.training.saver import Saver
from plait.training.stopping import Stop
from plait.training.validation import Validator

_RAN_EAGER = (
    "By step {}, {:,} calls of blocks had run uncompiled, which is slower and keeps more activations. "
    "TORCH_LOGS=recompiles,graph_breaks shows why."
)


class Trainer:
    def __init__(
        self,
        recipe: Recipe,
        executor: Executor,
        saver: Saver,
        recorder: TraceRecorder,
        tell: Listener,
        progress: Progress,
        reported: Sequence[Rejection],
    ) -> None:
        self.recipe, self.executor, self.saver, self.listener = recipe, executor, saver, tell
        self.plan, self.world, self.output = executor.plan, executor.world, saver.output
        self.total, self.progress, self.saved = saver.run.steps, progress, progress.step
        self.reported, self.recorder = dict.fromkeys(reported), recorder
        self.profiler = ProfilerWindow(recipe.monitor.profile_steps, self.world, self.output)
        self.eager_calls_told = 0
        dtype = hardware.DTYPES[recipe.train.precision]
        self.peak_rate = sum(self.world.gather(hardware.peak_rate(self.world.device, dtype)))

    def train(self, workers: Workers, batches: Batches, watch: DataWatch, stop: Stop) -> bool:
        """Trains to the end and returns True, or until any rank is asked to `stop`. Either way it saves."""
        first, held_out = self.progress.step, workers.validating
        loader = DataLoader(workers, batches, self.plan, self.world, self.total, first, watch=watch)
        validator = (
            Validator(self.recipe, held_out, self.executor, self.output.rejected) if held_out else None
        )
        validating = [(validator.loader, at) for at in range(validator.steps)] if validator else []
        owed = validating if self.progress.unvalidated else []

        def order() -> Iterator[tuple[DataLoader, int]]:
            yield from owed
            for index in range(first, self.total):
                yield loader, index
                yield from validating if self._validates(index) else ()

        steps = Prefetcher(order(), self.recipe.parallel.schedule.lookahead, self.world.watchdog)
        rejections = RejectionCount(batches.rows, self.recipe.data.max_rejected, self.output.rejected)
        done, names = self.progress, {redact(file.name) for file in workers.reader.dataset.files}
        others = [redact(file.name) for file in held_out.reader.dataset.files] if held_out else []
        known = (
            each for each in as_named_now(self.reported, [*sorted(names), *others]) if each.file in names
        )
        rejections.resume(done.accepted_rows, done.rejected_rows, done.recent_rows, known)
        stopping = False
        if validator and owed:
            if validation := validator.run(steps, self._report, stop):
                self._tell(Validated(first, validation))
            stopping = not validation
        self.progress, self.began = replace(self.progress, unvalidated=stopping), time.perf_counter()
        while not stopping and self.progress.step < self.total:
            self.profiler.before(self.progress.step + 1)
            stopping = self._advance(steps, rejections, validator, stop)
        self.profiler.close()
        steps.close()
        self.world.watchdog.step = None
        counts = [validator.rejections, rejections] if validator else [rejections]
        if summaries := [text for each in counts if (text := each.summary())]:
            self._tell(RejectionSummary("\n".join(summaries)))
        return self.progress.step == self.total and not self.progress.unvalidated

    def _advance(
        self, steps: Prefetcher, rejections: RejectionCount, validator: Validator | None, stop: Stop
    ) -> bool:
        """Runs a step, and any validation and save after it. Returns whether the ranks agree to stop."""
        index, asked = self.progress.step, time.perf_counter()
        self.world.watchdog.step = index + 1
        step = self._next_step(steps, rejections)
        data_wait = time.perf_counter() - asked
        stepped, stopping = self._step(step, index, self.began, data_wait, stop)
        self.began += stepped.metrics.step_s
        nonfinite = self.progress.nonfinite
        if stepped.skipped:
            nonfinite += 1
        elif step.counted:  # A step without a row says nothing either way.
            nonfinite = 0
        self.progress = Progress(
            index + 1,
            rejections.accepted,
            rejections.rejected,
            nonfinite,
            recent_rows=tuple(rejections.recent),
            sampled_video=self.progress.sampled_video or step.has_video_file,
        )
        self._check_finite(stepped)
        failure = None
        if validator and self._validates(index):
            try:
                stepped = replace(stepped, validation=validator.run(steps, self._report, stop))
            except PlaitError as error:
                failure = error  # It is no reason to lose the training.
            self.began += stepped.validation.val_s if stepped.validation else 0.0
            self.progress = replace(self.progress, unvalidated=not stepped.validation)
        self._tell(stepped)
        stopping = stopping or self.progress.unvalidated
        self._save_if_due(ending=stopping or index + 1 == self.total)
        if failure:
            raise failure
        return stopping

    def _next_step(self, steps: Prefetcher, rejections: RejectionCount) -> PreparedStep:
        """Takes the next step. If its data have failed, the run stops before it, so nothing is skipped."""
        try:
            step = next(steps)
        except PlaitError as error:
            self._fail(str(error))
        if step.vanished:
            self.progress = replace(self.progress, vanished_row=step.vanished.row)
            self._fail(str(step.vanished))
        new = rejections.add(step.rejections, accepted=step.accepted_rows)
        if excess := rejections.excess(last_step=self.progress.step + 1 == self.total):
            self._fail(excess, new)
        for rejection in new:
            self._report(rejection)
        return step

    def _fail(self, problem: str, rejections: Sequence[Rejection] = ()) -> NoReturn:
        """Saves, and ends the run. Every rank must call this with the same problem."""
        self.saver.wait()
        if self.progress.step > self.saved:
            self._save(wait=True)
        for rejection in rejections:
            self._report(rejection)
        # The first rank to raise ends them all, so the logs must have been written.
        dist.barrier(self.saver.group)
        if self.saved:
            problem += f" Step {self.saved:,} is saved, and the run resumes from there."
        raise PlaitError(problem)

    def _save(self, *, wait: bool) -> None:
        self.saver.save(replace(self.progress, listed_rows=len(self.reported)), wait=wait)
        self.saved = self.progress.step

    def _save_if_due(self, *, ending: bool) -> None:
        self.saver.check()
        every, step = self.recipe.checkpoint.every, self.progress.step
        # A run that may be diverging does not displace its good checkpoints.
        if ending or (every and step // every > self.saved // every and not self.progress.nonfinite):
            self._save(wait=ending)

    def _validates(self, index: int) -> bool:
        return (index + 1) % self.recipe.train.validate_every == 0 or index + 1 == self.total

    def _step(
        self, step: PreparedStep, index: int, began: float, data_wait: float, stop: Stop
    ) -> tuple[Stepped, bool]:
        """Runs a step. Returns its event, and whether the ranks have agreed to stop."""
        settings = self.recipe.train
        trainable = (part for phase in self.plan.phases.values() for part in phase.trainable)
        rates = {part: settings.learning_rate(part, index, self.total) for part in trainable}
        outcome = self.executor.run(step, rates, seed=f"{settings.seed} {index}", stop=stop)
        totals = outcome.read()
        if totals.eager_calls > 10 * self.eager_calls_told:
            self.eager_calls_told = totals.eager_calls
            self._tell(Warned(_RAN_EAGER.format(index + 1, totals.eager_calls)))
        skipped = None if totals.are_finite else self._skipped(step, outcome)
        metrics = self._metrics(index, step, totals, rates, time.perf_counter() - began, data_wait)
        self.recorder.add(metrics, step.batch, outcome.action_timer.spans(began))
        stepped = Stepped(
            metrics, step.compiled.idle_share, step.compiled.round_robin_idle_share, skipped=skipped
        )
        return stepped, totals.stopping

    def _skipped(self, step: PreparedStep, outcome: Outcome) -> Skipped:
        """Where only the gradient is not finite, it cannot be traced to fewer rows than the step's."""
        suspects = set[int]().union(*gather_over(outcome.trail.suspects(), self.world.tensors))
        assert step.place_of
        rows = dict.fromkeys(map(step.place_of, sorted(suspects) or range(len(step.batch))))
        return Skipped("loss" if suspects else "gradient", [{"file": file, "row": row} for file, row in rows])

    def _check_finite(self, stepped: Stepped) -> None:
        step, in_a_row = self.progress.step, self.progress.nonfinite
        # A short run must not end as if it had trained.
        if stepped.skipped and in_a_row >= min(self.recipe.train.max_nonfinite, self.total - 1):
            self._tell(stepped)
            self.saver.wait()
            steps = f"step {step - in_a_row + 1} to step {step}" if in_a_row > 1 else f"step {step}"
            raise PlaitError(
                f"{steps} had to be skipped (train.max_nonfinite). In the last, {stepped.skipped}. "
                "Resume with train.precision=fp32, or --restart with a lower train.lr or without those rows."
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
        """Reports a rejection once, though its row may also serve validation, or the run be resumed."""
        if rejection not in self.reported:
            self.reported[rejection] = None
            self._tell(rejection)

    def _tell(self, event: Event) -> None:
        if self.world.rank == 0:
            self.world.watchdog.doing("writes the logs")
            self.output.record(event)
            self.listener(event)
