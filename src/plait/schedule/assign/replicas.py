"""Which backbone replica gets which samples under `auto`.

An item that takes far longer than a bubble holds up its whole replica, since one rank computes it while the
others need that rank. Several such items in one replica run side by side, and hold it up only once.
"""

import numpy as np

from plait.core.parts import BACKBONE
from plait.core.shapes import Ints
from plait.schedule.assign.prices import Prices, Seconds, balance_seconds

# The share of a replica's mean encoder work that its other ranks can do meanwhile.
_OVERLAPPED = 0.5


def longest_items(prices: Prices) -> Seconds:
    """For each sample, how long its longest item keeps a device busy."""
    longest = np.zeros(len(prices.batch))
    for name in prices.batch.encoders:
        each = prices.both(name) / len(prices.plan.phases[name].stages)
        np.maximum.at(longest, prices.batch.items[name].sample, each)
    return longest


def share_samples(prices: Prices) -> Ints:
    """Each sample's replica. A sample with a long item joins another, whose stall it fits into."""
    batch, plan = prices.batch, prices.plan
    ranks, whole = plan.ranks // plan.backbone.dp, prices.of_samples()
    for name in batch.encoders:
        phase = plan.phases[name]
        room = phase.held_tokens * phase.dp // plan.backbone.dp
        whole += prices.per_sample(name, prices.again(name, prices.sample_tokens(name), room)) * phase.tp
    items = whole - prices.both(BACKBONE) * plan.backbone.tp
    stall = ranks * longest_items(prices) - _OVERLAPPED * items.sum() / plan.backbone.dp
    heavy = np.flatnonzero(stall > items)
    leader_of, costs, mean = np.arange(len(batch)), whole.copy(), whole.sum() / plan.backbone.dp
    leader, idle = 0, 0.0
    for sample in heavy[np.argsort(-stall[heavy], kind="stable")].tolist():
        joined = costs[leader] + whole[sample] - min(idle, items[sample])
        if idle > 0 and joined <= mean:
            leader_of[sample], costs[leader], costs[sample] = leader, joined, 0.0
            idle -= items[sample]
        else:
            leader, idle = sample, stall[sample] - items[sample]
            costs[leader] += idle
    return balance_seconds(costs, plan)[leader_of]
