"""Attention over a packed sequence, in which each sample or item sees only itself."""

import inspect
import operator
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import accumulate
from types import SimpleNamespace
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, PreTrainedModel

from plait.models.uploading import uploaded

_NAME, _NAME_AS_FLASH = "plait_packed", "plait_packed_flash"
_FLASH_TAKES_GROUPS = "enable_gqa" in inspect.signature(varlen_attn).parameters


# Not frozen, or the compiler of PyTorch 2.11 would make a graph for each value of every field.
@dataclass
class Packing:
    """Lengths stay on the host, so that using them never waits for the device."""

    lengths: list[int]
    boundaries: Tensor
    """Their running sum from 0, as int32 on the device."""
    causal: bool
    mutual: Sequence[tuple[int, int]] = ()
    """The start and stop of each run of tokens that also see the later ones of their run."""
    longest: int = field(init=False)
    has_mutual: bool = field(init=False)
    """Both are worked out here, since the compiler would make a graph for each length of a list."""

    def __post_init__(self) -> None:
        self.longest, self.has_mutual = max(self.lengths, default=0), bool(self.mutual)

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device, *, causal: bool) -> Self:
        boundaries = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
        return cls(list(lengths), uploaded(boundaries, device), causal)


def use_packed_attention(model: PreTrainedModel) -> None:
    """From here on the model's blocks take a `Packing` as their `attention_mask`.

    That is the one argument which every architecture hands on to its attention function.
    """
    AttentionInterface.register(_NAME, packed_attention)
    model.set_attn_implementation(_NAME)


def attend_at_once(attention: Any) -> None:
    """For a module that would call its attention function item by item, unless that has flash in its name."""
    AttentionInterface.register(_NAME_AS_FLASH, packed_attention)
    attention.config = SimpleNamespace(_attn_implementation=_NAME_AS_FLASH)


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
    # To the compiler the width is a symbol, until it is asked for as an index.
    if dropout == 0 and _has_flash(query.device, query.dtype, operator.index(query.shape[-1])):
        output = _flash(query, key, value, packing, scaling, sliding_window)
    else:
        output = _one_by_one(query, key, value, packing, scaling, dropout, sliding_window)
    if packing.has_mutual:
        output = _with_mutual(output, query, key, value, packing, scaling, dropout, sliding_window)
    return output, None


@contextmanager
def _without_cudnn() -> Iterator[None]:
    """Hopper prefers its kernel, which plans anew for each length."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


@torch.compiler.disable
@_without_cudnn()
def _one_by_one(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    packing: Packing,
    scaling: float,
    dropout: float,
    window: int | None,
) -> Tensor:
    if query.is_cuda:
        # The kernels that take groups here are flash and the one that holds every score.
        key, value = _ungrouped(query, key, value)
    outputs = []
    for q, k, v in zip(*(x.split(packing.lengths, dim=2) for x in (query, key, value)), strict=True):
        mask = _window_mask(q, window)
        output = scaled_dot_product_attention(
            q, k, v, mask, dropout, packing.causal and mask is None, scale=scaling, enable_gqa=not q.is_cuda
        )
        outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, dim=1)


@torch.compiler.disable
@_without_cudnn()
def _with_mutual(
    causal: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    packing: Packing,
    scaling: float,
    dropout: float,
    window: int | None,
) -> Tensor:
    """Only the mutual runs are computed again, so that all else keeps the kernels that take no mask."""
    firsts, pieces, done = [0, *accumulate(packing.lengths)], [], 0
    key, value = _ungrouped(query, key, value)
    for start, stop in sorted(packing.mutual):
        seen = max(firsts[bisect_right(firsts, start) - 1], start - window + 1 if window else 0)
        mask = None
        if window and stop - seen > window:
            mask = query.new_ones((stop - start, stop - seen), dtype=torch.bool).triu_(
                start - seen - window + 1
            )
        output = scaled_dot_product_attention(
            query[:, :, start:stop],
            key[:, :, seen:stop],
            value[:, :, seen:stop],
            mask,
            dropout,
            scale=scaling,
        )
        pieces += [causal[:, done:start], output.transpose(1, 2)]
        done = stop
    return torch.cat([*pieces, causal[:, done:]], dim=1)


def _window_mask(query: Tensor, window: int | None) -> Tensor | None:
    """A token sees itself and the `window - 1` before it. None where the window hides nothing."""
    length = query.shape[2]
    if window is None or length <= window:
        return None
    return query.new_ones((length, length), dtype=torch.bool).tril_().triu_(1 - window)


def _ungrouped(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """With a key and value head for each query head. Heads are the second dimension."""
    group = query.shape[1] // key.shape[1]
    return key.repeat_interleave(group, dim=1), value.repeat_interleave(group, dim=1)


@torch.compiler.assume_constant_result
def _has_flash(device: torch.device, dtype: torch.dtype, head_width: int) -> bool:
    return (
        device.type == "cuda"
        and torch.backends.cuda.is_flash_attention_available()
        and dtype == torch.bfloat16
        and head_width % 8 == 0
        and head_width <= 256
        and torch.cuda.get_device_capability(device) >= (8, 0)
    )


def _flash(
    query: Tensor, key: Tensor, value: Tensor, packing: Packing, scaling: float, window: int | None
) -> Tensor:
    query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    # Tokens seen to the left and to the right, where -1 is all.
    reach = (window - 1 if window else -1, 0 if packing.causal else -1)
    options: dict[str, Any] = {"scale": scaling, "window_size": reach}
    if _FLASH_TAKES_GROUPS:
        options["enable_gqa"] = True
    else:
        key, value = _ungrouped(query, key, value)
    boundaries, longest = packing.boundaries, packing.longest
    output = varlen_attn(query, key, value, boundaries, boundaries, longest, longest, **options)
    assert isinstance(output, Tensor)
    return output.unsqueeze(0)
