"""The files in tar archives, found without unpacking them."""

import hashlib
import posixpath
import re
import tarfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from plait.core.errors import PlaitError
from plait.core.sample.media_source import Member
from plait.core.shapes import Ints
from plait.data.cache import kept_index
from plait.data.files.raw import open_bytes

_BLOCK = tarfile.BLOCKSIZE
_MOST_HEADER_BYTES = 1 << 20
_NEMO_SEGMENT = re.compile(r"-sub\d+(?=\.\w+\Z|\Z)")


class _BoundedTarInfo(tarfile.TarInfo):
    """tarfile reads a long name or an extended header whole, whatever size it claims."""

    def _proc_member(self, archive: tarfile.TarFile) -> tarfile.TarInfo:
        if self.size < 0 or (not self.isreg() and self.size > _MOST_HEADER_BYTES):
            raise tarfile.ReadError("a header is damaged")
        return super()._proc_member(archive)  # type: ignore[misc]


def is_tar(head: bytes) -> bool:
    try:
        tarfile.TarInfo.frombuf(head[:_BLOCK], "utf-8", "surrogateescape")
    except tarfile.HeaderError:
        return False
    return True


def members(path: Path) -> Iterator[tuple[int, Member]]:
    """Yields the offset of each member's header, and the member, unless it is hidden."""
    at: int | None = 0
    with open_bytes(path) as file:
        try:
            while at is not None:
                archive = _archive_at(file, at)
                while header := archive.next():
                    archive.members.clear()  # type: ignore[attr-defined]
                    if header.isreg() and not posixpath.basename(header.name).startswith("."):
                        yield header.offset, _member(path, header)
                # tarfile takes a damaged header for the end, and overlooks an archive joined to this one.
                at = _next_block_in_use(file, archive.offset)
        except (tarfile.TarError, ValueError, OverflowError, IndexError, RecursionError):
            raise PlaitError(
                f"{path} is a truncated or damaged tar archive. Copy it again, or leave it out."
            ) from None


def members_at(path: Path, offsets: Sequence[int]) -> list[Member]:
    with open_bytes(path) as file:
        try:
            headers = [_archive_at(file, offset).next() for offset in offsets]
        except (tarfile.TarError, ValueError):
            raise OSError("it has changed since it was opened") from None
    return [_member(path, header) for header in headers if header]


def _fingerprint(name: str) -> int:
    digest = hashlib.blake2b(name.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)


class Archives:
    """Archives that stand in for a folder of media. Names are kept as 64-bit hashes, to stay small."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.paths = tuple(paths)
        indices = [_by_name(path) for path in paths]
        shards = np.repeat(np.arange(len(paths)), [len(index) for index in indices])
        joined = np.concatenate(indices)
        order = np.argsort(joined[:, 0], kind="stable")
        self._names, self._places = joined[order, 0], np.column_stack([shards, joined[:, 1:]])[order]

    def find(self, name: str) -> Member | None:
        name = posixpath.normpath(name)
        # NeMo flattens a path as it packs the file, and lists its segments as talk-sub1.wav and so on.
        for spelling in (name, name.replace("/", "_"), _NEMO_SEGMENT.sub("", name)):
            wanted = _fingerprint(spelling)
            # As in unpacking, the last of a name wins.
            at = int(np.searchsorted(self._names, wanted, side="right")) - 1
            if at >= 0 and self._names[at] == wanted:
                shard, offset, size = self._places[at].tolist()
                return Member(self.paths[shard], spelling, offset, size)
        return None


def _by_name(path: Path) -> Ints:
    found = ((_fingerprint(member.name), member.offset, member.size) for _, member in members(path))
    return kept_index(path, "names", lambda: np.fromiter(found, np.dtype((np.int64, 3))))


def _archive_at(file: BinaryIO, offset: int) -> tarfile.TarFile:
    file.seek(offset)
    return tarfile.TarFile(fileobj=file, tarinfo=_BoundedTarInfo, encoding="utf-8")


def _member(path: Path, header: tarfile.TarInfo) -> Member:
    return Member(path, posixpath.normpath(header.name), header.offset_data, header.size)


def _next_block_in_use(file: BinaryIO, offset: int) -> int | None:
    file.seek(offset)
    while block := file.read(_BLOCK):
        if block.strip(b"\0"):
            if not is_tar(block):
                raise tarfile.ReadError("a header is damaged")
            return offset
        offset += _BLOCK
    return None
