"""Bidirectional spans in causal attention, with any causal kernel and no mask.

What a span's tokens see of the later ones is causal attention too, once the span is reversed. So a second
call attends over all spans, and the two softmaxes are merged by their log-sum-exps, as in ring attention.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate

import torch
from torch import Tensor

from plait.kernels.attention.base import Call, Gradients, Kernel
from plait.kernels.host_to_device import to_device

Spans = tuple[tuple[int, int], ...]


def add_later_keys(
    kernel: Kernel, inputs: Sequence[Tensor], output: Tensor, lse: Tensor, call: Call, spans: Spans
) -> None:
    """Merge attention to each span's later keys into the causal `output` and `lse`, in place."""
    queries, _, gathered, call = _reversed(inputs, call, spans)
    later, later_lse = kernel.forward(*gathered, call)
    earlier_lse = lse.index_select(1, queries)
    share = (later_lse - earlier_lse).sigmoid().T[..., None]
    merged = output.index_select(0, queries).to(share.dtype).lerp(later.to(share.dtype), share)
    output.index_copy_(0, queries, merged.to(output.dtype))
    lse.index_copy_(1, queries, earlier_lse.logaddexp(later_lse))


def add_later_gradients(
    kernel: Kernel, gradient: Tensor, inputs: Sequence[Tensor], output: Tensor, lse: Tensor, call: Call,
    spans: Spans, totals: Gradients,
) -> None:  # fmt: skip
    queries, keys, gathered, call = _reversed(inputs, call, spans)
    gradient, output = gradient.index_select(0, queries), output.index_select(0, queries)
    found = kernel.backward(gradient, *gathered, output, lse.index_select(1, queries), call)
    for total, indices, part in zip(totals, (queries, keys, keys), found, strict=True):
        total.index_add_(0, indices, part)


def _reversed(
    inputs: Sequence[Tensor], call: Call, spans: Spans
) -> tuple[Tensor, Tensor, tuple[Tensor, Tensor, Tensor], Call]:
    query, key, value = inputs
    queries, keys, lengths, cu_seqlens = _indices(spans, query.device)
    gathered = query.index_select(0, queries), key.index_select(0, keys), value.index_select(0, keys)
    seed = call.seed + len(call.lengths)
    return (
        queries,
        keys,
        gathered,
        call._replace(lengths=lengths, cu_seqlens=cu_seqlens, window=None, seed=seed),
    )


# Every block of a microbatch asks for the same indices.
@lru_cache(maxsize=32)
def _indices(spans: Spans, device: torch.device) -> tuple[Tensor, Tensor, list[int], Tensor]:
    """Each query is paired with the key after it, since it has already seen its own."""
    keys = torch.cat([torch.arange(stop - 1, start, -1) for start, stop in spans])
    lengths = [stop - start - 1 for start, stop in spans]
    cu_seqlens = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
    return to_device(keys - 1, device), to_device(keys, device), lengths, to_device(cu_seqlens, device)
