"""`torch.compile` for one block at a time, so that a part's blocks share their kernels at every length."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir
from torch.fx.experimental import _config as symbolic_shapes

from plait.core.caches import cache_folder
from plait.kernels.graph_passes import BlockPasses

# Of each kind of call. What has not come up by then is too rare to stall all ranks for.
WARM_UP_STEPS = 3
_KERNEL_OPTIONS: dict[str, Any] = {
    # A norm's backward pass also sums its weights' gradients, in the same kernel.
    # By default it does so only from some length on, and would need a graph on each side.
    "triton.mix_order_reduction_non_strict_mode": True,
    "joint_custom_post_pass": BlockPasses(),
    # A pass and its recomputation must draw the same dropout masks, also where only one is compiled.
    "fallback_random": True,
    # It would warn of each softmax that has too few rows for it.
    "online_softmax": False,
}
_TRACING_OPTIONS = {
    "specialize_float": True,
    # The warm-up is the limit. A UNet's layers are of a dozen widths.
    "recompile_limit": 256,
    # Layers hand each other products inside a block, and take them all back before it ends.
    "skip_fwd_side_effects_in_bwd_under_checkpoint": True,
}


def compiler_fault(device: torch.device) -> str | None:
    """It needs a C++ compiler, and on a GPU Triton, which many containers lack."""
    _keep_the_cache()
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.ones(4, device=device))
    except RuntimeError as error:
        return str(error).strip().partition("\n")[0] or type(error).__name__
    return None


def _keep_the_cache() -> None:
    """PyTorch's default is in the temporary folder, which a job or a container takes with it."""
    # Importing the compiler has already set the variable to that default.
    if cache_dir() == default_cache_dir():
        with suppress(OSError):
            (folder := cache_folder() / "inductor").mkdir(parents=True, exist_ok=True)
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)


class CompiledBlocks:
    """Calls a block's `forward`, or any function of modules and tensors, through the compiler."""

    def __init__(self) -> None:
        _keep_the_cache()
        # A recomputation must find the graph that its forward pass found, so their order must not change.
        torch._C._dynamo.eval_frame._set_lru_cache(False)  # type: ignore[attr-defined]
        # It warns of operators in place under selective recomputation, whether or not there are any.
        logging.getLogger("torch._higher_order_ops.wrap").setLevel(logging.ERROR)
        self.steps = Counter[tuple[object, bool, bool]]()
        self.in_this_step: set[tuple[object, bool, bool]] = set()
        """Both by the kind of call, which a part's blocks share, its grad mode and its training mode."""
        self.eager_calls, self.ran_eager = 0, False
        self.compiled = cache(
            lambda kind: torch.compile(_own_frame(kind), dynamic=True, options=_KERNEL_OPTIONS)
        )

    def begin_step(self) -> None:
        """Warming up ends between steps, so that no pass and its recomputation fall on different sides."""
        self.steps.update(self.in_this_step)
        self.in_this_step.clear()

    def __call__(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        given = getattr(function, "__self__", None), function, *arguments
        kind = tuple(_kind_of(each) for each in given if callable(each))
        modules = [each for each in given if isinstance(each, nn.Module)]
        # Training also has passes without gradients, whose graphs do not serve validation.
        key = kind, torch.is_grad_enabled(), any(module.training for module in modules)
        self.in_this_step.add(key)
        self.ran_eager = False
        with ExitStack() as stack:
            if self.steps[key] >= WARM_UP_STEPS:
                stack.enter_context(torch.compiler.set_stance("eager_on_recompile"))
            else:
                # A graph that is made for a view takes only views, and the second block would need another.
                arguments = tuple(each.clone() if _is_view(each) else each for each in arguments)
                stack.enter_context(_tracing(modules))
            result = self.compiled(kind)(self, function, *arguments, **options)
        self.eager_calls += self.ran_eager
        return result

    def watch(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        """Calls it, and notes whether the compiler has left it to run eagerly."""
        if not torch.compiler.is_compiling():
            self.ran_eager = True
        return function(*arguments, **options)


def _kind_of(function: Callable[..., Any]) -> object:
    return type(function) if isinstance(function, nn.Module) else getattr(function, "__func__", function)


@cache
def _own_frame(_: object) -> Callable[..., Any]:
    """The compiler keeps its graphs by code object, and gives up on a code object as a whole."""
    return FunctionType(CompiledBlocks.watch.__code__.replace(), globals())


def _is_view(value: object) -> bool:
    return isinstance(value, Tensor) and value._base is not None


@contextmanager
def _tracing(modules: Iterable[nn.Module]) -> Iterator[None]:
    # Otherwise a first length that happens to equal a width is taken to equal it always.
    apart = symbolic_shapes.patch(use_duck_shape=False)  # type: ignore[attr-defined]
    # The compiler gives up, without a word, on a bf16 weight that has an fp32 gradient.
    gradients = {weight: weight.grad for module in modules for weight in module.parameters()}
    for weight in gradients:
        weight.grad = None
    try:
        with apart, torch._dynamo.config.patch(_TRACING_OPTIONS):
            yield
    finally:
        for weight, gradient in gradients.items():
            weight.grad = gradient
