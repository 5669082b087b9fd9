"""The data as they are when a run starts, by which it notices any change, then or on resuming."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from plait.core.arithmetic import ceil_div
from plait.data.data_files import DataFile, explaining
from plait.data.fingerprints import RowFingerprint, checksum_of, file_checksum
from plait.data.remote import storage
from plait.data.remote.shard_listing import is_shard
from plait.data.sources import File
from plait.distributed.world import World
from plait.loader import tasks
from plait.loader.shapes import begin_reading
from plait.loader.workers import Workers

_MOST_ROWS, _TYPICAL_ROWS, _MOST_UNOPENED_FILES = 1024, 512, 64
# Parquet, Arrow and tar files are opened without being read through. Beyond this they are sampled.
_MOST_TABLE_BYTES = 2**30


class FileFingerprint(NamedTuple):
    checksum: int
    place: int | None = None
    """A checksum of an object's URL. Its own is then of its ETag, which means nothing elsewhere."""
    is_whole: bool = False
    """Whether the checksum covers every byte."""


@dataclass(frozen=True)
class Fingerprints:
    rows: Mapping[int, RowFingerprint | None]
    """The fingerprints of a small data set's rows, or of typical rows. An unreadable row has None."""
    files: Mapping[str, FileFingerprint]
    stamps: Mapping[Path, tuple[int, int]]
    """The stamps of the files that are on a disk, as this rank sees them."""
    taken_ns: int


def take_fingerprints(workers: Workers, world: World, seed: int) -> Fingerprints:
    """Every rank must call this, and they share the reading."""
    dataset, taken_ns = workers.reader.dataset, time.time_ns()
    if len(dataset) <= _MOST_ROWS and not any(source.blocks.need_windows for source in dataset.sources):
        rows: Sequence[int] = range(len(dataset))
    else:
        # Planning reads these anyway.
        rows = sorted(set(workers.reader.batches(1, seed, shuffle=True).typical(_TYPICAL_ROWS)))
    opened = [file for file in dataset.files if isinstance(file, DataFile)]
    unopened = [file for file in dataset.files if not isinstance(file, DataFile)]
    files: list[File] = [*opened, *unopened[:: max(1, ceil_div(len(unopened), _MOST_UNOPENED_FILES))]]
    own_rows = rows[world.rank :: world.size]
    with world.together(), explaining("A data file"):
        reading = begin_reading(workers, tasks.fingerprints, own_rows)
        stamps = {path: stamp_of(path) for path in map(path_of, files) if path}
        tables = sum(stamps[file.path][0] for file in opened if _is_table(file))
        own_files = [
            _fingerprint(file, reads_tables=tables <= _MOST_TABLE_BYTES)
            for file in files[world.rank :: world.size]
        ]
        own = dict(zip(own_rows, reading(), strict=True))
    shares = world.gather((own, own_files))
    return Fingerprints(
        {row: shares[at % world.size][0][row] for at, row in enumerate(rows)},
        {file.name: shares[at % world.size][1][at // world.size] for at, file in enumerate(files)},
        stamps,
        taken_ns,
    )


def path_of(file: File) -> Path | None:
    """The file's local path, or None for a shard in a bucket."""
    if isinstance(file, DataFile):
        return file.path
    return None if storage.is_object(file.name) else Path(file.name)


def object_checksum(url: str, patience: float) -> int:
    return checksum_of(storage.stamp_of(url, patience))


def stamp_of(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _fingerprint(file: File, *, reads_tables: bool) -> FileFingerprint:
    if isinstance(file, DataFile):
        whole = reads_tables or not _is_table(file)
        return FileFingerprint(file_checksum(file.path, whole=whole), is_whole=whole)
    if path := path_of(file):
        return FileFingerprint(file_checksum(path, whole=False))
    checksum, url = object_checksum(file.name, storage.OPENING_PATIENCE_SECONDS), urlsplit(file.name)
    return FileFingerprint(checksum, checksum_of([url.hostname, url.path]))


def _is_table(file: DataFile) -> bool:
    return is_shard(file.path.name) or file.path.suffix.lower() == ".arrow"
