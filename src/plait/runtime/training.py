"""One rank's life: take the output, find where to start, plan, train, export."""

import time
from collections.abc import Iterator
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, contextmanager
from pathlib import Path
from uuid import uuid4

from plait.core.errors import PlaitError, RankError
from plait.models.family import Source
from plait.recipe import Recipe, plain_recipe
from plait.runtime import launchers
from plait.runtime.checkpoints.manifest import Progress, Run, read_manifest
from plait.runtime.checkpoints.marks import mark_data
from plait.runtime.checkpoints.reading import Checkpoint
from plait.runtime.checkpoints.resuming import check_same_run, is_finished, newest_whole
from plait.runtime.checkpoints.saver import Saver
from plait.runtime.events import Finished, Listener, Started, Stopped, Warned
from plait.runtime.export import write_model
from plait.runtime.loading import load
from plait.runtime.output import Output
from plait.runtime.planning import Planning
from plait.runtime.setting_up import set_up
from plait.runtime.stopping import Stop, deferring_signals
from plait.runtime.trainer import Trainer
from plait.runtime.trial import try_sources
from plait.runtime.workers import Workers
from plait.runtime.world import World

# For the processes of a run that was killed a moment ago to end.
_LOCK_PATIENCE_S = 3.0
# For a network file system to show a new file to the other nodes.
_SHARING_PATIENCE_S = 90.0
_NO_ROOM = "The host has too little memory for a copy of the state, so training waits for each checkpoint."


def train_rank(recipe: Recipe, listener: Listener, *, restart: bool, rendezvous: Path | None = None) -> None:
    """Only rank 0 keeps the logs and tells the listener."""
    with set_up(recipe, listener, rendezvous) as (recipe, source, workers, world):
        try:
            stop = _Life(recipe, source, workers, world, listener).run(restart)
        except BrokenProcessPool as error:
            raise RankError(
                f"a data worker of rank {world.rank} died. If memory ran out, lower data.workers."
            ) from error
    if stop is not None:
        stop.leave()


class _Life:
    def __init__(
        self, recipe: Recipe, source: Source, workers: Workers, world: World, listener: Listener
    ) -> None:
        self.recipe, self.source, self.workers, self.world = recipe, source, workers, world
        self.tell: Listener = listener if world.rank == 0 else lambda _: None
        self.output = Output(recipe.output)
        self.batches = workers.reader.batches(
            recipe.train.global_batch, recipe.train.seed, shuffle=recipe.data.shuffle
        )
        self.steps = recipe.train.total_steps(self.batches.steps_per_epoch)
        self.attempts = {pair for each in world.gather(launchers.attempts()) for pair in each.items()}

    def run(self, restart: bool) -> Stop | None:
        """Gives what stopped it short of the end."""
        output, world = self.output, self.world
        with self._holding_output():
            # A launcher that starts the command again passes --restart again.
            restart = restart and not world.from_first(lambda: output.was_started_by(self.attempts))
            if not restart and world.from_first(lambda: is_finished(self.recipe, output)):
                self.tell(Finished(output.folder))
                return None
            checkpoint = None if restart else newest_whole(output.checkpoints, world, self._warn)
            stop = self._train(checkpoint)
            if stop is None:
                world.watchdog.doing("exports the model", patient=True)
                world.from_first(self._export)
            return stop

    @contextmanager
    def _holding_output(self) -> Iterator[None]:
        output, world, timeout = self.output, self.world, self.recipe.parallel.timeout_s
        with ExitStack() as stack:

            def take() -> str:
                output.check_usable(self.recipe.model.origins)
                # A file server needs time to give up on a node that was lost with the lock.
                patience = timeout if output.was_started_by(self.attempts) else _LOCK_PATIENCE_S
                stack.enter_context(output.held(patience, token := uuid4().hex))
                return token

            token, deadline = world.from_first(take), time.monotonic() + min(timeout, _SHARING_PATIENCE_S)
            with world.together():
                while not output.is_held_with(token):
                    if time.monotonic() > deadline:
                        raise PlaitError(
                            f"output: rank {world.rank} does not see what rank 0 wrote to {output.folder}; "
                            "choose a folder on a file system that all nodes share"
                        )
                    time.sleep(0.2)
            yield

    def _train(self, checkpoint: Checkpoint | None) -> Stop | None:
        recipe, world, workers, output = self.recipe, self.world, self.workers, self.output
        world.watchdog.doing("waits for its data")
        if checkpoint:
            world.from_first(lambda: check_same_run(checkpoint, recipe, workers, self.batches))
        try_sources(workers, world, recipe.data.max_rejected)
        earlier = checkpoint.manifest.run if checkpoint else None
        planning = Planning(recipe, self.source, world, self.tell, earlier)
        shapes = planning.sample_shapes(workers)
        data = earlier.data if earlier else world.from_first(lambda: mark_data(workers, self.batches))
        world.watchdog.doing("plans", patient=True)
        recipe, plan = planning.plan(shapes, self.batches.rows)
        world.watchdog.doing("loads the model", patient=True)
        loaded = load(recipe, self.source, plan, world, checkpoint)

        progress = checkpoint.manifest.progress if checkpoint else Progress()
        run = Run(plain_recipe(recipe), self.steps, data, loaded.base, planning.devices)
        saver = Saver(loaded.executor.optimizer, loaded.shapes, run, recipe.checkpoint, output, world)
        every = recipe.checkpoint.every
        if recipe.checkpoint.background and every and every < self.steps and not saver.make_room():
            self._warn(_NO_ROOM)
        resumed = progress.step if checkpoint else None
        reported = world.from_first(lambda: output.begin(recipe, resumed, self.attempts))
        trainer = Trainer(recipe, loaded.executor, saver, self.tell, reported)
        with deferring_signals() as stop:
            self.tell(Started(recipe, self.batches.rows, self.steps, loaded.trainable_parameters, resumed))
            progress = trainer.train(workers, self.batches, progress, stop)
        if progress.step < self.steps:
            self.tell(Stopped(progress.step))
            return stop
        return None

    def _export(self) -> None:
        output, folder = self.output, self.output.checkpoints.of(self.steps)
        with output.writing("the model"):
            checkpoint = Checkpoint(folder, read_manifest(folder))
            write_model(
                checkpoint, self.source, self.recipe.train.seed, output.scratch / "model", output.model
            )
            output.forget_replaced_run()

    def _warn(self, text: str) -> None:
        self.tell(Warned(text))
