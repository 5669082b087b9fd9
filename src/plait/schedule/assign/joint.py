"""Balances all phases together: a rank's load is its samples and its items, with no barrier between them."""

import numpy as np

from plait.core.parts import BACKBONE, ENCODERS
from plait.core.shapes import Ints, ItemKey
from plait.schedule.assign.prices import Prices, Seconds, balance_seconds
from plait.schedule.assign.solvers.lpt import lpt

# As a multiple of the mean load. Moving an item makes all ranks synchronize, which costs about as much.
_EVEN_ENOUGH = 1.01


def balance_jointly(prices: Prices) -> dict[str, Ints]:
    """For each phase, the rank of each of its items. Samples go by their whole cost, and few items move."""
    batch, plan = prices.batch, prices.plan
    whole, costs, oversized = prices.both(BACKBONE), {}, {}
    for name, items in batch.items.items():
        costs[name], crowded = prices.both(name), np.zeros(len(items), dtype=bool)
        if name in ENCODERS:
            together, room = prices.sample_tokens(name), plan.held_tokens(name, batch)
            # Many items that are more than a rank can hold, such as a video's, are spread.
            crowded = together > np.maximum(room, 2 * items.tokens)
            spread_tokens = np.full(len(items), items.tokens[crowded].sum() / plan.ranks)
            costs[name] += prices.again(name, np.where(crowded, spread_tokens, together), room)
        oversized[name] = np.flatnonzero(crowded)
        whole += prices.per_sample(name, np.where(crowded, 0.0, costs[name]))
    home = balance_seconds(whole, plan)
    rank_of = {BACKBONE: home, **{name: home[items.sample] for name, items in batch.items.items()}}
    loads = np.bincount(home, whole, plan.ranks).astype(np.float64)
    _spread(oversized, costs, rank_of, loads)
    _relieve(costs, rank_of, loads)
    return rank_of


def _spread(
    oversized: dict[str, Ints], costs: dict[str, Seconds], rank_of: dict[str, Ints], loads: Seconds
) -> None:
    """Gives these items to the least loaded ranks, the most expensive first."""
    priced = ((costs[name].item(item), name, item) for name in oversized for item in oversized[name].tolist())
    items, totals = sorted(priced, reverse=True), loads.tolist()
    for (_, name, item), rank in zip(items, lpt((cost for cost, _, _ in items), totals), strict=True):
        rank_of[name][item] = rank
    loads[:] = totals


def _relieve(costs: dict[str, Seconds], rank_of: dict[str, Ints], loads: Seconds) -> None:
    """Moves items from the busiest rank to the idlest, while that helps. No item moves twice."""
    enough = loads.mean() * _EVEN_ENOUGH
    movable: dict[int, dict[ItemKey, float]] = {rank: {} for rank in np.flatnonzero(loads > enough).tolist()}
    for name, each in costs.items():
        for item in np.flatnonzero(loads[rank_of[name]] > enough).tolist():
            movable[rank_of[name].item(item)][name, item] = each.item(item)
    while loads[busiest := int(loads.argmax())] > enough:
        idlest, own = int(loads.argmin()), movable.get(busiest, {})
        lead = loads[busiest] - loads[idlest]
        helpful = [(abs(2 * cost - lead), key) for key, cost in own.items() if 0 < cost < lead]
        if not helpful:
            break
        _, (name, item) = min(helpful)
        rank_of[name][item] = idlest
        loads[[busiest, idlest]] += np.array([-1, 1]) * own.pop((name, item))
