"""Keeps some steps prepared ahead of the one that runs."""

import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Self

from plait.distributed.watchdog import Watchdog
from plait.loader.data_loader import DataLoader, PreparedStep


class Prefetcher:
    """Yields the loaders' steps. One thread prepares all, so that the ranks' exchanges keep one order."""

    def __init__(self, order: Iterable[tuple[DataLoader, int]], lookahead: int, watchdog: Watchdog) -> None:
        self._watchdog, self._thread = watchdog, None
        self._ready: queue.SimpleQueue[PreparedStep | Exception] = queue.SimpleQueue()
        self._permits: queue.SimpleQueue[bool] = queue.SimpleQueue()
        begun = (loader.begin(step) for loader, step in order)
        self._steps = _measuring_early(begun) if lookahead else (finish() for finish in begun)
        if lookahead:
            for _ in range(lookahead):
                self._permits.put(True)
            self._thread = threading.Thread(target=self._fill, name="plait-loader", daemon=True)
            self._thread.start()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> PreparedStep:
        self._watchdog.doing("waits for its data")
        if not self._thread:
            return next(self._steps)
        if isinstance(step := self._ready.get(), Exception):
            raise step
        self._permits.put(True)
        return step

    def close(self) -> None:
        """Each rank finishes the same steps that it has leave for, so none is left inside an exchange."""
        if self._thread:
            self._watchdog.doing("waits for its data")
            self._permits.put(False)
            self._thread.join()

    def _fill(self) -> None:
        try:
            while self._permits.get():
                self._ready.put(next(self._steps))
        except Exception as error:
            self._ready.put(error)


def _measuring_early(begun: Iterator[Callable[[], PreparedStep]]) -> Iterator[PreparedStep]:
    upcoming = next(begun, None)
    while current := upcoming:
        upcoming = next(begun, None)
        yield current()
