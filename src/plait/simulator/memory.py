"""A rank's peak bytes: weights, optimizer state, and the activations that its program holds."""

from collections.abc import Collection

from plait.core.parts import ENCODERS
from plait.core.phases import Phase
from plait.core.plan import Plan
from plait.core.program import (
    Backward,
    Computation,
    Forward,
    Microbatch,
    RankProgram,
    Recompute,
    Slices,
    WeightGradients,
)
from plait.core.shapes import BatchShape
from plait.cost.memory import bytes_per_weight, numbers_per_token

# The matrices' inputs and their outputs' gradients, as a share of a block's activations.
_KEPT_FOR_WEIGHTS = 0.76


def peak_bytes(rank: int, actions: RankProgram, batch: BatchShape, plan: Plan, number_bytes: int) -> float:
    state = sum(_state_bytes(name, phase, rank, number_bytes) for name, phase in plan.phases.items())
    return state + number_bytes * peak_activations(actions, batch, plan, plan.phases)


def peak_activations(actions: RankProgram, batch: BatchShape, plan: Plan, phases: Collection[str]) -> float:
    """The most numbers that a rank holds of these phases. A pass in slices holds all of its own at once."""
    held = most = 0.0
    for action in actions:
        if not isinstance(action, Computation) or action.microbatch.phase not in phases:
            continue
        kept, rebuilt = _activations(action.microbatch, batch, plan)
        match action:
            case Recompute() | Forward(_, True, 0) | Slices(Forward(_, True), range(start=0)):
                held += kept
                most = max(most, held)
            case Backward(_, _, split):
                most = max(most, held + rebuilt)
                held -= kept * (1 - _KEPT_FOR_WEIGHTS * split)
            case WeightGradients():
                held -= kept * _KEPT_FOR_WEIGHTS
    return most


def _state_bytes(name: str, phase: Phase, rank: int, number_bytes: int) -> float:
    blocks = sum(len(phase.stages[stage].blocks) for stage in phase.stages_on(rank))
    return sum(
        count
        * bytes_per_weight(
            number_bytes,
            phase.dp,
            blocks,
            learns=part in phase.trainable,
            sharded=phase.sharded and part == name,
        )
        for part, count in phase.parameters_on(rank).items()
    )


def _activations(microbatch: Microbatch, batch: BatchShape, plan: Plan) -> tuple[float, float]:
    """The numbers that wait for the backward pass, and those that it rebuilds for one block at a time."""
    phase = plan.phases[microbatch.phase]
    stage = phase.stages[microbatch.stage]
    kept = rebuilt = 0.0
    for part, size in stage.sizes.items():
        if part != microbatch.phase:
            kept += size.activation_width
        elif part not in ENCODERS or part in stage.trainable:
            waiting, rebuilt = numbers_per_token(size, phase.tp, phase.sequence_parallel, phase.recompute)
            kept += waiting
    tokens = batch.load(microbatch.phase, microbatch.members).tokens
    return tokens * kept, tokens * rebuilt
