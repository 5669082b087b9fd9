"""Cut the items, widest first, into consecutive runs: optimal when all cost is padded."""

from typing import NamedTuple

import numpy as np

from plait.core.shapes import Ints
from plait.cost.rank_load import PhaseCost


class _Cut(NamedTuple):
    counts: list[int]
    slowest: int
    next_limit: int
    """The least limit at which some run would take one more item."""


def runs(cost: PhaseCost, ranks: int) -> Ints:
    """Bisect for the least limit on a run's cost that needs at most `ranks` runs. Ranks may stay empty."""
    order = np.lexsort((-cost.own, -cost.padded))
    padded = cost.padded[order].tolist()
    own_before = [0, *np.cumsum(cost.own[order]).tolist()]

    best = [len(cost)]
    low = int((cost.own + cost.padded).max(initial=0))
    high = own_before[-1] + len(cost) * max(padded, default=0)
    # Both ends jump to costs that some run has, which takes far fewer probes than the costs have bits.
    while low < high:
        cut = _cut(own_before, padded, ranks, limit=min((low + high) // 2, 4 * low))
        if sum(cut.counts) == len(cost):
            best, high = cut.counts, cut.slowest
        else:
            low = cut.next_limit

    rank_of = np.empty(len(cost), dtype=np.int64)
    rank_of[order] = np.repeat(np.arange(len(best)), best)
    return rank_of


def _cut(own_before: list[int], padded: list[int], ranks: int, limit: int) -> _Cut:
    """Fill up to `ranks` runs, each as far as `limit` allows. Any single item must fit."""
    items = len(padded)
    counts, fitting, overflowing = [], [], []
    begin, count = 0, 1
    for _ in range(ranks):
        width, base = padded[begin], own_before[begin]
        # Neighbouring runs are about as long, so the last count is a good first guess.
        count = min(count, items - begin)
        while (load := own_before[begin + count] - base + count * width) > limit:
            count -= 1
        while begin + count < items:
            longer = own_before[begin + count + 1] - base + (count + 1) * width
            if longer > limit:
                overflowing.append(longer)
                break
            count, load = count + 1, longer
        counts.append(count)
        fitting.append(load)
        begin += count
        if begin == items:
            break
    return _Cut(counts, max(fitting), min(overflowing, default=limit + 1))
