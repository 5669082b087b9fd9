"""Attention whose queries, keys and values come from one matrix, in a tensor group.

A rank's heads are three runs of its rows, where a checkpoint's shard is one. So each rank keeps the matrix
whole, as it keeps a norm, and multiplies by its own rows only.
"""

from typing import Any

from torch import Tensor, nn
from torch.nn.functional import linear

from plait.models.adapted import adapter_of
from plait.runtime.split_layers import Spread, whole_rows
from plait.runtime.tensor_group import TensorGroup


class FusedHeads(nn.Module):
    def __init__(self, stock: nn.Linear, ranks: TensorGroup) -> None:
        super().__init__()
        self.weight, self.bias, self.adapter = stock.weight, stock.bias, adapter_of(stock)
        self.own = ranks.share(stock.out_features // 3)

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = linear(inputs, self._own(self.weight), None if self.bias is None else self._own(self.bias))
        if self.adapter is None:
            return outputs
        return outputs + linear(
            linear(inputs, self.adapter.down) * self.adapter.scale, self._own(self.adapter.up)
        )

    def _own(self, rows: Tensor) -> Tensor:
        return rows.unflatten(0, (3, -1))[:, self.own.start : self.own.stop].flatten(0, 1)


def gather_whole_on_entry(entry: nn.Module, spread: Spread) -> None:
    def hook(_: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if (shape := spread.shape) is None:
            return None
        own, *others = arguments
        return whole_rows(own.squeeze(0), spread.ranks, shape[:-1].numel()).view(shape), *others

    entry.register_forward_pre_hook(hook)
