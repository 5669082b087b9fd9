"""The order in which one source's rows are drawn. Only the window in use is ever held."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate

import numpy as np

from plait.core.arithmetic import ceil_div
from plait.core.shapes import Ints

# The blocks whose rows are shuffled together, and which a reader therefore has to keep at hand.
WINDOW = 8


@dataclass(frozen=True)
class Blocks:
    """Runs of rows that are cheap to read together and expensive to jump between. They tile a source."""

    runs: Sequence[range] = ()
    streamed: bool = False
    """Whether it is expensive to jump within a run, too."""

    @property
    def need_windows(self) -> bool:
        return len(self.runs) > WINDOW

    def spread(self, rows: range, count: int) -> list[int]:
        """Picks rows evenly over the source, or the first rows of a window's worth of its runs."""
        if not self.need_windows:
            return (rows.start + _evenly(len(rows), count)).tolist()
        each = ceil_div(count, WINDOW)
        return [row for at in _evenly(len(self.runs), WINDOW) for row in self.runs[at][:each]]


class RowOrder:
    """An endless stream of a source's rows, epoch after epoch, reshuffled each time if there is a seed."""

    def __init__(self, rows: range, blocks: Blocks, seed: int | None, number: int = 0) -> None:
        self.rows, self._blocks, self._seed, self._number = rows, blocks, seed, number
        self._windows = lru_cache(2)(self._make_windows)
        self._shuffled = lru_cache(2 if blocks.need_windows else 1)(self._shuffle)

    def take(self, start: int, stop: int) -> list[int]:
        return [
            row
            for epoch, window, part in self._parts(start, stop)
            for row in self._shuffled(epoch, window)[part].tolist()
        ]

    def typical(self, count: int) -> list[int]:
        """Picks typical rows. If blocks are shuffled, they are from the window that training reads first."""
        if self._blocks.need_windows and self._seed is not None:
            return np.resize(self._shuffled(0, 0), count).tolist()
        return self._blocks.spread(self.rows, count)

    def runs_ahead(self, start: int, stop: int, end: int) -> list[range]:
        """The blocks drawn from between these places, and for half a window more unless the run ends."""
        if not self._blocks.need_windows:
            return []
        reach = min(stop + len(self.rows) * WINDOW // (2 * len(self._blocks.runs)), end)
        return [
            run for epoch, window, _ in self._parts(start, reach) for run in self._windows(epoch)[0][window]
        ]

    def _parts(self, start: int, stop: int) -> Iterator[tuple[int, int, slice]]:
        """Each window's epoch and number, and what of it lies between these places."""
        while start < stop:
            epoch, place = divmod(start, len(self.rows))
            starts = self._windows(epoch)[1]
            window = bisect_right(starts, place) - 1
            count, first = min(stop - start, starts[window + 1] - place), place - starts[window]
            yield epoch, window, slice(first, first + count)
            start += count

    def _make_windows(self, epoch: int) -> tuple[list[Sequence[range]], list[int]]:
        """Each window's runs, and the place in the epoch at which it starts."""
        runs = self._blocks.runs if self._blocks.need_windows else [self.rows]
        if self._seed is not None:
            runs = [runs[at] for at in seeded(self._seed, epoch, self._number).permutation(len(runs))]
        windows = [runs[start : start + WINDOW] for start in range(0, len(runs), WINDOW)]
        return windows, [0, *accumulate(sum(map(len, window)) for window in windows)]

    def _shuffle(self, epoch: int, window: int) -> Ints:
        runs = [np.arange(run.start, run.stop, dtype=np.int64) for run in self._windows(epoch)[0][window]]
        if self._seed is None:
            return np.concatenate(runs)
        key = (self._number, 2, window) if self._blocks.need_windows else (self._number,)
        random = seeded(self._seed, epoch, *key)
        if self._blocks.need_windows and self._blocks.streamed:
            # Each is read round from a random row, so that no two epochs give a row the same neighbours.
            return interleaved([np.roll(run, random.randint(len(run))) for run in runs], random)
        return random.permutation(np.concatenate(runs))


def interleaved(drawn: Sequence[Sequence[int] | Ints], random: np.random.RandomState | None = None) -> Ints:
    """Merges the lists, evenly or at random. Each list's rows keep their order."""
    owners = np.repeat(np.arange(len(drawn)), [len(rows) for rows in drawn])
    places = np.concatenate([(np.arange(len(rows)) + 0.5) / max(1, len(rows)) for rows in drawn])
    turns = random.permutation(owners) if random else owners[np.argsort(places, kind="stable")]
    merged = np.empty(len(turns), np.int64)
    merged[np.argsort(turns, kind="stable")] = np.concatenate(drawn)
    return merged


def seeded(seed: int, *key: int) -> np.random.RandomState:
    # Unlike Generator, RandomState shuffles alike in every NumPy version, so a resumed run keeps its order.
    return np.random.RandomState(np.random.PCG64([seed % 2**64, *key]))


def _evenly(length: int, count: int) -> Ints:
    return np.linspace(0, length - 1, count).round().astype(np.int64)
