"""What a transformer block launches, moves and keeps beside its products, eager and compiled.

The counts follow transformers' operators in bf16, and the kernels that Inductor fuses them into.
"""

from dataclasses import dataclass
from typing import NamedTuple

from plait.core.parts import PartSize


class Passes(NamedTuple):
    forward: float
    backward: float


class _Operation(NamedTuple):
    """On one tensor. Traffic and what is kept for the backward pass are in multiples of that tensor."""

    kernels: Passes
    traffic: Passes
    kept: float = 0


_NOTHING = _Operation(Passes(0, 0), Passes(0, 0))
# A norm has the residual sum that follows its sublayer. RMSNorm and the fp32 rotation cast there and back.
_EAGER = {
    "layer_norm": _Operation(Passes(2, 7), Passes(5, 8), kept=2),
    "rms_norm": _Operation(Passes(9, 19), Passes(21, 49), kept=4),
    "gelu": _Operation(Passes(1, 1), Passes(2, 3), kept=2),
    "quick_gelu": _Operation(Passes(3, 5), Passes(7, 14), kept=3),
    "gated": _Operation(Passes(2, 4), Passes(5, 9), kept=4),
    "rotary": _Operation(Passes(10, 18), Passes(10, 15)),
    "fp32_rotary": _Operation(Passes(14, 24), Passes(26, 42), kept=1),
    "bias": _Operation(Passes(0, 12), Passes(0, 1)),
}
_COMPILED = {
    "layer_norm": _Operation(Passes(1.5, 5), Passes(4.5, 6.5), kept=2),
    "rms_norm": _Operation(Passes(1.5, 4), Passes(4.5, 6.5), kept=2),
    "gelu": _Operation(Passes(1, 1), Passes(2, 3), kept=2),
    "quick_gelu": _Operation(Passes(1, 1), Passes(2, 3), kept=2),
    "gated": _Operation(Passes(1, 1), Passes(3, 5), kept=3),
    "rotary": _Operation(Passes(2, 2), Passes(2, 3)),
    "fp32_rotary": _Operation(Passes(2, 2), Passes(2, 3)),
    "bias": _Operation(Passes(0, 12), Passes(0, 1)),
}
_ATTENTION_KERNELS = Passes(2, 3)
# For each adapted matrix: its thin products, which read the matrix's input and rewrite its output.
_ADAPTER = _Operation(Passes(3, 4), Passes(1.5, 3))


@dataclass(frozen=True)
class Block:
    """One of a part's. Numbers are for one token, and come as those that `tp` splits and those it may not."""

    size: PartSize
    compiled: bool

    @property
    def head_width(self) -> float:
        return self._queries / self.size.heads

    @property
    def products(self) -> int:
        """A compiled block multiplies by queries, keys and values at once, and by gate and up."""
        style = self.size.block_style
        if self.compiled or style.fused_qkv:
            return 4 + (style.activation == "gated" and not self.compiled)
        return 6 + (style.activation == "gated")

    def kernels(self, *, learns: bool) -> Passes:
        """With its products and its attention."""
        adapters = self.products * bool(self.size.adapted)
        counted = [(each.kernels, count) for each, count, _, _ in self._operations]
        counted += [(_ATTENTION_KERNELS, 1), (_ADAPTER.kernels, adapters)]
        return _total([*counted, (Passes(1, 1 + (learns and not adapters)), self.products)])

    def traffic(self, tp: int, sequence_parallel: bool) -> Passes:
        """The numbers that one rank reads and writes outside its products and its attention."""
        counted = [
            (each.traffic, count * width / (tp if split or sequence_parallel else 1))
            for each, count, width, split in self._operations
        ]
        ends = 4 * self.size.width + (self._outputs + self._queries + self._mlp) / tp
        return _total([*counted, (_ADAPTER.traffic, ends * bool(self.size.adapted))])

    def kept(self, tp: int, sequence_parallel: bool) -> float:
        """The numbers that one rank keeps for the backward pass."""
        return 2 * (self._queries + self._keys) / tp + sum(
            each.kept * count * width / (tp if split or sequence_parallel else 1)
            for each, count, width, split in self._operations
        )

    def kept_if_selective(self, tp: int, sequence_parallel: bool) -> float:
        """Its input, and what its products give."""
        return self._outputs / tp + 3 * self.size.width / (tp if sequence_parallel else 1)

    @property
    def _operations(self) -> list[tuple[_Operation, int, float, bool]]:
        """Each with how often it comes, its tensor's width, and whether `tp` always splits that."""
        style, width = self.size.block_style, self.size.width
        known = _COMPILED if self.compiled else _EAGER
        biased = self._outputs + 2 * width
        return [
            (known[style.norm], style.norms, width, False),
            (known[style.norm], 2 * style.normalizes_heads, (self._queries + self._keys) / 2, True),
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
        """Of the products that widen its input."""
        return (
            self._queries + 2 * self._keys + self._mlp * (1 + (self.size.block_style.activation == "gated"))
        )


def _total(counted: list[tuple[Passes, float]]) -> Passes:
    return Passes(*(sum(each[way] * count for each, count in counted) for way in (0, 1)))
