"""Chooses the solvers for a cost model, and stops them at a lower bound."""

import numpy as np

from plait.core.arithmetic import ceil_div
from plait.core.shapes import Ints
from plait.cost.rank_load import PhaseCost
from plait.schedule.assign.solvers.greedy import greedy
from plait.schedule.assign.solvers.runs import runs
from plait.schedule.assign.solvers.search import improve

# The search stops within one part in this many of the bound: no cost model is more accurate than that.
CLOSE_ENOUGH = 1000


def balance(cost: PhaseCost, start: Ints, ranks: int, *, local_search: bool = True) -> Ints:
    """Each item's rank. `start`, the placement that needs no exchange, is kept unless it is beaten."""

    def slowest(rank_of: Ints) -> int:
        return int(cost.loads(rank_of, ranks).max())

    bound = lower_bound(cost, ranks)
    if ranks == 1 or slowest(start) <= bound:
        return start
    if not cost.own.any():
        # Optimal, so there is nothing left to search for.
        return min(start, runs(cost, ranks), key=slowest)

    solved = greedy(cost, ranks)
    if cost.padded.any():
        solved = min(solved, runs(cost, ranks), key=slowest)
    if local_search:
        solved = improve(cost, solved, ranks, goal=bound + bound // CLOSE_ENOUGH)
    return min(start, solved, key=slowest)


def lower_bound(cost: PhaseCost, ranks: int) -> int:
    """A load that the slowest rank cannot get below: the largest of the mean and the pigeonhole bounds.

    Some rank holds k + 1 of the k * ranks + 1 largest items, so at least the k + 1 smallest of those.
    Padding is left out.
    """
    descending = np.sort(cost.own + cost.padded)[::-1]
    before = np.concatenate(([0], np.cumsum(descending)))
    last = np.arange(0, len(cost), ranks)
    pigeonhole = before[last + 1] - before[last - last // ranks]
    mean = ceil_div(int(before[-1]), ranks)
    return max(mean, int(pigeonhole.max(initial=0)))
