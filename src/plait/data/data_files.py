"""Opens a data file: its rows, and the data set format that they are in."""

import os.path
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from plait.core.errors import PlaitError, RowError
from plait.core.sample.conversation import Conversation
from plait.core.sample.media_source import Capped, sized, sizing_of, stored
from plait.data.discovery.found import FoundFile
from plait.data.discovery.media_roots import likely_root
from plait.data.discovery.row_splits import SomeRows, Splits, is_unwanted, scan_splits, split_column, split_of
from plait.data.discovery.usual_folders import UsualFolders
from plait.data.fields.references import MediaRoot, media_of
from plait.data.files.archives import Archives
from plait.data.files.csv_rows import CsvRows
from plait.data.files.folder_rows import FolderRows
from plait.data.files.json_rows import JsonRows
from plait.data.files.registry import CSV_SUFFIXES, open_rows, suffix_of
from plait.data.files.rows import Row, Rows, brief
from plait.data.formats.context import Context
from plait.data.formats.detection import Reading, detect
from plait.data.formats.survey import RowSurvey, Unclear
from plait.recipe import SourceSettings

_ArchivesOf = Callable[[tuple[Path, ...]], Archives]


@dataclass(frozen=True)
class DataFile:
    name: str
    path: Path
    rows: Rows
    reading: Reading
    context: Context
    max_pixels: int | None
    seeks_root: bool = False
    """Whether rows with media are so rare that each has to look in the tar files beside it by itself."""
    splits: Splits | None = None
    """The split of each of the file's rows, if it names them."""
    check_split: Callable[[Row], None] | None = None

    @property
    def blocks(self) -> Sequence[range]:
        return self.rows.blocks

    def __len__(self) -> int:
        return len(self.rows)

    def number(self, row: int) -> int:
        """A row's number among all the file's rows, those of other splits included."""
        return int(self.rows.numbers[row]) if isinstance(self.rows, SomeRows) else row

    def conversation(self, row: int) -> Conversation:
        fields = self.rows.row(row)
        if self.check_split:
            self.check_split(fields)
        conversation, root = self.reading.read(fields, self.context), self.context.media_root
        paths = _paths_in(conversation) if self.seeks_root else []
        if isinstance(root, UsualFolders) and paths and not any(map(os.path.lexists, paths)):
            root = likely_root(self.path, root.home, paths, Archives)
            conversation = self.reading.read(fields, replace(self.context, media_root=root))
        if (most := self.max_pixels) is None:
            return conversation
        images = tuple(sized(Capped(stored(each), most), sizing_of(each)) for each in conversation.images)
        return replace(conversation, images=images)


@dataclass(frozen=True)
class Opener:
    """Opens the files of one source, with the settings that they share."""

    source: SourceSettings
    root: MediaRoot | None
    max_pixels: int | None
    for_validation: bool = False

    def open(
        self, found: FoundFile, archives_of: _ArchivesOf = Archives, *, scan: bool = True
    ) -> DataFile | None:
        """Returns None for a file without rows. Without `scan`, a row's split is checked when it is read."""
        with explaining(found.name):
            if not len(rows := _rows(found, self.source)):
                return None
            survey = _survey(rows)
            reading, root, seeks_root = _how_to_read(found, survey, self.source, self.root, archives_of)
            splits = scan_splits(found.path, survey, self.split_column) if scan else None
        context = Context(root, self.source.prompt)
        file = DataFile(found.name, found.path, rows, reading, context, self.max_pixels, seeks_root)
        return replace(file, splits=splits, check_split=self._check_split if splits is None else None)

    @property
    def split_column(self) -> str | None:
        return split_column(self.source.columns)

    def count(self, found: FoundFile) -> tuple[int, Splits | None]:
        with explaining(found.name):
            if not len(rows := _rows(found, self.source)):
                return 0, None
            return len(rows), scan_splits(found.path, _survey(rows), self.split_column)

    def why_no_rows(self, found: FoundFile) -> str | None:
        """Says why a file gives no rows, or None if it is in a format that plait reads."""
        with explaining(found.name):
            try:
                rows = _rows(found, self.source)
                if not len(rows):
                    return "empty"
                _how_to_read(found, _survey(rows), self.source, self.root or found.home, Archives)
            except Unclear:
                return "in no format that plait knows; name it in data.path to see why"
            except PlaitError:
                # Any list may pass for a CSV file, but JSON that breaks off is likely to be damaged data.
                if suffix_of(found.path) not in CSV_SUFFIXES:
                    raise
                return "not readable; name it in data.path to see why"
        return None

    def _check_split(self, row: Row) -> None:
        if not (column := self.split_column) or (self.for_validation and not self.source.split):
            return
        if is_unwanted(name := split_of(row, column), self.source.split):
            raise RowError(
                f"the row is in the split {brief(name)}, which was not known when its file was counted; "
                "give every row a split, or keep each split in files of its own"
            )


@contextmanager
def explaining(name: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise PlaitError(f"{error.filename or name} cannot be read: {error.strerror or error}.") from None
    except Unclear as error:
        raise PlaitError(f"{name} {error}.") from None


def _rows(found: FoundFile, source: SourceSettings) -> Rows:
    if found.listing:
        return FolderRows.of(found.path, found.listing)
    return open_rows(found.path, source.format, repr(source))


def _survey(rows: Rows) -> RowSurvey:
    try:
        return RowSurvey.of(rows)
    except Unclear as error:
        if not isinstance(rows, JsonRows):
            raise
        opening = brief(rows.file.head(512).strip().partition("\n")[0].strip(), 120)
        raise Unclear(f"{error}. It begins {opening}. If it is plain text, name it .txt") from None


def _how_to_read(
    found: FoundFile,
    survey: RowSurvey,
    source: SourceSettings,
    root: MediaRoot | None,
    archives_of: _ArchivesOf,
) -> tuple[Reading, MediaRoot, bool]:
    """Returns how to read the rows, the media root, and whether the sample named no file to find it by."""
    home = Context(root or found.home, source.prompt)
    reading = detect(survey, source, found.columns, home, is_csv=isinstance(survey.rows, CsvRows))
    # Reading the sample also settles what it asks of the whole file, before each worker would.
    paths = _media_paths(survey.sample(), reading, home)
    if root or not isinstance(found.home, Path):
        return reading, root or found.home, False
    return reading, likely_root(found.path, found.home, paths, archives_of), not paths


def _media_paths(sample: Iterable[Row], reading: Reading, home: Context) -> list[Path]:
    paths = []
    for row in sample:
        with suppress(RowError):
            paths += _paths_in(reading.read(row, home))
    return paths


def _paths_in(conversation: Conversation) -> list[Path]:
    files = (stored(source) for sources in media_of(conversation).values() for source in sources)
    return [file for file in files if isinstance(file, Path)]
