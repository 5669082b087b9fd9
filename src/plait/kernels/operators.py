"""Python functions that a compiled block calls without the compiler looking inside them."""

from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch._library.effects import EffectType

T = TypeVar("T")

# A call through `torch.library.custom_op` takes the host several times as long.
_LIBRARY = torch.library.Library("plait", "FRAGMENT")
_OWNERS: WeakValueDictionary[int, Any] = WeakValueDictionary()


def ordered_operator(shapes: Callable[..., Any]) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """Define an operator with a side effect, so the compiler keeps each call, once and in order.

    `shapes` gives empty results for the same arguments. The compiler reuses the arguments' memory afterwards.
    """

    def define(kernel: Callable[..., T]) -> Callable[..., T]:
        name = kernel.__name__.lstrip("_")
        _LIBRARY.define(name + torch.library.infer_schema(kernel, mutates_args=()))
        _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
        torch.library.register_fake(f"plait::{name}", shapes, lib=_LIBRARY)
        operator = getattr(torch.ops.plait, name).default
        _LIBRARY._register_effectful_op(operator, EffectType.ORDERED)
        return operator

    return define


def handle_for(owner: object) -> Tensor:
    """Return a tensor that operators take in place of an object, so that all blocks share one graph."""
    _OWNERS[id(owner)] = owner
    return torch.tensor([id(owner)], device="cpu")


def owner_of(handle: Tensor) -> Any:
    return _OWNERS[int(handle)]
