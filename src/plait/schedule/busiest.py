"""The few ranks that decide how long a large step takes, so that a simulation can leave the others out."""

import math
from itertools import chain
from typing import NamedTuple

import numpy as np

from plait.core.mesh import Mesh
from plait.core.parts import BACKBONE
from plait.core.plan import Plan
from plait.core.shapes import Ints
from plait.schedule.assign.by_phase import Assignment
from plait.schedule.assign.pipeline import count_replica_groups, replica_group_of
from plait.schedule.assign.prices import Prices, Seconds

# Up to so many ranks all are simulated, even those that do the same.
_FEW = 32


class Busiest(NamedTuple):
    ranks: dict[int, int]
    """The chosen ranks, each with the number of identical ranks that it stands for."""
    typical: float
    """The mean work of all ranks, as a share of the chosen ranks' mean."""


def busiest_ranks(prices: Prices, shares: Assignment | Ints, most: int, for_memory: bool) -> Busiest:
    """Chooses about `most` ranks. In a pipeline, `shares` is each sample's replica."""
    batch, plan = prices.batch, prices.plan
    if plan.ranks <= most and not (plan.pipeline and plan.ranks > _FEW):
        return Busiest(dict.fromkeys(range(plan.ranks), 1), 1.0)
    if isinstance(shares, Assignment):
        # The smallest groups of ranks that hold whole TP groups of every phase.
        size = math.lcm(*(phase.tp for phase in plan.phases.values()))
        count = plan.ranks // size
        coarse = Mesh(dp=count, tp=size)
        group_of = {name: coarse.coordinate(ranks, "dp") for name, ranks in shares.rank_of.items()}
        group_of_rank = coarse.coordinate(np.arange(plan.ranks), "dp")
    else:
        count = count_replica_groups(plan)
        of_sample = shares * count // plan.backbone.dp
        group_of = {BACKBONE: of_sample} | {
            name: of_sample[items.sample] for name, items in batch.items.items()
        }
        group_of_rank = np.array([replica_group_of(plan, rank) for rank in range(plan.ranks)])
    loads, longest = np.zeros((2, len(group_of), count))
    for at, (name, groups) in enumerate(group_of.items()):
        loads[at] = np.bincount(groups, prices.both(name) * plan.phases[name].tp, count)
        np.maximum.at(longest[at], groups, prices.both(name) / len(plan.phases[name].stages))
    total, size = np.sum(loads, axis=0), plan.ranks // count
    # Every phase may wait for its own slowest, and a whole group for one long item.
    criteria: list[Seconds] = [total / size + longest.max(axis=0), *longest, *loads]
    rankings = zip(*(np.argsort(-each, kind="stable").tolist() for each in criteria), strict=True)
    least = 1 + len(longest) if for_memory else 1
    if isinstance(shares, Assignment):
        least = len(criteria)
    order = list(chain.from_iterable(rankings))
    chosen = list(dict.fromkeys(order))[: max(len(set(order[:least])), most // size)]
    ranks = np.flatnonzero(np.isin(group_of_rank, chosen)).tolist()
    counts = {rank: 1 if isinstance(shares, Assignment) else _standing_for(rank, plan) for rank in ranks}
    typical = min(1.0, float(total.mean() / total[chosen].mean()))
    return Busiest({rank: count for rank, count in counts.items() if count}, typical)


def _standing_for(rank: int, plan: Plan) -> int:
    """Ranks that share all their TP groups do the same, so the first stands for them all."""
    meshes = [each.mesh for each in plan.phases.values() if each.stages_on(rank)]
    if not meshes:
        return 1
    alike = meshes[0].subgroup(rank, "tp", math.gcd(*(mesh.tp for mesh in meshes)))
    return len(alike) if rank == alike[0] else 0
