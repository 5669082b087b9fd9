"""A shard as a data file: counted first, and fetched and opened when one of its rows is wanted."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import BinaryIO, Self

import numpy as np

from plait.core.errors import PlaitError
from plait.core.sample.media_source import Url
from plait.core.sampler.row_order import WINDOW
from plait.core.shapes import Ints
from plait.data.cache import cache_path, computed_once
from plait.data.data_files import DataFile, Opener
from plait.data.discovery.found import FoundFile
from plait.data.discovery.row_splits import SomeRows, Splits, blocks_of, packed
from plait.data.files.arrow_rows import read_footer
from plait.data.remote import storage
from plait.data.remote.shard_cache import fetch_early, forget_stamps, local_copy
from plait.data.remote.shard_listing import is_parquet

_COUNTED_AT_ONCE = 8
_FILES_KEPT_OPEN = 16 * WINDOW
_reading = threading.local()
_Count = tuple[int, Splits | None]


@dataclass(frozen=True, eq=False, slots=True)
class LazyFile:
    name: str
    """The shard's URL or path."""
    count: int
    """The number of all its rows."""
    opener: Opener
    cache_bytes: int
    blocks: Sequence[range] = ()
    splits: Splits | None = None
    numbers: Ints | None = None
    """The numbers of the rows that are read, unless all are."""

    def __len__(self) -> int:
        return self.count if self.numbers is None else len(self.numbers)

    def number(self, row: int) -> int:
        return row if self.numbers is None else int(self.numbers[row])

    def with_only(self, numbers: Ints) -> Self:
        return replace(self, numbers=numbers, blocks=blocks_of(numbers, self.blocks))

    def opened(self) -> DataFile:
        # The row's media are read after this returns, so the copy is held until the thread's next row.
        held = vars(_reading).setdefault("copy", ExitStack())
        held.close()
        return _opened(self, held.enter_context(_on_disk(self.name, self.cache_bytes)))

    def fetch_early(self, sources: int) -> None:
        fetch_early(self.name, self.cache_bytes, sources)


def lazy_files(sizes: Mapping[str, int | None], opener: Opener, cache_bytes: int) -> list[LazyFile]:
    """The shards that have rows. Those without a size are counted."""
    forget_stamps()
    unknown = [name for name, size in sizes.items() if size is None]
    counted: dict[str, _Count] = {name: (size or 0, None) for name, size in sizes.items()}
    with ThreadPoolExecutor(_COUNTED_AT_ONCE) as pool:
        count = partial(_counted_once, opener=opener, cache_bytes=cache_bytes)
        counted.update(zip(unknown, pool.map(count, unknown), strict=True))
    files = [LazyFile(name, n, opener, cache_bytes, (), splits) for name, (n, splits) in counted.items() if n]
    # A few files are shuffled by their own blocks, as they would be on a disk.
    return files if len(files) > WINDOW else list(map(_with_blocks, files))


def why_no_rows(name: str, opener: Opener, cache_bytes: int) -> str | None:
    with _on_disk(name, cache_bytes) as path, _as_found(name, path) as found:
        return opener.why_no_rows(found)


def _with_blocks(file: LazyFile) -> LazyFile:
    if file.name.lower().endswith(".tar"):
        return file
    with _on_disk(file.name, file.cache_bytes) as path:
        return replace(file, blocks=_opened(file, path).blocks)


def _on_disk(name: str, cache_bytes: int) -> AbstractContextManager[Path]:
    return local_copy(name, cache_bytes) if storage.is_object(name) else nullcontext(Path(name))


@contextmanager
def _as_found(name: str, path: Path) -> Iterator[FoundFile]:
    """Messages name the object, not its copy."""
    is_object = storage.is_object(name)
    try:
        yield (
            FoundFile(path, Url(name.rpartition("/")[0]), name) if is_object else FoundFile(path, path.parent)
        )
    except PlaitError as error:
        raise PlaitError(str(error).replace(str(path), name)) from None


@lru_cache(_FILES_KEPT_OPEN)
def _opened(file: LazyFile, path: Path) -> DataFile:
    with _as_found(file.name, path) as found:
        opened = file.opener.open(found, scan=False)
    if opened is None or len(opened) != file.count:
        raise PlaitError(
            f"{file.name} has {len(opened or ()):,} rows, where {file.count:,} were expected. "
            "Fix or remove the manifest beside it, and leave the shards unchanged during a run."
        )
    if file.splits is None:
        return opened
    rows = opened.rows if file.numbers is None else SomeRows(opened.rows, file.numbers)
    return replace(opened, rows=rows, check_split=None)


def _counted_once(url: str, opener: Opener, cache_bytes: int) -> _Count:
    stamp = storage.stamp_of(url, storage.OPENING_PATIENCE_SECONDS)
    kept = cache_path("counts", url, stamp, opener.source.format, opener.split_column)

    def load() -> _Count:
        with kept.open("rb") as file:
            count, splits = int(np.load(file)), np.load(file)
        return count, splits if len(splits) else None

    def save(file: BinaryIO, counted: _Count) -> None:
        np.save(file, counted[0])
        np.save(file, packed(()) if counted[1] is None else counted[1])

    return computed_once(kept, partial(_counted, url, stamp.size, opener, cache_bytes), load, save)


def _counted(url: str, size: int, opener: Opener, cache_bytes: int) -> _Count:
    """A parquet file is fetched only if its footer shows several splits."""

    def tail(most: int) -> bytes:
        return storage.read_range(url, max(0, size - most), size, storage.OPENING_PATIENCE_SECONDS)

    if is_parquet(url):
        count, values = read_footer(url, tail, opener.split_column)
        if values is not None and len(values) <= 1:
            return count, packed(values) if values else None
    with local_copy(url, cache_bytes) as path, _as_found(url, path) as found:
        return opener.count(found)
