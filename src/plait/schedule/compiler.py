"""From a batch's shapes to a program: the passes, in order."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from plait.core.errors import PlaitError
from plait.core.garbage_collection import without_gc
from plait.core.plan import Plan
from plait.core.program import Program, RankProgram
from plait.core.shapes import BatchShape, Ints
from plait.core.strategy import AssignFunction, OrderFunction
from plait.schedule.assign.by_phase import Assignment, assign, assign_round_robin, by_phase
from plait.schedule.assign.pipeline import ReplicaGroup, assign_samples, replica_group_of
from plait.schedule.assign.prices import Prices
from plait.schedule.assign.replicas import share_samples
from plait.schedule.assign.span import idle_share, span
from plait.schedule.busiest import Busiest, busiest_ranks
from plait.schedule.lower.flat import lower
from plait.schedule.lower.pipeline import lower_group
from plait.schedule.order import auto, optimus, tasks
from plait.schedule.order.disttrain import reordered
from plait.schedule.order.flat import order
from plait.schedule.order.lockstep import Lockstep
from plait.schedule.verify import verify


@dataclass(frozen=True)
class CompiledStep:
    """One rank's share of a step."""

    actions: RankProgram
    digest: str
    idle_share: float | None = None
    round_robin_idle_share: float | None = None
    """The shares of the step that ranks are modelled to idle, or None if only the simulator can tell."""


@without_gc()
def compile_rank(batch: BatchShape, plan: Plan, rank: int, *, verify_all: bool = False) -> CompiledStep:
    steps = _compile(batch, plan, share_out(batch, plan), range(plan.ranks) if verify_all else [rank])
    if verify_all:
        verify([step.actions for step in steps.values()], batch, plan)
    return steps[rank]


def compile_all(batch: BatchShape, plan: Plan) -> Program:
    return [
        step.actions for step in _compile(batch, plan, share_out(batch, plan), range(plan.ranks)).values()
    ]


def compile_busiest(
    batch: BatchShape, plan: Plan, most: int, *, for_memory: bool = False
) -> tuple[dict[int, RankProgram], Busiest]:
    """The programs of about so many ranks."""
    shares = share_out(batch, plan)
    busiest = busiest_ranks(Prices.of(batch, plan), shares, most, for_memory)
    return {
        rank: step.actions
        for rank, step in _compile(batch, plan, shares, list(busiest.ranks), only=True).items()
    }, busiest


def share_out(batch: BatchShape, plan: Plan) -> Assignment | Ints:
    """Each item's rank, or in a pipeline each sample's replica."""
    if not plan.pipeline:
        return assign(batch, plan)
    if plan.pipeline.assign:
        return _checked_assignment(plan.pipeline.assign, batch, plan)
    if not (plan.jointly and plan.pipeline.intra and len(batch)):
        return assign_samples(batch, plan)
    prices = Prices.of(batch, plan)
    replica_of = share_samples(prices)
    # Without stages, replicas can also share their items, at the price of meeting twice.
    if plan.pipeline.depth == 1 and plan.backbone.dp > 1 and plan.backbone.tp > 1:
        shared = by_phase(batch, plan)
        if not auto.beats(prices, replica_of, span(prices, shared.rank_of)):
            return shared
    return replica_of


def _checked_assignment(function: AssignFunction, batch: BatchShape, plan: Plan) -> Ints:
    """Calls a strategy's own function. A sample without a replica would silently go untrained."""
    replica_of, replicas = np.asarray(function(batch, plan)), plan.backbone.dp
    if replica_of.shape != (len(batch),) or not np.isin(replica_of, range(replicas)).all():
        raise PlaitError(
            f"the strategy's assignment must give each of the {len(batch)} samples a replica "
            f"from 0 to {replicas - 1}, but it returned {replica_of}"
        )
    return replica_of.astype(np.int64)


def _compile(
    batch: BatchShape, plan: Plan, shares: Assignment | Ints, ranks: Sequence[int], *, only: bool = False
) -> dict[int, CompiledStep]:
    if isinstance(shares, Assignment):
        return _compile_flat(shares, ranks)
    assert plan.pipeline
    order_group = plan.pipeline.order if callable(plan.pipeline.order) else _ORDERS[plan.pipeline.order]
    groups: dict[int, list[int]] = {}
    for rank in ranks:
        groups.setdefault(replica_group_of(plan, rank), []).append(rank)
    programs: dict[int, RankProgram] = {}
    for number, members in groups.items():
        group = ReplicaGroup(batch, plan, number)
        programs |= lower_group(order_group(group, shares), group, members, only=only)
    digest = hashlib.sha256(shares.tobytes()).hexdigest()
    return {rank: CompiledStep(programs[rank], digest) for rank in ranks}


def _compile_flat(assignment: Assignment, ranks: Sequence[int]) -> dict[int, CompiledStep]:
    batch, plan, digest = assignment.batch, assignment.plan, assignment.digest()
    if any(phase.has_collectives for phase in plan.phases.values()):
        lockstep = Lockstep(assignment)
        return {rank: CompiledStep(lockstep.program(rank), digest) for rank in ranks}
    prices = Prices.of(batch, plan)
    idle = [
        idle_share(prices, each.rank_of, jointly=each.jointly)
        for each in (assignment, assign_round_robin(batch, plan))
    ]
    return {
        rank: CompiledStep(lower(order(assignment, rank), assignment, rank), digest, *idle) for rank in ranks
    }


def _order_encoder_pipelines(group: ReplicaGroup, replica_of: Ints) -> list[tasks.Task]:
    return optimus.order(group, group.pack(replica_of)[group.number])


def _order_1f1b(group: ReplicaGroup, replica_of: Ints) -> list[tasks.Task]:
    queues = group.pack(replica_of)
    candidates = [queues]
    if group.pipeline.inter:
        candidates.append({replica: reordered(queue, group) for replica, queue in queues.items()})
    # The heuristic sometimes loses, so the original order wins a tie.
    return min(
        (tasks.order(group.global_microbatches(candidate), group) for candidate in candidates),
        key=tasks.finish,
    )


_ORDERS: dict[str, OrderFunction] = {
    "1f1b": _order_1f1b,
    "reordered_1f1b": _order_1f1b,
    "encoder_pipelines": _order_encoder_pipelines,
    "bubble_filling": auto.order,
}
