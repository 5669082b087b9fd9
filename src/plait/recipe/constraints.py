"""What a setting's type hint can say beyond its type, as `Annotated` metadata."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated


@dataclass(frozen=True)
class Range:
    least: float = -math.inf
    above: float = -math.inf
    most: float = math.inf
    below: float = math.inf

    def __contains__(self, number: float) -> bool:
        return self.least <= number <= self.most and self.above < number < self.below

    def __str__(self) -> str:
        bounds = {"at least": self.least, "above": self.above, "at most": self.most, "below": self.below}
        return " and ".join(f"{word} {bound}" for word, bound in bounds.items() if math.isfinite(bound))


@dataclass(frozen=True)
class OneOf:
    """Text that must be one of these names, which are listed elsewhere or found when a recipe is read."""

    names: tuple[str, ...] | Callable[[], tuple[str, ...]]


@dataclass(frozen=True)
class HubNameOrFolder:
    """Text that names a folder if there is one, and otherwise a model on the hub."""


@dataclass(frozen=True)
class PathOrRemote:
    """A `Path` for what is on disk, and text for a URL or the name of a data set on the hub."""


Count = Annotated[int, Range(least=1)]
CountOrZero = Annotated[int, Range(least=0)]
Positive = Annotated[float, Range(above=0)]
NonNegative = Annotated[float, Range(least=0)]
Share = Annotated[float, Range(least=0, most=1)]
Origin = Annotated[str, HubNameOrFolder()]
Location = Annotated[Path | str, PathOrRemote()]
