"""The rows of a CSV or TSV file, by index. Every cell stays text."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Self

from plait.core.errors import PlaitError, RowError
from plait.core.shapes import Ints
from plait.data import limits
from plait.data.cache import kept_index
from plait.data.containers.text_file import Span, SpannedRows, TextFile, as_array, with_plain_line_ends
from plait.data.media import kind_by_name
from plait.data.rows import Row, brief

_DELIMITERS = ",\t;|"
_NO_DELIMITER = "\x1f"
_EXCEL_HINT = re.compile(r"sep=(.)\s*", re.IGNORECASE)
_MOST_LINES_ABOVE_HEADER = 20
_NAME = re.compile(r"[\w .:/()-]{0,64}")
_TELLING_NAME = re.compile(
    r".*file[_ -]?names?|(image|video|audio)(s|_\w+)?|caption|text|prompt|instruction|question"
)


@dataclass(frozen=True)
class _Dialect:
    delimiter: str
    is_quoted: bool = True
    is_padded: bool = True
    """Whether spaces after a delimiter are only layout."""

    def records(self, lines: Iterable[str]) -> Any:
        # The csv module's own bound, 128 kB, is below an inline image.
        csv.field_size_limit(max(csv.field_size_limit(), limits.ROW_BYTES))
        quoting: Any = csv.QUOTE_MINIMAL if self.is_quoted else csv.QUOTE_NONE
        return csv.reader(
            lines, delimiter=self.delimiter, quoting=quoting, strict=True, skipinitialspace=self.is_padded
        )

    def cells(self, text: str) -> list[str]:
        return next(self.records(io.StringIO(with_plain_line_ends(text))), [])

    def as_typed(self, text: str) -> list[str]:
        """With the spaces that open a cell, unless they stand before its quotes."""
        cells = self.cells(text)
        with suppress(csv.Error):
            spaced = replace(self, is_padded=False).cells(text)
            if [cell.lstrip(" ") for cell in spaced] == [cell.lstrip(" ") for cell in cells]:
                return spaced
        return cells


@dataclass(frozen=True, eq=False)
class CsvRows(SpannedRows):
    dialect: _Dialect
    names: tuple[str, ...]
    is_padded: bool
    """The header has spaces after its delimiters, so those in the rows are not text."""

    @classmethod
    def scan(cls, file: TextFile) -> Self:
        above, delimiter, names = _header(file.head())
        if medium := next(filter(kind_by_name, names), None):
            raise PlaitError(
                f"{file.path} has no header: its first row names the file {brief(medium)}. "
                f"Add a first line such as file_name{delimiter}text."
            )
        if repeated := next((name for name in names if name and names.count(name) > 1), None):
            raise PlaitError(
                f"{file.path} has two columns named {brief(repeated)}. Rename or remove one, "
                "or add a header if it has none."
            )
        is_padded = f"{delimiter} " in with_plain_line_ends(file.head()).split("\n")[above]
        # A lone column has no neighbour for a comma to spill into.
        dialect = _Dialect(delimiter if names[1:] else _NO_DELIMITER)

        def index() -> Ints:
            return kept_index(file.path, repr(dialect), lambda: as_array(_spans(file, dialect, above + 1)))

        if dialect.delimiter in ("\t", _NO_DELIMITER):
            with suppress(PlaitError):
                return cls(file, index(), dialect, names, is_padded)
            # Many programs write such text with no quoting, so a quote is part of the text.
            dialect = _Dialect(dialect.delimiter, is_quoted=False)
        return cls(file, index(), dialect, names, is_padded)

    def row(self, index: int) -> Row:
        try:
            cells = (self.dialect.cells if self.is_padded else self.dialect.as_typed)(self.text(index))
        except csv.Error as error:
            raise RowError(f"not valid CSV: {error}") from None
        if tuple(cell.strip().lower() for cell in cells) == self.names:
            raise RowError("the row repeats the header")
        width = len(self.names)
        # The first column may be pandas' index. Text under no other name has spilled from its cell.
        named = max((at + 1 for at, name in enumerate(self.names) if name), default=0)
        if len(cells) < named or any(cell.strip() for cell in cells[named:]):
            raise RowError(
                f"the row has {len(cells)} cells and the header {width}; "
                f"put quotes around text that holds {self.dialect.delimiter!r} or a line break"
            )
        return {name: cell for name, cell in zip(self.names, cells, strict=False) if name}


def has_header(head: str) -> bool:
    """Whether a file that is not named as a table opens like one."""
    if head.lstrip().startswith(("{", "[")):
        return False
    names = [name for name in _header(head)[2] if name]
    is_plain = all(re.fullmatch(r"\w+", name) for name in names)
    return len(names) > 1 and is_plain and any(map(_TELLING_NAME.fullmatch, names))


def _header(head: str) -> tuple[int, str, tuple[str, ...]]:
    """How many lines lie above it, its delimiter, and its names. A title or an empty row may come first."""
    lines = list(islice(io.StringIO(with_plain_line_ends(head)), _MOST_LINES_ABOVE_HEADER))
    delimiters = _DELIMITERS
    candidates = []
    for above, line in enumerate(lines):
        if hint := _EXCEL_HINT.fullmatch(line):
            delimiters = hint[1] if hint[1] in _DELIMITERS else delimiters
            continue
        names, delimiter = max(((_names(line, each), each) for each in delimiters), key=lambda at: len(at[0]))
        if any(names):
            candidates.append((above, delimiter, names))
    for is_header in (
        lambda names: any(map(_TELLING_NAME.fullmatch, names)) and all(map(_NAME.fullmatch, names)),
        lambda names: sum(map(bool, names)) > 1,
    ):
        # Further down, a row of data could pass for the header.
        for candidate in _until_table(candidates):
            if is_header(candidate[2]):
                return candidate
    return candidates[0] if candidates else (0, ",", ())


def _until_table(candidates: list[tuple[int, str, tuple[str, ...]]]) -> Iterator[Any]:
    """The lines up to the first that is as wide as the one right below it."""
    for at, (above, _, names) in enumerate(candidates):
        yield candidates[at]
        below = candidates[at + 1 : at + 2]
        if sum(map(bool, names)) > 1 and below and (below[0][0], len(below[0][2])) == (above + 1, len(names)):
            return


def _names(line: str, delimiter: str) -> tuple[str, ...]:
    try:
        return tuple(cell.strip().lower() for cell in _Dialect(delimiter).cells(line))
    except csv.Error:
        return ()


def _joins_rows(cells: list[str]) -> bool:
    """Unquoted text may open a quote in one row and close it in another, as in Common Voice."""
    lines = with_plain_line_ends("\t".join(cells)).split("\n")
    return len(lines) > 1 and len(cells) > 1 and all(line.count("\t") == len(cells) - 1 for line in lines)


def _spans(file: TextFile, dialect: _Dialect, lines_to_skip: int) -> Iterator[Span]:
    start = stop = 0

    def lines() -> Iterator[str]:
        nonlocal stop
        line = b""
        for piece in file.pieces():
            line, stop = line + piece, stop + len(piece)
            if stop - start > file.most_row_units:
                raise csv.Error(f"it is larger than the limit of {limits.in_words(limits.ROW_BYTES)}")
            if piece.endswith((b"\n", b"\r")):
                yield line.decode("latin-1")
                line = b""
        yield line.decode("latin-1")

    try:
        rest = lines()
        for _ in islice(rest, lines_to_skip):
            start = stop
        for cells in dialect.records(rest):
            if dialect.delimiter == "\t" and _joins_rows(cells):
                raise csv.Error("a quote joins whole rows")
            if any(cell.strip(" \t") for cell in cells):
                yield start, stop
            start = stop
    except csv.Error as error:
        raise PlaitError(
            f"{file.path} is not valid CSV in the row at line {file.line_and_column(start)[0]}: {error}. "
            'Close every quote, and double each " inside a quoted cell.'
        ) from None
