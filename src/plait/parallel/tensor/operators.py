"""A TP group's collectives with their gradients, each pass of which is one operator to the compiler."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from plait.distributed.collectives import Pending, wait_for
from plait.kernels.operators import ordered_operator, owner_of
from plait.parallel.accumulating_layers import Matrix
from plait.parallel.tensor.group import TensorParallelGroup


def all_gather_matmul(
    own: Tensor, matrices: Sequence[Matrix], ranks: TensorParallelGroup, tokens: int
) -> Any:
    """All-gathers the tokens, and multiplies them by each matrix's transpose."""
    handles, weights = [each.handle for each in matrices], [each.weight for each in matrices]
    if not _needs_gradient(own, *weights):
        return _all_gather_matmul(ranks.handle, own, weights, tokens)
    return _AllGatherMatmul.apply(ranks.handle, handles, tokens, own, *weights)


def matmul_reduce(
    factors: Sequence[Tensor], matrices: Sequence[Matrix], ranks: TensorParallelGroup, *, scatter: bool
) -> Tensor:
    """The sum of each factor times its matrix's transpose, over the ranks: all rows, or this rank's own."""
    own = (factors[0].shape[0] + ranks.size - 1) // ranks.size if scatter else None
    handles, weights = [each.handle for each in matrices], [each.weight for each in matrices]
    if not _needs_gradient(*factors, *weights):
        return _matmul_reduce(ranks.handle, list(factors), weights, own)
    return _MatmulReduce.apply(ranks.handle, handles, own, *factors, *weights)


def _needs_gradient(*tensors: Tensor) -> bool:
    """Where none does, the compiler miscounts the arguments of a `forward` that takes any number."""
    return torch.is_grad_enabled() and any(each.requires_grad for each in tensors)


def all_gather(own: Tensor, ranks: TensorParallelGroup, tokens: int) -> Tensor:
    """All-gathers the tokens outside the blocks."""
    return own if ranks.size == 1 else _AllGather.apply(own, ranks, tokens)


def all_reduce(term: Tensor, ranks: TensorParallelGroup) -> Tensor:
    return _AllReduce.apply(term, ranks.handle)


@ordered_operator(lambda _, own, weights, tokens: [own.new_empty(tokens, each.shape[0]) for each in weights])
def _all_gather_matmul(group: Tensor, own: Tensor, weights: list[Tensor], tokens: int) -> list[Tensor]:
    return owner_of(group).gather_and_multiply(own, [weight.T for weight in weights], tokens)[1]


@ordered_operator(lambda _, __, weights, ___, ____, rows: weights[0].new_empty(rows, weights[0].shape[1]))
def _all_gather_matmul_backward(
    group: Tensor,
    matrices: list[Tensor],
    weights: list[Tensor],
    gradients: list[Tensor],
    own: Tensor | None,
    rows: int,
) -> Tensor:
    """Gives the gradient of so many own `rows`, which may be none. `own` is given if any weight learns."""
    ranks, owners = owner_of(group), list(map(owner_of, matrices))
    meanwhile: Pending = [ranks.in_gap] if own is None or owners[0].gradients.deferred is not None else []
    if own is not None:
        whole, arriving = ranks.start_gathering(own, len(gradients[0]))
        meanwhile += [wait for _, pending in arriving for wait in pending]
        meanwhile += [
            partial(matrix.add_gradient, gradient, whole)
            for matrix, gradient in zip(owners, gradients, strict=True)
        ]
    if rows:
        return ranks.multiply_and_scatter(list(zip(gradients, weights, strict=True)), meanwhile)
    wait_for(meanwhile)
    return weights[0].new_empty(0, weights[0].shape[1])


class _AllGatherMatmul(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, group: Tensor, matrices: list[Tensor], tokens: int, own: Tensor, *weights: Tensor
    ) -> tuple[Tensor, ...]:
        needs_own, *trainable = context.needs_input_grad[3:]
        # Only its own rows are kept, and gathered again for the weights' gradients.
        if any(trainable):
            context.save_for_backward(own)
        context.fixed, context.rows = (group, matrices, list(weights)), own.shape[0] if needs_own else 0
        return tuple(_all_gather_matmul(group, own, list(weights), tokens))

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (own,) = context.saved_tensors or (None,)
        result = _all_gather_matmul_backward(*context.fixed, list(gradients), own, context.rows)
        return None, None, None, result if context.needs_input_grad[3] else None, *[None] * len(gradients)


def _reduced_shape(_: Tensor, factors: list[Tensor], weights: list[Tensor], own: int | None) -> Tensor:
    return factors[0].new_empty(factors[0].shape[0] if own is None else own, weights[0].shape[0])


@ordered_operator(_reduced_shape)
def _matmul_reduce(group: Tensor, factors: list[Tensor], weights: list[Tensor], own: int | None) -> Tensor:
    ranks = owner_of(group)
    reduce = ranks.multiply_and_sum if own is None else ranks.multiply_and_scatter
    return reduce([(rows, weight.T) for rows, weight in zip(factors, weights, strict=True)])


@ordered_operator(lambda _, weights, tokens, *__: [each.new_empty(tokens, each.shape[1]) for each in weights])
def _matmul_reduce_backward(
    group: Tensor,
    weights: list[Tensor],
    tokens: int,
    scattered: bool,
    trainable: list[Tensor],
    factors: list[Tensor],
    gradient: Tensor,
) -> list[Tensor]:
    """`factors` are those of the matrices that are `trainable`."""
    ranks = owner_of(group)
    whole, results = (
        ranks.gather_and_multiply(gradient, weights, tokens)
        if scattered
        else ranks.sum_and_multiply(gradient, weights)
    )
    for matrix, rows in zip(trainable, factors, strict=True):
        owner_of(matrix).add_gradient(whole, rows)
    return results


class _MatmulReduce(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, group: Tensor, matrices: list[Tensor], own: int | None, *both: Tensor
    ) -> Tensor:
        factors, weights = list(both[: len(matrices)]), list(both[len(matrices) :])
        trainable = [at for at, learns in enumerate(context.needs_input_grad[-len(weights) :]) if learns]
        context.save_for_backward(*(factors[at] for at in trainable))
        context.fixed = (
            group,
            weights,
            factors[0].shape[0],
            own is not None,
            [matrices[at] for at in trainable],
        )
        return _matmul_reduce(group, factors, weights, own)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        results = _matmul_reduce_backward(*context.fixed, list(context.saved_tensors), gradient)
        return None, None, None, *results, *[None] * len(results)


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, own: Tensor, ranks: TensorParallelGroup, tokens: int) -> Tensor:
        context.ranks = ranks
        whole, arriving = ranks.start_gathering(own, tokens)
        wait_for([wait for _, pending in arriving for wait in pending])
        return whole

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.ranks.scatter(gradient), None, None


@ordered_operator(lambda _, term: term.new_empty(term.shape))
def _all_reduce(group: Tensor, term: Tensor) -> Tensor:
    return owner_of(group).sum_and_multiply(term, [])[0]


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, term: Tensor, group: Tensor) -> Tensor:
        context.group = group
        return _all_reduce(group, term)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _all_reduce(context.group, gradient), None


MATMULS = [_all_gather_matmul, _matmul_reduce]
"""The operators whose results selective recomputation keeps."""
