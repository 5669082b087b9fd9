"""The rows of a parquet or Arrow file, read in place."""

import json
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any, Self

from plait.core.errors import PlaitError, RowError, cause_of
from plait.data import limits
from plait.data.files.arrow_values import cell
from plait.data.files.raw import Version
from plait.data.files.rows import Row, plain_key, within_nesting

ARROW_FILE, ARROW_STREAM, PARQUET = b"ARROW1", b"\xff\xff\xff\xff", b"PAR1"
BLOCK_BYTES = 16 * limits.MIB
# Shuffling keeps to eight blocks of a source at a time, and a batch may span two such windows.
_BLOCKS_KEPT_PER_SOURCE = 10
_BYTES_KEPT = 1024 * limits.MIB
_ROWS_WEIGHED = 8

Labels = Mapping[str, Sequence[str]]

_decoded: OrderedDict[tuple[str, Version, int], Any] = OrderedDict()


@dataclass(frozen=True)
class _Block:
    rows: range
    groups: range
    skipped: int
    """Rows of its first group that lie before it."""
    row_bytes: int


@dataclass(frozen=True, eq=False)
class ParquetRows:
    """Parquet is decoded a row group at a time, so small groups are joined and large ones cut into blocks."""

    version: Version
    source: str
    labels: Labels
    parts: Sequence[_Block]

    @classmethod
    def scan(cls, path: Path, source: str) -> Self:
        with _opening(path, "parquet"), _parquet(path) as file:
            return cls(Version.of(path), source, _labels(file.schema_arrow), list(_blocks(file)))

    @property
    def blocks(self) -> Sequence[range]:
        return [block.rows for block in self.parts]

    def __len__(self) -> int:
        return self.parts[-1].rows.stop if self.parts else 0

    def row(self, index: int) -> Row:
        block = self.parts[bisect_right(self.parts, index, key=lambda block: block.rows.stop)]
        _refuse_large(block.row_bytes)
        with self.version.reading(), _decoding():
            key = (self.source, self.version, block.rows.start)
            if key not in _decoded:
                _make_room(self.source)
                _decoded[key] = self._decode(block)
            _decoded.move_to_end(key)
            return _row(_decoded[key], index - block.rows.start, self.labels)

    def column(self, name: str) -> list[Any]:
        with _opening(self.version.path, "parquet"), _parquet(self.version.path) as file:
            return _column(file.read(_spelled(name, file.schema_arrow.names), use_threads=False), self.labels)

    def _decode(self, block: _Block) -> Any:
        import pyarrow

        batches, at, stop = [], 0, block.skipped + len(block.rows)
        with _parquet(self.version.path) as file:
            for batch in file.iter_batches(len(block.rows), list(block.groups), use_threads=False):
                if at + len(batch) > block.skipped:
                    first = max(block.skipped - at, 0)
                    batches.append(batch.slice(first, stop - at - first))
                if (at := at + len(batch)) >= stop:
                    break
        return pyarrow.Table.from_batches(batches)


@dataclass(frozen=True, eq=False)
class ArrowRows:
    """Reads what `save_to_disk` writes. The file is mapped, so a row costs only its own pages."""

    version: Version
    labels: Labels
    starts: Sequence[int]
    """Each record batch's first row, and then the number of rows."""
    blocks: Sequence[range] = ()

    @classmethod
    def scan(cls, path: Path) -> Self:
        with _opening(path, "Arrow"):
            batches = _mapped(version := Version.of(path))
            labels = _labels(batches[0].schema) if batches else {}
            return cls(version, labels, [0, *accumulate(map(len, batches))])

    def __len__(self) -> int:
        return self.starts[-1]

    def row(self, index: int) -> Row:
        at = bisect_right(self.starts, index) - 1
        with self.version.reading(), _decoding():
            _check(self.version, at)
            return _row(_mapped(self.version)[at], index - self.starts[at], self.labels)

    def column(self, name: str) -> list[Any]:
        with _opening(self.version.path, "Arrow"):
            batches = (batch.select(_spelled(name, batch.schema.names)) for batch in _mapped(self.version))
            return [value for batch in batches for value in _column(batch, self.labels)]


def read_footer(name: str, tail: Callable[[int], bytes], column: str | None) -> tuple[int, set[str] | None]:
    """A parquet file's rows, and the least and greatest texts in a column, or None if those are not stated.

    `tail` gives so many of its last bytes.
    """
    with _opening(name, "parquet"):
        from pyarrow import BufferReader, parquet

        size = int.from_bytes(tail(8)[:4], "little")
        footer = parquet.read_metadata(BufferReader(tail(min(size, limits.MEDIA_BYTES) + 8)))
        places = [
            at for at in range(footer.num_columns) if plain_key(footer.schema.column(at).path) == column
        ]
        stated = [
            footer.row_group(group).column(at).statistics
            for at in places
            for group in range(footer.num_row_groups)
        ]
        if all(
            each and each.has_min_max and not each.null_count and isinstance(each.min, str) for each in stated
        ):
            return footer.num_rows, {end for each in stated for end in (each.min, each.max)}
        return footer.num_rows, None


def _spelled(name: str, names: Sequence[str]) -> list[str]:
    return [each for each in names if plain_key(each) == name][:1]


def _column(table: Any, labels: Labels) -> list[Any]:
    """The values of a table's only column."""
    table.validate(full=True)
    return [_labelled(value, labels.get(table.schema.names[0])) for value in table.column(0).to_pylist()]


def _labelled(value: Any, names: Sequence[str] | None) -> Any:
    if names is None or type(value) is not int:
        return value
    return names[value] if 0 <= value < len(names) else None


def forget_decoded() -> None:
    _decoded.clear()
    _mapped.cache_clear()
    _check.cache_clear()


def _make_room(source: str) -> None:
    own = [key for key in _decoded if key[0] == source]
    if len(own) >= _BLOCKS_KEPT_PER_SOURCE:
        del _decoded[own[0]]
    while sum(table.get_total_buffer_size() for table in _decoded.values()) > _BYTES_KEPT:
        _decoded.popitem(last=False)


def _parquet(path: Path) -> Any:
    from pyarrow import parquet

    # With a buffer, a large row group is streamed rather than read whole.
    return parquet.ParquetFile(path, buffer_size=limits.MIB, pre_buffer=False)


@lru_cache(1024)
def _mapped(version: Version) -> list[Any]:
    import pyarrow

    with pyarrow.memory_map(str(version.path)) as file:
        is_file = file.read_at(len(ARROW_FILE), 0) == ARROW_FILE
        table = (pyarrow.ipc.open_file if is_file else pyarrow.ipc.open_stream)(file).read_all()
    table.validate()
    return table.to_batches()


@cache
def _check(version: Version, batch: int) -> None:
    """pyarrow trusts the offsets in a mapped file, and a damaged one would crash the process."""
    _mapped(version)[batch].validate(full=True)


def _blocks(file: Any) -> Iterator[_Block]:
    groups = [file.metadata.row_group(at) for at in range(file.metadata.num_row_groups)]
    least = 1
    if file.metadata.num_rows and groups[0].total_byte_size <= limits.MEDIA_BYTES * groups[0].num_rows:
        # The stated sizes count a repeated value once, so they may be far too small.
        for head in file.iter_batches(_ROWS_WEIGHED, use_threads=False):
            least = max(1, head.nbytes // max(1, len(head)))
            break
    held: _Block | None = None
    start = 0
    for at, group in enumerate(groups):
        row_bytes = max(least, group.total_byte_size // max(1, group.num_rows))
        step = max(1, BLOCK_BYTES // row_bytes)
        for skipped in range(0, group.num_rows, step):
            rows = range(start + skipped, start + min(skipped + step, group.num_rows))
            weight = max(row_bytes, held.row_bytes) if held else 0
            if held and not held.skipped and (rows.stop - held.rows.start) * weight <= BLOCK_BYTES:
                held = _Block(range(held.rows.start, rows.stop), range(held.groups.start, at + 1), 0, weight)
                continue
            if held:
                yield held
            held = _Block(rows, range(at, at + 1), skipped, row_bytes)
        start += group.num_rows
    if held:
        yield held


def _labels(schema: Any) -> Labels:
    """Hugging Face stores a class as a number, and its name in the schema."""
    with suppress(TypeError, ValueError, KeyError, AttributeError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {
            name: list(feature["names"])
            for name, feature in features.items()
            if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
        }
    return {}


def _row(table: Any, index: int, labels: Labels) -> Row:
    cut = table.slice(index, 1)
    if not len(cut):
        raise RowError("the data file is damaged: it holds fewer rows than it states")
    _refuse_large(cut.nbytes)
    row = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        row[name] = _labelled(cell(name, column, index), labels.get(name))
    return within_nesting(row)


def _refuse_large(size: int) -> None:
    if size > limits.MEDIA_BYTES:
        raise RowError(f"the row is larger than the limit of {limits.in_words(limits.MEDIA_BYTES)}")


@contextmanager
def _decoding() -> Iterator[None]:
    import pyarrow

    try:
        yield
    except (pyarrow.ArrowException, ValueError, OverflowError) as error:
        raise RowError(f"the data file is damaged here: {cause_of(error)}") from None


@contextmanager
def _opening(path: Path | str, kind: str) -> Iterator[None]:
    try:
        import pyarrow
    except ImportError:
        raise PlaitError(f"Reading {path} needs pyarrow. Run `pip install pyarrow`.") from None
    try:
        yield
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        cause = cause_of(error)
        raise PlaitError(f"{path} is a truncated or damaged {kind} file ({cause}). Copy it again.") from None
