"""From a batch's shapes to a program: the passes, in order."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from plait.core.plan import Plan
from plait.core.program import Program, RankProgram
from plait.core.shapes import BatchShape, Ints
from plait.schedule.assign import Assignment, assign, by_phase, deal
from plait.schedule.bubbles import auto, optimus
from plait.schedule.bubbles.shares import share_samples
from plait.schedule.lockstep import Lockstep
from plait.schedule.lower import lower
from plait.schedule.order import order
from plait.schedule.pipeline import tasks
from plait.schedule.pipeline.lower import lower_team
from plait.schedule.pipeline.reorder import reordered
from plait.schedule.pipeline.rounds import Team, assign_samples, team_of
from plait.schedule.prices import Prices
from plait.schedule.span import idle_share, span
from plait.schedule.verify import verify


@dataclass(frozen=True)
class CompiledStep:
    """One rank's share of a step."""

    actions: RankProgram
    digest: str
    idle_share: float | None = None
    idle_share_if_dealt: float | None = None
    """By the cost model. None where ranks wait inside a phase, which takes the simulator."""


def compile_rank(batch: BatchShape, plan: Plan, rank: int, *, verify_all: bool = False) -> CompiledStep:
    if not verify_all:
        return _compile(batch, plan, [rank])[0]
    steps = _compile(batch, plan, range(plan.ranks))
    verify([step.actions for step in steps], batch, plan)
    return steps[rank]


def compile_all(batch: BatchShape, plan: Plan) -> Program:
    return [step.actions for step in _compile(batch, plan, range(plan.ranks))]


def compile_ranks(batch: BatchShape, plan: Plan, ranks: Sequence[int]) -> dict[int, RankProgram]:
    return {rank: step.actions for rank, step in zip(ranks, _compile(batch, plan, ranks), strict=True)}


def _compile(batch: BatchShape, plan: Plan, ranks: Sequence[int]) -> list[CompiledStep]:
    if not plan.pipeline:
        return _compile_flat(assign(batch, plan), ranks)
    if not (plan.jointly and plan.pipeline.intra and len(batch)):
        return _compile_pipeline(batch, plan, assign_samples(batch, plan), ranks)
    prices = Prices.of(batch, plan)
    replica_of = share_samples(prices)
    # Without stages, replicas can also share their items, at the price of meeting twice.
    if plan.pipeline.depth == 1 and plan.backbone.dp > 1 and plan.backbone.tp > 1:
        shared = by_phase(batch, plan)
        if not auto.beats(prices, replica_of, span(prices, shared.rank_of)):
            return _compile_flat(shared, ranks)
    return _compile_pipeline(batch, plan, replica_of, ranks)


def _compile_flat(assignment: Assignment, ranks: Sequence[int]) -> list[CompiledStep]:
    batch, plan, digest = assignment.batch, assignment.plan, assignment.digest()
    if any(phase.computes_jointly for phase in plan.phases.values()):
        lockstep = Lockstep(assignment)
        return [CompiledStep(lockstep.program(rank), digest) for rank in ranks]
    prices = Prices.of(batch, plan)
    idle = [
        idle_share(prices, each.rank_of, jointly=each.jointly) for each in (assignment, deal(batch, plan))
    ]
    return [CompiledStep(lower(order(assignment, rank), assignment, rank), digest, *idle) for rank in ranks]


def _compile_pipeline(
    batch: BatchShape, plan: Plan, replica_of: Ints, ranks: Sequence[int]
) -> list[CompiledStep]:
    teams: dict[int, list[int]] = {}
    for rank in ranks:
        teams.setdefault(team_of(plan, rank), []).append(rank)
    programs: dict[int, RankProgram] = {}
    for number, members in teams.items():
        team = Team(batch, plan, number)
        programs |= lower_team(_order_team(team, replica_of), team, members)
    digest = hashlib.sha256(replica_of.tobytes()).hexdigest()
    return [CompiledStep(programs[rank], digest) for rank in ranks]


def _order_team(team: Team, replica_of: Ints) -> list[tasks.Task]:
    if team.pipeline.weaving == "auto":
        return auto.order(team, replica_of)
    queues = team.pack(replica_of)
    if team.pipeline.weaving == "optimus":
        return optimus.order(team, queues[team.number])
    candidates = [queues]
    if team.pipeline.inter:
        candidates.append({replica: reordered(queue, team) for replica, queue in queues.items()})
    # The heuristic sometimes loses, so the original order wins a tie.
    return min((tasks.order(team.rounds(candidate), team) for candidate in candidates), key=tasks.finish)
