"""Each rank's load before and after balancing, for reports."""

import numpy as np

from plait.core.plan import Plan
from plait.core.shapes import BatchShape, Ints
from plait.schedule.assign.by_phase import Assignment, assign_round_robin
from plait.schedule.assign.prices import Prices, Seconds
from plait.schedule.compiler import share_out


def round_robin_and_balanced(batch: BatchShape, plan: Plan) -> tuple[Seconds, Seconds]:
    """Each rank's seconds of work, or in a pipeline the mean over each backbone replica's ranks."""
    prices, shares = Prices.of(batch, plan), share_out(batch, plan)

    def of_ranks(assignment: Assignment) -> Seconds:
        loads = (
            plan.phases[name].mesh.loads(ranks, prices.both(name))
            for name, ranks in assignment.rank_of.items()
        )
        return sum(loads, np.zeros(plan.ranks))

    def of_replicas(replica_of: Ints) -> Seconds:
        totals = np.bincount(replica_of, prices.of_samples(), plan.backbone.dp)
        return (totals * plan.backbone.dp / plan.ranks).astype(np.float64)

    if isinstance(shares, Assignment):
        return of_ranks(assign_round_robin(batch, plan)), of_ranks(shares)
    return of_replicas(plan.round_robin(len(batch))), of_replicas(shares)
