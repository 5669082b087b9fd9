"""cuDNN's attention, a sample at a time, padded to a few lengths.

PyTorch has cuDNN build a plan for each shape that it sees, which takes far longer than the call. So it does
for the variable-length operator. Padding costs about a tenth more FLOPs, and leaves eight plans an octave.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from plait.devices import Description
from plait.kernels.attention.base import Call, Gradients, Kind, hopper_refusal
from plait.kernels.attention.flash import Flash2
from plait.kernels.attention.per_sample import PerSample
from plait.kernels.host_to_device import to_device

aten = torch.ops.aten

_WIDTH_MULTIPLE = 8
_HIDDEN_SCORE = -1e4


def padded_length(length: int) -> int:
    step = max(128, 2 ** length.bit_length() // 16)
    return length + -length % step


class Cudnn(PerSample):
    """Pads each sample, and hides the padding without a mask, which cuDNN would read for each score.

    Causal attention never sees the padding. Otherwise each head gets one more element: 1 in queries, 0 in
    real keys, and very negative in padded keys.
    """

    name = "cudnn"
    supports_gqa = True
    LEAST_MEAN_LENGTH = 1024
    """Shorter samples, such as a vision tower's windows, would not fill the GPU one at a time."""
    for_short = Flash2()

    def version(self) -> str:
        return str(torch.backends.cudnn.version())

    def refusal(self, kind: Kind, device: Description) -> str | None:
        if reason := hopper_refusal(kind, device, 128 if kind.causal else 128 - _WIDTH_MULTIPLE):
            return reason
        if kind.windowed:
            return "has no sliding window"
        return None if torch.backends.cudnn.is_available() else "is not in this build of PyTorch"

    def forward(self, query: Tensor, key: Tensor, value: Tensor, call: Call) -> tuple[Tensor, Tensor]:
        if self._is_short(call):
            return self.for_short.forward(query, key, value, call)
        padding = _padding(tuple(call.lengths), call.causal, query.device)
        inputs = padding.inputs(query, key, value, call.scale)
        output, lse = super().forward(*inputs, call._replace(lengths=padding.lengths))
        return padding.removed(output), lse.index_select(1, padding.positions)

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
        if self._is_short(call):
            return self.for_short.backward(gradient, query, key, value, output, lse, call)
        padding = _padding(tuple(call.lengths), call.causal, query.device)
        found = super().backward(
            padding.added(gradient),
            *padding.inputs(query, key, value, call.scale),
            padding.added(output),
            lse.new_zeros((len(lse), sum(padding.lengths))).index_copy_(1, padding.positions, lse),
            call._replace(lengths=padding.lengths),
        )
        of_query, of_key, of_value = map(padding.removed, found)
        return of_query, of_key, of_value

    def attend(self, query: Tensor, key: Tensor, value: Tensor, call: Call) -> Sequence[Tensor]:
        output, lse, *_ = aten._scaled_dot_product_cudnn_attention.default(
            *map(_alone, (query, key, value)), None, True, 0.0, call.causal, scale=call.scale
        )
        return output, lse.flatten(2)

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
        unused, length = query.new_empty((), dtype=torch.int64), query.shape[2]
        lse = lse[..., None].clone(memory_format=torch.contiguous_format)
        return aten._scaled_dot_product_cudnn_attention_backward.default(
            *map(_alone, (gradient, query, key, value, output)), lse, unused, unused, None, None, None,
            length, length, 0.0, call.causal, scale=call.scale,
        )  # fmt: skip

    def _is_short(self, call: Call) -> bool:
        return sum(call.lengths) < self.LEAST_MEAN_LENGTH * len(call.lengths)


def _alone(sample: Tensor) -> Tensor:
    """Make the batch stride independent of the neighbours, since cuDNN caches plans by strides too."""
    return sample.as_strided(sample.shape, (sample.numel(), *sample.stride()[1:]))


class _Padding(NamedTuple):
    lengths: list[int]
    positions: Tensor
    """The positions of the real tokens in the padded sequence."""
    more_width: int

    def added(self, tensor: Tensor) -> Tensor:
        _, heads, width = tensor.shape
        padded = tensor.new_zeros((sum(self.lengths), heads, width + self.more_width))
        padded[..., :width].index_copy_(0, self.positions, tensor)
        return padded

    def removed(self, padded: Tensor) -> Tensor:
        return padded[..., : padded.shape[2] - self.more_width].index_select(0, self.positions)

    def inputs(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        query, key, value = map(self.added, (query, key, value))
        if self.more_width:
            query[..., -1].fill_(1)
            key[..., -1].fill_(_HIDDEN_SCORE / scale).index_fill_(0, self.positions, 0)
        return query, key, value


# Every block of a pass asks for the same padding.
@lru_cache(maxsize=32)
def _padding(lengths: tuple[int, ...], causal: bool, device: torch.device) -> _Padding:
    padded = [padded_length(each) for each in lengths]
    starts = accumulate(padded, initial=0)
    positions = torch.cat(
        [torch.arange(start, start + each) for each, start in zip(lengths, starts, strict=False)]
    )
    return _Padding(padded, to_device(positions, device), 0 if causal else _WIDTH_MULTIPLE)
