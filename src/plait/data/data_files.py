"""Opening a file: its rows, and how to read them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from plait.core.conversation import Conversation
from plait.core.errors import PlaitError, RowError
from plait.core.media_source import Capped, sized, sizing_of, stored
from plait.data.archives import Archives
from plait.data.containers import open_rows
from plait.data.containers.csv_rows import CsvRows
from plait.data.containers.folder_rows import FolderRows
from plait.data.containers.json_rows import JsonRows
from plait.data.detection import Reading, detect
from plait.data.finding.found import Found
from plait.data.finding.media_roots import likely_root
from plait.data.layouts.context import Context
from plait.data.references import MediaRoot, media_of
from plait.data.rows import Row, Rows, brief
from plait.data.survey import Survey, Unclear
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
    """Whether rows with media are so rare that each has to show where its own paths start."""

    @property
    def blocks(self) -> Sequence[range]:
        return self.rows.blocks

    def __len__(self) -> int:
        return len(self.rows)

    def conversation(self, row: int) -> Conversation:
        conversation = self.reading.read(fields := self.rows.row(row), self.context)
        home = self.context.media_root
        if self.seeks_root and isinstance(home, Path) and (paths := _paths_in(conversation)):
            root = likely_root(self.path, home, paths, Archives)
            conversation = self.reading.read(fields, replace(self.context, media_root=root))
        if (most := self.max_pixels) is None:
            return conversation
        images = tuple(sized(Capped(stored(each), most), sizing_of(each)) for each in conversation.images)
        return replace(conversation, images=images)


@dataclass(frozen=True)
class Opener:
    """What all the files of a source share."""

    source: SourceSettings
    root: MediaRoot | None
    max_pixels: int | None

    def open(self, found: Found, archives_of: _ArchivesOf = Archives) -> DataFile | None:
        """None if it has no rows."""
        with explaining(found.name):
            if not len(rows := _rows(found, self.source)):
                return None
            reading, media_root = _how_to_read(found, rows, self.source, self.root, archives_of)
        context = Context(media_root or found.home, self.source.prompt)
        return DataFile(found.name, found.path, rows, reading, context, self.max_pixels, media_root is None)

    def count(self, found: Found) -> int:
        with explaining(found.name):
            return len(_rows(found, self.source))


@contextmanager
def explaining(name: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise PlaitError(f"{error.filename or name} cannot be read: {error.strerror or error}.") from None
    except Unclear as error:
        raise PlaitError(f"{name} {error}.") from None


def _rows(found: Found, source: SourceSettings) -> Rows:
    if found.listing:
        return FolderRows.of(found.path, found.listing)
    return open_rows(found.path, source.format, repr(source))


def _how_to_read(
    found: Found,
    rows: Rows,
    source: SourceSettings,
    root: MediaRoot | None,
    archives_of: _ArchivesOf,
) -> tuple[Reading, MediaRoot | None]:
    """With the media root, or None if the sample names no file to find it by."""
    try:
        survey = Survey.of(rows)
    except Unclear as error:
        if not isinstance(rows, JsonRows):
            raise
        opening = brief(rows.file.head(512).strip().partition("\n")[0].strip(), 120)
        raise Unclear(f"{error}. It begins {opening}. If it is plain text, name it .txt") from None
    home = Context(root or found.home, source.prompt)
    reading = detect(survey, source, found.columns, home, is_csv=isinstance(rows, CsvRows))
    # Reading the sample also settles what it asks of the whole file, before each worker would.
    paths = _media_paths(survey.sample(), reading, home)
    if root or not isinstance(found.home, Path):
        return reading, root or found.home
    return reading, likely_root(found.path, found.home, paths, archives_of) if paths else None


def _media_paths(sample: Iterable[Row], reading: Reading, home: Context) -> list[Path]:
    paths = []
    for row in sample:
        with suppress(RowError):
            paths += _paths_in(reading.read(row, home))
    return paths


def _paths_in(conversation: Conversation) -> list[Path]:
    files = (stored(source) for sources in media_of(conversation).values() for source in sources)
    return [file for file in files if isinstance(file, Path)]
