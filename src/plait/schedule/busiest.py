"""The few ranks that decide how long a large step takes, so that a simulation can leave the others out."""

import math
from collections.abc import Sequence
from itertools import chain

import numpy as np

from plait.core.parts import BACKBONE
from plait.core.plan import Plan
from plait.core.shapes import Ints
from plait.schedule.assign import Assignment
from plait.schedule.pipeline.rounds import count_teams, team_of
from plait.schedule.prices import Prices, Seconds

# Up to so many ranks all are played, even those that do the same.
_FEW = 32


def busiest_ranks(
    prices: Prices, shares: Assignment | Ints, most: int, for_memory: bool
) -> tuple[Sequence[int], float]:
    """With all ranks' mean work as a share of theirs. `shares` may be each sample's replica in a pipeline."""
    batch, plan = prices.batch, prices.plan
    if plan.ranks <= most and not (plan.pipeline and plan.ranks > _FEW):
        return range(plan.ranks), 1.0
    if isinstance(shares, Assignment):
        size = math.lcm(*(phase.tp for phase in plan.phases.values()))
        count, group_of = plan.ranks // size, {name: ranks // size for name, ranks in shares.rank_of.items()}
        group_of_rank = np.arange(plan.ranks) // size
    else:
        count = count_teams(plan)
        teams = shares * count // plan.backbone.dp
        group_of = {BACKBONE: teams} | {name: teams[items.sample] for name, items in batch.items.items()}
        group_of_rank = np.array([team_of(plan, rank) for rank in range(plan.ranks)])
    loads, longest = np.zeros((2, len(group_of), count))
    for at, (name, groups) in enumerate(group_of.items()):
        loads[at] = np.bincount(groups, prices.both(name) * plan.phases[name].tp, count)
        np.maximum.at(longest[at], groups, prices.both(name) / len(plan.phases[name].stages))
    total, size = np.sum(loads, axis=0), plan.ranks // count
    # Every phase may wait for its own slowest, and a whole group for one long item.
    criteria: list[Seconds] = [total / size + longest.max(axis=0), *longest, *loads]
    turns = zip(*(np.argsort(-each, kind="stable").tolist() for each in criteria), strict=True)
    least = len(criteria) if isinstance(shares, Assignment) else 1 + len(longest) * for_memory
    order = list(chain.from_iterable(turns))
    chosen = list(dict.fromkeys(order))[: max(len(set(order[:least])), most // size)]
    ranks = np.flatnonzero(np.isin(group_of_rank, chosen)).tolist()
    if not isinstance(shares, Assignment):
        ranks = [rank for rank in ranks if _stands_for_others(rank, plan)]
    return ranks, min(1.0, float(total.mean() / total[chosen].mean()))


def _stands_for_others(rank: int, plan: Plan) -> bool:
    """Ranks that share all their tensor groups do the same, so the first of them is enough."""
    places = [
        (each.tp, each.tensor_group(rank).index(rank))
        for each in plan.phases.values()
        if each.stages_on(rank)
    ]
    return not places or places[0][1] % math.gcd(*(tp for tp, _ in places)) == 0
