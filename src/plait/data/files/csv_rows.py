"""The rows of a CSV or TSV file, by index. Every cell stays text.

pyarrow parses quoted cells. A pattern finds the records: pyarrow gives no offsets, and ignores stray quotes.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

from plait.core.errors import PlaitError, RowError
from plait.data import limits
from plait.data.cache import kept_index
from plait.data.files.rows import Row, brief, plain_key
from plait.data.files.text_file import CHUNK_BYTES, Span, SpannedRows, TextFile, as_array
from plait.data.media.opening import kind_by_name

_NO_DELIMITER = "\x1f"
_QUOTED = '"(?:[^"]++|"")*+"'
_MOST_LINES_ABOVE_HEADER, _ROWS_TRIED = 20, 1000
_NAME = re.compile(r"(?!\d+\Z)[\w.:/()]{0,64}")
_TELLING_NAME = re.compile(
    r".*file_?names?|(image|video|audio)(s|_\w+)?|caption|text|prompt|instruction|question"
)


@dataclass(frozen=True)
class _Header:
    above: int = 0
    line: str = "\n"
    delimiter: str = ","
    names: tuple[str, ...] = ()
    is_quoted: bool = True

    def cells(self, record: str) -> list[str]:
        # Spaces that open a cell are text, unless a quote follows or the header has such spaces too.
        spaces = " *" if f"{self.delimiter} " in self.line else ""
        if not (self.is_quoted and '"' in record):
            return re.split(f"[{self.delimiter}]{spaces}", record.lstrip(" ") if spaces else record)
        from pyarrow import csv, enable_signal_handlers, py_buffer, string, system_memory_pool

        enable_signal_handlers(False)  # A signal is to stop the run, not to cancel one row.
        record = re.sub(f"(^|[{self.delimiter}])(?: *({_QUOTED})|{spaces})", r"\1\2", record)
        # Whatever gave the file its line ends has also changed those in its cells.
        raw = record.replace(self.line.removeprefix(self.line.rstrip("\r\n")) or "\n", "\n").encode() + b"\n"
        texts = {f"f{at}": string() for at in range(len(self.names) or record.count(self.delimiter) + 1)}
        table = csv.read_csv(
            py_buffer(raw),
            csv.ReadOptions(use_threads=False, block_size=len(raw) + 1, autogenerate_column_names=True),
            csv.ParseOptions(delimiter=self.delimiter, newlines_in_values=True),
            csv.ConvertOptions(column_types=texts),
            system_memory_pool(),
        )
        return [str(column[0].as_py()) for column in table.columns]


@dataclass(frozen=True, eq=False)
class CsvRows(SpannedRows):
    header: _Header

    @classmethod
    def scan(cls, file: TextFile) -> Self:
        header = _header(file.head())
        if media := next(filter(kind_by_name, names := header.names), None):
            raise PlaitError(
                f"{file.path} has no header: its first row names the file {brief(media)}. "
                f"Add a first line such as file_name{header.delimiter}text."
            )
        if twice := next((name for name in names if name and names.count(name) > 1), None):
            raise PlaitError(
                f"{file.path} has two columns named {brief(twice)}. Rename one, or add a header."
            )
        if header.delimiter in ("\t", _NO_DELIMITER):
            with suppress(PlaitError):
                return cls._below(header, file)
            # Many programs write such text with no quoting, so a quote is part of the text.
            header = replace(header, is_quoted=False)
        return cls._below(header, file)

    @classmethod
    def _below(cls, header: _Header, file: TextFile) -> Self:
        rows = cls(file, kept_index(file.path, repr(header), lambda: as_array(_spans(file, header))), header)
        widths = (len(header.cells(rows.text(at))) for at in range(len(rows))[:_ROWS_TRIED])
        with suppress(RowError, ValueError):
            # Some programs end every row, but not the header, with a delimiter.
            if len(rows) > 1 and all(width > len(header.names) for width in widths):
                return replace(rows, header=replace(header, names=(*header.names, "")))
        return rows

    def row(self, index: int) -> Row:
        try:
            cells, names = self.header.cells(self.text(index)), self.header.names
        except ValueError as error:
            raise RowError(f"not valid CSV: {brief(str(error))}") from None
        if len(cells) == len(names) and all(
            plain_key(a[:99]) == b for a, b in zip(cells, names, strict=True)
        ):
            raise RowError("the row repeats the header")
        # The first column may be pandas' index. Text under no other name has spilled from its cell.
        named = max((at + 1 for at, name in enumerate(names) if name), default=0)
        if not named <= len(cells) <= len(names) or any(cell.strip() for cell in cells[named:]):
            raise RowError(
                f"the row has {len(cells)} cells and the header {named}; "
                f"put quotes around text that holds {self.header.delimiter!r} or a line break"
            )
        return {name: cell for name, cell in zip(names, cells, strict=False) if name}


def has_header(head: str) -> bool:
    """Whether a file that is not named as a table opens like one."""
    if head.lstrip().startswith(("{", "[")):
        return False
    header = _header(head)
    is_plain = not re.search(r"\w[ -]+\w|[.:/()]", header.line)
    return is_plain and sum(map(bool, header.names)) > 1 and _is_telling(header.names)


def _header(head: str) -> _Header:
    """The first line with a known name that is wider than any title above it, or else the first wide one."""
    found, delimiters, widest = [], ",\t;|", 0
    for above, line in enumerate(re.findall(r"[^\r\n]*(?:\r\n?|\n|\Z)", head)[:_MOST_LINES_ABOVE_HEADER]):
        if hint := re.fullmatch(r"sep=([,\t;|])\s*", line, re.IGNORECASE):
            delimiters = hint[1]
            continue
        header = _Header(above, line, max(delimiters, key=re.sub(_QUOTED, "", line).count))
        with suppress(ValueError):
            names = tuple(map(plain_key, header.cells(line.rstrip("\r\n"))))
            # A lone column has no neighbour for a comma to spill into.
            header = replace(header, names=names, delimiter=header.delimiter if names[1:] else _NO_DELIMITER)
        width = sum(map(bool, header.names))
        if _is_telling(header.names) and (width > widest or widest == 1):
            return header
        if not width:
            widest = 0
            continue
        found.append((width == 1, above, header))
        if all(map(_NAME.fullmatch, header.names)):
            widest = max(widest, width)
    return min(found)[2] if found else _Header()


def _is_telling(names: tuple[str, ...]) -> bool:
    return any(map(_TELLING_NAME.fullmatch, names)) and all(map(_NAME.fullmatch, names))


def _spans(file: TextFile, header: _Header) -> Iterator[Span]:
    plain = f"[^{header.delimiter}\r\n]*+"
    cell = f'(?: *+{_QUOTED}|(?! *"){plain})' if header.is_quoted else plain
    record = re.compile(f"({cell}(?:[{header.delimiter}]{cell})*+)(?:\r\n?|\n)".encode())
    blanks, held = f' \t"{header.delimiter}'.encode(), bytearray()
    start = sum(map(len, file.read(0, CHUNK_BYTES).splitlines(keepends=True)[: header.above + 1]))
    while len(held) <= limits.ROW_BYTES:
        stop, at = start + len(held), 0
        held += (more := file.read(stop, stop + CHUNK_BYTES + len(held) // 4)) or b"\n"
        while (found := record.match(held, at)) and not _joins_rows(found[1], header):
            if found[1].strip(blanks):
                yield start + at, start + found.end(1)
            at = found.end()
        start += at
        del held[:at]
        if found or not more:
            break
    if held:
        limit = (
            f"a quote is stray or open, or the row is past the limit of {limits.in_words(limits.ROW_BYTES)}"
        )
        raise PlaitError(
            f"{file.path} is not valid CSV in the row at line {file.line_and_column(start)[0]}: "
            f'{"a quote joins whole rows" if found else limit}. Close each quote, and double any " in a cell.'
        )


def _joins_rows(record: bytes, header: _Header) -> bool:
    """Unquoted text may open a quote in one row and close it in another. Each line then looks like a row."""
    if len(lines := record.splitlines()) < 2 or len(header.names) < 2:
        return False
    rows = [line.decode(errors="replace").split(header.delimiter) for line in lines if line]
    if min(map(len, rows)) < len(header.names):
        return False
    if any(all(map(kind_by_name, column)) for column in zip(*rows, strict=False)):
        return True
    # Prose has a space after its commas, and two lines of one comma each may be chance.
    is_tabular = b", " not in record and b"; " not in record and len(rows) * len(header.names) > 4
    return max(map(len, rows)) == len(header.names) and (header.delimiter == "\t" or is_tabular)
