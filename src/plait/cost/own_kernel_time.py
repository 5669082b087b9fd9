"""The seconds of a part's passes as plait runs them on a GPU: its kernels', and the host's to launch them."""

import math
from dataclasses import dataclass
from functools import cached_property

from plait.core.phases import AttentionKernel, Cost, Launches, Recomputation
from plait.cost.block_operators import Block, Passes
from plait.cost.cluster import OwnKernels
from plait.cost.kernel_time import PartTimer

# Attention's backward pass makes the scores again, so it has five products for the forward pass's two.
_ATTENTION_BACKWARD = 2.5
# Of a part that is no transformer, for each product or convolution.
_KERNELS_BY_MATRIX = Passes(4, 8)
# A block's all-gathers and reduce-scatters in each direction. Each chunk of one also takes a copy.
_TENSOR_COLLECTIVES = 4


@dataclass(frozen=True, kw_only=True)
class OwnTimer(PartTimer):
    rates: OwnKernels
    compiled: bool
    attention: AttentionKernel

    def launches(
        self, *, learns: bool, differentiates: bool, recompute: Recomputation, sharded: bool
    ) -> tuple[Launches, Launches]:
        """Of the forward pass, and of the backward one."""
        size, host = self.size, self.rates.host
        if size.width:
            kernels, compiled = self._block.kernels(learns=learns), self.compiled
        else:
            kernels, compiled = Passes(*(size.matrices * each for each in _KERNELS_BY_MATRIX)), False
        chunk = (self.tp > 1) * _TENSOR_COLLECTIVES * (host.collective + 2 * host.kernel)
        forward, backward = (
            Launches(each * host.kernel + compiled * host.graph, chunk) * size.blocks for each in kernels
        )
        backward += forward * (recompute != "none")
        hooks = Launches(sharded * size.blocks * host.sharded_block)
        return forward + hooks, (backward + hooks * (1 + learns)) * differentiates

    @cached_property
    def _block(self) -> Block:
        return Block(self.size, self.compiled)

    def _attention(self, backward: bool = False) -> Cost:
        size = self.size
        if not size.width or not (head := self._block.head_width):
            return super()._attention(backward)
        kernel = self.rates.attention_rates[self.attention]
        padded = math.ceil(head / kernel.head_multiple) * kernel.head_multiple
        flops = 4 * size.attention_width * padded / head / (self.tp * (1 + size.causal))
        share = kernel.backward / _ATTENTION_BACKWARD if backward else kernel.forward
        pair = flops / (self.gpu.flops * share)
        # A causal kernel also wastes half of each tile on the diagonal.
        return Cost(pair * kernel.ramp_tokens * (1 + size.causal), pair)

    def _between(self, backward: bool = False) -> Cost:
        size, rates = self.size, self.rates
        if not size.width:
            return super()._between(backward)
        numbers = self._block.traffic(self.tp, self.sequence_parallel)[backward]
        each = Cost(
            self._streaming(self.element_bytes * numbers),
            fixed=self._block.kernels(learns=True)[backward] * rates.kernel_seconds,
        )
        return each * size.blocks
