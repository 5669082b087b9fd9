"""Notices a data file that changes, or media that vanish, before a step trains on what is left."""

import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from plait.core.arithmetic import ceil_div
from plait.core.errors import PlaitError
from plait.core.shape_table import ShapeTable
from plait.data.data_files import explaining
from plait.data.discovery.row_splits import SomeRows
from plait.data.files.folder_rows import FolderRows
from plait.data.fingerprints import file_checksum
from plait.data.remote.storage import PATIENCE_SECONDS
from plait.data.samples import Rejection
from plait.distributed.world import World
from plait.loader import tasks
from plait.loader.fingerprinting import FileFingerprint, Fingerprints, object_checksum, path_of, stamp_of
from plait.loader.workers import Workers

_RECENT_WITNESSES = 4
# Rows come from a local copy of an object, so a request at every step would only cost time.
_SECONDS_BETWEEN_ASKING = 60.0
ALLOWING = "To go on with the data as they are now, set data.allow_changes=true."


class Vanished(NamedTuple):
    """A row that could be read, and no longer can."""

    row: int
    rejection: Rejection

    def __str__(self) -> str:
        return (
            f"media have vanished or changed under the run, as in {self.rejection}. "
            f"Put them back, and run the command again. {ALLOWING}"
        )


class DataWatch:
    """A missing medium may have been missing all along. So on a rejection, it looks at others."""

    def __init__(
        self, workers: Workers, world: World, fingerprints: Fingerprints, *, allow_changes: bool
    ) -> None:
        self.workers, self.world, self.allow_changes = workers, world, allow_changes
        self.dataset, self.began_ns = workers.reader.dataset, fingerprints.taken_ns
        self.files, self.stamps = dict(fingerprints.files), dict(fingerprints.stamps)
        self.next_asked: dict[str, float] = {}
        with_files = [(row, found.sizes) for row, found in fingerprints.rows.items() if found and found.sizes]
        self.sizes = dict(with_files[world.rank :: world.size])
        self.recent = deque[int](maxlen=_RECENT_WITNESSES)
        self.accepted = np.zeros(ceil_div(len(self.dataset), 8), np.uint8)
        """A bit for each row."""
        self.rejected = set[int]()

    def require_unchanged(self, rows: Iterable[int]) -> None:
        """Once they have been read, so that no change can slip in between."""
        if name := next(self._changed_files(list(rows)), None):
            raise PlaitError(
                f"{name} has changed since the run started. Put it back as it was, and run the command again."
            )

    def _changed_files(self, rows: list[int]) -> Iterator[str]:
        for file in {id(file): file for file in map(self.dataset.file_of, rows)}.values():
            with explaining(file.name):
                if not (path := path_of(file)):
                    if self._has_object_changed(file.name):
                        yield file.name
                elif path.is_dir():
                    yield from self._changed_captions(
                        row for row in rows if self.dataset.file_of(row) is file
                    )
                elif self._has_file_changed(file.name, path):
                    yield file.name

    def _has_file_changed(self, name: str, path: Path) -> bool:
        before, self.stamps[path] = self.stamps.get(path), stamp_of(path)
        if before is None:
            return self._is_newer_than_run(path)
        if before == self.stamps[path]:
            return False
        known = self.files.get(name)
        return not (known and known.is_whole and known.checksum == file_checksum(path, whole=True))

    def _changed_captions(self, rows: Iterable[int]) -> Iterator[str]:
        for file, place in map(self.dataset.opened, rows):
            folder = file.rows.whole if isinstance(file.rows, SomeRows) else file.rows
            if isinstance(folder, FolderRows):
                captions = folder.text_files(file.number(place)).values()
                yield from map(str, filter(self._is_newer_than_run, captions))

    def _is_newer_than_run(self, path: Path) -> bool:
        """Judges a file that was not fingerprinted. A time in the future comes from a wrong clock."""
        return self.began_ns < path.stat().st_mtime_ns <= time.time_ns()

    def _has_object_changed(self, url: str) -> bool:
        if time.monotonic() < self.next_asked.get(url, 0.0):
            return False
        self.next_asked[url] = time.monotonic() + _SECONDS_BETWEEN_ASKING
        now = object_checksum(url, PATIENCE_SECONDS)
        return self.files.setdefault(url, FileFingerprint(now)).checksum != now

    def vanished(self, table: ShapeTable, rejected: Mapping[int, Rejection]) -> Vanished | None:
        """Every rank must tell this of every step. `table` also has the rows that then failed to decode."""
        if self.allow_changes:
            return None
        for row, rejection in rejected.items():
            if self.accepted[row >> 3] >> (row & 7) & 1:
                return Vanished(row, rejection)
        is_accepted = ~np.isin(table.rows, list(rejected))
        if not self.rejected.issuperset(rejected):
            self.rejected.update(rejected)
            # Those that failed to decode could be opened a moment before.
            if found := self._probe([*table.rows[~is_accepted][:_RECENT_WITNESSES].tolist(), *self.recent]):
                return found
        rows = table.rows[is_accepted]
        np.bitwise_or.at(self.accepted, rows >> 3, (1 << (rows & 7)).astype(np.uint8))
        for items in table.batch.items.values():
            self.recent.extend(table.rows[items.sample[is_accepted[items.sample]][-1:]].tolist())
        return None

    def _probe(self, witnesses: list[int]) -> Vanished | None:
        workers, world = self.workers, self.world
        with world.together():
            own = list(dict.fromkeys(witnesses))[world.rank :: world.size]
            probes = [workers.read(row, tasks.unopenable, row) for row in own]
            if self.sizes:
                probes.append(workers.read(next(iter(self.sizes)), tasks.first_resized, self.sizes))
            found = [result for each in probes if (result := each.result())]
        return next((Vanished(*each[0]) for each in world.gather_nonempty(found)), None)
