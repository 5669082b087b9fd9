"""From a batch's shapes to a program: the passes, in order."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from plait.core.plan import Plan
from plait.core.program import Program, RankProgram
from plait.core.shapes import BatchShape, Ints
from plait.schedule.assign import assign, deal, idle_share
from plait.schedule.bubbles import auto, optimus
from plait.schedule.lockstep import Lockstep
from plait.schedule.lower import lower
from plait.schedule.order import order
from plait.schedule.pipeline import tasks
from plait.schedule.pipeline.lower import lower_team
from plait.schedule.pipeline.reorder import reordered
from plait.schedule.pipeline.rounds import Team, assign_samples, team_of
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


def compile_teams(batch: BatchShape, plan: Plan, count: int) -> dict[int, RankProgram]:
    """By rank, for the first so many of a pipeline's teams."""
    ranks = [rank for rank in range(plan.ranks) if not plan.pipeline or team_of(plan, rank) < count]
    return {rank: step.actions for rank, step in zip(ranks, _compile(batch, plan, ranks), strict=True)}


def _compile(batch: BatchShape, plan: Plan, ranks: Sequence[int]) -> list[CompiledStep]:
    if plan.pipeline:
        return _compile_pipeline(batch, plan, ranks)
    assignment = assign(batch, plan)
    step = CompiledStep([], assignment.digest())
    if any(phase.computes_jointly for phase in plan.phases.values()):
        lockstep = Lockstep(assignment)
        return [replace(step, actions=lockstep.program(rank)) for rank in ranks]
    step = replace(step, idle_share=idle_share(assignment), idle_share_if_dealt=idle_share(deal(batch, plan)))
    return [replace(step, actions=lower(order(assignment, rank), assignment, rank)) for rank in ranks]


def _compile_pipeline(batch: BatchShape, plan: Plan, ranks: Sequence[int]) -> list[CompiledStep]:
    replica_of, teams = assign_samples(batch, plan), dict[int, list[int]]()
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
        return auto.order(team, np.flatnonzero(replica_of == team.number).tolist())
    queues = team.pack(replica_of)
    if team.pipeline.weaving == "optimus":
        return optimus.order(team, queues[team.number])
    candidates = [queues]
    if team.pipeline.inter:
        candidates.append({replica: reordered(queue, team) for replica, queue in queues.items()})
    # The heuristic sometimes loses, so the original order wins a tie.
    return min((tasks.order(team.rounds(candidate), team) for candidate in candidates), key=tasks.finish)
