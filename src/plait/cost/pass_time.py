"""What a phase's work takes, with the collectives inside its passes and the price of each pass."""

from dataclasses import replace

from plait.core.parts import BACKBONE
from plait.core.phases import Cost, Stage
from plait.core.plan import Plan
from plait.core.shapes import Load
from plait.cost.slices import count_gaps


def gap_seconds(plan: Plan, tokens: int) -> float:
    """Of each gap in a backbone's pass over so many tokens."""
    links = plan.links
    ring = links.gap_latency + links.gap_per_token * tokens / plan.chunks(tokens)
    return ring if plan.backbone.sequence_parallel else 2 * ring


def pass_seconds(plan: Plan, stage: Stage, load: Load, *, backward: bool) -> float:
    """Without its waits for collectives. A small pass takes as long as the host needs to launch it."""
    kernels = (stage.backward if backward else stage.forward).of(load)
    if not plan.execution:
        return kernels
    return max(kernels, stage.launches[backward].of(plan.chunks(load.tokens)))


def amortised(plan: Plan, name: str, *, backward: bool) -> Cost:
    """Through all of a phase's stages, with what a pass costs once spread over a full microbatch's tokens."""
    phase = plan.phases[name]
    cost, tokens = phase.backward if backward else phase.forward, phase.microbatch_tokens
    once = cost.fixed
    if name == BACKBONE and cost != Cost():
        gaps = sum(count_gaps(phase, stage, backward=backward) for stage in range(len(phase.stages)))
        once += gaps * gap_seconds(plan, tokens)
    if cost != Cost():
        launching = sum(stage.launches[backward].of(plan.chunks(tokens)) for stage in phase.stages)
        once = max(once, launching - cost.linear * tokens)
    return replace(cost, linear=cost.linear + once / tokens, fixed=0.0)
