"""The layers that stand in for a block's Linears, and for the embedding, in a TP group.

Each collective's backward pass is its transpose. So the gradient of whatever several ranks hold alike, be it
rows or a weight, is the sum of theirs, with and without sequence parallelism.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from plait.parallel.accumulating_layers import AccumulatingLinear, Matrix, MatrixGradients, embed, linear
from plait.parallel.tensor.group import TensorParallelGroup
from plait.parallel.tensor.operators import all_gather_matmul, all_reduce, matmul_reduce


@dataclass
class TensorParallelContext:
    """What a part's tensor-parallel layers need to know of the call in progress."""

    group: TensorParallelGroup
    shape: torch.Size | None = None
    """Under sequence parallelism, the shape of the block's whole input."""
    gradients: MatrixGradients = field(default_factory=MatrixGradients)


class ColumnParallelLinear(AccumulatingLinear):
    """Computes some of the output columns. It has that share of an adapter's `up`, and all of `down`."""

    def __init__(self, stock: nn.Linear, tp_context: TensorParallelContext) -> None:
        super().__init__(stock, tp_context.gradients)
        self.products: list[Tensor] = []
        """Its input's product with each of its `matrices`, if the all-gather has already computed them."""

    @property
    def matrices(self) -> list[Matrix]:
        return [self.matrix] if self.adapter is None else [self.matrix, self.down]

    def forward(self, inputs: Tensor) -> Tensor:
        if not self.products:
            return super().forward(inputs)
        (product, *low), self.products = self.products, []
        if self.adapter is not None:
            product = product + linear(low[0] * self.adapter.scale, self.up)
        return product if self.bias is None else product + self.bias


class FusedHeads(AccumulatingLinear):
    """Attention's queries, keys and values from one matrix.

    A rank's heads are three runs of its rows, where a checkpoint's shard is one. So each rank keeps the
    matrix whole, as it keeps a norm, and multiplies by its own rows only.
    """

    def __init__(self, stock: nn.Linear, tp_context: TensorParallelContext) -> None:
        super().__init__(stock, tp_context.gradients)
        third = stock.out_features // 3
        own = tp_context.group.share(third)
        self.runs = [slice(at * third + own.start, at * third + own.stop) for at in range(3)]
        self.matrices = [Matrix(self, "weight", tp_context.gradients, run) for run in self.runs]
        if self.adapter is not None:
            self.matrices.append(self.down)
            self.ups = [Matrix(self.adapter, "up", tp_context.gradients, run) for run in self.runs]
        self.products: list[Tensor] = []

    def forward(self, inputs: Tensor) -> Tensor:
        products, self.products = self.products or [linear(inputs, each) for each in self.matrices], []
        if self.adapter is not None:
            low = products[3] * self.adapter.scale
            products = [product + linear(low, up) for product, up in zip(products[:3], self.ups, strict=True)]
        outputs = torch.cat(products, dim=-1)
        return outputs if self.bias is None else outputs + torch.cat([self.bias[run] for run in self.runs])


class RowParallelLinear(AccumulatingLinear):
    """Takes some of the input columns, and reduces the partial outputs. An adapter has all of `up`."""

    def __init__(self, stock: nn.Linear, tp_context: TensorParallelContext) -> None:
        super().__init__(stock, tp_context.gradients)
        self.tp_context = tp_context

    def forward(self, inputs: Tensor) -> Tensor:
        factors, matrices = [inputs.flatten(0, -2)], [self.matrix]
        if self.adapter is not None:
            factors.append(linear(factors[0], self.down) * self.adapter.scale)
            matrices.append(self.up)
        scatter = self.tp_context.shape is not None
        rows = matmul_reduce(factors, matrices, self.tp_context.group, scatter=scatter)
        rows = rows[None] if scatter else rows.unflatten(0, inputs.shape[:-1])
        return rows if self.bias is None else rows + self.bias


class VocabParallelEmbedding(nn.Module):
    """Holds this rank's share of the vocabulary."""

    def __init__(self, stock: nn.Embedding, ranks: TensorParallelGroup) -> None:
        super().__init__()
        self.weight, self.ranks, self.own = stock.weight, ranks, ranks.share(stock.num_embeddings)
        # One that is another rank's then matches no id here.
        self.padding = None if stock.padding_idx is None else stock.padding_idx - self.own.start

    def forward(self, ids: Tensor) -> Tensor:
        local = ids.clamp(self.own.start, self.own.stop - 1)
        rows = embed(local - self.own.start, self.weight, self.padding)
        return all_reduce(rows * (local == ids).unsqueeze(-1), self.ranks)


def gather_on_entry(
    entry: nn.Module,
    column_parallel: Sequence[ColumnParallelLinear | FusedHeads],
    tp_context: TensorParallelContext,
) -> None:
    """Attention reshapes by its input, so the gathering cannot wait for the Linears inside it.

    They are handed their products, and the module an empty input of the whole shape.
    """

    def hook(_: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if (shape := tp_context.shape) is None:
            return None
        own, fused = (
            (arguments[0] if arguments else options["hidden_states"]).squeeze(0),
            column_parallel[0].fused,
        )
        matrices = [matrix for layer in column_parallel for matrix in layer.matrices]
        tokens = shape[:-1].numel()
        if fused is None:
            products = list(all_gather_matmul(own, matrices, tp_context.group, tokens))
        else:
            (product,) = all_gather_matmul(own, [fused.matrix], tp_context.group, tokens)
            products = [product.split(fused.widths, dim=1)[layer.place] for layer in column_parallel]
        for layer in column_parallel:
            layer.products = [products.pop(0).unflatten(0, shape[:-1]) for _ in layer.matrices]
        empty = own.new_empty(()).expand(shape)
        return ((empty, *arguments[1:]), options) if arguments else ((), {**options, "hidden_states": empty})

    entry.register_forward_pre_hook(hook, with_kwargs=True)
