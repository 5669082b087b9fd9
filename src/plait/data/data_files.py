"""Opening a source: its files, their rows, and how to read each."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from plait.core.conversation import Conversation
from plait.core.errors import PlaitError, RowError
from plait.core.media_source import Capped, stored
from plait.data.archives import Archives
from plait.data.containers import open_rows
from plait.data.containers.arrow_rows import forget_decoded
from plait.data.containers.folder_rows import FolderRows
from plait.data.containers.json_rows import JsonRows
from plait.data.detection import Reading, detect, sample_of
from plait.data.finding import find_files
from plait.data.finding.found import Found
from plait.data.finding.media_roots import given_root, likely_root
from plait.data.finding.splits import Wanted
from plait.data.layouts.context import Context
from plait.data.naming import Unclear
from plait.data.references import MediaRoot
from plait.data.rows import Row, Rows, brief
from plait.recipe import DataSettings, SourceSettings


@dataclass(frozen=True)
class DataFile:
    name: str
    rows: Rows
    reading: Reading
    context: Context

    def conversation(self, row: int) -> Conversation:
        conversation = self.reading.read(self.rows.row(row), self.context)
        if (most := self.context.max_pixels) is None:
            return conversation
        return replace(conversation, images=tuple(Capped(stored(each), most) for each in conversation.images))


def open_source(source: SourceSettings, settings: DataSettings, *, validation: bool) -> list[DataFile]:
    wanted = Wanted("data.validation" if validation else "data.path", source.subset, source.split, validation)
    name, files, archives_of = str(source.path), [], cache(Archives)
    try:
        every = find_files(source.path, wanted)
        root = given_root(source.media_root) if source.media_root else None
        for found in every:
            name = found.name
            if len(rows := _rows(found, source)):
                reading, media_root = _how_to_read(found, rows, source, root, archives_of)
                context = Context(media_root, source.prompt, settings.image.max_pixels)
                files.append(DataFile(name, rows, reading, context))
            # This process may never read a row again.
            forget_decoded()
    except OSError as error:
        raise PlaitError(f"{error.filename or name} cannot be read: {error.strerror or error}.") from None
    except Unclear as error:
        raise PlaitError(f"{name} {error}.") from None
    # An empty shard among others is harmless, and some exporters write them.
    if not files:
        raise PlaitError(f"{name} is empty: it has no rows. Fill it, or leave it out of {wanted.key}.")
    return files


def _rows(found: Found, source: SourceSettings) -> Rows:
    if found.listing:
        return FolderRows.of(found.path, found.listing)
    return open_rows(found.path, source.format, repr(source))


def _how_to_read(
    found: Found,
    rows: Rows,
    source: SourceSettings,
    root: MediaRoot | None,
    archives_of: Callable[[tuple[Path, ...]], Archives],
) -> tuple[Reading, MediaRoot]:
    try:
        sample = sample_of(rows)
    except Unclear as error:
        if not isinstance(rows, JsonRows):
            raise
        opening = brief(rows.file.head(512).strip().partition("\n")[0].strip(), 120)
        raise Unclear(f"{error}. It begins {opening}. If it is plain text, name it .txt") from None
    reading = detect(sample, source, found.columns, Context(root or found.home))
    if root or not isinstance(found.home, Path):
        return reading, root or found.home
    paths = _media_paths(sample, reading, found.home)
    return reading, likely_root(found.path, found.home, paths, archives_of)


def _media_paths(sample: Sequence[Row], reading: Reading, home: Path) -> list[Path]:
    paths = []
    for row in sample:
        with suppress(RowError):
            # Boxes may need an image's size, and so its place.
            conversation = reading.read({**row, "objects": None}, Context(home))
            paths += [stored(source) for source in (*conversation.images, *conversation.audios)]
    return [path for path in paths if isinstance(path, Path)]
