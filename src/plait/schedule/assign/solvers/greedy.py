"""Largest item first, each to the rank that it leaves cheapest.

Without padding this is longest-processing-time-first (LPT), which is within 4/3 of optimal.
"""

import numpy as np

from plait.core.shapes import Ints
from plait.cost.rank_load import PhaseCost
from plait.schedule.assign.solvers.lpt import lpt

# `_assign_many` sorts all ranks. The heap is quicker if that serves fewer than so many, or one in so many.
LEAST_SERVED, LEAST_SHARE = 64, 16


def greedy(cost: PhaseCost, ranks: int) -> Ints:
    order = np.lexsort((-cost.own, -cost.padded))
    rank_of = np.empty(len(cost), dtype=np.int64)
    openers, rest = order[:ranks], order[ranks:]
    rank_of[openers] = np.arange(len(openers))

    # A rank's first item is its widest, so every later one adds that width to its own cost. A rank's
    # price is its load plus that width: what it would cost with one more item, less the item's own.
    width = cost.padded[openers]
    price = cost.own[openers] + 2 * width
    own = cost.own[rest]
    done, worthwhile = 0, max(LEAST_SERVED, ranks // LEAST_SHARE)
    while done < len(rest):
        chosen = _assign_many(own[done:], price, width)
        if len(chosen) < worthwhile:
            following = own[done + len(chosen) :][: ranks if ranks > LEAST_SERVED else None]
            prices = price.tolist()
            chosen = np.array([*chosen, *lpt(following.tolist(), prices, padding=width.tolist())])
            price[:] = prices
        rank_of[rest[done : done + len(chosen)]] = chosen
        done += len(chosen)
    return rank_of


def _assign_many(own: Ints, price: Ints, width: Ints) -> Ints:
    """The heap's next choices, for as long as it would choose no rank twice. Updates `price`."""
    cheapest = price.argsort(kind="stable")[: len(own)]
    raised = price[cheapest] + own[: len(cheapest)] + width[cheapest]
    count = 1 + np.count_nonzero(np.minimum.accumulate(raised[:-1]) > price[cheapest[1:]])
    price[cheapest[:count]] = raised[:count]
    return cheapest[:count]
