"""A rank's peak bytes: weights, optimizer state, and the activations that its program holds."""

from collections.abc import Collection
from dataclasses import replace
from functools import cache, partial

from plait.core.parts import BACKBONE
from plait.core.plan import Plan
from plait.core.program import (
    Backward,
    Forward,
    Microbatch,
    Post,
    RankProgram,
    Recompute,
    Slices,
    Update,
    Wait,
    WeightGradients,
)
from plait.core.shapes import BatchShape
from plait.cost.memory import MemoryModel, TokenBytes

# The matrices' inputs and their outputs' gradients, as a share of a block's activations.
_KEPT_FOR_WEIGHTS = 0.76


def peak_bytes(rank: int, actions: RankProgram, batch: BatchShape, plan: Plan, kind: str) -> float:
    """The most bytes that a rank's tensors take during its program, on a device of this kind."""
    state = sum(_state_bytes(plan, name, rank) for name in plan.phases)
    return state + peak_activations(actions, batch, plan, plan.phases, kind)


def peak_activations(
    actions: RankProgram, batch: BatchShape, plan: Plan, phases: Collection[str], kind: str = "cuda"
) -> float:
    """The most bytes that a rank holds of these phases. A pass in slices holds all of its own at once."""
    held = most = 0.0
    token_bytes = cache(partial(_token_bytes, plan))
    for action in actions:
        if isinstance(action, Post | Wait | Update) or (microbatch := action.microbatch).phase not in phases:
            continue
        tokens = batch.load(microbatch.phase, microbatch.members).tokens
        kept, working = token_bytes(microbatch.phase, microbatch.stage)
        kept, working = kept * tokens, working * tokens
        match action:
            case Recompute() | Forward(_, True, 0) | Slices(Forward(_, True), range(start=0)):
                held += kept
                most = max(most, held + _logits(microbatch, batch, plan, kind))
            case Forward(_, False):
                most = max(most, held + max(working, _logits(microbatch, batch, plan, kind)))
            case Backward(_, _, split):
                most = max(most, held + working)
                held -= kept * (1 - _KEPT_FOR_WEIGHTS) if split else kept
            case WeightGradients():
                held -= kept * _KEPT_FOR_WEIGHTS
    return most


def _model(plan: Plan) -> MemoryModel:
    return MemoryModel(plan.element_bytes, plan.moments, plan.execution)


def _state_bytes(plan: Plan, name: str, rank: int) -> float:
    phase = plan.phases[name]
    stages = [phase.stages[at].sizes for at in phase.stages_on(rank)]
    mesh = replace(phase.mesh, pp=1)
    return _model(plan).state_bytes(name, stages, phase.trainable, mesh, sharded=phase.sharded)


def _logits(microbatch: Microbatch, batch: BatchShape, plan: Plan, kind: str) -> float:
    backbone = plan.backbone
    if microbatch.phase != BACKBONE or microbatch.stage + 1 < len(backbone.stages) or not backbone.width:
        return 0.0
    words = backbone.stages[-1].sizes[BACKBONE].vocabulary / (backbone.width * backbone.tp)
    return _model(plan).logits_bytes(words * batch.load(BACKBONE, microbatch.members).supervised, kind)


def _token_bytes(plan: Plan, name: str, at: int) -> TokenBytes:
    phase = plan.phases[name]
    return _model(plan).token_bytes(
        name, phase.stages[at].sizes, phase.trainable, phase.tp, phase.sequence_parallel, phase.recompute
    )
