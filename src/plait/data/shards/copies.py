"""Local copies of objects, shared by a machine's processes, and within a bound on their bytes.

A reader holds a shared lock on its copy, and a download the lock of its entry. Only an entry with neither
is dropped, so the bound is passed only where the copies in use together pass it.
"""

import os
import shutil
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

from plait.core.errors import PlaitError
from plait.core.row_order import WINDOW
from plait.data import limits
from plait.data.cache import SHARDS, cache_path, lock_on
from plait.data.storage import PATIENCE_SECONDS, Stamp, read_range, stamp_of

_RANGE_BYTES = 32 * limits.MIB
_UNFINISHED = ".unfinished"
# The window in use, the next, and what steps still under way need of the last.
_WINDOWS_HELD = 3
_fetching_early = threading.Semaphore(4)


@contextmanager
def local_copy(url: str, budget: int) -> Iterator[Path]:
    stamp = _stamp(url)
    copy = cache_path(SHARDS, url, stamp) / (url.rpartition("/")[2].strip(".") or "data")
    while True:
        with ExitStack() as stack:
            try:
                file = stack.enter_context(copy.open("rb"))
            except (FileNotFoundError, NotADirectoryError):
                _download(url, stamp, copy, budget)
                continue
            # It may have been dropped between opening and locking.
            if _lock(file, shared=True) and os.fstat(file.fileno()).st_nlink:
                os.utime(copy.parent)
                yield copy
                return


def fetch_early(url: str, budget: int, sources: int) -> None:
    """In the background, and only if that will not push out a copy which one of the sources needs first."""

    def fetch() -> None:
        # Whoever needs the copy will meet any failure again.
        with _fetching_early, suppress(PlaitError, OSError):
            if sources * _WINDOWS_HELD * WINDOW * _stamp(url).size <= budget:
                with local_copy(url, budget):
                    pass

    threading.Thread(target=fetch, name="plait-fetch", daemon=True).start()


def forget_stamps() -> None:
    """Within a run an object is taken not to change. Between two runs in one process it may."""
    _stamp.cache_clear()


@lru_cache(1024)
def _stamp(url: str) -> Stamp:
    return stamp_of(url, PATIENCE_SECONDS)


def _download(url: str, stamp: Stamp, copy: Path, budget: int) -> None:
    entry = copy.parent
    try:
        with lock_on(entry):
            if copy.exists():
                return
            with lock_on(entry.parent):
                _make_room(entry, budget - stamp.size)
                entry.mkdir(exist_ok=True)
                file = (entry / _UNFINISHED).open("wb")
                # At its full size from the start, so that other downloads count it.
                file.truncate(stamp.size)
            with file:
                for start in range(0, stamp.size, _RANGE_BYTES):
                    stop = min(start + _RANGE_BYTES, stamp.size)
                    file.write(read_range(url, start, stop, PATIENCE_SECONDS))
            (entry / _UNFINISHED).replace(copy)
    except OSError as error:
        raise PlaitError(
            f"{url} cannot be copied to {entry.parent}: {error.strerror or error}. "
            "Lower data.cache_gb, or set PLAIT_CACHE to a folder with more room."
        ) from None


def _make_room(wanted: Path, most: int) -> None:
    """Drops the entries that were used longest ago."""
    sizes = {}
    for entry in wanted.parent.iterdir():
        if entry.is_dir() and entry != wanted:
            sizes[entry] = _size(entry)
    held = sum(sizes.values())
    for entry in sorted(sizes, key=lambda entry: entry.stat().st_mtime):
        if held > most and _drop(entry):
            held -= sizes[entry]


def _size(entry: Path) -> int:
    while True:
        # A finished file is renamed.
        with suppress(FileNotFoundError):
            return sum(file.stat().st_size for file in entry.iterdir())


def _drop(entry: Path) -> bool:
    with suppress(TimeoutError, FileNotFoundError), ExitStack() as stack:
        stack.enter_context(lock_on(entry).acquire(blocking=False))
        if all(_lock(stack.enter_context(file.open("rb")), shared=False) for file in entry.iterdir()):
            shutil.rmtree(entry)
            return True
    return False


def _lock(file: BinaryIO, *, shared: bool) -> bool:
    """Until the file is closed. Only a shared lock waits."""
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_SH if shared else fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
