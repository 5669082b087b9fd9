"""What one phase of a step (an encoder, or the backbone) costs a rank, given the items it holds."""

from dataclasses import dataclass

import numpy as np

from plait.core.phases import CostModel
from plait.core.shapes import Ints

# A whole batch on one rank fits in this many bits, so a solver may add up a few loads in an int64.
LOAD_BITS = 60


@dataclass(frozen=True, eq=False)
class PhaseCost:
    """Costs per item. A rank costs `sum(own) + count * max(padded)` over its items."""

    own: Ints
    padded: Ints
    unit: int = 1
    """Ticks per unit of cost: 1, unless the batch's ticks could overflow an int64."""

    def __len__(self) -> int:
        return len(self.own)

    def loads(self, rank_of: Ints, ranks: int) -> Ints:
        """Each rank's cost when item i is on rank `rank_of[i]`."""
        own = np.zeros(ranks, dtype=np.int64)
        widest = np.zeros(ranks, dtype=np.int64)
        np.add.at(own, rank_of, self.own)
        np.maximum.at(widest, rank_of, self.padded)
        return own + np.bincount(rank_of, minlength=ranks) * widest


def phase_cost(
    model: CostModel, lengths: Ints, linear: int, quadratic: int, extra: Ints | None = None
) -> PhaseCost:
    """Price items at `linear` ticks per token and `quadratic` ticks per pair of tokens.

    `extra` is a cost per item that is never padded, such as the vocabulary head on supervised tokens.
    """
    if extra is None:
        extra = np.zeros_like(lengths)
    linear, quadratic = int(linear), 0 if model == "packed" else int(quadratic)
    longest = int(lengths.max(initial=0))
    most_expensive = linear * longest + quadratic * longest**2 + int(extra.max(initial=0))
    unit = 1 << max(0, (len(lengths) * most_expensive).bit_length() - LOAD_BITS)

    per_token = _in_units(lengths, linear, unit)
    per_pair = _in_units(lengths * lengths, quadratic, unit)
    unpadded = _in_units(extra, 1, unit)
    match model:
        case "packed" | "quadratic":
            return PhaseCost(unpadded + per_token + per_pair, np.zeros_like(unpadded), unit)
        case "padded":
            return PhaseCost(unpadded, per_token + per_pair, unit)
        case "convolution":
            return PhaseCost(unpadded + per_token, per_pair, unit)
    raise ValueError(f"unknown cost model {model!r}")


def _in_units(counts: Ints, ticks: int, unit: int) -> Ints:
    if unit == 1:
        return counts.astype(np.int64) * ticks
    # One IEEE multiplication per item rounds the same way on every machine.
    return np.ceil(counts * (ticks / unit)).astype(np.int64)
