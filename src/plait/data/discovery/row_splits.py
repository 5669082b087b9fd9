"""The split that each of a file's rows is in, by its `split` column or by the folder of its media."""

import posixpath
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plait.core.errors import RowError
from plait.core.sample.media_source import Member
from plait.core.shapes import Ints
from plait.data.cache import LEAST_BYTES_TO_KEEP_INDEX, kept_index
from plait.data.discovery.folders import is_metadata
from plait.data.discovery.split_names import TRAIN, is_held_out, sort_names, split_in
from plait.data.discovery.splits import EVERY, Selection, kind_of_split
from plait.data.fields.references import FILES
from plait.data.files.arrow_rows import ArrowRows, ParquetRows
from plait.data.files.json_rows import JsonRows
from plait.data.files.rows import Row, Rows, as_list, name_keys, plain_key, with_plain_keys
from plait.data.files.tar_rows import TarRows
from plait.data.formats.columns import ABSENT, look_up
from plait.data.formats.survey import RowSurvey, Unclear
from plait.data.media.opening import KINDS

Splits = NDArray[np.bytes_]
"""Each row's split, which is empty where the row names none. One entry stands for all the rows."""

_LONGEST_NAME = 40
_LIKE_SPLIT = re.compile(r"(data_?|sub_?)?set|partition|fold|phase|usage|\w*split\w*")
# Karpathy's split of COCO trains on these too.
_ALSO_TRAIN = ("", "restval")


@dataclass(frozen=True, eq=False)
class SomeRows:
    """The rows of a file that have these numbers."""

    whole: Rows
    numbers: Ints

    @property
    def blocks(self) -> Sequence[range]:
        return blocks_of(self.numbers, self.whole.blocks)

    def __len__(self) -> int:
        return len(self.numbers)

    def row(self, index: int) -> Row:
        return self.whole.row(int(self.numbers[index]))


def blocks_of(numbers: Ints, blocks: Sequence[range]) -> list[range]:
    """A file's blocks, when only the rows of these numbers are left."""
    ends = (np.searchsorted(numbers, (block.start, block.stop)).tolist() for block in blocks)
    return [range(start, stop) for start, stop in ends if stop > start]


def split_column(columns: Mapping[str, str | None]) -> str | None:
    """The name of the file's split column, or None if `data.columns` leaves it out."""
    column = {plain_key(name): each for name, each in columns.items()}.get("split", "split")
    return column and plain_key(column)


def split_of(row: Row, column: str) -> str:
    value = look_up(row if column in row else with_plain_keys(row), column)
    return "" if value is ABSENT else _as_name(value)


def scan_splits(path: Path, survey: RowSurvey, column: str | None) -> Splits | None:
    """Reads each row's split, or in a typed table that one column. None if the file shows no splits."""
    if column is None:
        return None
    rows = survey.rows

    def scanned(kind: str, scan: Callable[[], Iterable[object]]) -> Splits:
        found: Any = packed(scan()) if path.is_dir() else kept_index(path, kind, lambda: packed(scan()))
        return found

    def in_column(name: str) -> Splits:
        return scanned(f"splits in {name}", lambda: _in_column(rows, name))

    # The first row of a table shows its columns. Elsewhere, rows may differ in their keys.
    sample = list(islice(survey.sample(), 1 if isinstance(rows, ParquetRows | ArrowRows) else None))
    if any(look_up(row, column) is not ABSENT for row in sample) or _may_hold(rows, column):
        splits = in_column(column)
        if (splits != b"").any():
            return splits
    others = {key for row in sample for key in row if _LIKE_SPLIT.fullmatch(key) and split_in(str(row[key]))}
    for other in sorted(others) if column == "split" else ():
        kinds = set(map(split_in, names_in(in_column(other))))
        if TRAIN in kinds and kinds - {TRAIN, None}:
            raise Unclear(
                f"has a column {other!r} that may hold its rows' splits. Obey it with data.columns: "
                f"{{split: {other}}}, or take every row with {{split: null}}"
            )
    may_have_folders = isinstance(rows, TarRows) or is_metadata(path.name)
    if may_have_folders and any(split_in(_home(row)) for row in survey.sample()):
        splits = scanned("splits by folder", lambda: _by_folder(rows))
        return splits if len(splits) > 1 else None
    return None


def packed(values: Iterable[object]) -> Any:
    """The `Splits` of rows that have these values."""
    splits = np.array([_as_name(value).encode(errors="ignore") for value in values], np.bytes_)
    return splits[:1].copy() if (splits == splits[:1]).all() else splits


def names_in(splits: Splits) -> list[str]:
    return [name.decode() for name in np.unique(splits).tolist()]


def numbers_in(splits: Splits | None, names: Sequence[str]) -> Ints:
    """The numbers of the rows that are in these splits, in a file that has others too."""
    assert splits is not None
    return np.flatnonzero(np.isin(splits, [name.encode() for name in names]))


def choose_splits(names: Collection[str], wanted: Selection, holder: object, *, is_chosen: bool) -> list[str]:
    """Chooses which to read, among the splits that a source's rows name.

    `is_chosen` says that the files' names have met the source's `split` already.
    """
    kinds = {name: TRAIN if name in _ALSO_TRAIN else split_in(name) for name in names}
    if wanted.split == EVERY:
        return list(names)
    if wanted.split:
        asked = kind_of_split(wanted.split.lower())
        chosen = [name for name in names if kind_of_split(name or TRAIN) == asked]
        chosen = chosen or [name for name in names if kinds[name] == asked]
        if is_chosen and (wanted.for_validation or asked != TRAIN):
            chosen = chosen or list(names)
    elif wanted.for_validation:
        of_kinds = ([name for name in names if kinds[name] == kind] for kind in ("validation", "test"))
        # A file that was cut from the training rows may still say so.
        chosen = next(filter(None, of_kinds), [] if len(set(kinds.values())) > 1 else list(names))
    elif unknown := [name for name in names if not kinds[name]]:
        chosen = list(names) if len(unknown) == 1 and {*names} <= {*unknown, ""} else []
    else:
        chosen = [name for name in names if kinds[name] == TRAIN]
    if not chosen:
        raise wanted.error(
            f"the rows of {holder} are in the splits {name_keys(filter(None, names))}. Choose one with "
            f"{wanted.key}.split, or take every row with {wanted.key}.split={EVERY}."
        )
    return chosen


def is_unwanted(name: str, split: str | None) -> bool:
    """Whether to keep a row of this split from training, where its file was not scanned for splits."""
    if split is None:
        return is_held_out(name)
    return split != EVERY and bool(name) and kind_of_split(name) != kind_of_split(split.lower())


def _may_hold(rows: Rows, column: str) -> bool:
    """In JSON a few rows may have a key that the others lack. A large file is spared the search."""
    if not isinstance(rows, JsonRows) or rows.file.path.stat().st_size >= LEAST_BYTES_TO_KEEP_INDEX:
        return False
    key, last = f'"{column}"'.encode(), b""
    for chunk in rows.file.chunks():
        if key in (last + chunk).lower():
            return True
        last = chunk[-len(key) :]
    return False


def _in_column(rows: Rows, column: str) -> Iterable[object]:
    if isinstance(rows, ParquetRows | ArrowRows) and "." not in column:
        return rows.column(column)
    return (split_of(row, column) for row in _every_row(rows))


def _by_folder(rows: Rows) -> Iterator[str]:
    """One metadata file or one archive may hold both train/ and test/."""
    homes = [_home(with_plain_keys(row)) for row in _every_row(rows)]
    sorting = sort_names(dict.fromkeys(homes), are_titles=True)
    splits = {**sorting.splits, **{home: "" if not home else "other folders" for home in sorting.open}}
    return map(splits.__getitem__, homes)


def _home(row: Row) -> str:
    for key in ("file_name", "file_names", FILES, *KINDS, *(f"{kind}s" for kind in KINDS)):
        for file in as_list(row.get(key)):
            if isinstance(name := file.name if isinstance(file, Member) else file, str):
                return "" if ":" in name else posixpath.dirname(name.replace("\\", "/").removeprefix("./"))
    return ""


def _every_row(rows: Rows) -> Iterator[Row]:
    """An unreadable row is empty here, and is rejected in its turn."""
    for index in range(len(rows)):
        row: Row = {}
        with suppress(RowError):
            row = rows.row(index)
        yield row


def _as_name(value: object) -> str:
    return "" if value is None else str(value).strip().lower()[:_LONGEST_NAME]
