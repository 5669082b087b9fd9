"""The ranks that split a part's matrices, and their collectives, each fused with the matmul beside it.

After StepCCL, a collective and its matmul are cut into chunks, so that one moves while another multiplies.
A rank's own rows are its piece of each chunk in turn, so gathered chunks need no reordering.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import import_module
from itertools import pairwise

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from plait.core.arithmetic import ceil_div
from plait.devices import describe
from plait.distributed.collectives import Calls, Pending, all_gather, start_reduce_scatter, wait_for
from plait.kernels.operators import handle_for

Products = Sequence[tuple[Tensor, Tensor]]
"""Pairs of matrices, whose products are to be added."""
# The symmetric workspace is made for passes of so many tokens. Growing it would hold the host.
_WORKSPACE_TOKENS = 16_384


class TensorParallelGroup:
    def __init__(
        self, group: dist.ProcessGroup | None = None, *, chunks: Callable[[int], int] = lambda _: 1
    ) -> None:
        self.group, self.count_chunks = group, chunks
        self.index, self.size = (group.rank(), group.size()) if group else (0, 1)
        self.handle = handle_for(self)
        self.in_gap: Callable[[], None] = lambda: None
        """Called between the launch of a block's collective and its wait."""

    def share(self, count: int) -> range:
        """This rank's share of a matrix's rows or columns."""
        return range(count * self.index // self.size, count * (self.index + 1) // self.size)

    def own_rows(self, whole: Tensor) -> Tensor:
        """Zeros make up a number of tokens that the ranks do not divide."""
        if self.size == 1:
            return whole
        padded = pad(whole, (0, 0, 0, -len(whole) % self.size))
        return torch.cat([self._by_rank(padded, chunk)[self.index] for chunk in self._chunks(len(whole))])

    def start_gathering(self, own: Tensor, tokens: int) -> tuple[Tensor, list[tuple[slice, Pending]]]:
        """All ranks' rows, and for each run of them what waits until it is there."""
        assert self.group
        whole, arriving = own.new_empty(len(own) * self.size, own.shape[1]), []
        for chunk in self._chunks(tokens):
            rows = self._by_rank(whole, chunk)
            rows[self.index] = own[chunk]
            arriving.append((self._in_whole(chunk), all_gather(rows, self.group)))
        return whole[:tokens], arriving

    def gather_and_multiply(
        self, own: Tensor, matrices: Sequence[Tensor], tokens: int
    ) -> tuple[Tensor, list[Tensor]]:
        """All-gathers the tokens, and returns them with their product with each matrix."""
        return self._multiply_on_arrival(*self.start_gathering(own, tokens), matrices)

    def sum_and_multiply(self, partial: Tensor, matrices: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """The sum of the ranks' rows, and its product with each matrix."""
        whole = partial.clone(memory_format=torch.contiguous_format)
        runs = map(self._in_whole, self._chunks(len(whole)))
        return self._multiply_on_arrival(
            whole, [(run, self.start_summing(whole[run])) for run in runs], matrices
        )

    def multiply_and_sum(self, products: Products) -> Tensor:
        """The sum over the ranks, on all of them."""
        left, right = products[0]
        whole, pending = left.new_empty(len(left), right.shape[1]), []
        for run in map(self._in_whole, self._chunks(len(whole))):
            _multiply(products, run, whole[run])
            pending += self.start_summing(whole[run])
        wait_for([self.in_gap, *pending])
        return whole

    def multiply_and_scatter(self, products: Products, meanwhile: Calls = ()) -> Tensor:
        """Multiplies, and reduce-scatters the result. `meanwhile` is called while the data move."""
        left, right = products[0]
        whole, pending = self._padded(left, right.shape[1]), []
        for chunk in self._chunks(len(left)):
            _multiply(products, self._in_whole(chunk), whole[: len(left)][self._in_whole(chunk)])
            pending += self._start_scattering(whole, chunk)
        wait_for([*(meanwhile or [self.in_gap]), *pending])
        return self.own_rows(whole)

    def scatter(self, partial: Tensor) -> Tensor:
        whole = self._padded(partial, partial.shape[1])
        whole[: len(partial)] = partial
        wait_for(
            [wait for chunk in self._chunks(len(partial)) for wait in self._start_scattering(whole, chunk)]
        )
        return self.own_rows(whole)

    def start_summing(self, partial: Tensor) -> Pending:
        """Starts an all-reduce in place."""
        if self.size == 1 or not partial.numel():
            return []
        return [dist.all_reduce(partial, group=self.group, async_op=True).wait]

    def _multiply_on_arrival(
        self, whole: Tensor, arriving: Sequence[tuple[slice, Pending]], matrices: Sequence[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        products = [whole.new_empty(len(whole), matrix.shape[1]) for matrix in matrices]
        if matrices:
            self.in_gap()
        for run, pending in arriving:
            wait_for(pending)
            for matrix, product in zip(matrices, products, strict=True):
                _multiply([(whole, matrix)], run, product[run])
        return whole, products

    def _start_scattering(self, whole: Tensor, chunk: slice) -> Pending:
        assert self.group
        return start_reduce_scatter(self._by_rank(whole, chunk), self.group)

    def _padded(self, like: Tensor, width: int) -> Tensor:
        whole = like.new_empty(len(like) + -len(like) % self.size, width)
        whole[len(like) :] = 0
        return whole

    def _chunks(self, tokens: int) -> list[slice]:
        """Cuts a rank's own tokens into the chunks that move one by one."""
        rows = ceil_div(tokens, self.size)
        count = min(rows, self.count_chunks(rows * self.size))
        return [slice(*ends) for ends in pairwise(rows * at // max(count, 1) for at in range(count + 1))]

    def _in_whole(self, chunk: slice) -> slice:
        return slice(chunk.start * self.size, chunk.stop * self.size)

    def _by_rank(self, whole: Tensor, chunk: slice) -> Tensor:
        return whole[self._in_whole(chunk)].unflatten(0, (self.size, -1))


class SymmetricGroup(TensorParallelGroup):
    """PyTorch's symmetric-memory operations move rows with the copy engines, which leaves the cores free.

    They take a chunk from each rank in turn, so here a rank's own rows are one run.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        super().__init__(group)
        self.name = group.group_name

    def gather_and_multiply(
        self, own: Tensor, matrices: Sequence[Tensor], tokens: int
    ) -> tuple[Tensor, list[Tensor]]:
        whole, products = torch.ops.symm_mem.fused_all_gather_matmul(own.contiguous(), matrices, 0, self.name)
        return whole[:tokens], [product[:tokens] for product in products]

    def multiply_and_scatter(self, products: Products, meanwhile: Calls = ()) -> Tensor:
        lefts, rights = zip(*products, strict=True)
        left, right = (torch.cat(lefts, dim=1), torch.cat(rights)) if len(products) > 1 else products[0]
        if missing := -len(left) % self.size:
            left = pad(left, (0, 0, 0, missing))
        own = torch.ops.symm_mem.fused_matmul_reduce_scatter(left, right, "sum", 0, self.name)
        wait_for(meanwhile)
        return own


def has_symmetric_memory(group: dist.ProcessGroup, device: torch.device, row_bytes: int) -> bool:
    """Tried, since it depends on the build, the driver and the links. All the group's ranks agree."""
    if not describe(device).is_gpu:
        return False
    works = torch.zeros((), device=device)
    with suppress(ImportError, RuntimeError):
        memory = import_module("torch.distributed._symmetric_memory")  # Registers the operations.
        # A reduce-scatter needs room for two ranks' rows.
        memory.get_symm_mem_workspace(
            group.group_name, 2 * row_bytes * ceil_div(_WORKSPACE_TOKENS, group.size())
        )
        ranks, ones = SymmetricGroup(group), torch.ones(8, 8, device=device)
        _, (product,) = ranks.gather_and_multiply(ones, [ones], 8 * ranks.size)
        own = ranks.multiply_and_scatter([(product, ones)])
        works += (own == 64 * ranks.size).all()
    dist.all_reduce(works, dist.ReduceOp.MIN, group=group)
    return bool(works)


def _multiply(products: Products, run: slice, out: Tensor) -> None:
    (left, right), *others = products
    torch.mm(left[run], right, out=out)
    for left, right in others:
        out.addmm_(left[run], right)
