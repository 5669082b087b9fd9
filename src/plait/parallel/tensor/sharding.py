"""Splits a part's matrices over a TP group, before any of them is read."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from plait.models.interface import Part
from plait.models.lora.linear import adapter_of
from plait.models.sublayers import FUSED, divide_heads, find_sublayers
from plait.models.weights.tensor_files import Region, whole
from plait.parallel.tensor.group import TensorParallelGroup
from plait.parallel.tensor.layers import (
    ColumnParallelLinear,
    FusedHeads,
    RowParallelLinear,
    TensorParallelContext,
    VocabParallelEmbedding,
    gather_on_entry,
)


@dataclass(frozen=True)
class Cut:
    region: Region
    by_kv_heads: bool = False
    """Whether other ranks of the group may have the same."""


def split_layers(part: Part, num_kv_heads: int, tp_context: TensorParallelContext) -> dict[nn.Parameter, Cut]:
    """Splits attention heads and MLP columns, as in Megatron-LM. All other weights are replicated."""
    ranks = tp_context.group
    cuts: dict[nn.Parameter, Cut] = {}
    for block in part.layers:
        for sublayer in find_sublayers(block):
            column_parallel: list[ColumnParallelLinear | FusedHeads] = []
            for name in sublayer.column_parallel:
                stock: Any = block.get_submodule(name)
                if name.endswith(FUSED):
                    column_parallel.append(FusedHeads(stock, tp_context))
                    block.set_submodule(name, column_parallel[-1])
                    continue
                grouped = name in sublayer.kv_projections
                own = (
                    _key_rows(stock.out_features, num_kv_heads, ranks)
                    if grouped
                    else ranks.share(stock.out_features)
                )
                adapter = adapter_of(stock)
                outputs = [*stock.parameters(recurse=False), *([adapter.up] if adapter else [])]
                cuts |= {weight: Cut(_along(0, own, weight), grouped) for weight in outputs}
                column_parallel.append(ColumnParallelLinear(stock, tp_context))
                block.set_submodule(name, column_parallel[-1])
            stock = block.get_submodule(sublayer.row_parallel)
            adapter, own = adapter_of(stock), ranks.share(stock.in_features)
            inputs = [stock.weight, *([adapter.down] if adapter else [])]
            cuts |= {weight: Cut(_along(1, own, weight)) for weight in inputs}
            block.set_submodule(sublayer.row_parallel, RowParallelLinear(stock, tp_context))
            entry = block.get_submodule(sublayer.entry)
            divide_heads(entry, ranks.size)
            gather_on_entry(entry, column_parallel, tp_context)
    return cuts


def split_vocabulary(backbone: Part, head: nn.Linear, ranks: TensorParallelGroup) -> dict[nn.Parameter, Cut]:
    weights: list[Any] = [head.weight]
    for name, module in list(backbone.modules.named_modules()):
        if type(module) is nn.Embedding:
            backbone.modules.set_submodule(name, VocabParallelEmbedding(module, ranks))
            weights.append(module.weight)
    return {weight: Cut(_along(0, ranks.share(len(weight)), weight)) for weight in weights}


def _key_rows(rows: int, heads: int, ranks: TensorParallelGroup) -> range:
    first, width = heads * ranks.index // ranks.size, rows // heads
    return range(first * width, (first + max(1, heads // ranks.size)) * width)


def _along(dimension: int, own: range, weight: nn.Parameter) -> Region:
    region = whole(weight.shape)
    return (*region[:dimension], slice(own.start, own.stop), *region[dimension + 1 :])
