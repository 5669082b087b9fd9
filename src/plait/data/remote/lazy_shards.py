"""A shard as a data file: counted first, and fetched and opened when one of its rows is wanted."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Self

import numpy as np

from plait.core.errors import PlaitError
from plait.core.sample.media_source import Url
from plait.core.sampler.row_order import WINDOW
from plait.core.shapes import Ints
from plait.data.cache import cache_path, lock_on, writing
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


@dataclass(frozen=True, eq=False, slots=True)
class LazyFile:
    name: str
    """Its URL or path."""
    count: int
    """Of all its rows."""
    opener: Opener
    cache_bytes: int
    blocks: Sequence[range] = ()
    splits: Splits | None = None
    numbers: Ints | None = None
    """Of the rows that are read, unless all are."""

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
    """Those that have rows. Shards without a size are counted."""
    forget_stamps()
    unknown = [name for name, size in sizes.items() if size is None]
    pool = ThreadPoolExecutor(_COUNTED_AT_ONCE)
    try:
        counts = pool.map(partial(_counted_once, opener=opener, cache_bytes=cache_bytes), unknown)
        counted = {name: (size or 0, None) for name, size in sizes.items()} | dict(
            zip(unknown, counts, strict=True)
        )
    finally:
        pool.shutdown(cancel_futures=True)
    files = [
        LazyFile(name, size, opener, cache_bytes, (), splits)
        for name, (size, splits) in counted.items()
        if size
    ]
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


@contextmanager
def _on_disk(name: str, cache_bytes: int) -> Iterator[Path]:
    if not storage.is_object(name):
        yield Path(name)
        return
    with local_copy(name, cache_bytes) as path:
        yield path


@contextmanager
def _as_found(name: str, path: Path) -> Iterator[FoundFile]:
    """Messages name the object, not its copy."""
    try:
        yield (
            FoundFile(path, Url(name.rpartition("/")[0]), name)
            if storage.is_object(name)
            else FoundFile(path, path.parent)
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
            "Mend or remove the manifest beside it, and leave the shards unchanged during a run."
        )
    if file.splits is None:
        return opened
    rows = opened.rows if file.numbers is None else SomeRows(opened.rows, file.numbers)
    return replace(opened, rows=rows, check_split=None)


def _counted_once(url: str, opener: Opener, cache_bytes: int) -> tuple[int, Splits | None]:
    stamp = storage.stamp_of(url, storage.OPENING_PATIENCE_SECONDS)
    kept = cache_path("counts", url, stamp, opener.source.format, opener.split_column)
    with ExitStack() as stack:
        # A cache that is damaged or cannot be written costs only time.
        with suppress(OSError, ValueError, EOFError):
            stack.enter_context(lock_on(kept))
            with kept.open("rb") as saved:
                count, splits = int(np.load(saved)), np.load(saved)
            return count, splits if len(splits) else None
        count, splits = _counted(url, stamp.size, opener, cache_bytes)
        with suppress(OSError), writing(kept) as file:
            np.save(file, count)
            np.save(file, packed(()) if splits is None else splits)
        return count, splits


def _counted(url: str, size: int, opener: Opener, cache_bytes: int) -> tuple[int, Splits | None]:
    """A parquet file is fetched only if its footer shows several splits."""
    if is_parquet(url):
        count, values = read_footer(url, lambda most: _tail(url, size, most), opener.split_column)
        if values is not None and len(values) <= 1:
            return count, packed(values) if values else None
    with local_copy(url, cache_bytes) as path, _as_found(url, path) as found:
        return opener.count(found)


def _tail(url: str, end: int, size: int) -> bytes:
    return storage.read_range(url, max(0, end - size), end, storage.OPENING_PATIENCE_SECONDS)
