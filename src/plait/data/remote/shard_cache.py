"""Local copies of objects, shared by a machine's processes, and within a bound on their bytes."""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from pathlib import Path

from plait.core.errors import PlaitError
from plait.core.sampler.row_order import WINDOW
from plait.data import limits
from plait.data.cache import SHARDS, cache_path, evict, hold, lock_on, writing
from plait.data.remote.storage import PATIENCE_SECONDS, Stamp, read_range, stamp_of

_RANGE_BYTES = 32 * limits.MIB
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
            hold(file)
            # It may have been evicted between opening and holding.
            if os.fstat(file.fileno()).st_nlink:
                os.utime(copy.parent)
                yield copy
                return


def fetch_early(url: str, budget: int, sources: int) -> None:
    """Prefetches in the background, unless that would evict a copy which one of the sources needs first."""

    def fetch() -> None:
        # Whoever needs the copy will meet any failure again.
        with _fetching_early, suppress(PlaitError, OSError):
            if sources * _WINDOWS_HELD * WINDOW * _stamp(url).size <= budget:
                with local_copy(url, budget):
                    pass

    threading.Thread(target=fetch, name="plait-fetch", daemon=True).start()


def forget_stamps() -> None:
    """An object that changes stops a run. Between two runs in one process it may change."""
    _stamp.cache_clear()


@lru_cache(1024)
def _stamp(url: str) -> Stamp:
    return stamp_of(url, PATIENCE_SECONDS)


def _download(url: str, stamp: Stamp, copy: Path, budget: int) -> None:
    entry = copy.parent
    try:
        with lock_on(entry), ExitStack() as stack:
            if copy.exists():
                return
            with lock_on(entry.parent):
                evict(entry.parent, budget - stamp.size)
                file = stack.enter_context(writing(copy))
                # At its full size from the start, so that other downloads count it.
                file.truncate(stamp.size)
            for start in range(0, stamp.size, _RANGE_BYTES):
                file.write(read_range(url, start, min(start + _RANGE_BYTES, stamp.size), PATIENCE_SECONDS))
    except OSError as error:
        raise PlaitError(
            f"{url} cannot be copied to {entry.parent}: {error.strerror or error}. "
            "Lower data.cache_gb, or set PLAIT_CACHE to a folder with more room."
        ) from None
