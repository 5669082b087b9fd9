"""The samples of a WebDataset shard, read in place."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from plait.core.shapes import Ints
from plait.data.cache import kept_index
from plait.data.files.archives import members, members_at
from plait.data.files.bundles import bundle_row
from plait.data.files.raw import Version, is_gzipped
from plait.data.files.rows import Row


@dataclass(frozen=True, eq=False)
class TarRows:
    version: Version
    index: Ints
    """Two rows: each member's sample, in rising order, and the offset of its header."""

    @classmethod
    def scan(cls, path: Path) -> Self:
        return cls(Version.of(path), kept_index(path, "samples", lambda: _index(path)))

    @property
    def blocks(self) -> Sequence[range]:
        return [range(len(self))] if is_gzipped(self.version.path) else []

    def __len__(self) -> int:
        return int(self.index[0, -1]) + 1 if self.index.size else 0

    def row(self, index: int) -> Row:
        start, stop = np.searchsorted(self.index[0], (index, index + 1))
        with self.version.reading():
            found = members_at(self.version.path, self.index[1, start:stop].tolist())
        return bundle_row({_split(member.name)[1]: member for member in found})


def _split(name: str) -> tuple[str, str]:
    """The key ends at the base name's first dot."""
    folder, _, base = name.rpartition("/")
    stem, _, ending = base.partition(".")
    return f"{folder}/{stem}", ending


def _runs(path: Path) -> Iterator[tuple[str, dict[str, int]]]:
    """Neighbouring members with one key: their endings and offsets."""
    held_key, held = "", dict[str, int]()
    for offset, member in members(path):
        key, ending = _split(member.name)
        # WebDataset keeps names such as __meta__ for itself.
        if not ending or member.name.startswith("__") or key.upper().endswith(("/README", "/LICENSE")):
            continue
        if held and (key != held_key or ending in held):
            yield held_key, held
            held = {}
        held_key, held[ending] = key, offset
    if held:
        yield held_key, held


def _index(path: Path) -> Ints:
    """`tar` packs a folder in no order, so a later run joins its key's sample unless it repeats an ending."""
    latest: dict[str, tuple[int, tuple[str, ...]]] = {}
    samples, offsets, count = array("q"), array("q"), 0
    for key, run in _runs(path):
        sample, endings = latest.get(key, (count, ()))
        if run.keys() & endings:
            sample, endings = count, ()
        latest[key] = sample, (*endings, *run)
        count += sample == count
        samples.extend([sample] * len(run))
        offsets.extend(run.values())
    index = np.array([samples, offsets], np.int64)
    return np.ascontiguousarray(index[:, np.argsort(index[0], kind="stable")])
