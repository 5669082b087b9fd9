"""Kernels that are called once for each sample. A sample's tensors are (1, heads, tokens, width)."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from plait.devices import Description
from plait.kernels.attention.base import Call, Gradients, Kernel, Kind, lse_dtype

aten = torch.ops.aten


class PerSample(Kernel):
    supports_gqa = False

    @abstractmethod
    def attend(self, query: Tensor, key: Tensor, value: Tensor, call: Call) -> Sequence[Tensor]:
        """The result begins with the output, and the log-sum-exp as (1, heads, tokens)."""

    @abstractmethod
    def differentiate(
        self,
        gradient: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        output: Tensor,
        lse: Tensor,
        call: Call,
    ) -> Sequence[Tensor]:
        """The result begins with the gradients of the query, the key and the value."""

    def forward(self, query: Tensor, key: Tensor, value: Tensor, call: Call) -> tuple[Tensor, Tensor]:
        samples = _samples(call, *map(_heads_first, (query, *self._for_each_head(query, key, value))))
        outputs, lses = zip(*(self.attend(*sample)[:2] for sample in samples), strict=True)
        return _joined(outputs), _concatenated(lses, 2)[0]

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
        tensors = gradient, query, *self._for_each_head(query, key, value), output
        samples = _samples(call, *map(_heads_first, tensors), lse[None])
        pieces = zip(*(self.differentiate(*sample)[:3] for sample in samples), strict=True)
        of_query, of_key, of_value = (_joined(each) for each in pieces)
        if of_key.shape != key.shape:
            of_key, of_value = (each.unflatten(1, (key.shape[1], -1)).sum(2) for each in (of_key, of_value))
        return of_query, of_key, of_value

    def _for_each_head(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        group = query.shape[1] // key.shape[1]
        if self.supports_gqa or group == 1:
            return key, value
        return key.repeat_interleave(group, dim=1), value.repeat_interleave(group, dim=1)


def _heads_first(tensor: Tensor) -> Tensor:
    return tensor[None].transpose(1, 2)


def _samples(call: Call, *tensors: Tensor) -> Iterator[tuple[Any, ...]]:
    lengths = [length for length in call.lengths if length]
    for number, sample in enumerate(
        zip(*(each.split_with_sizes(lengths, 2) for each in tensors), strict=True)
    ):
        yield *sample, call._replace(seed=call.seed + number) if call.dropout else call


def _joined(samples: Sequence[Tensor]) -> Tensor:
    """Concatenate samples into (tokens, heads, width)."""
    return _concatenated([each.transpose(1, 2) for each in samples], 1)[0]


def _concatenated(pieces: Sequence[Tensor], dim: int) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(tuple(pieces), dim)


def _bias(like: Tensor, queries: range, keys: int, window: int | None) -> Tensor:
    """The additive mask that hides later keys, and keys beyond the sliding window."""
    seen = like.new_ones((len(queries), keys), dtype=torch.bool).tril_(queries.start)
    if window is not None:
        seen.triu_(queries.start + 1 - window)
    return like.new_full(seen.shape, -math.inf).masked_fill_(seen, 0)


def _window_bias(query: Tensor, call: Call, row_multiple: int = 1) -> Tensor | None:
    """The sliding window's additive mask, or None where the window hides nothing."""
    length = query.shape[2]
    if call.window is None or length <= call.window:
        return None
    return _bias(query, range(length), length + -length % row_multiple, call.window)[:, :length]


class CpuFlash(PerSample):
    name = "cpu"
    supports_gqa = True

    def refusal(self, kind: Kind, device: Description) -> str | None:
        return "needs a CPU" if device.is_gpu else "has no dropout" if kind.dropout else None

    def attend(self, query: Tensor, key: Tensor, value: Tensor, call: Call) -> Sequence[Tensor]:
        return aten._scaled_dot_product_flash_attention_for_cpu.default(
            query, key, value, 0.0, call.causal, attn_mask=_window_bias(query, call), scale=call.scale
        )

    def differentiate(
        self,
        gradient: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        output: Tensor,
        lse: Tensor,
        call: Call,
    ) -> Sequence[Tensor]:
        return aten._scaled_dot_product_flash_attention_for_cpu_backward.default(
            gradient, query, key, value, output, lse, 0.0, call.causal,
            attn_mask=_window_bias(query, call), scale=call.scale,
        )  # fmt: skip


class Efficient(PerSample):
    """PyTorch's memory-efficient kernel, for fp32 and for GPUs before Ampere."""

    name = "efficient"
    _LSE_MULTIPLE, _BIAS_MULTIPLE = 32, 16

    def refusal(self, kind: Kind, device: Description) -> str | None:
        if not device.is_gpu or (kind.dtype != torch.float32 and device.capability < (8, 0)):
            return "needs a GPU, and fp32 before Ampere"
        if kind.width * kind.dtype.itemsize % 16:
            return "needs heads of a multiple of 16 bytes"
        return "has no dropout" if kind.dropout else None

    def attend(self, query: Tensor, key: Tensor, value: Tensor, call: Call) -> Sequence[Tensor]:
        bias = self._bias(query, call)
        output, lse, *_ = aten._scaled_dot_product_efficient_attention.default(
            query, key, value, bias, True, 0.0, call.causal and bias is None, scale=call.scale
        )
        return output, lse[..., : query.shape[2]]

    def differentiate(
        self,
        gradient: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        output: Tensor,
        lse: Tensor,
        call: Call,
    ) -> Sequence[Tensor]:
        bias, unused = self._bias(query, call), query.new_empty((), dtype=torch.int64)
        # The kernel expects it padded as its forward pass does.
        lse = pad(lse, (0, -lse.shape[2] % self._LSE_MULTIPLE), value=math.inf).contiguous()
        return aten._scaled_dot_product_efficient_attention_backward.default(
            gradient, query, key, value, bias, output, lse, unused, unused, 0.0, [True, True, True, False],
            call.causal and bias is None, scale=call.scale,
        )  # fmt: skip

    def _bias(self, query: Tensor, call: Call) -> Tensor | None:
        bias = _window_bias(query, call, self._BIAS_MULTIPLE)
        return None if bias is None else bias.expand(1, query.shape[1], -1, -1)


class Plain(PerSample):
    """Matmuls and a softmax in at least fp32, a chunk of queries at a time. It supports every kind."""

    name = "plain"
    SCORES_AT_ONCE = 2**25

    def refusal(self, kind: Kind, device: Description) -> str | None:
        return None

    def attend(self, query: Tensor, key: Tensor, value: Tensor, call: Call) -> Sequence[Tensor]:
        dtype, outputs, lses = query.dtype, [], []
        query, key, value = (each.to(lse_dtype(query)) for each in (query, key, value))
        for _, scores, kept in self._scores(query, key, call):
            lses.append(scores.logsumexp(3))
            outputs.append(scores.sub_(lses[-1][..., None]).exp_().mul_(kept) @ value)
        return torch.cat(outputs, 2).to(dtype), torch.cat(lses, 2)

    def differentiate(
        self,
        gradient: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        output: Tensor,
        lse: Tensor,
        call: Call,
    ) -> Sequence[Tensor]:
        dtype = query.dtype
        gradient, query, key, value = (each.to(lse.dtype) for each in (gradient, query, key, value))
        means = (gradient * output).sum(3, keepdim=True)
        of_query, of_key, of_value = map(torch.zeros_like, (query, key, value))
        for chunk, scores, kept in self._scores(query, key, call):
            weights = scores.sub_(lse[:, :, chunk, None]).exp_()
            of_value += (weights * kept).mT @ gradient[:, :, chunk]
            slopes = (gradient[:, :, chunk] @ value.mT).mul_(kept).sub_(means[:, :, chunk]).mul_(weights)
            of_query[:, :, chunk] = slopes @ key * call.scale
            of_key += slopes.mT @ query[:, :, chunk] * call.scale
        return [each.to(dtype) for each in (of_query, of_key, of_value)]

    def _scores(
        self, query: Tensor, key: Tensor, call: Call
    ) -> Iterator[tuple[slice, Tensor, Tensor | float]]:
        """Yield each chunk of queries, with its scores and its scaled dropout mask."""
        _, heads, length, _ = query.shape
        generator = torch.Generator(query.device).manual_seed(call.seed) if call.dropout else None
        step = max(1, self.SCORES_AT_ONCE // (heads * length))
        for start in range(0, length, step):
            chunk = slice(start, start + step)
            scores = (query[:, :, chunk] * call.scale) @ key.mT
            if call.causal:
                scores += _bias(scores, range(length)[chunk], length, call.window)
            kept: Tensor | float = 1.0
            if call.dropout:
                share = 1 - call.dropout
                kept = scores.new_empty(scores.shape).bernoulli_(share, generator=generator).div_(share or 1)
            yield chunk, scores, kept
