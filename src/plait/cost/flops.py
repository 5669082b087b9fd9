"""The matrix FLOPs that training needs, knowing what is frozen."""

from plait.core.parts import BACKBONE, PartSize
from plait.core.phases import Cost
from plait.core.plan import Plan
from plait.core.shapes import BatchShape


def forward_flops(size: PartSize) -> Cost:
    return Cost(
        linear=2 * (size.fixed_weights + size.stem_weights + size.block_weights),
        quadratic=(2 if size.causal else 4) * size.attention_width,
        head=2 * size.head_weights,
    )


def backward_flops(size: PartSize, *, trainable: bool, upstream_trainable: bool) -> Cost:
    """Weight gradients and input gradients each cost one forward pass, where they are needed."""
    if not (trainable or upstream_trainable):
        return Cost()
    forward, (blocks, ends) = forward_flops(size), size.trainable_shares(trainable)
    return Cost(
        linear=2 * size.block_weights * (1 + blocks) + 2 * size.stem_weights * (upstream_trainable + ends),
        quadratic=2 * forward.quadratic,
        head=forward.head * (1 + ends),
    )


def step_flops(batch: BatchShape, plan: Plan) -> float:
    """The FLOPs that `mfu` counts, which leave out padding and recomputation."""
    passes = plan.passes_gradients(batch)
    total = 0.0
    for name in (BACKBONE, *batch.items):
        phase = plan.phases[name]
        forward, backward = (sum((stage.flops[way] for stage in phase.stages), Cost()) for way in (0, 1))
        total += forward.of_each(batch, name).sum()
        total += backward.of_each(batch, name)[passes[name] | bool(phase.trainable)].sum()
    return float(total)
