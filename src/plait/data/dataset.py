"""Data files as one numbered sequence of conversations."""

import glob
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

from plait.core.conversation import Conversation
from plait.core.errors import PlaitError, RowError
from plait.data.json_rows import JsonRows
from plait.data.layouts import LAYOUTS, Layout
from plait.data.rows import Rows, brief, name_keys
from plait.recipe import DataSettings, SourceSettings

_SUFFIXES = (".json", ".jsonl", ".ndjson")
_ROWS_TO_DETECT_LAYOUT = 1000
_SUPPORTED = "plait reads JSON arrays and JSON lines whose rows have " + ", or ".join(
    layout.description for layout in LAYOUTS
)
# What a file is, by the bytes at an offset.
_OTHER_FORMATS = (
    ("a parquet file", 0, b"PAR1"),
    ("an Arrow file", 0, b"ARROW1"),
    ("an Arrow file", 0, b"\xff\xff\xff\xff"),
    ("a tar archive", 257, b"ustar\x00"),
    ("a tar archive", 257, b"ustar  \x00"),
    ("compressed with gzip", 0, b"\x1f\x8b"),
    ("a zip archive or a spreadsheet", 0, b"PK\x03\x04"),
    ("a Git LFS pointer, whose content `git lfs pull` fetches", 0, b"version https://git-lfs"),
)


@dataclass(frozen=True)
class DataFile:
    path: Path
    rows: Rows
    layout: Layout
    media_root: Path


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
        edges = [self._starts[at] for at in (0, *accumulate(len(files) for _, files in sources))]
        self.sources: Sequence[Source] = tuple(
            Source(settings, range(*edges[at : at + 2])) for at, (settings, _) in enumerate(sources)
        )

    def __len__(self) -> int:
        return self._starts[-1]

    def conversation(self, index: int) -> Conversation:
        """Raises `RowError` if the row is not a conversation that plait can train on."""
        file, row = self._find(index)
        return file.layout.read(file.rows.row(row), file.media_root)

    def locate(self, index: int) -> tuple[str, int]:
        """The row's file, and its number there from 0."""
        file, row = self._find(index)
        return str(file.path), row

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
    return Dataset(
        [
            (source, _open_source(Path(source.path), Path(source.media_root) if source.media_root else None))
            for source in sources
        ]
    )


def _open_source(path: Path, media_root: Path | None) -> list[DataFile]:
    """Open a file, a folder or a glob pattern. Without `media_root`, media lie beside each file."""
    try:
        paths = _data_paths(path.absolute())
        if media_root is not None and not media_root.is_dir():
            raise PlaitError(
                f"data.media_root: {media_root} is not a folder. Give the folder where media paths start."
            )
        return [_open_file(file, (media_root or file.parent).absolute()) for file in paths]
    except OSError as error:
        raise PlaitError(f"{error.filename or path} cannot be read: {error.strerror}.") from None


def _data_paths(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if path.is_dir():
        visible = sorted(entry for entry in path.iterdir() if not entry.name.startswith("."))
        if files := [entry for entry in visible if entry.suffix.lower() in _SUFFIXES and not entry.is_dir()]:
            return files
        found = f"only {name_keys(entry.name for entry in visible)}" if visible else "or anything else"
        raise PlaitError(f"data.path: {path} holds no .json or .jsonl file, {found}. {_SUPPORTED}.")
    if path.exists():
        raise PlaitError(f"data.path: {path} is not a regular file. Save the rows to a file first.")
    # The folders that exist are taken literally, since their names may hold brackets.
    root = next(parent for parent in path.parents if parent.is_dir())
    names = glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    if files := sorted(root / name for name in names if (root / name).is_file()):
        return files
    problem = "matches no file" if set("*?[") & set(str(path.relative_to(root))) else "does not exist"
    raise PlaitError(f"data.path: {path} {problem}. Give a data file, a folder of them or a pattern.")


def _open_file(path: Path, media_root: Path) -> DataFile:
    with path.open("rb") as file:
        head = file.read(512)
    for name, offset, signature in _OTHER_FORMATS:
        if head.startswith(signature, offset):
            raise PlaitError(f"{path} is {name}. {_SUPPORTED}.")
    rows = JsonRows.scan(path)
    if not len(rows):
        raise PlaitError(f"{path} is empty: it has no rows. Fill it, or leave it out of data.path.")
    first_line = rows.file.read(0, len(head), errors="replace").strip().partition("\n")[0].strip()
    return DataFile(path, rows, _detect_layout(path, rows, first_line), media_root)


def _detect_layout(path: Path, rows: Rows, first_line: str) -> Layout:
    keys: dict[str, None] = {}
    errors = []
    for index in range(min(len(rows), _ROWS_TO_DETECT_LAYOUT)):
        try:
            row = rows.row(index)
        except RowError as error:
            errors.append(f"row {index}: {error}")
            continue
        for layout in LAYOUTS:
            if layout.matches(row):
                return layout
        keys |= dict.fromkeys(row)
    if errors and not keys:
        problem = f"has no readable row ({errors[0]}). It begins {brief(first_line, 120)}"
    else:
        problem = f"is in an unknown layout, with the keys {name_keys(keys)}"
    raise PlaitError(f"{path} {problem}. {_SUPPORTED}. Convert the file, or leave it out of data.path.")
