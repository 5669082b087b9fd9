"""Token counts: all that the compiler knows of the data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from plait.core.parts import BACKBONE, ENCODERS, GENERATORS

Ints = NDArray[np.int64]
ItemKey = tuple[str, int]
"""A phase, and an item's id in the step."""


@dataclass(frozen=True)
class SampleShape:
    text: int
    """Backbone tokens that do not come from an item."""
    supervised: int
    items: Mapping[str, Sequence[tuple[int, int]]] = field(default_factory=dict)
    """For each encoder and generator, its items as (tokens inside that part, tokens in the backbone)."""
    continues: bool = False
    """Whether it comes from the same row as the sample before it."""
    has_video_file: bool = field(default=False, compare=False)
    """Whether some of its items are frames that were sampled from a file. No cost depends on it."""
    packed_items: bytes = field(default=b"", compare=False, repr=False)
    """In a training step, what another rank needs to decode the sample's items."""

    @property
    def tokens(self) -> int:
        return self.text + sum(tokens for items in self.items.values() for _, tokens in items)


def count_samples(rows: int, typical: Sequence[SampleShape]) -> int:
    """How many samples so many rows are expected to give."""
    return round(rows * len(typical) / max(1, sum(not shape.continues for shape in typical)))


class Load(NamedTuple):
    """All that the cost of a pass depends on, summed over its members."""

    tokens: int
    squares: int
    """The sum of the squares of the members' lengths, which attention's cost follows."""
    supervised: int = 0


class _Columns:
    def __setstate__(self, state: Mapping[str, object]) -> None:
        """An unpickled array has a copy of its dtype, with which `ufunc.at` is twenty times as slow."""
        for name, value in state.items():
            self.__dict__[name] = value.view(value.dtype.type) if isinstance(value, np.ndarray) else value


@dataclass(frozen=True, eq=False)
class ItemTable(_Columns):
    """One phase's items, in sample order. An item's id is its index here."""

    sample: Ints
    tokens: Ints
    backbone_tokens: Ints

    def __len__(self) -> int:
        return len(self.sample)

    def of_sample(self, sample: int) -> range:
        firsts = self._firsts
        return range(firsts[sample], firsts[sample + 1]) if sample + 1 < len(firsts) else range(0)

    @cached_property
    def _firsts(self) -> list[int]:
        return [0, *np.bincount(self.sample).cumsum().tolist()]

    def locate(self, item: int) -> tuple[int, int]:
        """An item's sample, and its place among that sample's own."""
        sample = int(self.sample[item])
        return sample, item - self.of_sample(sample).start

    def of_samples(self, samples: Sequence[int]) -> list[int]:
        return [item for sample in samples for item in self.of_sample(sample)]


@dataclass(frozen=True, eq=False)
class BatchShape(_Columns):
    """A step's samples as columns. A sample's id is its index here."""

    tokens: Ints
    supervised: Ints
    items: Mapping[str, ItemTable]
    """Only the encoders and generators that have work in this batch."""

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def encoders(self) -> list[str]:
        return [phase for phase in self.items if phase in ENCODERS]

    @property
    def generators(self) -> list[str]:
        return [phase for phase in self.items if phase in GENERATORS]

    @property
    def targets(self) -> int:
        """The number of images to generate."""
        return sum(len(self.items[phase]) for phase in self.generators)

    def tokens_of(self, phase: str) -> Ints:
        """The tokens of each of a phase's items, or of each sample in the backbone."""
        return self.tokens if phase == BACKBONE else self.items[phase].tokens

    def load(self, phase: str, members: tuple[int, ...]) -> Load:
        if (phase, members) not in self._loads:
            tokens = list(map(self.tokens_of(phase).item, members))
            supervised = sum(map(self.supervised.item, members)) if phase == BACKBONE else 0
            self._loads[phase, members] = Load(sum(tokens), sum(count**2 for count in tokens), supervised)
        return self._loads[phase, members]

    @cached_property
    def _loads(self) -> dict[tuple[str, tuple[int, ...]], Load]:
        """A cache, since every stage and direction of a microbatch asks again."""
        return {}

    def items_of(self, samples: Sequence[int], phases: Sequence[str]) -> dict[str, list[int]]:
        """These samples' items, for each of these phases in which they have any."""
        return {phase: ids for phase in phases if (ids := self.items[phase].of_samples(samples))}

    def repeated(self, times: int) -> "BatchShape":
        def table(items: ItemTable) -> ItemTable:
            samples = np.concatenate([items.sample + len(self) * copy for copy in range(times)])
            return ItemTable(samples, np.tile(items.tokens, times), np.tile(items.backbone_tokens, times))

        tables = {phase: table(items) for phase, items in self.items.items()}
        return BatchShape(np.tile(self.tokens, times), np.tile(self.supervised, times), tables)

    @classmethod
    def of(cls, samples: Sequence[SampleShape]) -> Self:
        listed: dict[str, list[tuple[int, int, int]]] = {}
        for index, sample in enumerate(samples):
            for phase, items in sample.items.items():
                if items:
                    listed.setdefault(phase, []).extend((index, *item) for item in items)
        return cls(
            tokens=np.array([sample.tokens for sample in samples], dtype=np.int64),
            supervised=np.array([sample.supervised for sample in samples], dtype=np.int64),
            items={name: ItemTable(*_columns(listed[name])) for name in sorted(listed)},
        )


def _columns(rows: Sequence[tuple[int, ...]]) -> Ints:
    # Contiguous, or every binary search in a column would first copy it.
    return np.ascontiguousarray(np.array(rows, dtype=np.int64).T)
