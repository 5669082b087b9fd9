"""A load that the slowest rank cannot get below."""

import numpy as np

from plait.core.arithmetic import ceil_div
from plait.cost.rank_load import PhaseCost


def lower_bound(cost: PhaseCost, ranks: int) -> int:
    """The largest of the mean load and the pigeonhole bounds, with padding left out.

    Some rank holds k + 1 of the k * ranks + 1 largest items, so at least the k + 1 smallest of those.
    """
    descending = np.sort(cost.own + cost.padded)[::-1]
    before = np.concatenate(([0], np.cumsum(descending)))
    last = np.arange(0, len(cost), ranks)
    pigeonhole = before[last + 1] - before[last - last // ranks]
    mean = ceil_div(int(before[-1]), ranks)
    return max(mean, int(pigeonhole.max(initial=0)))
