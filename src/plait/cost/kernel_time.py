"""The seconds that a part's passes take on one rank, with fused kernels or on a CPU."""

import math
from dataclasses import dataclass

from plait.core.parts import PartSize
from plait.core.phases import Cost, Launches, Recomputation
from plait.cost.cluster import Gpu
from plait.cost.memory import UNSPLIT_WIDTHS

# Going forward, a block's two norms each read and write a row, and its two sums read two and write one.
_EDGE_WIDTHS = 10
# A gradient's kernel reads what the forward one read, and the gradient besides.
_BACKWARD_TRAFFIC = 1.5
# For each score: its matmul, softmax, dropout and second matmul, and then their gradients.
_SCORE_BYTES_FORWARD, _SCORE_BYTES_BACKWARD = 13, 19
# For each logit: its cast, its softmax and its gradient.
_LOGIT_BYTES = 16
# Each backward pass reads and writes the fp32 gradient of every weight that trains.
_ACCUMULATING_BYTES = 8


@dataclass(frozen=True)
class PartTimer:
    gpu: Gpu
    element_bytes: int
    size: PartSize
    tp: int = 1
    sequence_parallel: bool = True

    @property
    def matmuls(self) -> Cost:
        """To multiply once by each of the blocks' matrices."""
        return self._multiplying(self.size.block_weights / self.tp)

    @property
    def forward(self) -> Cost:
        outside = self._multiplying(self.size.fixed_weights + self.size.stem_weights / self.tp)
        logits = self.size.head_weights / (self.tp * self.size.width) if self.size.width else 0
        return outside + self._blocks_forward + self._head + Cost(head=self._streaming(_LOGIT_BYTES * logits))

    def backward(
        self, *, trainable: bool, upstream_trainable: bool, recompute: Recomputation = "none"
    ) -> Cost:
        """Weight gradients and input gradients each take the matmuls again, where they are needed."""
        if not (trainable or upstream_trainable):
            return Cost()
        again = Cost() if recompute == "none" else self._attention() + self._between()
        if recompute == "full":
            again += self.matmuls
        blocks, ends = self.size.trainable_shares(trainable)
        return (
            self.matmuls * (1 + blocks)
            + self._head * (1 + ends)
            + self._multiplying(self.size.stem_weights / self.tp) * (ends + 1 if upstream_trainable else ends)
            + self._attention(backward=True)
            + self._between(backward=True)
            + again
            + Cost(fixed=self._streaming(_ACCUMULATING_BYTES * self._matrices * blocks))
        )

    def launches(
        self, *, trains: bool, differentiates: bool, recompute: Recomputation, sharded: bool
    ) -> tuple[Launches, Launches]:
        """The host is taken to keep ahead."""
        return Launches(), Launches()

    @property
    def _matrices(self) -> float:
        """The weights that a pass multiplies by on this rank. A convolution uses each for many tokens."""
        size = self.size
        return (size.block_weights + size.head_weights if size.width else size.parameters) / self.tp

    @property
    def _blocks_forward(self) -> Cost:
        return self.matmuls + self._attention() + self._between()

    @property
    def _head(self) -> Cost:
        return Cost(head=self._multiplying(self.size.head_weights / self.tp).linear)

    def _multiplying(self, weights: float) -> Cost:
        """Narrow matrices and few rows both fall short of the best rate."""
        size, kernels = self.size, self.gpu.kernels
        side = math.sqrt(size.block_weights / (size.blocks * size.matrices * self.tp))
        per_row = (
            2 * weights * (1 + kernels.ramp_side / (side or math.inf)) / (self.gpu.flops * kernels.matmul)
        )
        return Cost(per_row, fixed=per_row * kernels.ramp_rows)

    def _attention(self, backward: bool = False) -> Cost:
        size, gpu = self.size, self.gpu
        flops = 4 * size.attention_width * (2 if backward else 1) / self.tp
        if size.fused_attention:
            return Cost(quadratic=flops / (2 if size.causal else 1) / (gpu.flops * gpu.kernels.attention))
        moved = (
            size.blocks * size.heads / self.tp * (_SCORE_BYTES_BACKWARD if backward else _SCORE_BYTES_FORWARD)
        )
        return Cost(quadratic=flops / (gpu.flops * gpu.kernels.matmul) + self._streaming(moved))

    def _between(self, backward: bool = False) -> Cost:
        """Norms, sums, rotations and activations, which move about as much as a block leaves behind."""
        size = self.size
        rows = size.blocks * size.width
        inner = max(0, size.activation_width - UNSPLIT_WIDTHS * rows) / self.tp
        edges = _EDGE_WIDTHS * rows / (self.tp if self.sequence_parallel else 1)
        forward = Cost(
            self._streaming(self.element_bytes * (inner + edges)),
            fixed=size.blocks * size.matrices * self.gpu.kernels.launches,
        )
        return forward * _BACKWARD_TRAFFIC if backward else forward

    def _streaming(self, count: float) -> float:
        return count / (self.gpu.memory_bandwidth * self.gpu.kernels.streaming)
