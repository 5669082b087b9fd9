"""Which rows make up each step."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from plait.core.arithmetic import ceil_div
from plait.core.sampler.mix import Mix
from plait.core.sampler.row_order import Blocks, RowOrder, interleaved, seeded


@dataclass(frozen=True)
class Batches:
    """A step's rows depend on the seed and the step alone, so resuming needs no other state."""

    rows: int
    size: int
    seed: int
    shuffle: bool
    mix: Mix | None = None
    """The sources' proportions. Without a mix an epoch holds every row once; with one, as many rows."""
    blocks: Sequence[Blocks] = ()
    """The blocks of each of the mix's sources or, without a mix, of all the rows."""

    def __post_init__(self) -> None:
        if self.rows < 1 or self.size < 1:
            raise ValueError(f"cannot make batches of {self.size} from {self.rows} rows")

    @property
    def steps_per_epoch(self) -> int:
        return ceil_div(self.rows, self.size)

    def indices(self, step: int) -> list[int]:
        """The rows of a step, counted from 0. An epoch's last batch may be short."""
        spans = zip(self._orders, self._drawn_before(step), self._drawn_before(step + 1), strict=True)
        drawn = [order.take(first, last) for order, first, last in spans]
        # At random, or round-robin could give a rank the samples of only one source.
        return interleaved(drawn, seeded(self.seed, step, 0, 1) if self.shuffle else None).tolist()

    def blocks_ahead(self, step: int, steps: int) -> list[range]:
        """The blocks that a run of `steps` needs at this step, or soon after."""
        spans = zip(self._orders, *map(self._drawn_before, (step, step + 1, steps)), strict=True)
        return [run for order, first, last, end in spans for run in order.runs_ahead(first, last, end)]

    def typical(self, most: int) -> list[int]:
        """Rows from all through the data, which may be sorted by kind, in the sources' proportions."""
        shares = zip(self._orders, self._shares(min(most, self.rows)), strict=True)
        return interleaved([order.typical(share) for order, share in shares]).tolist()

    def _drawn_before(self, step: int) -> Sequence[int]:
        epoch, batch = divmod(step, self.steps_per_epoch)
        return self._shares(epoch * self.rows + batch * self.size)

    def _shares(self, count: int) -> Sequence[int]:
        return self.mix.counts(count) if self.mix else [count]

    @cached_property
    def _orders(self) -> list[RowOrder]:
        sources = self.mix.sources if self.mix else [range(self.rows)]
        each = zip(sources, self.blocks or [Blocks()] * len(sources), strict=True)
        return [
            RowOrder(rows, blocks, self.seed if self.shuffle else None, number)
            for number, (rows, blocks) in enumerate(each, start=bool(self.mix))
        ]
