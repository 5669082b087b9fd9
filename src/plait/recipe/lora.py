"""The keys of low-rank adapters."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Literal

from plait.core.parts import BACKBONE, PART_NAMES, PartSize
from plait.recipe.constraints import OneOf, Positive, Range

PartName = Annotated[str, OneOf(PART_NAMES)]


@dataclass(frozen=True)
class LoraSettings:
    """Any part that these settings do not name is frozen, unless it is new."""

    parts: tuple[PartName, ...] = (BACKBONE,)
    rank: Annotated[int, Range(least=1, most=4096)] = 16
    alpha: Positive = 32.0
    """An adapter's output is scaled by `alpha / rank`."""
    targets: Literal["all"] | tuple[str, ...] = "all"
    """The suffixes of the names of the Linears that get an adapter."""
    also_train: tuple[PartName, ...] = ()
    """The parts that are fine-tuned in full."""

    def resize(self, sizes: Mapping[str, PartSize]) -> dict[str, PartSize]:
        kinds = None if self.targets == "all" else len(self.targets)
        return {
            part: size.with_adapters(self.rank, kinds) if part in self.parts else size
            for part, size in sizes.items()
        }
