"""One rank's run: lock the output, find where to start, plan, train, export."""

from collections.abc import Sequence
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace
from functools import partial
from pathlib import Path

from plait.checkpoint.base_fingerprint import fingerprint_model_files
from plait.checkpoint.manifest import MANIFEST, Progress, Run, read_manifest
from plait.checkpoint.reading import Checkpoint
from plait.core.durable import replace_text
from plait.core.errors import RankError
from plait.core.plan import Plan
from plait.core.shapes import SampleShape
from plait.data.samples import Rejection
from plait.distributed import launchers
from plait.distributed.events import DataRead, Finished, Listener, Started, Stopped, Warned
from plait.distributed.flight_recorder import FlightRecord
from plait.distributed.world import World
from plait.loader.data_watch import DataWatch
from plait.loader.fingerprinting import take_fingerprints
from plait.loader.heaviest_step import Scales
from plait.loader.preflight import TooManyRejected, try_sources
from plait.loader.workers import Workers
from plait.models.interface import ModelSource
from plait.recipe import Recipe, redacted_recipe, stays_random
from plait.training.export import written
from plait.training.loading import load
from plait.training.loop import Trainer
from plait.training.memory_check import MemoryCheck
from plait.training.oom_retry import NO_FALLBACK, MemoryFallback
from plait.training.output.folder import Output
from plait.training.output.lock import lock_output
from plait.training.output.trace import TraceRecorder
from plait.training.planning import Planning
from plait.training.resume.data_fingerprint import fingerprint_data
from plait.training.resume.earlier_runs import check_earlier_rows, check_earlier_steps
from plait.training.resume.resuming import SameRun, as_begun, is_finished, newest_whole, refusal
from plait.training.saver import Saver
from plait.training.setup import set_up
from plait.training.stopping import Stop, deferring_signals

_NO_ROOM = "The host has too little memory for a copy of the state, so training waits for each checkpoint."
_PLANNING_AGAIN = "The plan's communicators leave {:.1f} GB of a device, too little for it. Planning again."
# Free memory differs by less between two starts, and a resumed run must come to the same plan.
_NOISE_BYTES = 2**28
_KEPT = "Files that plait did not write, or that had been changed, were in its way. They are now in {}."
_FEW_FINGERPRINTS = (
    "plait 0.1.0 saved this checkpoint, with no fingerprint of the base model's config or of the media. "
    "They are taken to be as they were, and are checked from now on."
)
_NO_END = (
    "The chat template ends an answer with no token, so nothing teaches the model to stop. "
    "Give a model.chat_template that writes eos_token there."
)


def train_rank(
    recipe: Recipe,
    listener: Listener,
    *,
    restart: bool,
    fallback: MemoryFallback = NO_FALLBACK,
    rendezvous: Path | None = None,
) -> None:
    """Runs one rank. Only rank 0 writes the logs and calls the listener."""
    recipe = recipe if restart else as_begun(recipe)
    with set_up(recipe, listener, rendezvous) as (recipe, source, workers, world):
        try:
            stop = _RankRun(recipe, source, workers, world, listener, fallback).run(restart)
        except BrokenProcessPool as error:
            raise RankError(
                f"a data worker of rank {world.rank} died. If memory ran out, lower data.workers."
            ) from error
    if stop is not None:
        stop.leave()


class _RankRun:
    def __init__(
        self,
        recipe: Recipe,
        source: ModelSource,
        workers: Workers,
        world: World,
        listener: Listener,
        fallback: MemoryFallback,
    ) -> None:
        self.recipe, self.source, self.workers, self.world = recipe, source, workers, world
        self.tell: Listener = listener if world.rank == 0 else lambda _: None
        self.output, self.fallback = Output(recipe.output), fallback
        if world.size > 1:
            world.watchdog.record = FlightRecord(self.output.flight_records, world.tensors)
        self.batches = workers.reader.batches(
            recipe.train.global_batch, recipe.train.seed, shuffle=recipe.data.shuffle
        )
        self.steps = recipe.train.total_steps(self.batches.steps_per_epoch)
        self.attempts = {pair for each in world.gather(launchers.attempts()) for pair in each.items()}

    def run(self, restart: bool) -> Stop | None:
        """Returns the signal that stopped the run early, if any."""
        output, world = self.output, self.world
        again = world.from_rank0(lambda: output.was_started_by(self.attempts))
        world.from_rank0(lambda: output.check_usable(self.recipe))
        with lock_output(output, world, self.recipe.parallel.timeout_s, self._warn, again=again):
            # A launcher that starts the command again passes --restart again.
            restart = restart and not again
            world.watchdog.doing("takes its data's fingerprints", untimed=True)
            found = take_fingerprints(self.workers, world, self.recipe.train.seed)
            same = SameRun(self.recipe, self.source, self.workers, self.batches, found)
            if not restart and world.from_rank0(lambda: is_finished(self.recipe, output, same)):
                self.tell(Finished(output.folder))
                return None
            checkpoint = None if restart else newest_whole(output.checkpoints, world, self._warn)
            with world.watchdog.untimed_while_compiling():
                stop = self._train(checkpoint, same)
            if stop is None:
                world.watchdog.doing("exports the model", untimed=True)
                world.from_rank0(self._export)
            for folder in output.kept:
                self._warn(_KEPT.format(folder))
            return stop

    def _train(self, checkpoint: Checkpoint | None, same: SameRun) -> Stop | None:
        recipe, world, workers, output = self.recipe, self.world, self.workers, self.output
        self._tell_account()
        world.watchdog.doing("waits for its data")
        checked = self._check_resuming(checkpoint, same) if checkpoint else None
        self._try_sources(is_new=checkpoint is None)
        if not workers.reader.preprocessor.ends_answers:
            self._warn(_NO_END)
        for text in stays_random(recipe, has_new_tokens=self.source.has_tokens_to_learn):
            self._warn(text)
        earlier = checkpoint.manifest.run if checkpoint else None
        planning = self._planning(self.fallback.memory or world.memory, earlier)
        shapes = planning.sample_shapes(workers)
        data = fingerprint_data(workers, self.batches, same.fingerprints)
        model_files = world.from_rank0(lambda: fingerprint_model_files(self.recipe.model))
        progress = checkpoint.manifest.progress if checkpoint else Progress()
        planning, recipe, plan = self._plan(planning, shapes, earlier, progress.step)
        world.watchdog.doing("loads the model", untimed=True)
        check = MemoryCheck(
            self.recipe, self.source.sizes, Scales(workers, self.batches, plan, world), self.fallback
        )
        memory = min(planning.devices.memory, world.memory_left())
        loaded = load(recipe, self.source, plan, world, checkpoint)
        check.run(loaded.executor, range(progress.step, self.steps), shapes, memory, self._warn)
        run = Run(
            redacted_recipe(recipe),
            self.steps,
            data,
            loaded.base,
            planning.devices,
            checked,
            loaded.base_checksums,
            model_files,
        )
        saver = Saver(loaded.executor.optimizer, loaded.shapes, run, recipe.checkpoint, output, world)
        every = recipe.checkpoint.every
        if recipe.checkpoint.background and every and every < self.steps and not saver.make_room():
            self._warn(_NO_ROOM)
        resumed = progress.step if checkpoint else None
        reported = world.from_rank0(
            lambda: output.begin(recipe, progress if checkpoint else None, self.attempts)
        )
        recorder = TraceRecorder(recipe, plan, planning.cluster, world, output, self.steps)
        trainer = Trainer(recipe, loaded.executor, saver, recorder, self.tell, progress, reported)
        watch = DataWatch(workers, world, same.fingerprints, allow_changes=recipe.data.allow_changes)
        with deferring_signals() as stop:
            self.tell(
                Started(
                    recipe,
                    self.batches.rows,
                    self.steps,
                    loaded.trainable_parameters,
                    resumed,
                    loaded.adapted,
                )
            )
            if trainer.train(workers, self.batches, watch, stop):
                return None
        self.tell(Stopped(trainer.progress.step))
        return stop

    def _check_resuming(self, checkpoint: Checkpoint, same: SameRun) -> int | None:
        """Refuses what would not be the same run. Returns the run's new `same_rows_until`."""
        run, world, workers = checkpoint.manifest.run, self.world, self.workers
        if is_allowed := self.recipe.data.allow_changes:
            checked = None if run.same_rows_until is None else max(self.steps, run.same_rows_until)
        else:
            checked = check_earlier_rows(checkpoint, workers, self.batches, self.steps, world, self._warn)
        world.watchdog.doing("waits for its data")
        if change := world.from_rank0(lambda: same.change(checkpoint.manifest)):
            raise refusal(checkpoint, change)
        if checkpoint.manifest.format == 1:
            if not is_allowed:
                check_earlier_steps(checkpoint, self.output, workers, self.batches, world)
            self._warn(_FEW_FINGERPRINTS)
        return checked

    def _tell_account(self) -> None:
        account = self.workers.reader.dataset.account
        self.tell(DataRead(list(account.lines_of_read())))
        for text in account.warnings():
            self._warn(text)

    def _try_sources(self, *, is_new: bool) -> None:
        """Reads some rows of each source. A new run that fails here still leaves its logs."""

        def record(rejections: Sequence[Rejection]) -> None:
            self.output.begin(self.recipe, None, self.attempts)
            for rejection in rejections:
                self.output.record(rejection)

        try:
            try_sources(self.workers, self.world, self.recipe.data.max_rejected)
        except TooManyRejected as error:
            if is_new:
                self.world.from_rank0(partial(record, error.rejections))
            raise

    def _planning(self, memory: int, earlier: Run | None) -> Planning:
        world = replace(self.world, memory=min(memory, self.world.memory))
        return Planning(self.recipe, self.source, world, self.tell, earlier)

    def _plan(
        self, planning: Planning, shapes: list[SampleShape], earlier: Run | None, done: int
    ) -> tuple[Planning, Recipe, Plan]:
        """Plans and connects. If the plan's communicators leave too little memory for it, plans again."""
        world = self.world
        while True:
            world.watchdog.doing("plans", untimed=True)
            recipe, plan = planning.plan(shapes, self.batches.rows, self.steps, done)
            world.connect(plan)
            left, scales = world.memory_left(), Scales(self.workers, self.batches, plan, world)
            if left > planning.devices.memory - _NOISE_BYTES or scales.fits_typical(shapes, left):
                return planning, recipe, plan
            self._warn(_PLANNING_AGAIN.format(left / 1e9))
            planning = self._planning(left, earlier)

    def _export(self) -> None:
        output, folder = self.output, self.output.checkpoints.of(self.steps)
        with output.writing("the model"):
            checkpoint = Checkpoint(folder, read_manifest(folder))
            with written(checkpoint, self.source, self.recipe, output.scratch / "model", in_run=True):
                replace_text(output.finished, (folder / MANIFEST).read_text(), output.scratch)
                output.publish_model(output.scratch / "model")

    def _warn(self, text: str) -> None:
        self.tell(Warned(text))
