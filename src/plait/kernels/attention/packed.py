"""Attention over a packed sequence, in which each sample or item sees only itself."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from types import SimpleNamespace
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from plait.core.parts import PartSize
from plait.kernels.attention.base import Heads
from plait.kernels.attention.operators import Attention, write_layout
from plait.kernels.host_to_device import to_device

_NAME, _NAME_AS_FLASH = "plait_packed", "plait_packed_flash"


# Not frozen, or the compiler of PyTorch 2.11 would make a graph for each value of every field.
@dataclass
class Packing:
    """The samples in a packed sequence. Lengths stay on the host, so using them never synchronizes."""

    lengths: list[int]
    cu_seqlens: Tensor
    """The cumulative sum of the lengths from 0, as int32 on the device."""
    causal: bool
    bidirectional_spans: Sequence[tuple[int, int]] = ()
    """The start and stop of each span whose tokens all see each other, even in causal attention."""
    layout: Tensor = field(init=False)
    """The lengths and spans as a tensor, since the compiler would make a graph for each length of a list."""

    def __post_init__(self) -> None:
        self.layout = write_layout(self.lengths, self.bidirectional_spans)

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device, *, causal: bool) -> Self:
        cu_seqlens = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
        return cls(list(lengths), to_device(cu_seqlens, device), causal)


def use_packed_attention(model: PreTrainedModel) -> None:
    """Make the model's blocks take a `Packing` as their `attention_mask`.

    That is the one argument which every architecture hands on to its attention function.
    """
    AttentionInterface.register(_NAME, packed_attention)
    model.set_attn_implementation(_NAME)


def attend_at_once(attention: Any) -> None:
    """Use packed attention in a module that loops over items unless its function is named "flash"."""
    AttentionInterface.register(_NAME_AS_FLASH, packed_attention)
    attention.config = SimpleNamespace(_attn_implementation=_NAME_AS_FLASH)


def find_heads(modules: nn.Module, size: PartSize, *, training: bool) -> list[Heads]:
    """Describe each module that uses packed attention, from the attributes that transformers gives all."""
    found = []
    for module in modules.modules():
        config, width = getattr(module, "config", None), getattr(module, "head_dim", None)
        if width and getattr(config, "_attn_implementation", None) in (_NAME, _NAME_AS_FLASH):
            window = getattr(module, "sliding_window", getattr(config, "sliding_window", None))
            dropout = training and bool(getattr(module, "attention_dropout", getattr(module, "dropout", 0)))
            found.append(Heads(size.heads, size.num_kv_heads, width, size.causal, window, dropout))
    return found


def packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Packing,
    *,
    packing: Packing | None = None,
    scaling: float,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Takes (1, heads, tokens, width) and gives (1, tokens, heads, width), as transformers expects.

    `packing` is for attention that hands on its keywords, but no mask.
    """
    packing = packing or attention_mask
    query, key, value = (each.squeeze(0).transpose(0, 1) for each in (query, key, value))
    output = Attention.apply(
        query,
        key,
        value,
        packing.cu_seqlens,
        packing.layout,
        packing.causal,
        sliding_window,
        scaling,
        dropout,
    )
    return output.unsqueeze(0), None
