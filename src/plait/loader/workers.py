"""Processes that measure, compile and decode, so that none of it takes the training process's GIL."""

import copy
import ctypes
import gc
import multiprocessing.connection
import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, TypeVar

import torch

from plait.core.errors import PlaitError
from plait.core.garbage_collection import without_gc
from plait.data.samples import SampleReader
from plait.loader.shared_memory import Handover, Parcel

if TYPE_CHECKING:
    from plait.loader.dask.client import Producers

P = ParamSpec("P")
T = TypeVar("T")
Task = Callable[Concatenate[SampleReader, P], T]

_CLOSING_SECONDS = 2.0
_SET_PARENT_DEATH_SIGNAL = 1
_readers: Sequence[SampleReader]  # Set once in each worker, so that tasks need not carry it.
_handover: Handover | None


class Workers:
    """A rank's data workers. With a count of 0, tasks run in the caller's thread."""

    def __init__(self, readers: Sequence[SampleReader], count: int) -> None:
        """The first reader has the rows to train on, and any second those to validate on."""
        self._readers, self._chosen = readers, 0
        self._count, self.pool = count, None
        self._producers: Producers | None = None
        self._handover = (
            Handover() if count and hasattr(os, "memfd_create") and sys.platform == "linux" else None
        )
        if count:
            # A fork shares the imported libraries, which a fresh process needs seconds and 400 MB for.
            context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
            others = set(multiprocessing.active_children())
            self.pool = ProcessPoolExecutor(count, context, _start_worker, (self._readers, self._handover))
            # The first task starts them: now, before this process has a model, devices or sockets.
            with without_gc():
                self.pool.submit(os.getpid).result()
            self._processes = set(multiprocessing.active_children()) - others
            threading.Thread(target=self._kill_with_first, daemon=True).start()

    @property
    def readers_at_work(self) -> int:
        return max(1, self._count if self._producers is None else len(self._producers))

    @property
    def reader(self) -> SampleReader:
        return self._readers[self._chosen]

    @property
    def validating(self) -> "Workers | None":
        """The same processes, with tasks that read the validation rows."""
        if len(self._readers) == 1:
            return None
        other = copy.copy(self)
        other._chosen = 1
        return other

    def move_to_cluster(self, address: str, run: str, rank: int = 0, ranks: int = 1) -> None:
        """Rows are then read there. All ranks give the same `run`, which no other run on it has."""
        try:
            from plait.loader.dask.client import Producers
        except ImportError as error:
            raise PlaitError(
                f"data.scheduler needs Dask ({error}). Run `pip install 'plait[dask]'`."
            ) from None
        self._producers = Producers(address, run, rank, ranks, self._readers)

    def submit(self, task: Task[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Runs a task in a worker on this machine."""
        call = _Call(self._chosen, task, args, kwargs)
        done: Future[T] = Future()
        if self.pool is None:
            try:
                done.set_result(call(self._readers))
            except PlaitError as error:
                # As from a worker, it is raised where the ranks can tell each other of it.
                done.set_exception(error)
        else:
            self.pool.submit(_run, call).add_done_callback(partial(self._deliver, done))
        return done

    def _deliver(self, done: Future[Any], sent: Future[Any]) -> None:
        """At once, so that no file stays open until its result is asked for."""
        try:
            done.set_result(self._handover.unpack(sent.result()) if self._handover else sent.result())
        except Exception as error:
            done.set_exception(error)

    def read(self, row: int, task: Task[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Wherever this row is best read."""
        if self._producers is None:
            return self.submit(task, *args, **kwargs)
        shard = self.reader.dataset.object_of(row)
        return self._producers.submit(_Call(self._chosen, task, args, kwargs), shard)

    def close(self) -> None:
        if self._producers is not None:
            self._producers.close()
        if self.pool is not None:
            # A worker that is frozen would be waited for without end.
            closing = threading.Thread(
                target=self.pool.shutdown, kwargs={"cancel_futures": True}, daemon=True
            )
            closing.start()
            closing.join(_CLOSING_SECONDS)
            self._kill()
        if self._handover:
            self._handover.close()

    def _kill_with_first(self) -> None:
        """A pool that has lost a worker sends the others SIGTERM, which they ignore, and waits for them."""
        multiprocessing.connection.wait([worker.sentinel for worker in self._processes])
        self._kill()

    def _kill(self) -> None:
        for worker in self._processes:
            worker.kill()


@dataclass(frozen=True)
class _Call(Generic[T]):
    reader: int
    task: Callable[..., T]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self, readers: Sequence[SampleReader]) -> T:
        return self.task(readers[self.reader], *self.args, **self.kwargs)


def _start_worker(readers: Sequence[SampleReader], handover: Handover | None) -> None:
    global _readers, _handover
    _readers, _handover = readers, handover
    # What a fork inherits is its parent's to finalise: sockets, and groups whose threads are not here.
    gc.freeze()
    gc.enable()
    torch.set_num_threads(1)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    if hasattr(os, "nice"):
        # Where cores are short, decoding then fills the ranks' waits instead of delaying their work.
        os.nice(10)
    # These reach a whole job at once, and the rank needs its workers until it has saved.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    if sys.platform == "linux":
        # That thread cannot run in a worker that is frozen.
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _run(call: _Call[T]) -> T | Parcel:
    return _handover.pack(call(_readers)) if _handover else call(_readers)
