"""Data files as one numbered sequence of conversations."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from plait.core.conversation import Conversation
from plait.data.data_files import DataFile, open_source
from plait.recipe import DataSettings, SourceSettings


@dataclass(frozen=True)
class Source:
    settings: SourceSettings
    rows: range
    """Its indices in the data set."""
    blocks: Sequence[range] = ()
    """Runs of rows that are cheap to read together and dear to jump between. Empty if any order is cheap."""


class Dataset:
    """Picklable, and safe to share with forked processes."""

    def __init__(self, sources: Sequence[tuple[SourceSettings, Sequence[DataFile]]]) -> None:
        self._files = tuple(file for _, files in sources for file in files)
        self._starts = [0, *accumulate(len(file.rows) for file in self._files)]
        starts = accumulate((sum(len(file.rows) for file in files) for _, files in sources), initial=0)
        self.sources: Sequence[Source] = tuple(
            _source(settings, files, start) for (settings, files), start in zip(sources, starts, strict=False)
        )

    def __len__(self) -> int:
        return self._starts[-1]

    def conversation(self, index: int) -> Conversation:
        """Raises `RowError` if the row is not a conversation that plait can train on."""
        file, row = self._find(index)
        return file.conversation(row)

    def locate(self, index: int) -> tuple[str, int]:
        """The row's file, and its number there from 0."""
        file, row = self._find(index)
        return file.name, row

    def source_of(self, index: int) -> Source:
        return self.sources[bisect_right(self.sources, index, key=lambda source: source.rows.stop)]

    def _find(self, index: int) -> tuple[DataFile, int]:
        if not 0 <= index < len(self):
            raise IndexError(f"row {index} of {len(self)}")
        at = bisect_right(self._starts, index) - 1
        return self._files[at], index - self._starts[at]


def open_dataset(
    sources: Sequence[SourceSettings], settings: DataSettings, *, validation: bool = False
) -> Dataset:
    """With `validation`, a data set that has splits gives its validation split."""
    return Dataset([(source, open_source(source, settings, validation=validation)) for source in sources])


def _source(settings: SourceSettings, files: Sequence[DataFile], first: int) -> Source:
    start, blocks = first, []
    for file in files:
        own = file.rows.blocks or [range(len(file.rows))]
        blocks += [range(start + block.start, start + block.stop) for block in own]
        start += len(file.rows)
    return Source(settings, range(first, start), blocks if any(file.rows.blocks for file in files) else ())
