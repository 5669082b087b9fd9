"""The inputs of a microbatch, and the activations that pass from block to block."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Generic, Self

import torch
from torch import Tensor
from typing_extensions import TypeVar

from plait.kernels.attention.packed import Packing

Array = TypeVar("Array", default=Tensor)
"""Data workers collate NumPy arrays, which the trainer turns into tensors."""
_NO_FEATURES = torch.empty(0, device="meta")


@dataclass(frozen=True, kw_only=True)
class Inputs(Generic[Array]):
    lengths: Sequence[int]
    """The number of tokens of each sample or item, inside the part that runs it."""
    loss_weights: Array | None = None
    """A factor on the loss of each target token or generated image. None weighs them all 1."""
    features: Tensor = _NO_FEATURES
    """The output of the previous part or pipeline stage, if there is one."""

    def map(self, kind: type, change: Callable[[Any], Any]) -> Any:
        """Returns a copy in which `change` is applied to each value of this kind, also inside lists."""

        def changed(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(changed, value))
            return change(value) if isinstance(value, kind) else value

        return replace(self, **{each.name: changed(getattr(self, each.name)) for each in fields(self)})


@dataclass(frozen=True, kw_only=True)
class ItemInputs(Inputs[Array]):
    """A microbatch of an encoder or a generator, and of its projector."""

    items: list[Array]
    """Each item's pixels or audio features. After the first pipeline stage they are meta tensors."""
    backbone_tokens: Sequence[int]
    """The number of tokens that each item has in the backbone."""
    notes: Sequence[tuple[int, ...]]
    """Each item's `Item.note`. A dummy item has an empty one."""
    seeds: Sequence[int] = ()
    """The seed of each generated image's noise."""


@dataclass(frozen=True, kw_only=True)
class TextInputs(Inputs[Array]):
    """A microbatch of the backbone: its samples, packed into one sequence."""

    input_ids: Array
    position_ids: Array
    cu_seqlens: Array
    output_positions: Array
    """The positions whose final hidden state is needed: the supervised ones, then the generators' queries."""
    targets: Array
    """The label that each supervised position predicts."""
    feature_positions: Array | None = None
    """The position of each of the `features`, or None if the samples have no encoded item."""
    item_spans: Sequence[tuple[int, int]] = ()
    """The start and stop of each encoded item."""

    def packing(self: "TextInputs[Tensor]") -> Packing:
        return Packing(list(self.lengths), self.cu_seqlens, causal=True)


@dataclass(frozen=True)
class Activations:
    """What a stem or a block passes to the next block."""

    hidden: Tensor
    block_arguments: Mapping[str, Any] | Sequence[Mapping[str, Any]] = field(default_factory=dict)
    """The keyword arguments of all blocks, or a list with those of each block."""
    deepstack: Sequence[Tensor] = ()
    """Features of `hidden`'s shape that travel with it through the blocks, as in Qwen3-VL."""
    order: Tensor | None = None
    """The permutation of the tokens, if the stem has rearranged them for window attention."""
    full_shape: torch.Size | None = None
    """Under sequence parallelism, the shape of `hidden` before it was sharded."""
    attended: Tensor | None = None
    """Between the two slices of a block, the output of its attention."""

    def arguments_of(self, block: int) -> Mapping[str, Any]:
        arguments = self.block_arguments
        return arguments if isinstance(arguments, Mapping) else arguments[block]

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        """Applies `change` to the hidden states and to each deepstack feature."""
        return replace(self, hidden=change(self.hidden), deepstack=list(map(change, self.deepstack)))
