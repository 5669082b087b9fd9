"""Asynchronous checkpointing: copies the state between two steps, and writes it while the next ones run."""

import shutil
import threading
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace

import torch
import torch.distributed as dist

from plait.checkpoint.chunks import Chunk, chunks_of
from plait.checkpoint.manifest import FORMAT, MANIFEST, FileChecksum, Manifest, Progress, Run
from plait.checkpoint.writing import Shapes, write_chunks, write_file
from plait.devices import describe
from plait.distributed import hardware
from plait.distributed.world import World, gather_over
from plait.parallel.optimizer import ShardedOptimizer
from plait.recipe import CheckpointSettings
from plait.training.output.folder import Output

# The share of the host's free memory that the copies may take. Activations and data need the rest.
_MOST_FOR_COPIES = 0.5


class Saver:
    """Saves checkpoints. Every rank must make the same calls."""

    def __init__(
        self,
        optimizer: ShardedOptimizer,
        shapes: Shapes,
        run: Run,
        settings: CheckpointSettings,
        output: Output,
        world: World,
    ) -> None:
        self.optimizer, self.shapes, self.run, self.settings = optimizer, shapes, run, settings
        self.output, self.world = output, world
        self.live = list(chunks_of(optimizer, copies=False))
        self.copies: list[Chunk] | None = None
        self.writing: Future[None] | None = None
        # It needs a group of its own, since the data loader's thread and the executor communicate meanwhile.
        self.group = world.new_host_group()

    def make_room(self) -> bool:
        """Allocates the host copies up front, so no save waits for fresh pages. False if memory is short."""
        world, sizes = self.world, [chunk.values.numel() for chunk in self.live]
        pinned, size = describe(world.device).is_gpu, torch.float32.itemsize * sum(sizes)
        # PyTorch rounds pinned memory up to a power of two.
        needs = zip(world.gather(1 << size.bit_length() if pinned else size), world.node_of_rank, strict=True)
        on_node, buffer = sum(need for need, node in needs if node == world.node), None
        if all(world.gather(on_node <= _MOST_FOR_COPIES * hardware.free_host_memory())):
            with suppress(RuntimeError):
                buffer = torch.zeros(sum(sizes), pin_memory=pinned)
        if not all(world.gather(buffer is not None)) or buffer is None:
            return False
        self.copies = [
            replace(chunk, values=run.view(chunk.values.shape))
            for chunk, run in zip(self.live, buffer.split(sizes), strict=True)
        ]
        return True

    def save(self, progress: Progress, *, wait: bool) -> None:
        self.wait()
        updates = self.optimizer.updates()
        if wait or self.copies is None:
            self.world.watchdog.doing(f"writes the checkpoint of step {progress.step}")
            self._write(self.live, progress, updates)
            return
        for copy, chunk in zip(self.copies, self.live, strict=True):
            copy.values.copy_(chunk.values, non_blocking=True)
        describe(self.world.device).synchronize()
        self.writing = Future()
        # A daemon, so that a failed run does not wait for peers that are gone.
        threading.Thread(
            target=self._write_behind, args=(self.writing, progress, updates), name="plait-saver", daemon=True
        ).start()

    def check(self) -> None:
        """Raises the failure of a save that has ended."""
        if self.writing and self.writing.done():
            self.wait()

    def wait(self) -> None:
        if writing := self.writing:
            self.writing = None
            self.world.watchdog.doing("waits for its last checkpoint to be written")
            writing.result()

    def _write_behind(self, done: Future[None], progress: Progress, updates: dict[str, int]) -> None:
        try:
            self._write(self.copies or [], progress, updates)
        except BaseException as error:
            done.set_exception(error)
        else:
            done.set_result(None)

    def _write(self, chunks: list[Chunk], progress: Progress, updates: dict[str, int]) -> None:
        folders = self.output.checkpoints
        partial = folders.partial(progress.step)
        updates = {part: count for each in gather_over(updates, self.group) for part, count in each.items()}

        def finish(files: dict[str, FileChecksum]) -> None:
            write_file(partial / MANIFEST, [Manifest(FORMAT, progress, updates, self.run, files).encode()])
            self.output.sync_logs()
            folders.publish(progress.step, self.settings.keep)

        with self.output.writing(f"the checkpoint of step {progress.step}"):
            try:
                write_chunks(chunks, self.shapes, partial, self.group, finish, self.world.watchdog.moved)
            except OSError:
                # Before any rank reports it, or the run would end with the disk still full.
                if self.world.rank == 0:
                    shutil.rmtree(partial, ignore_errors=True)
                dist.barrier(self.group)
                raise
