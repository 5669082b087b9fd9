"""The seconds of a part's passes as plait runs them on a GPU: its kernels', and the host's to launch them."""

import math
from dataclasses import dataclass
from functools import cached_property

from plait.core.phases import AttentionKernel, Cost, Launches, Recomputation
from plait.cost.block_operators import Block, ByDirection
from plait.cost.cluster import OwnKernels
from plait.cost.kernel_time import PartTimer

# Attention's backward pass makes the scores again, so it has five matmuls for the forward pass's two.
_ATTENTION_BACKWARD = 2.5
# Of a part that is no transformer, for each matmul or convolution.
_KERNELS_BY_MATRIX = ByDirection(4, 8)
# A block's all-gathers and reduce-scatters in each direction. Each chunk of one also takes a copy.
_TENSOR_COLLECTIVES = 4


@dataclass(frozen=True, kw_only=True)
class OwnTimer(PartTimer):
    rates: OwnKernels
    compiled: bool
    attention: AttentionKernel

    def launches(
        self, *, trains: bool, differentiates: bool, recompute: Recomputation, sharded: bool
    ) -> tuple[Launches, Launches]:
        """The host's time to launch the forward pass, and to launch the backward pass."""
        size, host = self.size, self.rates.host
        if size.width:
            kernels, compiled = self._block.kernels(trains=trains), self.compiled
        else:
            kernels, compiled = ByDirection(*(size.matrices * each for each in _KERNELS_BY_MATRIX)), False
        chunk = _TENSOR_COLLECTIVES * (host.collective + 2 * host.kernel) if self.tp > 1 else 0.0
        graph = host.graph if compiled else 0.0
        forward, backward = (Launches(each * host.kernel + graph, chunk) * size.blocks for each in kernels)
        hooks = Launches(size.blocks * host.sharded_block if sharded else 0.0)
        if not differentiates:
            return forward + hooks, Launches()
        if recompute != "none":
            backward += forward
        return forward + hooks, backward + hooks * (2 if trains else 1)

    @cached_property
    def _block(self) -> Block:
        return Block(self.size, self.compiled)

    def _attention(self, backward: bool = False) -> Cost:
        size = self.size
        if not size.width or not (head := self._block.head_width):
            return super()._attention(backward)
        kernel = self.rates.attention_rates[self.attention]
        padded = math.ceil(head / kernel.head_multiple) * kernel.head_multiple
        flops = 4 * size.attention_width * padded / head / (self.tp * (2 if size.causal else 1))
        share = kernel.backward / _ATTENTION_BACKWARD if backward else kernel.forward
        pair = flops / (self.gpu.flops * share)
        # A causal kernel also wastes half of each tile on the diagonal.
        return Cost(pair * kernel.ramp_tokens * (2 if size.causal else 1), pair)

    def _between(self, backward: bool = False) -> Cost:
        size, rates = self.size, self.rates
        if not size.width:
            return super()._between(backward)
        numbers = self._block.traffic(self.tp, self.sequence_parallel)[backward]
        each = Cost(
            self._streaming(self.element_bytes * numbers),
            fixed=self._block.kernels(trains=True)[backward] * rates.kernel_seconds,
        )
        return each * size.blocks
