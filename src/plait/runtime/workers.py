"""Processes that measure, compile and decode, so that none of it takes the training process's GIL."""

import copy
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from functools import partial
from typing import Concatenate, ParamSpec, TypeVar

import torch

from plait.data.samples import SampleReader

P = ParamSpec("P")
T = TypeVar("T")

_readers: Sequence[SampleReader]  # Set once in each worker, so that tasks need not carry it.


class Workers:
    """With a count of 0, tasks run in the caller's thread."""

    def __init__(self, readers: Sequence[SampleReader], count: int) -> None:
        """The first reader has the rows to train on, and any second those to validate on."""
        self._readers, self._chosen = readers, 0
        self.pool = None
        if count:
            # A fork shares the imported libraries, which a fresh process needs seconds and 400 MB for.
            context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
            self.pool = ProcessPoolExecutor(count, context, _start_worker, (self._readers,))
            # The first task starts them: now, before this process has a model, devices or sockets.
            self.pool.submit(os.getpid).result()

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

    def submit(
        self, task: Callable[Concatenate[SampleReader, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> Future[T]:
        if self.pool is not None:
            return self.pool.submit(partial(_run, self._chosen, task, *args, **kwargs))
        done: Future[T] = Future()
        done.set_result(task(self.reader, *args, **kwargs))
        return done

    def close(self) -> None:
        if self.pool is not None:
            self.pool.shutdown(cancel_futures=True)


def _start_worker(readers: Sequence[SampleReader]) -> None:
    global _readers
    _readers = readers
    torch.set_num_threads(1)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    if hasattr(os, "nice"):
        # Where cores are short, decoding then fills the ranks' waits instead of delaying their work.
        os.nice(10)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _run(
    chosen: int, task: Callable[Concatenate[SampleReader, P], T], *args: P.args, **kwargs: P.kwargs
) -> T:
    return task(_readers[chosen], *args, **kwargs)
