"""The interface of an attention kernel."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from plait.devices import Description

Gradients = tuple[Tensor, Tensor, Tensor]
NOT_INSTALLED = "is not installed"


class Call(NamedTuple):
    """The arguments of an attention call other than its queries, keys and values."""

    lengths: Sequence[int]
    cu_seqlens: Tensor
    """The cumulative sum of the lengths from 0, as int32 on the device."""
    causal: bool
    window: int | None
    """In causal attention, a token sees itself and the `window - 1` before it."""
    scale: float
    dropout: float = 0.0
    seed: int = 0
    """The seed of dropout's masks, which the backward pass draws again."""


class Kind(NamedTuple):
    """The properties of an attention call that decide which kernel is best."""

    dtype: torch.dtype
    width: int
    """The head dimension."""
    grouped: bool
    """Whether query heads share KV heads."""
    causal: bool
    windowed: bool = False
    dropout: bool = False

    @classmethod
    def of(cls, query: Tensor, key: Tensor, call: Call) -> Self:
        _, heads, width = query.shape
        return cls(
            query.dtype, width, heads != key.shape[1], call.causal, call.window is not None, call.dropout > 0
        )


class Heads(NamedTuple):
    """The head counts and options of one of a model's attention modules."""

    queries: int
    keys: int
    width: int
    causal: bool
    window: int | None = None
    dropout: bool = False

    def kind(self, dtype: torch.dtype) -> Kind:
        grouped, windowed = self.queries != self.keys, self.window is not None
        return Kind(dtype, self.width, grouped, self.causal, windowed, self.dropout)


class Kernel(ABC):
    """An attention kernel. Tensors are (tokens, heads, width), and may be strided except within a head.

    The log-sum-exp of each query's scaled scores is (heads, tokens), in at least fp32.
    """

    name: ClassVar[str]

    def version(self) -> str:
        """The version of the library that it uses besides PyTorch. Only a usable kernel is asked."""
        return ""

    @abstractmethod
    def refusal(self, kind: Kind, device: Description) -> str | None:
        """The reason that it cannot be used, if that is known without trying."""

    @abstractmethod
    def forward(self, query: Tensor, key: Tensor, value: Tensor, call: Call) -> tuple[Tensor, Tensor]:
        """Return the output and the log-sum-exp."""

    @abstractmethod
    def backward(
        self,
        gradient: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        output: Tensor,
        lse: Tensor,
        call: Call,
    ) -> Gradients:
        """`gradient`, `output` and `lse` are contiguous, and may be those of a softmax over more keys."""


def lse_dtype(query: Tensor) -> torch.dtype:
    return torch.promote_types(query.dtype, torch.float32)


def tensor_core_refusal(kind: Kind, device: Description, widest: int) -> str | None:
    if device.capability < (8, 0):
        return "needs a GPU from Ampere on"
    if kind.dtype != torch.bfloat16:
        return "needs bf16"
    if kind.width % 8 or kind.width > widest:
        return f"needs heads whose width is a multiple of 8, up to {widest}"
    return None


def hopper_refusal(kind: Kind, device: Description, widest: int) -> str | None:
    if device.capability < (9, 0):
        return "needs a GPU from Hopper on"
    return "has no dropout" if kind.dropout else tensor_core_refusal(kind, device, widest)


@cache
def import_fault(module: str) -> str | None:
    try:
        import_module(module)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == module:
            return NOT_INSTALLED
        # This happens when it was built for another PyTorch.
        return f"cannot be imported ({error})"
    return None
