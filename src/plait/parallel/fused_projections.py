"""One matmul for the queries, keys and values, and one for an MLP's gate and up projections.

The weights stay where they are: in the flat buffer they already follow each other.
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from plait.models.sublayers import INPUT_PROJECTIONS
from plait.parallel.accumulating_layers import AccumulatingLinear, Matrix, linear


class FusedProjections(nn.Module):
    """The first of its layers to be called with some inputs multiplies for all."""

    def __init__(self, layers: Sequence[AccumulatingLinear]) -> None:
        super().__init__()
        self.layers, self.widths = list(layers), [len(layer.weight) for layer in layers]
        first = layers[0].weight
        assert first.grad is not None
        shape = sum(self.widths), first.shape[1]
        # Through `data`, or gathering other weights of the buffer would count as changing these.
        self.weight = nn.Parameter(first.new_empty(0))
        self.weight.data = first.detach().as_strided(shape, first.stride())
        self.weight.grad_dtype = first.grad.dtype
        self.weight.grad = first.grad.as_strided(shape, first.stride())
        self.matrix = Matrix(self, "weight", layers[0].matrix.gradients)
        self.waiting: dict[int, tuple[Tensor, Tensor]] = {}
        """The inputs and the outputs of each layer that has not been called yet."""

    def forward(self, place: int, inputs: Tensor) -> Tensor:
        if place not in self.waiting or self.waiting[place][0] is not inputs:
            for at, outputs in enumerate(linear(inputs, self.matrix, self._bias()).split(self.widths, -1)):
                self.waiting[at] = inputs, outputs
        return self.waiting.pop(place)[1]

    def _bias(self) -> Tensor | None:
        biases = [layer.bias for layer in self.layers]
        if all(bias is None for bias in biases):
            return None
        pairs = zip(biases, self.widths, strict=True)
        return torch.cat([self.weight.new_zeros(width) if bias is None else bias for bias, width in pairs])


def fuse_projections(block: nn.Module) -> None:
    """Fuses the projections that train in full. Their weights must already be in the flat buffers."""
    for parent in list(block.modules()):
        layers = [child for name, child in parent.named_children() if name in INPUT_PROJECTIONS]
        trainable = [
            each for each in layers if isinstance(each, AccumulatingLinear) and _trains_in_full(each)
        ]
        if len(trainable) == len(layers) > 1 and all(_follows(*pair) for pair in pairwise(trainable)):
            fused = FusedProjections(trainable)
            for place, layer in enumerate(trainable):
                layer.fused, layer.place = fused, place


def _trains_in_full(layer: AccumulatingLinear) -> bool:
    return layer.adapter is None and layer.weight.requires_grad


def _follows(first: AccumulatingLinear, second: AccumulatingLinear) -> bool:
    one, other = first.weight, second.weight
    return bool(
        one.untyped_storage() is other.untyped_storage()
        and one.storage_offset() + one.numel() == other.storage_offset()
        and one.shape[1] == other.shape[1]
    )
