"""Assigns samples and items to ranks, without a pipeline. Every rank computes the same assignment."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from plait.core.parts import BACKBONE
from plait.core.plan import Plan
from plait.core.shapes import BatchShape, Ints
from plait.cost.rank_load import PhaseCost, phase_cost
from plait.schedule.assign.joint import balance_jointly
from plait.schedule.assign.nodewise import place_near
from plait.schedule.assign.prices import Prices
from plait.schedule.assign.solvers import balance
from plait.schedule.assign.span import span

# The solvers count in integers, so that all ranks get the same answer.
_TICKS_PER_SECOND = 1e15
# Moving most items slows a step by this factor beyond its estimate, in transfers and uneven microbatches.
_MOVING_PENALTY = 1.03


@dataclass(frozen=True, eq=False)
class Assignment:
    batch: BatchShape
    plan: Plan
    rank_of: Mapping[str, Ints]
    """For each phase, the rank of each of its items: the first of a TP group."""
    jointly: bool = False
    """Whether only the sums of the phases are even, and not each on its own."""

    def home(self, phase: str) -> Ints:
        """The rank that holds each item's sample."""
        return self.rank_of[BACKBONE][self.batch.items[phase].sample]

    def is_remote(self, phase: str) -> NDArray[np.bool_]:
        """Whether each item is computed away from its sample."""
        return self.rank_of[phase] != self.home(phase)

    def members(self, phase: str, rank: int) -> list[int]:
        return np.flatnonzero(self.rank_of[phase] == rank).tolist()

    def digest(self) -> str:
        """A hash with which the ranks check that they agree."""
        return hashlib.sha256(b"".join(ranks.tobytes() for ranks in self.rank_of.values())).hexdigest()


def assign_round_robin(batch: BatchShape, plan: Plan) -> Assignment:
    """The baseline: samples go round-robin, and items stay with their sample."""
    replica_of = plan.round_robin(len(batch))
    followers = {phase: _local_replicas(replica_of, phase, batch, plan) for phase in batch.items}
    return _on_replicas({BACKBONE: replica_of, **followers}, batch, plan)


def assign(batch: BatchShape, plan: Plan) -> Assignment:
    """Balances jointly where the plan allows that and it is quicker, and otherwise phase by phase."""
    if not plan.jointly:
        return by_phase(batch, plan)
    prices = Prices.of(batch, plan)
    joint, phased = Assignment(batch, plan, balance_jointly(prices), jointly=True), by_phase(batch, plan)
    return (
        joint
        if span(prices, joint.rank_of, jointly=True) <= _MOVING_PENALTY * span(prices, phased.rank_of)
        else phased
    )


def by_phase(batch: BatchShape, plan: Plan) -> Assignment:
    """OrchMLLM's post-balancing, each phase on its own. An unbalanced one follows the backbone."""

    def rebalanced(name: str, start: Ints) -> Ints:
        if not plan.phases[name].balanced:
            return start
        cost = cost_of(name, batch, plan)
        return balance(cost, start, plan.phases[name].dp, local_search=plan.local_search)

    replica_of = {BACKBONE: rebalanced(BACKBONE, plan.round_robin(len(batch)))}
    for name, items in batch.items.items():
        home, phase = _local_replicas(replica_of[BACKBONE], name, batch, plan), plan.phases[name]
        replica_of[name] = rebalanced(name, home)
        if plan.nodewise and (replica_of[name] != home).any():
            nodes = np.array(plan.node_of_rank, dtype=np.int64)[phase.mesh.rank_at(dp=np.arange(phase.dp))]
            replica_of[name] = place_near(replica_of[name], items.tokens, home, items.backbone_tokens, nodes)
    return _on_replicas(replica_of, batch, plan)


def _on_replicas(replica_of: Mapping[str, Ints], batch: BatchShape, plan: Plan) -> Assignment:
    rank_of = {name: plan.phases[name].mesh.rank_at(dp=replicas) for name, replicas in replica_of.items()}
    return Assignment(batch, plan, rank_of)


def _local_replicas(replica_of_sample: Ints, phase: str, batch: BatchShape, plan: Plan) -> Ints:
    """For each item, a replica of its phase on its sample's ranks. Several take the items round-robin."""
    samples, backbone = batch.items[phase].sample, plan.backbone.mesh
    ranks = backbone.rank_at(dp=replica_of_sample[samples], tp=np.arange(len(samples)) % backbone.tp)
    return plan.phases[phase].mesh.coordinate(ranks, "dp")


def cost_of(name: str, batch: BatchShape, plan: Plan) -> PhaseCost:
    phase = plan.phases[name]
    each = (phase.forward + phase.backward) * _TICKS_PER_SECOND
    head = round(each.head) * batch.supervised if name == BACKBONE else None
    return phase_cost(
        phase.cost_model, batch.tokens_of(name), round(each.linear), round(each.quadratic), head
    )
