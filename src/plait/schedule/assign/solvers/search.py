"""Local search: move and swap items between slow ranks and quick ones, under any cost model."""

import numpy as np

from plait.core.shapes import Ints
from plait.cost.rank_load import PhaseCost

# A rank offers only its cheapest and most expensive items, so that an iteration is linear in the ranks.
OFFERED = 16
SPARE_SLOTS = 2
# How many of the quickest ranks the slowest tries to trade with.
PARTNERS = 32
# Up to this many ranks, relieving the slowest one at a time gets there soon enough.
FEW_RANKS = 8
ITERATIONS = 64
# The search ends after pricing this many trades. One with padding takes longer, so it counts as several.
TRADES_PRICED = 4_000_000
PADDED_TRADE = 4


def improve(cost: PhaseCost, rank_of: Ints, ranks: int, goal: int = 0) -> Ints:
    """A placement no slower than `rank_of`. Stops once the slowest rank is down to `goal`."""
    loads = cost.loads(rank_of, ranks)
    if loads.max() <= goal:
        return rank_of
    table = _SlotTable(cost, rank_of, loads)
    for iteration in range(ITERATIONS):
        evened = ranks > FEW_RANKS and _even_out_pairs(table, goal, iteration)
        relieved = _relieve_slowest(table)
        if not (evened or relieved) or loads.max() <= goal or table.trades_priced > TRADES_PRICED:
            break
    return table.placement()


class _SlotTable:
    """Each rank's offered items as a row of slots. A move is a swap with an empty slot."""

    def __init__(self, cost: PhaseCost, rank_of: Ints, loads: Ints) -> None:
        ranks = len(loads)
        self.loads = loads
        self.trades_priced = 0
        self._start = rank_of
        # An empty slot holds an extra item that costs nothing.
        self._empty = len(cost)
        self._own = np.append(cost.own, 0)
        self._padded = np.append(cost.padded, 0)
        self._additive = not cost.padded.any()

        counts = np.bincount(rank_of, minlength=ranks)
        order = np.lexsort((cost.own + cost.padded, rank_of))
        row = rank_of[order]
        position = np.arange(len(cost)) - (np.cumsum(counts) - counts)[row]
        held_back = np.maximum(counts - OFFERED, 0)
        cheap = position < OFFERED // 2
        column = np.where(cheap, position, position - held_back[row])
        offered = cheap | (column >= OFFERED // 2)
        self._slots = np.full((ranks, min(counts.max(), OFFERED) + SPARE_SLOTS), self._empty)
        self._slots[row[offered], column[offered]] = order[offered]

        fixed, fixed_row = order[~offered], row[~offered]
        self._fixed_count = held_back
        self._fixed_own, self._fixed_width = np.zeros((2, ranks), dtype=np.int64)
        np.add.at(self._fixed_own, fixed_row, cost.own[fixed])
        np.maximum.at(self._fixed_width, fixed_row, cost.padded[fixed])

    def best_trades(self, slow: Ints, quick: Ints) -> tuple[Ints, Ints, Ints]:
        """For each pair of ranks, the slots whose swap leaves the slower of the two quickest.

        Returns that rank's load, and the slots and new loads as rows for `slow` and `quick`.
        """
        after_slow = self._loads_after(slow, quick)
        after_quick = self._loads_after(quick, slow).transpose(0, 2, 1)
        peaks = np.maximum(after_slow, after_quick)
        self.trades_priced += peaks.size * (1 if self._additive else PADDED_TRADE)
        given, taken = np.divmod(peaks.reshape(len(slow), -1).argmin(axis=1), peaks.shape[2])
        best = np.arange(len(slow)), given, taken
        return peaks[best], np.array((given, taken)), np.array((after_slow[best], after_quick[best]))

    def trade(self, ranks: Ints, slots: Ints, loads: Ints) -> None:
        """Swap what the two rows name. No rank may appear twice."""
        self._slots[ranks, slots] = self._slots[ranks, slots][::-1]
        self.loads[ranks] = loads

    def placement(self) -> Ints:
        rank_of = np.append(self._start, 0)
        rank_of[self._slots] = np.arange(len(self._slots))[:, None]
        return rank_of[:-1]

    def _loads_after(self, ranks: Ints, partners: Ints) -> Ints:
        """[pair, i, j]: the rank's load once it has traded its slot i for its partner's slot j."""
        mine, theirs = self._slots[ranks], self._slots[partners]
        own = self._own[mine]
        if self._additive:
            return (self.loads[ranks][:, None] - own)[:, :, None] + self._own[theirs][:, None, :]

        filled, padded = mine != self._empty, self._padded[mine]
        second, widest = np.sort(padded, axis=1)[:, -2:, None].transpose(1, 0, 2)
        kept_width = np.maximum(np.where(padded == widest, second, widest), self._fixed_width[ranks, None])
        kept_own = (self._fixed_own[ranks] + own.sum(axis=1))[:, None] - own
        kept_count = (self._fixed_count[ranks] + filled.sum(axis=1))[:, None] - filled
        theirs = theirs[:, None, :]
        count = kept_count[:, :, None] + (theirs != self._empty)
        width = np.maximum(kept_width[:, :, None], self._padded[theirs])
        return kept_own[:, :, None] + self._own[theirs] + count * width


def _relieve_slowest(table: _SlotTable) -> bool:
    """Make the one trade that helps the slowest rank most."""
    order = table.loads.argsort(kind="stable")
    slowest, quick = order[-1], order[:-1][:PARTNERS]
    if not len(quick):
        return False
    peaks, slots, loads = table.best_trades(np.full_like(quick, slowest), quick)
    best = peaks.argmin()
    if peaks[best] >= table.loads[slowest]:
        return False
    table.trade(np.array((slowest, quick[best])), slots[:, best], loads[:, best])
    return True


def _even_out_pairs(table: _SlotTable, goal: int, iteration: int) -> bool:
    """Pair the ranks above the goal with the quickest ones, and make every pair's best trade at once."""
    order = table.loads.argsort(kind="stable")
    half = len(order) // 2
    slow = order[::-1][: min(half, np.count_nonzero(table.loads > goal))]
    # Partners rotate, since a pair with no trade left would otherwise meet again every time.
    quick = np.roll(order[:half], -iteration * (len(slow) // 3 + 1))[: len(slow)]
    peaks, slots, loads = table.best_trades(slow, quick)
    helps = peaks < table.loads[slow]
    table.trade(np.array((slow, quick))[:, helps], slots[:, helps], loads[:, helps])
    return bool(helps.any())
