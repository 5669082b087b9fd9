"""A Linear and an Embedding whose weight gradients are added straight into `weight.grad`.

Autograd would build each one anew for every microbatch and then add it: an allocation and two passes
over memory of the weight's size, which for an embedding is nearly all zeros.
"""

from collections.abc import Callable, Container
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from plait.devices import describe
from plait.kernels.operators import handle_for, ordered_operator, owner_of
from plait.models.lora.linear import AdaptedLinear, adapter_of


def add_matmul(total: Tensor, left: Tensor, right: Tensor) -> None:
    """total += left @ right, where the factors may be of a narrower type."""
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    else:
        describe(total.device).add_matmul(total, left, right)


class MatrixGradients:
    """Adds up a part's matrices' gradients, at once or later."""

    def __init__(self) -> None:
        self.deferred: list[Callable[[], object]] | None = None
        self.copies_factors = False
        """Whether what is put off needs copies, as in compiled blocks, which reuse their memory."""

    def add(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        if self.deferred is None:
            add_matmul(total, left, right)
            return
        factors = (each.detach().clone() if self.copies_factors else each.detach() for each in (left, right))
        self.deferred.append(partial(add_matmul, total, *factors))


class Matrix:
    """A module's weight, or a run of its rows. It is looked up at each use, since FSDP2 swaps it."""

    def __init__(self, module: nn.Module, name: str, gradients: MatrixGradients, rows: slice | None = None):
        self.module, self.name, self.gradients, self.rows = module, name, gradients, rows
        self.handle = handle_for(self)

    @property
    def weight(self) -> Tensor:
        return self._own(getattr(self.module, self.name))

    def add_gradient(self, gradient: Tensor, inputs: Tensor) -> None:
        """Adds the weight's gradient, given that of `inputs @ weight.T`. A frozen weight gets none."""
        if (parameter := getattr(self.module, self.name)).requires_grad:
            self.gradients.add(self._own(parameter.grad), gradient.T, inputs)

    def _own(self, whole: Tensor) -> Tensor:
        return whole if self.rows is None else whole[self.rows]


@ordered_operator(lambda *_: None)
def _add_weight_gradient(matrix: Tensor, gradient: Tensor, inputs: Tensor) -> None:
    owner_of(matrix).add_gradient(gradient, inputs)


class _LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor, bias: Tensor | None, matrix: Tensor) -> Tensor:
        context.save_for_backward(rows)
        context.weight, context.matrix = weight, matrix
        return functional.linear(rows, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, None, Tensor | None, None]:
        needs_inputs, _, needs_bias, _ = context.needs_input_grad
        _add_weight_gradient(context.matrix, gradient, *context.saved_tensors)
        return (
            gradient @ context.weight if needs_inputs else None,
            None,
            gradient.sum(dim=0) if needs_bias else None,
            None,
        )


class _AdaptedFunction(torch.autograd.Function):
    """An adapter's terms are added by its products, which saves the passes that sums would take."""

    @staticmethod
    def forward(context: Any, rows: Tensor, layer: "AccumulatingLinear", down: Tensor, up: Tensor) -> Tensor:
        assert layer.adapter is not None
        context.scale, context.weights = layer.adapter.scale, (layer.weight, down, up)
        context.matrices = layer.down.handle, layer.up.handle
        low = rows @ down.T * context.scale
        context.save_for_backward(rows, low)
        # Not in place, since selective recomputation keeps the first product.
        return torch.addmm(functional.linear(rows, layer.weight, layer.bias), low, up.T)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, None, None, None]:
        (rows, low), (weight, down, up) = context.saved_tensors, context.weights
        low_gradient = gradient @ up * context.scale
        _add_weight_gradient(context.matrices[1], gradient, low)
        _add_weight_gradient(context.matrices[0], low_gradient, rows)
        result = (gradient @ weight).addmm_(low_gradient, down) if context.needs_input_grad[0] else None
        return result, None, None, None


class _EmbeddingFunction(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, ids: Tensor, weight: Tensor, padding: int | None) -> Tensor:
        context.save_for_backward(ids)
        context.weight, context.padding = weight, padding
        return functional.embedding(ids, weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, None, None]:
        ids, total = context.saved_tensors[0].flatten(), context.weight.grad
        rows = gradient.reshape(len(ids), -1).to(total.dtype)
        if context.padding is not None:
            rows = rows.masked_fill((ids == context.padding).unsqueeze(1), 0)
        total.index_add_(0, ids, rows)
        return None, None, None


def linear(inputs: Tensor, matrix: Matrix, bias: Tensor | None = None) -> Tensor:
    if not (weight := matrix.weight).requires_grad:
        return functional.linear(inputs, weight, bias)
    rows = _LinearFunction.apply(inputs.reshape(-1, inputs.shape[-1]), weight, bias, matrix.handle)
    return rows.view(*inputs.shape[:-1], rows.shape[1])


def embed(ids: Tensor, weight: Tensor, padding: int | None) -> Tensor:
    return _EmbeddingFunction.apply(ids, weight, padding)


class AccumulatingLinear(nn.Module):
    def __init__(self, stock: nn.Linear | AdaptedLinear, gradients: MatrixGradients) -> None:
        super().__init__()
        self.weight, self.bias, self.adapter = stock.weight, stock.bias, adapter_of(stock)
        self.matrix = Matrix(self, "weight", gradients)
        if self.adapter is not None:
            self.down, self.up = (Matrix(self.adapter, name, gradients) for name in ("down", "up"))
        self.fused: Any = None
        self.place = 0
        """The `FusedProjections` that multiply for it, if any, and its place among them."""

    def forward(self, inputs: Tensor) -> Tensor:
        if self.fused is not None:
            return self.fused(self.place, inputs)
        if self.adapter is None:
            return linear(inputs, self.matrix, self.bias)
        rows = _AdaptedFunction.apply(inputs.flatten(0, -2), self, self.adapter.down, self.adapter.up)
        return rows.unflatten(0, inputs.shape[:-1])


class AccumulatingEmbedding(nn.Module):
    def __init__(self, stock: nn.Embedding) -> None:
        super().__init__()
        self.weight, self.padding_idx = stock.weight, stock.padding_idx

    def forward(self, ids: Tensor) -> Tensor:
        return embed(ids, self.weight, self.padding_idx)


def accumulate_in_place(
    root: nn.Module, gradients: MatrixGradients, compiled: Container[nn.Module] = ()
) -> None:
    """Swap the trainable layers under `root`. Their weights keep their names, and must have a `grad`."""
    for parent in list(root.modules()):
        for name, child in parent.named_children():
            # Exact types: a subclass may compute something else.
            if type(child) is AdaptedLinear or (type(child) is nn.Linear and child.weight.requires_grad):
                setattr(parent, name, AccumulatingLinear(child, gradients))
            elif type(child) is nn.Embedding and child.weight.requires_grad and parent not in compiled:
                setattr(parent, name, AccumulatingEmbedding(child))
