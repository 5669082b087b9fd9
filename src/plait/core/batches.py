"""Which rows make up each step."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from plait.core.shapes import Ints


@dataclass(frozen=True)
class Batches:
    """A step's rows depend on the seed and the step alone, so resuming needs no other state."""

    rows: int
    size: int
    seed: int
    shuffle: bool

    def __post_init__(self) -> None:
        if self.rows < 1 or self.size < 1:
            raise ValueError(f"cannot make batches of {self.size} from {self.rows} rows")

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.rows // self.size)

    def indices(self, step: int) -> list[int]:
        """The rows of a step, counted from 0. An epoch's last batch may be short."""
        epoch, batch = divmod(step, self.steps_per_epoch)
        start = batch * self.size
        stop = min(start + self.size, self.rows)
        if not self.shuffle:
            return list(range(start, stop))
        return _permutation(self.rows, self.seed, epoch)[start:stop].tolist()


# Two, since prefetching reaches into the next epoch while this one is still in use.
@lru_cache(maxsize=2)
def _permutation(rows: int, seed: int, epoch: int) -> Ints:
    # Unlike Generator, RandomState shuffles alike in every NumPy version, so a resumed run keeps its order.
    return np.random.RandomState(np.random.PCG64([seed % 2**64, epoch])).permutation(rows)
