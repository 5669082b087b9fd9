"""FlashAttention, which takes all the samples in one call."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from plait.devices import Description, describe
from plait.kernels.attention.base import (
    Call,
    Gradients,
    Kernel,
    Kind,
    hopper_refusal,
    import_fault,
    tensor_core_refusal,
)

aten = torch.ops.aten


def _window_options(call: Call) -> dict[str, int]:
    """The sliding window to the left and to the right, where -1 is unbounded."""
    left = -1 if call.window is None else call.window - 1
    return {"window_size_left": left, "window_size_right": 0 if call.causal else -1}


class Flash2(Kernel):
    """PyTorch's FlashAttention-2, called directly: `varlen_attn` costs more and may switch to cuDNN."""

    name = "fa2"

    def refusal(self, kind: Kind, device: Description) -> str | None:
        built = torch.backends.cuda.is_flash_attention_available()
        return tensor_core_refusal(kind, device, 256) or (
            None if built else "is not in this build of PyTorch"
        )

    def forward(self, query: Tensor, key: Tensor, value: Tensor, call: Call) -> tuple[Tensor, Tensor]:
        return self._forward(query, key, value, call)[:2]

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
        state = unused = query.new_empty(2, dtype=torch.uint64)
        if call.dropout:
            # The state of its generator depends on the seed alone, so a single token gives it again.
            single = call._replace(lengths=[1], cu_seqlens=call.cu_seqlens[:2].clamp(max=1))
            state = self._forward(query[:1], key[:1], value[:1], single)[2]
        return aten._flash_attention_backward.default(
            gradient, query, key, value, output, lse, *self._options(call), state, unused,
            scale=call.scale, **_window_options(call),
        )  # fmt: skip

    def _forward(self, query: Tensor, key: Tensor, value: Tensor, call: Call) -> Any:
        with _seeded(query.device, call):
            return aten._flash_attention_forward.default(
                query, key, value, *self._options(call), False, scale=call.scale, **_window_options(call)
            )

    @staticmethod
    def _options(call: Call) -> tuple[Any, ...]:
        longest = max(call.lengths)
        return call.cu_seqlens, call.cu_seqlens, longest, longest, call.dropout, call.causal


class Flash3(Kernel):
    """FlashAttention-3, by its own operators: PyTorch's hook would replace version 2 process-wide."""

    name = "fa3"
    MODULE = "flash_attn_interface"

    def version(self) -> str:
        # Builds from source all have one version number.
        return str(Path(import_module(self.MODULE).__file__ or "").stat().st_mtime_ns)

    def refusal(self, kind: Kind, device: Description) -> str | None:
        if device.capability[0] != 9:
            return "needs a Hopper GPU"
        return hopper_refusal(kind, device, 256) or import_fault(self.MODULE)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, call: Call) -> tuple[Tensor, Tensor]:
        # Splitting the keys is for decoding.
        return torch.ops.flash_attn_3.fwd(query, key, value, num_splits=1, **self._options(call))[:2]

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
        # Only some releases return the gradients.
        found = query.new_empty(query.shape), key.new_empty(key.shape), value.new_empty(value.shape)
        torch.ops.flash_attn_3.bwd(
            gradient, query, key, value, output, lse, *found,
            deterministic=torch.are_deterministic_algorithms_enabled(), **self._options(call),
        )  # fmt: skip
        return found

    @staticmethod
    def _options(call: Call) -> dict[str, Any]:
        longest = max(call.lengths)
        return {
            "cu_seqlens_q": call.cu_seqlens,
            "cu_seqlens_k": call.cu_seqlens,
            "max_seqlen_q": longest,
            "max_seqlen_k": longest,
            "softmax_scale": call.scale,
            "is_causal": call.causal,
            **_window_options(call),
        }


@contextmanager
def _seeded(device: torch.device, call: Call) -> Iterator[None]:
    if not call.dropout:
        yield
        return
    generator = describe(device).generator
    state = generator.get_state()
    generator.manual_seed(call.seed)
    try:
        yield
    finally:
        generator.set_state(state)
