"""The layers that stand in for a block's Linears, and for the embedding, in a tensor group.

Each collective's backward pass is its transpose. So the gradient of whatever several ranks hold alike, be it
rows or a weight, is the sum of theirs, with and without sequence parallelism.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from plait.models.adapted import adapter_of
from plait.runtime.collectives import Pending, wait_for
from plait.runtime.layers import MatrixGradients, embed, linear, through
from plait.runtime.tensor_group import TensorGroup


@dataclass
class Tape:
    """The fused products of one call of a block, which a selective recomputation replays."""

    results: deque[list[Tensor]] = field(default_factory=deque)
    recorded: bool = False


@dataclass
class Spread:
    """What a part's split layers need to know of the call in progress."""

    ranks: TensorGroup
    shape: torch.Size | None = None
    """Of the block's whole input, while each rank has only its own rows."""
    tape: Tape | None = None
    gradients: MatrixGradients = field(default_factory=MatrixGradients)

    @contextmanager
    def during(self, shape: torch.Size | None, tape: Tape | None) -> Iterator[None]:
        self.shape, self.tape = shape, tape
        try:
            yield
        finally:
            self.shape = self.tape = None
        if tape:
            tape.recorded = True

    def taped(self, compute: Callable[[], list[Tensor]]) -> list[Tensor]:
        if self.tape is None:
            return compute()
        if self.tape.recorded:
            return self.tape.results.popleft()
        self.tape.results.append(compute())
        return [result.detach() for result in self.tape.results[-1]]


class _GatherThenMultiply(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, own: Tensor, spread: Spread, tokens: int, *weights: Tensor
    ) -> tuple[Tensor, ...]:
        # Only its own rows are kept, and gathered again for the weights' gradients.
        context.save_for_backward(own if any(weight.requires_grad for weight in weights) else None)
        context.spread, context.weights = spread, weights
        matrices = [weight.T for weight in weights]
        return tuple(spread.taped(lambda: spread.ranks.gather_and_multiply(own, matrices, tokens)[1]))

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (own,), ranks, matrices = context.saved_tensors, context.spread.ranks, context.spread.gradients
        pairs = list(zip(gradients, context.weights, strict=True))
        meanwhile: Pending = [ranks.in_gap] if own is None or matrices.put_off is not None else []
        if own is not None:
            whole, arriving = ranks.start_gathering(own, len(gradients[0]))
            meanwhile += [wait for _, pending in arriving for wait in pending]
            meanwhile += [
                partial(matrices.add, weight.grad, gradient.T, whole)
                for gradient, weight in pairs
                if weight.requires_grad
            ]
        result = None
        if context.needs_input_grad[0]:
            result = ranks.multiply_and_scatter(pairs, meanwhile)
        else:
            wait_for(meanwhile)
        return result, None, None, *[None] * len(pairs)


class _MultiplyThenReduce(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, spread: Spread, *factors: Tensor) -> Tensor:
        """Rows and a weight, and for an adapter its own rows and weight. Their products are added."""
        pairs, scattered = list(zip(factors[::2], factors[1::2], strict=True)), spread.shape is not None
        context.save_for_backward(*(rows if weight.requires_grad else None for rows, weight in pairs))
        context.spread, context.weights = spread, factors[1::2]
        context.tokens = len(factors[0]) if scattered else None
        reduce = spread.ranks.multiply_and_scatter if scattered else spread.ranks.multiply_and_sum
        return spread.taped(lambda: [reduce([(rows, weight.T) for rows, weight in pairs])])[0]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved, ranks, weights = context.saved_tensors, context.spread.ranks, list(context.weights)
        whole, results = (
            ranks.sum_and_multiply(gradient, weights)
            if context.tokens is None
            else ranks.gather_and_multiply(gradient, weights, context.tokens)
        )
        for rows, weight in zip(saved, weights, strict=True):
            if rows is not None:
                context.spread.gradients.add(weight.grad, whole.T, rows)
        return None, *(each for result in results for each in (result, None))


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, own: Tensor, ranks: TensorGroup, tokens: int) -> Tensor:
        context.ranks = ranks
        whole, arriving = ranks.start_gathering(own, tokens)
        wait_for([wait for _, pending in arriving for wait in pending])
        return whole

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.ranks.scatter(gradient), None, None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, term: Tensor, ranks: TensorGroup) -> Tensor:
        context.ranks = ranks
        return ranks.sum_and_multiply(term, [])[0]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.ranks.sum_and_multiply(gradient, [])[0], None


def whole_rows(own: Tensor, ranks: TensorGroup, tokens: int) -> Tensor:
    return own if ranks.size == 1 else _Gather.apply(own, ranks, tokens)


class WideningLinear(nn.Module):
    """Has some of the outputs, and so some of an adapter's `up` and all of its `down`."""

    def __init__(self, stock: nn.Linear, spread: Spread) -> None:
        super().__init__()
        self.weight, self.bias, self.adapter, self.spread = (
            stock.weight,
            stock.bias,
            adapter_of(stock),
            spread,
        )
        self.products: list[Tensor] = []
        """Of its input with each of its `matrices`, where the gathering has made them."""

    @property
    def matrices(self) -> list[Tensor]:
        return [self.weight] if self.adapter is None else [self.weight, self.adapter.down]

    def forward(self, inputs: Tensor) -> Tensor:
        if not self.products:
            return through(self, inputs, self.spread.gradients)
        (product, *low), self.products = self.products, []
        if self.adapter is not None:
            product = product + linear(
                low[0] * self.adapter.scale, self.adapter.up, None, self.spread.gradients
            )
        return product if self.bias is None else product + self.bias


class NarrowingLinear(nn.Module):
    """Has some of the inputs, and so a term of every output. So has an adapter, with all of its `up`."""

    def __init__(self, stock: nn.Linear, spread: Spread) -> None:
        super().__init__()
        self.weight, self.bias, self.adapter, self.spread = (
            stock.weight,
            stock.bias,
            adapter_of(stock),
            spread,
        )

    def forward(self, inputs: Tensor) -> Tensor:
        factors = [inputs.flatten(0, -2), self.weight]
        if self.adapter is not None:
            low = linear(factors[0], self.adapter.down, None, self.spread.gradients)
            factors += [low * self.adapter.scale, self.adapter.up]
        rows = _MultiplyThenReduce.apply(self.spread, *factors)
        rows = rows.unflatten(0, inputs.shape[:-1]) if self.spread.shape is None else rows[None]
        return rows if self.bias is None else rows + self.bias


class SplitEmbedding(nn.Module):
    """Has some of the vocabulary."""

    def __init__(self, stock: nn.Embedding, ranks: TensorGroup) -> None:
        super().__init__()
        self.weight, self.ranks, self.own = stock.weight, ranks, ranks.share(stock.num_embeddings)
        # One that is another rank's then matches no id here.
        self.padding = None if stock.padding_idx is None else stock.padding_idx - self.own.start

    def forward(self, ids: Tensor) -> Tensor:
        local = ids.clamp(self.own.start, self.own.stop - 1)
        rows = embed(local - self.own.start, self.weight, self.padding)
        return _Sum.apply(rows * (local == ids).unsqueeze(-1), self.ranks)


def gather_on_entry(entry: nn.Module, widening: Sequence[WideningLinear], spread: Spread) -> None:
    """Attention reshapes by its input, so the gathering cannot wait for the Linears inside it.

    They are handed their products, and the module an empty input of the whole shape.
    """

    def hook(_: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if (shape := spread.shape) is None:
            return None
        own = (arguments[0] if arguments else options["hidden_states"]).squeeze(0)
        weights = (matrix for layer in widening for matrix in layer.matrices)
        products = iter(_GatherThenMultiply.apply(own, spread, shape[:-1].numel(), *weights))
        for layer in widening:
            layer.products = [next(products).unflatten(0, shape[:-1]) for _ in layer.matrices]
        empty = own.new_empty(()).expand(shape)
        return ((empty, *arguments[1:]), options) if arguments else ((), options | {"hidden_states": empty})

    entry.register_forward_pre_hook(hook, with_kwargs=True)
