"""Triton kernels for packed attention in which each token sees all of its own item, as in an encoder.

Unlike FlashAttention-2 they use Hopper's matrix instructions. Triton wants powers of two, so a head is a low
and a high part: 80 elements are 64 and 16, not 128.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from plait.kernels.attention.base import Call, Gradients

_LOG2_E = tl.constexpr(math.log2(math.e))
_LEAST_PART = 16


class Tiling(NamedTuple):
    """Each program has some tokens of its `own`, and goes through the others `step` at a time."""

    own: int
    step: int
    num_warps: int
    num_stages: int


TILING = Tiling(128, 64, 8, 3)


@triton.jit
def _item(cu_seqlens: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    first = tl.load(cu_seqlens + tl.program_id(2))
    return first.to(tl.int64), tl.load(cu_seqlens + tl.program_id(2) + 1) - first


@triton.jit
def _load(
    base: tl.tensor, stride: tl.tensor, rows: tl.tensor, length: tl.tensor, width: tl.constexpr,
    low: tl.constexpr, high: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    starts, present = base + rows[:, None] * stride, rows[:, None] < length
    lower, upper = tl.arange(0, low)[None], low + tl.arange(0, high)[None]
    return tl.load(starts + lower, present, 0.0), tl.load(starts + upper, present & (upper < width), 0.0)


@triton.jit
def _store(
    base: tl.tensor, stride: tl.tensor, rows: tl.tensor, length: tl.tensor, width: tl.constexpr,
    low: tl.tensor, high: tl.tensor,
) -> None:  # fmt: skip
    starts, present = base + rows[:, None] * stride, rows[:, None] < length
    lower, upper = tl.arange(0, low.shape[1])[None], low.shape[1] + tl.arange(0, high.shape[1])[None]
    tl.store(starts + lower, low.to(base.dtype.element_ty), present)
    tl.store(starts + upper, high.to(base.dtype.element_ty), present & (upper < width))


@triton.jit
def _products(
    left_low: tl.tensor, left_high: tl.tensor, right_low: tl.tensor, right_high: tl.tensor,
) -> tl.tensor:  # fmt: skip
    return tl.dot(left_high, right_high.T, tl.dot(left_low, right_low.T))


@triton.jit(do_not_specialize=["tokens"])
def _forward(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, output: tl.tensor, lse: tl.tensor,
    cu_seqlens: tl.tensor, tokens: tl.tensor, query_stride: tl.tensor, key_stride: tl.tensor,
    value_stride: tl.tensor, scale: tl.constexpr, heads: tl.constexpr, width: tl.constexpr, low: tl.constexpr,
    high: tl.constexpr, own: tl.constexpr, step: tl.constexpr,
) -> None:  # fmt: skip
    first, length = _item(cu_seqlens)
    if tl.program_id(0) * own >= length:
        return
    head, rows = tl.program_id(1), tl.program_id(0) * own + tl.arange(0, own)
    key += first * key_stride + head * width
    value += first * value_stride + head * width
    query += first * query_stride + head * width
    q_low, q_high = _load(query, query_stride, rows, length, width, low, high)
    top, total = tl.full([own], -math.inf, tl.float32), tl.zeros([own], tl.float32)
    out_low, out_high = tl.zeros([own, low], tl.float32), tl.zeros([own, high], tl.float32)
    whole = length // step * step
    # Only the last step needs a mask.
    for last in tl.static_range(2):
        for start in range(whole if last else 0, length if last else whole, step):
            others = start + tl.arange(0, step)
            k_low, k_high = _load(key, key_stride, others, length, width, low, high)
            v_low, v_high = _load(value, value_stride, others, length, width, low, high)
            scores = _products(q_low, q_high, k_low, k_high)
            if last:
                scores = tl.where(others[None] < length, scores, -math.inf)
            new_top = tl.maximum(top, tl.max(scores, 1) * (scale * _LOG2_E))
            weights, fading = tl.exp2(scores * (scale * _LOG2_E) - new_top[:, None]), tl.exp2(top - new_top)
            top, total = new_top, total * fading + tl.sum(weights, 1)
            weights = weights.to(v_low.dtype)
            out_low = tl.dot(weights, v_low, out_low * fading[:, None])
            out_high = tl.dot(weights, v_high, out_high * fading[:, None])
    output += (first * heads + head) * width
    _store(output, heads * width, rows, length, width, out_low / total[:, None], out_high / total[:, None])
    tl.store(lse + head * tokens + first + rows, (top + tl.log2(total)) / _LOG2_E, rows < length)


@triton.jit(do_not_specialize=["tokens"])
def _queries(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, output: tl.tensor, gradient: tl.tensor,
    query_gradient: tl.tensor, lse: tl.tensor, means: tl.tensor, cu_seqlens: tl.tensor, tokens: tl.tensor,
    query_stride: tl.tensor, key_stride: tl.tensor, value_stride: tl.tensor, scale: tl.constexpr,
    heads: tl.constexpr, width: tl.constexpr, low: tl.constexpr, high: tl.constexpr, own: tl.constexpr,
    step: tl.constexpr,
) -> None:  # fmt: skip
    """`means` get the weighted mean of the gradients of each query's weights."""
    first, length = _item(cu_seqlens)
    if tl.program_id(0) * own >= length:
        return
    head, rows = tl.program_id(1), tl.program_id(0) * own + tl.arange(0, own)
    dense, places = (first * heads + head) * width, head * tokens + first + rows
    key += first * key_stride + head * width
    value += first * value_stride + head * width
    query += first * query_stride + head * width
    q_low, q_high = _load(query, query_stride, rows, length, width, low, high)
    g_low, g_high = _load(gradient + dense, heads * width, rows, length, width, low, high)
    o_low, o_high = _load(output + dense, heads * width, rows, length, width, low, high)
    mean = tl.sum(o_low.to(tl.float32) * g_low, 1) + tl.sum(o_high.to(tl.float32) * g_high, 1)
    tl.store(means + places, mean, rows < length)
    total = tl.load(lse + places, rows < length, 0.0) * _LOG2_E
    sum_low, sum_high = tl.zeros([own, low], tl.float32), tl.zeros([own, high], tl.float32)
    whole = length // step * step
    for last in tl.static_range(2):
        for start in range(whole if last else 0, length if last else whole, step):
            others = start + tl.arange(0, step)
            k_low, k_high = _load(key, key_stride, others, length, width, low, high)
            v_low, v_high = _load(value, value_stride, others, length, width, low, high)
            weights = tl.exp2(_products(q_low, q_high, k_low, k_high) * (scale * _LOG2_E) - total[:, None])
            if last:
                weights = tl.where(others[None] < length, weights, 0.0)
            slopes = (weights * (_products(g_low, g_high, v_low, v_high) - mean[:, None])).to(k_low.dtype)
            sum_low, sum_high = tl.dot(slopes, k_low, sum_low), tl.dot(slopes, k_high, sum_high)
    _store(query_gradient + dense, heads * width, rows, length, width, sum_low * scale, sum_high * scale)


@triton.jit(do_not_specialize=["tokens"])
def _keys(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, gradient: tl.tensor, key_gradient: tl.tensor,
    value_gradient: tl.tensor, lse: tl.tensor, means: tl.tensor, cu_seqlens: tl.tensor, tokens: tl.tensor,
    query_stride: tl.tensor, key_stride: tl.tensor, value_stride: tl.tensor, scale: tl.constexpr,
    heads: tl.constexpr, width: tl.constexpr, low: tl.constexpr, high: tl.constexpr, own: tl.constexpr,
    step: tl.constexpr,
) -> None:  # fmt: skip
    """Compute the gradients of keys and values. Queries past the end are read as zeros, and add nothing."""
    first, length = _item(cu_seqlens)
    if tl.program_id(0) * own >= length:
        return
    head, rows = tl.program_id(1), tl.program_id(0) * own + tl.arange(0, own)
    dense, places = (first * heads + head) * width, head * tokens + first
    key += first * key_stride + head * width
    value += first * value_stride + head * width
    query += first * query_stride + head * width
    k_low, k_high = _load(key, key_stride, rows, length, width, low, high)
    v_low, v_high = _load(value, value_stride, rows, length, width, low, high)
    keys_low, keys_high = tl.zeros([own, low], tl.float32), tl.zeros([own, high], tl.float32)
    values_low, values_high = tl.zeros([own, low], tl.float32), tl.zeros([own, high], tl.float32)
    for start in range(0, length, step):
        others = start + tl.arange(0, step)
        q_low, q_high = _load(query, query_stride, others, length, width, low, high)
        g_low, g_high = _load(gradient + dense, heads * width, others, length, width, low, high)
        total = tl.load(lse + places + others, others < length, 0.0) * _LOG2_E
        mean = tl.load(means + places + others, others < length, 0.0)
        weights = tl.exp2(_products(k_low, k_high, q_low, q_high) * (scale * _LOG2_E) - total[None])
        slopes = (weights * (_products(v_low, v_high, g_low, g_high) - mean[None])).to(q_low.dtype)
        weights = weights.to(g_low.dtype)
        values_low, values_high = tl.dot(weights, g_low, values_low), tl.dot(weights, g_high, values_high)
        keys_low, keys_high = tl.dot(slopes, q_low, keys_low), tl.dot(slopes, q_high, keys_high)
    _store(key_gradient + dense, heads * width, rows, length, width, keys_low * scale, keys_high * scale)
    _store(value_gradient + dense, heads * width, rows, length, width, values_low, values_high)


def _launch(kernel: Any, tensors: list[Tensor], call: Call) -> None:
    """The query, key and value come first among the `tensors`."""
    tokens, heads, width = tensors[0].shape
    low = triton.next_power_of_2(width) // 2
    high = max(_LEAST_PART, triton.next_power_of_2(width - low))
    strides = (each.stride(0) for each in tensors[:3])
    kernel[triton.cdiv(max(call.lengths), TILING.own), heads, len(call.lengths)](
        *tensors, call.cu_seqlens, tokens, *strides, call.scale, heads, width, low, high, **TILING._asdict()
    )


def _by_rows(*tensors: Tensor) -> list[Tensor]:
    return [each if each.stride()[1:] == (each.shape[2], 1) else each.contiguous() for each in tensors]


def forward(query: Tensor, key: Tensor, value: Tensor, call: Call) -> tuple[Tensor, Tensor]:
    tokens, heads, _ = query.shape
    output, lse = query.new_empty(query.shape), query.new_empty((heads, tokens), dtype=torch.float32)
    _launch(_forward, [*_by_rows(query, key, value), output, lse], call)
    return output, lse


def backward(
    gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor, call: Call
) -> Gradients:
    inputs, means = _by_rows(query, key, value), torch.empty_like(lse)
    of_query, of_key, of_value = (query.new_empty(query.shape) for _ in range(3))
    _launch(_queries, [*inputs, output, gradient, of_query, lse, means], call)
    _launch(_keys, [*inputs, gradient, of_key, of_value, lse, means], call)
    return of_query, of_key, of_value
