"""Data files as one numbered sequence of conversations."""

from bisect import bisect_right
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path

from plait.core.errors import PlaitError, RowError
from plait.core.sample.conversation import Conversation
from plait.core.sampler.row_order import WINDOW, Blocks
from plait.data.account import Account
from plait.data.accounting import account_of
from plait.data.data_files import DataFile
from plait.data.discovery.usual_folders import UsualFolders
from plait.data.fields.references import MediaRoot
from plait.data.files.archives import Archives
from plait.data.files.arrow_rows import forget_decoded
from plait.data.files.rows import brief
from plait.data.overlap import ValidationRows
from plait.data.remote.lazy_shards import LazyFile
from plait.data.remote.shard_cache import forget_stamps
from plait.data.remote.shard_listing import is_parquet, is_shard
from plait.data.remote.storage import is_object
from plait.data.sources import File, OpenSource, open_source
from plait.recipe import DataSettings, SourceSettings


@dataclass(frozen=True)
class DataSource:
    settings: SourceSettings
    rows: range
    """The indices of its rows in the data set."""
    blocks: Blocks


class Dataset:
    """The rows of all sources under one index. It is picklable, and safe to share with forked processes."""

    def __init__(
        self,
        sources: Sequence[tuple[SourceSettings, Sequence[File]]],
        account: Account,
        validation_rows: ValidationRows | None = None,
    ) -> None:
        self.account, self._validation_rows = account, validation_rows
        self.files = tuple(file for _, files in sources for file in files)
        self._starts = [0, *accumulate(len(file) for file in self.files)]
        starts = accumulate((sum(len(file) for file in files) for _, files in sources), initial=0)
        self.sources: Sequence[DataSource] = tuple(
            _source(settings, files, start) for (settings, files), start in zip(sources, starts, strict=False)
        )

    def __len__(self) -> int:
        return self._starts[-1]

    def file_of(self, index: int) -> File:
        return self._find(index)[0]

    def conversation(self, index: int) -> Conversation:
        """Raises `RowError` if the row is not a conversation that plait can train on."""
        file, row = self.opened(index)
        conversation = file.conversation(row)
        if self._validation_rows and (place := self._validation_rows.place_of(conversation)):
            raise RowError(f"the row is also in data.validation, as {place}; remove it from one of the two")
        return conversation

    def opened(self, index: int) -> tuple[DataFile, int]:
        """The row's file, ready to be read, and its place among the rows that are read of it."""
        file, row = self._find(index)
        return file.opened() if isinstance(file, LazyFile) else file, row

    def locate(self, index: int) -> tuple[str, int]:
        """The row's file, and its number there from 0."""
        file, row = self._find(index)
        return file.name, file.number(row)

    def object_of(self, index: int) -> str | None:
        """The URL of the row's file, if that is in object storage."""
        name = self._find(index)[0].name
        return name if is_object(name) else None

    def fetch_early(self, index: int) -> None:
        if isinstance(file := self._find(index)[0], LazyFile):
            file.fetch_early(sum(is_object(source.settings.path) for source in self.sources))

    def arrive(self) -> None:
        """Prepares for use in another process, maybe on another machine that has served earlier runs."""
        forget_stamps()
        forget_decoded()
        opened = [file for file in self.files if isinstance(file, DataFile)]
        # A missing shard stops the run by itself. Any other path would only reject row after row.
        firsts = [self._find(source.rows.start)[0] for source in self.sources]
        places: list[MediaRoot | None] = [file.path for file in opened]
        roots = [file.context.media_root for file in opened]
        places += [root.expected if isinstance(root, UsualFolders) else root for root in roots]
        for file in firsts:
            if isinstance(file, LazyFile):
                places += [file.opener.root, None if is_object(file.name) else Path(file.name)]
        for place in {id(place): place for place in places}.values():
            for path in place.paths if isinstance(place, Archives) else [place]:
                if isinstance(path, Path) and not path.exists():
                    raise PlaitError(f"{path} does not exist there")

    def source_of(self, index: int) -> DataSource:
        return self.sources[bisect_right(self.sources, index, key=lambda source: source.rows.stop)]

    def _find(self, index: int) -> tuple[File, int]:
        if not 0 <= index < len(self):
            raise IndexError(f"row {index} of {len(self)}")
        at = bisect_right(self._starts, index) - 1
        return self.files[at], index - self._starts[at]


def open_datasets(data: DataSettings) -> list[Dataset]:
    """The rows to train on, and then any to validate on. No file or row is in both."""
    held_out = [open_source(source, data, None) for source in data.validation_sources]
    reserved: dict[str, Sequence[str] | None] = {}
    for name, splits in (pair for source in held_out for pair in source.taken.items()):
        earlier = reserved.get(name, ())
        reserved[name] = None if splits is None or earlier is None else [*earlier, *splits]
    trained = [open_source(source, data, reserved) for source in data.sources]
    account = account_of(trained, held_out)
    validation = [Dataset(_files(held_out), account)] if held_out else []
    return [Dataset(_files(trained), account, *map(_known_by_content, validation)), *validation]


def open_dataset(
    sources: Sequence[SourceSettings], settings: DataSettings, *, validation: bool = False
) -> Dataset:
    """Opens the training or the validation set alone, with the rows that it has beside the other."""
    if not validation:
        return open_datasets(replace(settings, path=tuple(sources)))[0]
    if settings.path:
        return open_datasets(replace(settings, validation=tuple(sources)))[1]
    opened = [open_source(source, settings, None) for source in sources]
    return Dataset(_files(opened), account_of([], opened))


def _files(sources: Sequence[OpenSource]) -> list[tuple[SourceSettings, Sequence[File]]]:
    return [(source.settings, source.files) for source in sources]


def _known_by_content(validation: Dataset) -> ValidationRows:
    rows = ValidationRows()
    for index in range(len(validation)):
        with suppress(RowError):
            file, number = validation.locate(index)
            place = f"row {number} of {brief(file.rpartition('/')[2].partition('?')[0])}"
            rows.add(place, validation.conversation(index), is_passing=is_object(file))
    forget_decoded()
    return rows


def _source(settings: SourceSettings, files: Sequence[File], first: int) -> DataSource:
    """Many shards are shuffled whole wherever they lie, so that a disk and a bucket give the same batches."""
    by_file = len(files) > WINDOW and all(is_shard(file.name) or is_object(file.name) for file in files)
    start, runs = first, []
    for file in files:
        own = [range(len(file))] if by_file or not file.blocks else file.blocks
        runs += [range(start + block.start, start + block.stop) for block in own]
        start += len(file)
    blocks = Blocks(runs, streamed=by_file and any(is_parquet(file.name) for file in files))
    return DataSource(
        settings, range(first, start), blocks if by_file or any(file.blocks for file in files) else Blocks()
    )
