"""Validation is compiled like any step, from a plan in which nothing is trainable."""

from dataclasses import replace

from plait.core.parts import BACKBONE
from plait.core.phases import Cost
from plait.core.plan import Plan
from plait.core.program import AllGatherWeights, RankProgram
from plait.schedule.lower.flat import complete


def forward_only(plan: Plan) -> Plan:
    """The same stages on the same ranks, balanced for their forward passes alone."""
    phases = {
        name: replace(
            phase,
            stages=tuple(replace(stage, trainable=(), backward=Cost()) for stage in phase.stages),
            tied=False,
        )
        for name, phase in plan.phases.items()
    }
    return replace(plan, phases=phases)


def pending_all_gather(plan: Plan, rank: int) -> RankProgram:
    """The all-gather of weights that a step leaves to the next one, which may safely repeat it."""
    behind = plan.overlaps_dp_collectives and plan.backbone.stages_on(rank)
    return complete([AllGatherWeights(BACKBONE)] if behind else [])
