"""How many of an endless stream's rows come from each of several sources."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Self


@dataclass(frozen=True)
class Mix:
    sources: tuple[range, ...]
    """The range of rows of each source."""
    weights: tuple[Fraction, ...]
    """The weights are exact, so that no count is rounded differently however far a run has come."""

    @classmethod
    def of(cls, sources: Sequence[range], weights: Sequence[float | None]) -> Self:
        """A source without a weight gets its size over the sources' mean size."""
        mean = Fraction(sum(map(len, sources)), len(sources))
        exact = [
            len(rows) / mean if weight is None else Fraction(str(weight))
            for rows, weight in zip(sources, weights, strict=True)
        ]
        return cls(tuple(sources), tuple(exact))

    def counts(self, drawn: int) -> list[int]:
        """Each source's share of the first `drawn` rows. No share ever falls as `drawn` grows."""
        return _apportion(drawn, self.weights)


def _apportion(count: int, weights: Sequence[Fraction]) -> list[int]:
    """Splits `count` by halves. Rounding all shares at once could take a row back from a source."""
    if len(weights) == 1 or not count:
        return [count] * len(weights)
    left, right = weights[: len(weights) // 2], weights[len(weights) // 2 :]
    share = (2 * count * Fraction(sum(left), sum(weights)) + 1) // 2
    return _apportion(share, left) + _apportion(count - share, right)
