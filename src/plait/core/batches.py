"""Which rows make up each step."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from plait.core.mix import Mix
from plait.core.shapes import Ints

# The blocks whose rows are shuffled together, and which a reader therefore has to keep at hand.
WINDOW = 8


@dataclass(frozen=True)
class Batches:
    """A step's rows depend on the seed and the step alone, so resuming needs no other state."""

    rows: int
    size: int
    seed: int
    shuffle: bool
    mix: Mix | None = None
    """Without one, an epoch holds every row once. With one, it holds as many rows."""
    blocks: Sequence[range] = ()
    """The runs of rows that can only be read together. They tile a source, or it has none."""

    def __post_init__(self) -> None:
        if self.rows < 1 or self.size < 1:
            raise ValueError(f"cannot make batches of {self.size} from {self.rows} rows")

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.rows // self.size)

    def indices(self, step: int) -> list[int]:
        """The rows of a step, counted from 0. An epoch's last batch may be short."""
        epoch, batch = divmod(step, self.steps_per_epoch)
        start = epoch * self.rows + batch * self.size
        stop = min(start + self.size, (epoch + 1) * self.rows)
        if not self.mix:
            return self._orders[0].take(start, stop)
        counts = zip(self._orders, self.mix.counts(start), self.mix.counts(stop), strict=True)
        drawn = [order.take(first, last) for order, first, last in counts]
        # At random, or dealing samples in turn could give a rank only one source's.
        return _interleaved(drawn, _random(self.seed, step, 0, 1) if self.shuffle else None)

    def typical(self, most: int) -> list[int]:
        """Rows from all through the data, which may be sorted by kind, in the sources' proportions."""
        count = min(most, self.rows)
        shares = zip(self._orders, self.mix.counts(count) if self.mix else [count], strict=True)
        return _interleaved([order.spread(share) for order, share in shares])

    @cached_property
    def _orders(self) -> list["_Order"]:
        seed = self.seed if self.shuffle else None
        if not self.mix:
            return [_Order(range(self.rows), self.blocks, seed)]
        return [
            _Order(rows, self.blocks, seed, number) for number, rows in enumerate(self.mix.sources, start=1)
        ]


def spread_rows(rows: range, blocks: Sequence[range], most: int) -> list[int]:
    """Different rows from all through one source, in order."""
    return sorted(set(_Order(rows, blocks, None).spread(min(most, len(rows)))))


class _Order:
    """Some rows without end: all of them, and then all again, shuffled anew if there is a seed."""

    def __init__(self, rows: range, blocks: Sequence[range], seed: int | None, *key: int) -> None:
        self.rows, self._seed, self._key = rows, seed, key
        own = [block for block in blocks if block and block.start in rows]
        self._blocks = own if len(own) > WINDOW and sum(map(len, own)) == len(rows) else [rows]
        self._latest: tuple[int, Ints] | None = None

    def take(self, start: int, stop: int) -> list[int]:
        taken: list[int] = []
        while start < stop:
            lap, first = divmod(start, len(self.rows))
            last = min(first + stop - start, len(self.rows))
            if self._seed is None:
                taken += self.rows[first:last]
            else:
                taken += self._shuffled(self._seed, lap)[first:last].tolist()
            start += last - first
        return taken

    def spread(self, count: int) -> list[int]:
        """Evenly over the rows, or over those of one window's worth of blocks."""
        chosen = [self._blocks[at] for at in _evenly(len(self._blocks), min(WINDOW, len(self._blocks)))]
        return _joined(chosen)[_evenly(sum(map(len, chosen)), count)].tolist()

    def _shuffled(self, seed: int, lap: int) -> Ints:
        """The blocks, and then the rows within each window of them."""
        if not self._latest or self._latest[0] != lap:
            random = _random(seed, lap, *self._key)
            blocks = [self._blocks[at] for at in random.permutation(len(self._blocks))]
            windows = [_joined(blocks[start : start + WINDOW]) for start in range(0, len(blocks), WINDOW)]
            for window in windows:
                random.shuffle(window)
            self._latest = lap, np.concatenate(windows)
        return self._latest[1]


def _evenly(length: int, count: int) -> Ints:
    return np.linspace(0, length - 1, count).round().astype(np.int64)


def _joined(runs: Sequence[range]) -> Ints:
    return np.concatenate([np.arange(run.start, run.stop, dtype=np.int64) for run in runs])


def _interleaved(drawn: Sequence[Sequence[int]], random: np.random.RandomState | None = None) -> list[int]:
    """Evenly, or at random. Each source's rows keep their order."""
    sources = np.repeat(np.arange(len(drawn)), [len(rows) for rows in drawn])
    places = np.concatenate([(np.arange(len(rows)) + 0.5) / max(1, len(rows)) for rows in drawn])
    turns = random.permutation(sources) if random else sources[np.argsort(places, kind="stable")]
    queues = list(map(iter, drawn))
    return [next(queues[source]) for source in turns.tolist()]


def _random(seed: int, *key: int) -> np.random.RandomState:
    # Unlike Generator, RandomState shuffles alike in every NumPy version, so a resumed run keeps its order.
    return np.random.RandomState(np.random.PCG64([seed % 2**64, *key]))
