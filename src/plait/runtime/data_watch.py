"""Notices a data file that changes, or media that vanish, before a step trains on what is left."""

from collections import deque
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from plait.core.census import Census
from plait.core.errors import PlaitError
from plait.data.data_files import DataFile, explaining
from plait.data.fingerprints import file_checksum
from plait.data.samples import Rejection
from plait.data.storage import is_object
from plait.runtime import tasks
from plait.runtime.fingerprinting import Fingerprints, stamp_of
from plait.runtime.workers import Workers
from plait.runtime.world import World

_RECENT_WITNESSES = 4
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
        self.dataset, self.files, self.stamps = (
            workers.reader.dataset,
            fingerprints.files,
            dict(fingerprints.stamps),
        )
        with_files = [(row, found.sizes) for row, found in fingerprints.rows.items() if found and found.sizes]
        self.sizes = dict(with_files[world.rank :: world.size])
        self.recent = deque[int](maxlen=_RECENT_WITNESSES)
        self.accepted = np.zeros(-(-len(self.dataset) // 8), np.uint8)
        """A bit for each row."""
        self.rejected = set[int]()

    def require_unchanged(self, rows: Iterable[int]) -> None:
        """Once they have been read, so that no change can slip in between."""
        for file in {id(file): file for file in map(self.dataset.file_of, rows)}.values():
            if not isinstance(file, DataFile) and is_object(file.name):
                continue
            path = file.path if isinstance(file, DataFile) else Path(file.name)
            with explaining(file.name):
                if self.stamps.setdefault(path, now := stamp_of(path)) == now or path.is_dir():
                    continue
                known = self.files.get(file.name)
                if not (known and known.is_whole and known.checksum == file_checksum(path, whole=True)):
                    raise PlaitError(
                        f"{file.name} has changed since it was opened. "
                        "Put it back as it was, and run the command again."
                    )
            self.stamps[path] = now

    def vanished(self, census: Census, rejected: Mapping[int, Rejection]) -> Vanished | None:
        """Every rank must tell this of every step. `census` also has the rows that then failed to decode."""
        if self.allow_changes:
            return None
        for row, rejection in rejected.items():
            if self.accepted[row >> 3] >> (row & 7) & 1:
                return Vanished(row, rejection)
        is_accepted = ~np.isin(census.rows, list(rejected))
        if not self.rejected.issuperset(rejected):
            self.rejected.update(rejected)
            # Those that failed to decode could be opened a moment before.
            if found := self._probe([*census.rows[~is_accepted][:_RECENT_WITNESSES].tolist(), *self.recent]):
                return found
        rows = census.rows[is_accepted]
        np.bitwise_or.at(self.accepted, rows >> 3, (1 << (rows & 7)).astype(np.uint8))
        for items in census.batch.items.values():
            self.recent.extend(census.rows[items.sample[is_accepted[items.sample]][-1:]].tolist())
        return None

    def _probe(self, witnesses: list[int]) -> Vanished | None:
        workers, world = self.workers, self.world
        with world.together():
            own = list(dict.fromkeys(witnesses))[world.rank :: world.size]
            probes = [workers.read(row, tasks.unopenable, row) for row in own]
            if self.sizes:
                probes.append(workers.read(next(iter(self.sizes)), tasks.first_resized, self.sizes))
            found = [result for each in probes if (result := each.result())]
        return next((Vanished(*each[0]) for each in world.news(found)), None)
