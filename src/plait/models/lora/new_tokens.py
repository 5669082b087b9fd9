"""Trains new tokens while the rest of the embedding and the head is frozen.

Their rows are small parameters of their own. So the old rows have no gradient, moment or weight decay.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from plait.models.weights.lazy_model import LazyModel
from plait.models.weights.tensor_files import Region, Stored


class NewRows(nn.Module):
    def __init__(self, ids: range, weight: nn.Parameter) -> None:
        super().__init__()
        self.ids, self.weight = ids, weight


class EmbeddingWithNewRows(nn.Module):
    def __init__(self, stock: nn.Module, new_rows: NewRows) -> None:
        super().__init__()
        self.stock, self.new_rows = stock, new_rows

    def forward(self, ids: Tensor) -> Tensor:
        new, old = self.new_rows.ids, self.stock(ids)
        nearest = ids.clamp(new.start, new.stop - 1)
        # fp32 makes the backward pass sum over a token's occurrences in fp32.
        rows = functional.embedding(nearest - new.start, self.new_rows.weight.float())
        return torch.where((nearest == ids).unsqueeze(-1), rows.to(old.dtype), old)


class HeadWithNewRows(nn.Module):
    def __init__(self, stock: nn.Linear, new_rows: NewRows) -> None:
        super().__init__()
        self.weight, self.out_features, self.new_rows = stock.weight, stock.out_features, new_rows

    def forward(self, hidden: Tensor) -> Tensor:
        ids, new = self.new_rows.ids, functional.linear(hidden, self.new_rows.weight)
        return functional.linear(hidden, self.weight).slice_scatter(new, -1, ids.start, ids.stop)

    @torch.no_grad()
    def refresh(self, own: range) -> tuple[slice, slice]:
        """Copy the new rows into `weight`, which holds the ids `own`, so that one matmul gives all logits.

        Returns where those rows are in `weight`, and in `new_rows`.
        """
        ids = self.new_rows.ids
        start = max(ids.start, own.start)
        stop = max(start, min(ids.stop, own.stop))
        here, there = (slice(start - first, stop - first) for first in (own.start, ids.start))
        self.weight.data[here] = self.new_rows.weight[there]
        return here, there


def separate_new_rows(backbone: LazyModel, ids: range) -> None:
    """Give these rows of a causal language model's embedding and head parameters of their own."""
    module = backbone.module
    embedding, head = module.get_input_embeddings(), module.get_output_embeddings()
    rows = {}
    for matrix in {embedding.weight, head.weight}:
        rows[matrix] = nn.Parameter(matrix.new_empty(len(ids), matrix.shape[1]))
        backbone.stored[rows[matrix]] = _Rows(backbone.stored[matrix], ids)
    module.set_input_embeddings(EmbeddingWithNewRows(embedding, NewRows(ids, rows[embedding.weight])))
    module.set_output_embeddings(HeadWithNewRows(head, NewRows(ids, rows[head.weight])))


def merge_new_rows(lazy_model: LazyModel) -> LazyModel:
    """Undo `separate_new_rows`, in place, with whatever values the rows now have."""
    for name, layer in list(layers_with_new_rows(lazy_model.module)):
        if isinstance(layer, EmbeddingWithNewRows):
            stock: Any = layer.stock
        else:
            stock = nn.Linear(layer.weight.shape[1], layer.out_features, bias=False, device="meta")
            stock.weight = layer.weight
        lazy_model.module.set_submodule(name, stock)
        matrix, rows = lazy_model.stored[stock.weight], lazy_model.stored[layer.new_rows.weight]
        lazy_model.stored[stock.weight] = _Replaced(matrix, rows, layer.new_rows.ids)
    return lazy_model


def layers_with_new_rows(root: nn.Module) -> Iterator[tuple[str, EmbeddingWithNewRows | HeadWithNewRows]]:
    for name, layer in root.named_modules():
        if isinstance(layer, EmbeddingWithNewRows | HeadWithNewRows):
            yield name, layer


def all_but_new_rows(root: nn.Module) -> list[nn.Parameter]:
    new = {layer.new_rows.weight for _, layer in layers_with_new_rows(root)}
    return [weight for weight in root.parameters() if weight not in new]


@dataclass(frozen=True)
class _Rows:
    matrix: Stored
    ids: range

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.ids), self.matrix.shape[1]

    def __getitem__(self, region: Region, /) -> Tensor:
        ids = self.ids[region[0]]
        return self.matrix[slice(ids.start, ids.stop), region[1]]


@dataclass(frozen=True)
class _Replaced:
    matrix: Stored
    rows: Stored
    ids: range

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.matrix.shape)

    def __getitem__(self, region: Region, /) -> Tensor:
        (wanted, columns), first = region, self.ids.start
        values = self.matrix[region].to(torch.float32, copy=True)
        start, stop = max(wanted.start, first), min(wanted.stop, self.ids.stop)
        if start < stop:
            rows = self.rows[slice(start - first, stop - first), columns]
            values[start - wanted.start : stop - wanted.start] = rows
        return values
