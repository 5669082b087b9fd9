"""Balances all phases together: a rank's load is its samples and its items, with no barrier between them."""

import heapq

import numpy as np

from plait.core.parts import BACKBONE
from plait.core.plan import Plan
from plait.core.shapes import BatchShape, Ints, ItemKey
from plait.cost.phase import PhaseCost
from plait.schedule.balance import balance

_COST_STEPS = 2**30
# Of the mean load. An item that travels makes all ranks meet, which costs about as much.
_EVEN_ENOUGH = 1.01


def whole_costs(batch: BatchShape, plan: Plan) -> tuple[PhaseCost, dict[str, Ints]]:
    """Each sample's cost with all its items, and each item's, in one unit."""
    phases = {name: plan.phases[name] for name in (BACKBONE, *batch.items)}
    seconds = {
        name: ((each.forward + each.backward) * each.tp).of_each(batch, name) for name, each in phases.items()
    }
    for name, items in batch.items.items():
        np.add.at(seconds[BACKBONE], items.sample, seconds[name])
    scale = _COST_STEPS / (seconds[BACKBONE].max(initial=0) or 1.0)
    units = {name: np.ceil(each * scale).astype(np.int64) for name, each in seconds.items()}
    samples = units.pop(BACKBONE)
    return PhaseCost(samples, np.zeros_like(samples)), units


def balance_jointly(batch: BatchShape, plan: Plan, start: Ints) -> dict[str, Ints]:
    """For each phase, the rank of each of its items. Samples go by their whole cost, and few items travel."""
    cost, item_costs = whole_costs(batch, plan)
    crowded = _crowded(batch, plan)
    for name, items in crowded.items():
        np.subtract.at(cost.own, batch.items[name].sample[items], item_costs[name][items])
    home = balance(
        PhaseCost(cost.own.clip(0), cost.padded), start, plan.ranks, local_search=plan.local_search
    )
    rank_of = {BACKBONE: home, **{name: home[items.sample] for name, items in batch.items.items()}}
    loads = cost.loads(home, plan.ranks)
    _spread(crowded, item_costs, rank_of, loads)
    _relieve(item_costs, rank_of, loads)
    return rank_of


def _crowded(batch: BatchShape, plan: Plan) -> dict[str, Ints]:
    """Many items that are more than a rank can hold, such as a video's, are spread rather than recomputed."""
    crowded = {}
    for name in batch.encoders:
        items = batch.items[name]
        together = np.bincount(items.sample, items.tokens)[items.sample]
        crowded[name] = np.flatnonzero(together > np.maximum(plan.phases[name].held_tokens, 2 * items.tokens))
    return crowded


def _spread(loose: dict[str, Ints], costs: dict[str, Ints], rank_of: dict[str, Ints], loads: Ints) -> None:
    """The dearest first, each to the idlest rank."""
    idlest = sorted((load, rank) for rank, load in enumerate(loads.tolist()))
    lots = [(costs[name].item(item), name, item) for name, items in loose.items() for item in items.tolist()]
    for cost, name, item in sorted(lots, reverse=True):
        load, rank = idlest[0]
        heapq.heapreplace(idlest, (load + cost, rank))
        rank_of[name][item], loads[rank] = rank, load + cost


def _relieve(costs: dict[str, Ints], rank_of: dict[str, Ints], loads: Ints) -> None:
    """The busiest rank hands an item to the idlest, while that helps. None is handed on again."""
    enough = loads.mean() * _EVEN_ENOUGH
    movable: dict[int, dict[ItemKey, int]] = {rank: {} for rank in np.flatnonzero(loads > enough).tolist()}
    for name, ranks in ((name, rank_of[name]) for name in costs):
        for item in np.flatnonzero(loads[ranks] > enough).tolist():
            movable[ranks.item(item)][name, item] = costs[name].item(item)
    while loads[busiest := int(loads.argmax())] > enough:
        idlest, own = int(loads.argmin()), movable.get(busiest, {})
        lead = int(loads[busiest] - loads[idlest])
        helpful = [(abs(2 * cost - lead), key) for key, cost in own.items() if 0 < cost < lead]
        if not helpful:
            break
        _, (name, item) = min(helpful)
        rank_of[name][item] = idlest
        loads[[busiest, idlest]] += np.array([-1, 1]) * own.pop((name, item))
