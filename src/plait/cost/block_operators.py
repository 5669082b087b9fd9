"""What a transformer block launches, moves and keeps beside its matmuls, eager and compiled.

The counts follow transformers' operators in bf16, and the kernels that Inductor fuses them into.
"""

from dataclasses import dataclass
from typing import NamedTuple

from plait.core.parts import PartSize


class ByDirection(NamedTuple):
    forward: float
    backward: float


class _Operation(NamedTuple):
    """An operator on one tensor. Its traffic and what it keeps are in multiples of that tensor's size."""

    kernels: ByDirection
    traffic: ByDirection
    kept: float = 0


_NOTHING = _Operation(ByDirection(0, 0), ByDirection(0, 0))
# A norm has the residual sum that follows its sublayer. RMSNorm and the fp32 rotation cast there and back.
_EAGER = {
    "layer_norm": _Operation(ByDirection(2, 7), ByDirection(5, 8), kept=2),
    "rms_norm": _Operation(ByDirection(9, 19), ByDirection(21, 49), kept=4),
    "gelu": _Operation(ByDirection(1, 1), ByDirection(2, 3), kept=2),
    "quick_gelu": _Operation(ByDirection(3, 5), ByDirection(7, 14), kept=3),
    "gated": _Operation(ByDirection(2, 4), ByDirection(5, 9), kept=4),
    "rotary": _Operation(ByDirection(10, 18), ByDirection(10, 15)),
    "fp32_rotary": _Operation(ByDirection(14, 24), ByDirection(26, 42), kept=1),
    "bias": _Operation(ByDirection(0, 12), ByDirection(0, 1)),
}
_COMPILED = {
    "layer_norm": _Operation(ByDirection(1.5, 5), ByDirection(4.5, 6.5), kept=2),
    "rms_norm": _Operation(ByDirection(1.5, 4), ByDirection(4.5, 6.5), kept=2),
    "gelu": _Operation(ByDirection(1, 1), ByDirection(2, 3), kept=2),
    "quick_gelu": _Operation(ByDirection(1, 1), ByDirection(2, 3), kept=2),
    "gated": _Operation(ByDirection(1, 1), ByDirection(3, 5), kept=3),
    "rotary": _Operation(ByDirection(2, 2), ByDirection(2, 3)),
    "fp32_rotary": _Operation(ByDirection(2, 2), ByDirection(2, 3)),
    "bias": _Operation(ByDirection(0, 12), ByDirection(0, 1)),
}
_ATTENTION_KERNELS = ByDirection(2, 3)
# For each adapted matrix: its thin matmuls, which read the matrix's input and rewrite its output.
_ADAPTER = _Operation(ByDirection(3, 4), ByDirection(1.5, 3))


@dataclass(frozen=True)
class Block:
    """One block of a part. All counts of elements are for one token."""

    size: PartSize
    compiled: bool

    @property
    def head_width(self) -> float:
        return self._queries / self.size.heads

    @property
    def matmuls(self) -> int:
        """A compiled block multiplies by queries, keys and values at once, and by gate and up."""
        style = self.size.block_style
        attention = 2 if self.compiled or style.fused_qkv else 4
        return attention + (3 if style.activation == "gated" and not self.compiled else 2)

    def kernels(self, *, trains: bool) -> ByDirection:
        """The number of kernels that it launches, with its matmuls and its attention."""
        adapters = self.matmuls if self.size.adapted else 0
        counted = [(each.kernels, count) for each, count, _, _ in self._operations]
        counted += [(_ATTENTION_KERNELS, 1), (_ADAPTER.kernels, adapters)]
        return _total([*counted, (ByDirection(1, 2 if trains and not adapters else 1), self.matmuls)])

    def traffic(self, tp: int, sequence_parallel: bool) -> ByDirection:
        """The elements that one rank reads and writes outside its matmuls and its attention."""
        counted = [
            (each.traffic, count * width / (tp if split or sequence_parallel else 1))
            for each, count, width, split in self._operations
        ]
        ends = 4 * self.size.width + (self._outputs + self._queries + self._mlp) / tp
        return _total([*counted, (_ADAPTER.traffic, ends if self.size.adapted else 0)])

    def kept(self, tp: int, sequence_parallel: bool) -> float:
        """The elements that one rank keeps for the backward pass."""
        return 2 * (self._queries + self._keys) / tp + sum(
            each.kept * count * width / (tp if split or sequence_parallel else 1)
            for each, count, width, split in self._operations
        )

    def kept_if_selective(self, tp: int, sequence_parallel: bool) -> float:
        """The elements that selective recomputation keeps: the block's input, and its matmuls' outputs."""
        return self._outputs / tp + 3 * self.size.width / (tp if sequence_parallel else 1)

    @property
    def _operations(self) -> list[tuple[_Operation, int, float, bool]]:
        """Each operator, with its count, its tensor's width, and whether TP always splits that width."""
        style, width = self.size.block_style, self.size.width
        known = _COMPILED if self.compiled else _EAGER
        biased = self._outputs + 2 * width
        return [
            (known[style.norm], style.norms, width, False),
            (known[style.norm], 2 if style.normalizes_heads else 0, (self._queries + self._keys) / 2, True),
            (known[style.activation], 1, self._mlp, True),
            (known[style.rotation] if style.rotation else _NOTHING, 1, self._queries + self._keys, True),
            (known["bias"] if style.biases else _NOTHING, 1, biased, True),
        ]

    @property
    def _queries(self) -> float:
        # An encoder's `attention_width` leaves out the blocks that attend within windows.
        return self.size.attention_width / self.size.blocks if self.size.causal else self.size.width

    @property
    def _keys(self) -> float:
        return self._queries * self.size.num_kv_heads / self.size.heads

    @property
    def _mlp(self) -> float:
        size = self.size
        columns = size.block_weights * (1 - size.adapted) / (size.blocks * size.width)
        matrices = 3 if size.block_style.activation == "gated" else 2
        return max(0.0, columns - 2 * (self._queries + self._keys)) / matrices

    @property
    def _outputs(self) -> float:
        """The total output width of its column-parallel matmuls."""
        inputs = 2 if self.size.block_style.activation == "gated" else 1
        return self._queries + 2 * self._keys + inputs * self._mlp


def _total(counted: list[tuple[ByDirection, float]]) -> ByDirection:
    return ByDirection(*(sum(each[way] * count for each, count in counted) for way in (0, 1)))
