"""Packed attention as operators that the compiler does not look into.

Whatever differs between microbatches reaches them in tensors, so one graph serves all. The lengths and spans
are a tensor on the host, so reading them never waits for the device.
"""

import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from plait.devices import describe
from plait.kernels.attention.base import Call, Gradients, Kernel, Kind, lse_dtype
from plait.kernels.attention.spans import Spans, add_later_gradients, add_later_keys
from plait.kernels.attention.table import kernel_for


def write_layout(lengths: Sequence[int], spans: Sequence[tuple[int, int]]) -> Tensor:
    """Encode lengths and spans. Two counts lead, since the compiler specializes on one-element tensors."""
    ends = [end for start, stop in spans if stop - start > 1 for end in (start, stop)]
    return torch.tensor([len(lengths), len(ends), *lengths, *ends], device="cpu")


def read_layout(layout: Tensor) -> tuple[list[int], Spans]:
    samples, _, *rest = layout.tolist()
    return rest[:samples], tuple(zip(rest[samples::2], rest[samples + 1 :: 2], strict=True))


def _prepared(
    inputs: Sequence[Tensor], cu_seqlens: Tensor, layout: Tensor, seed: Tensor | None, *options: Any
) -> tuple[Kernel, Gradients, Call, Spans]:
    query, key, value = (each if each.stride(2) == 1 else each.contiguous() for each in inputs)
    lengths, spans = read_layout(layout)
    call = Call(lengths, cu_seqlens, *options, 0 if seed is None else int(seed))  # type: ignore[call-arg]
    return kernel_for(Kind.of(query, key, call), query.device), (query, key, value), call, spans


def _forward(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    if not len(query):
        return _empty_forward(query)
    kernel, inputs, call, spans = _prepared((query, key, value), *rest)
    output, lse = (each.contiguous() for each in kernel.forward(*inputs, call))
    if spans:
        add_later_keys(kernel, inputs, output, lse, call, spans)
    return output, lse


def _backward(
    gradient: Tensor, output: Tensor, lse: Tensor, query: Tensor, key: Tensor, value: Tensor, *rest: Any
) -> tuple[Tensor, ...]:
    if not len(query):
        return _empty_backward(gradient, output, lse, query, key, value)
    kernel, inputs, call, spans = _prepared((query, key, value), *rest)
    gradient = gradient.contiguous()
    found = kernel.backward(gradient, *inputs, output, lse, call)
    if spans:
        add_later_gradients(kernel, gradient, inputs, output, lse, call, spans, found)
    return tuple(each.contiguous() for each in found)


def _seed(like: Tensor) -> Tensor:
    """Derive a seed from the device's generator, whose state the host knows, and advance that state."""
    state = describe(like.device).generator.get_state()
    like.new_empty(1).uniform_()
    return torch.tensor(zlib.crc32(state.numpy().tobytes()), device="cpu")


def _empty_forward(query: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    tokens, heads, _width = query.shape
    return query.new_empty(query.shape), query.new_empty((heads, tokens), dtype=lse_dtype(query))


def _empty_backward(*arguments: Any) -> tuple[Tensor, ...]:
    return tuple(each.new_empty(each.shape) for each in arguments[3:6])


def _empty_seed(like: Tensor) -> Tensor:
    return torch.empty((), dtype=torch.int64, device="cpu")


# `torch.library.custom_op` would cost some 30 us more a call.
_LIBRARY = torch.library.Library("plait", "FRAGMENT")
_ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, Tensor cu_seqlens, Tensor layout, Tensor? seed, "
    "bool causal, int? window, float scale, float dropout"
)


def _define(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any], *tags: torch.Tag) -> Any:
    name = _LIBRARY.define(schema, tags=tags)
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"plait::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.plait, name).default


FORWARD = _define(f"attention({_ARGUMENTS}) -> (Tensor, Tensor)", _forward, _empty_forward)
BACKWARD = _define(
    f"attention_backward(Tensor gradient, Tensor output, Tensor lse, {_ARGUMENTS}) "
    "-> (Tensor, Tensor, Tensor)",
    _backward,
    _empty_backward,
)
_SEED = _define(
    "attention_seed(Tensor like) -> Tensor", _seed, _empty_seed, torch.Tag.nondeterministic_seeded
)


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, query: Tensor, key: Tensor, value: Tensor, cu_seqlens: Tensor, layout: Tensor,
        causal: bool, window: int | None, scale: float, dropout: float,
    ) -> Tensor:  # fmt: skip
        tensors = query, key, value, cu_seqlens, layout, _SEED(query) if dropout else None
        context.options = causal, window, scale, dropout
        output, lse = FORWARD(*tensors, causal, window, scale, dropout)
        context.save_for_backward(output, lse, *tensors)
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return *BACKWARD(gradient, *context.saved_tensors, *context.options), *(None,) * 6
