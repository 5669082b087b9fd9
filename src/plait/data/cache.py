"""The on-disk cache, through which one process does the work of all: downloads, and large files' offsets."""

import fcntl
import hashlib
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeVar
from uuid import uuid4

import numpy as np
from filelock import FileLock

from plait.core.caches import cache_folder
from plait.core.durable import atomic_write
from plait.core.shapes import Ints
from plait.data.limits import MIB

T = TypeVar("T")

LEAST_BYTES_TO_KEEP_INDEX = 32 * MIB
_INDEX_VERSION = 2
SHARDS = "shards"
_SWEEP_EVERY, _LEAST_BYTES_TO_SWEEP = 256, 16 * MIB
# An entry's name, or an unfinished file's. PLAIT_CACHE may be a folder that holds the user's files too.
_OWN_NAME = re.compile(r"\.?[0-9a-f]{32}")


def cache_path(section: str, *key: object) -> Path:
    return cache_folder() / section / hashlib.sha256(ascii(key).encode()).hexdigest()[:32]


def derived_path(section: str, path: Path, *key: object) -> Path:
    """The cache path for something that is made from this version of a file."""
    status = path.stat()
    kept = cache_path(section, *key, str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    # What is made from a shard's copy is counted and evicted with it.
    return path.with_name(kept.name) if path.parent.parent == cache_folder() / SHARDS else kept


def lock_on(path: Path) -> FileLock:
    path.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(path.with_name(f".{path.name}.lock"))


@contextmanager
def writing(path: Path) -> Iterator[BinaryIO]:
    """Other processes see the whole file or none of it."""
    # The file stays open until it has its name, so that it is not evicted meanwhile.
    with ExitStack() as opened, atomic_write(path, f".{uuid4().hex}") as unfinished:
        file = opened.enter_context(unfinished.open("wb"))
        hold(file)
        yield file
        file.flush()


def hold(file: BinaryIO) -> None:
    """Takes a shared lock, which saves the file's entry from eviction until the file is closed."""
    fcntl.flock(file, fcntl.LOCK_SH)


def evict(section: Path, most_bytes: int, spared: int = 0) -> None:
    """Drops the least recently used entries, files or folders, until the rest fit.

    Those that are held stay, and so do the `spared` latest.
    """
    entries = []
    for entry in filter(lambda entry: _OWN_NAME.fullmatch(entry.name), section.iterdir()):
        # Another process may finish a file, or evict it, meanwhile.
        with suppress(FileNotFoundError):
            entries.append((entry.stat().st_mtime, sum(file.stat().st_size for file in _files(entry)), entry))
    total = sum(size for _, size, _ in entries)
    for _, size, entry in sorted(entries)[: -spared or None]:
        if total <= most_bytes:
            return
        with suppress(BlockingIOError, FileNotFoundError), ExitStack() as stack:
            for file in _files(entry):
                fcntl.flock(stack.enter_context(file.open("rb")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            (shutil.rmtree if entry.is_dir() else Path.unlink)(entry)
            total -= size


def sweep(entry: Path, size: int, most_bytes: int, spared: int = 0) -> None:
    """Evicts before each large entry and some small ones, since a section may have very many."""
    # Names are hashes, so this spreads the sweeps over the processes with no counter to share.
    if size > _LEAST_BYTES_TO_SWEEP or int(entry.name, 16) % _SWEEP_EVERY == 0:
        evict(entry.parent, most_bytes, spared)


def _files(entry: Path) -> list[Path]:
    return list(entry.iterdir()) if entry.is_dir() else [entry]


def kept_index(path: Path, kind: str, scan: Callable[[], Ints]) -> Ints:
    """What `scan` finds in a file. For a large one, the first rank scans and the others map its result."""
    if path.stat().st_size < LEAST_BYTES_TO_KEEP_INDEX:
        return scan()
    kept = derived_path("offsets", path, _INDEX_VERSION, kind)
    return computed_once(kept, scan, lambda: np.load(kept, mmap_mode="r"), np.save)


def computed_once(
    entry: Path, compute: Callable[[], T], load: Callable[[], T], save: Callable[[BinaryIO, T], None]
) -> T:
    """Loads a cache entry. The first process to want it computes and saves it, while the others wait."""
    with ExitStack() as stack:
        # A cache that is damaged or cannot be written costs only time.
        with suppress(OSError, ValueError, EOFError):
            stack.enter_context(lock_on(entry))
            return load()
        value = compute()
        with suppress(OSError), writing(entry) as file:
            save(file, value)
        return value
