"""`torch.compile` for one block at a time, so that a part's blocks share their kernels at every length."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental import _config as symbolic_shapes

from plait.core.errors import PlaitError
from plait.core.parts import GENERATORS
from plait.core.plan import Plan
from plait.recipe import ParallelSettings
from plait.runtime.world import World

# Of each kind of call. What has not come up by then is too rare to stall all ranks for.
WARM_UP_STEPS = 3
_KERNEL_OPTIONS = {
    # On a GPU it would fuse a norm's backward pass from some length on, and so need a graph on each side.
    "triton.mix_order_reduction": False,
    # A pass and its recomputation must draw the same dropout masks, also where only one is compiled.
    "fallback_random": True,
    # It would warn of each softmax that has too few rows for it.
    "online_softmax": False,
}
_LEFT_OUT = (
    "parallel.compile leaves out {}: it takes no generator, and no part with tp, full sharding, "
    "selective recomputation or slices."
)


def can_compile(phase: str, plan: Plan) -> bool:
    """Not where a block has collectives or pauses inside it, or keeps only some of its results."""
    layout = plan.phases[phase]
    return not (
        phase in GENERATORS
        or layout.computes_jointly
        or plan.slices(phase)
        or layout.recompute == "selective"
    )


def will_compile(
    parallel: ParallelSettings, steps: int, plan: Plan, world: World, warn: Callable[[str], None]
) -> bool:
    """Every rank must ask."""
    if not parallel.compiles(steps):
        return False
    insists, left = parallel.compile is True, [name for name in plan.phases if not can_compile(name, plan)]
    if insists and left:
        warn(_LEFT_OUT.format(", ".join(left)))
    if len(left) == len(plan.phases):
        return False
    if faults := world.news(_compiler_fault(world.device)):
        if insists:
            raise PlaitError(f"parallel.compile is true, but torch.compile fails here: {faults[0]}")
        warn(f"Blocks are not compiled, since torch.compile fails here: {faults[0]}")
    return not faults


def _compiler_fault(device: torch.device) -> str | None:
    """It needs a C++ compiler, and on a GPU Triton, which many containers lack."""
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.ones(4, device=device))
    except RuntimeError as error:
        return str(error).strip().partition("\n")[0] or type(error).__name__
    return None


class CompiledBlocks:
    """Calls a block's `forward`, or any function of tensors, through the compiler."""

    def __init__(self) -> None:
        self.compiled = cache(partial(torch.compile, dynamic=True, options=_KERNEL_OPTIONS))
        # A recomputation must find the graph that its forward pass found, so their order must not change.
        torch._C._dynamo.eval_frame._set_lru_cache(False)  # type: ignore[attr-defined]
        self.steps = Counter[tuple[object, bool]]()
        self.in_this_step: set[tuple[object, bool]] = set()
        """Both by the function, which a part's blocks share, and by whether gradients are enabled."""

    def begin_step(self) -> None:
        """Warming up ends between steps, so that no pass and its recomputation fall on different sides."""
        self.steps.update(self.in_this_step)
        self.in_this_step.clear()

    def __call__(self, function: Callable[..., Any], rows: Tensor, *arguments: Any, **options: Any) -> Any:
        self.in_this_step.add(kind := (getattr(function, "__func__", function), torch.is_grad_enabled()))
        if self.steps[kind] >= WARM_UP_STEPS:
            with torch.compiler.set_stance("eager_on_recompile"):
                return self.compiled(function)(rows, *arguments, **options)
        # A graph that is made for a view takes only views, and the second block would need another.
        rows = rows if rows._base is None else rows.clone()
        # Otherwise a first length that happens to equal a width is taken to equal it always.
        apart = symbolic_shapes.patch(use_duck_shape=False)  # type: ignore[attr-defined]
        with apart, torch._dynamo.config.patch(specialize_float=True), _gradients_hidden(function):
            return self.compiled(function)(rows, *arguments, **options)


@contextmanager
def _gradients_hidden(function: Callable[..., Any]) -> Iterator[None]:
    """The compiler gives up, without a word, on a bf16 weight that has an fp32 gradient."""
    owner = getattr(function, "__self__", None)
    gradients = {each: each.grad for each in owner.parameters()} if isinstance(owner, nn.Module) else {}
    for weight in gradients:
        weight.grad = None
    try:
        yield
    finally:
        for weight, gradient in gradients.items():
            weight.grad = gradient
