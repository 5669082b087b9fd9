"""Checksums of rows, media and data files. Checkpoints hold them, so they must never change."""

import json
import os
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np

from plait.core.redaction import redact
from plait.core.sample.conversation import Conversation
from plait.core.sample.media_source import Member, Stored, Url
from plait.data.cache import kept_index
from plait.data.fields.references import stored_files
from plait.data.files.bundles import TEXT_SUFFIXES
from plait.data.limits import MIB
from plait.data.media.opening import kind_by_name, open_media

_PIECE_BYTES = 2**15
_PIECES_OF_MEDIA, _PIECES_OF_A_FILE = 3, 16


class RowFingerprint(NamedTuple):
    text: int
    """A checksum of all that the row says, with its media's names but not their folders."""
    media: int | None
    """A checksum of its media, or None if one cannot be read, or would have to be fetched."""
    sizes: dict[str, int]
    """The size of each of its media files that exists, by path."""


def row_fingerprint(conversation: Conversation) -> RowFingerprint:
    media, sizes = stored_files(conversation), {}
    for path in (each for each in media if isinstance(each, Path)):
        with suppress(OSError, ValueError):
            sizes[str(path)] = path.stat().st_size
    checksums = list(map(_media_checksum, media))
    return RowFingerprint(
        checksum_of(_plain(conversation)), None if None in checksums else checksum_of(checksums), sizes
    )


def checksum_of(value: Any) -> int:
    """Checksums any value that JSON can hold, whatever the order of its keys."""
    return zlib.crc32(json.dumps(value, sort_keys=True, default=str).encode())


def file_checksum(path: Path, *, whole: bool) -> int:
    """Checksums all of a file's bytes, or else its size and evenly spaced pieces. Raises `OSError`."""
    if path.is_dir():
        return _folder_checksum(path)
    if not whole:
        return _pieces_checksum(path, _PIECES_OF_A_FILE)
    return int(kept_index(path, "crc32", lambda: np.array([crc32_of(path)], np.int64))[0])


def crc32_of(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(MIB):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _plain(value: Any) -> Any:
    """Fields at their defaults are left out, so that a field can be added."""
    match value:
        case Url(address):
            # A signature may be renewed, and the files may move to a disk or another server.
            path, mark, query = redact(address).partition("?")
            return unquote(path).rpartition("/")[2] + mark + query
        case Path() | Member():
            return value.name.rpartition("/")[2]
        case bytes():
            return ""
        case tuple() | list():
            return list(map(_plain, value))
        case Mapping():
            return [[str(key), _plain(inner)] for key, inner in value.items()]
    if not is_dataclass(value):
        return value
    given = ((field, getattr(value, field.name)) for field in fields(value))
    return [
        type(value).__name__,
        {each.name: _plain(inner) for each, inner in given if inner != each.default},
    ]


def _media_checksum(file: Stored) -> int | None:
    with suppress(OSError, ValueError):
        match file:
            case Path() if file.is_file():
                return _pieces_checksum(file, _PIECES_OF_MEDIA)
            case Member(size=size) if size > MIB:
                return size
            case Member() | bytes():
                with open_media(file) as stream:
                    return zlib.crc32(stream.read())
    return None


def _pieces_checksum(path: Path, count: int) -> int:
    size = path.stat().st_size
    checksum, last = zlib.crc32(b"%d" % size), max(0, size - _PIECE_BYTES)
    with path.open("rb") as file:
        for start in sorted({last * at // (count - 1) for at in range(count)}):
            file.seek(start)
            checksum = zlib.crc32(file.read(_PIECE_BYTES), checksum)
    return checksum


def _folder_checksum(folder: Path) -> int:
    """Checksums the names and sizes of a folder's media, and of the text files beside them."""
    checksum = 0
    for home, inner, names in os.walk(folder):
        inner[:] = sorted(name for name in inner if not name.startswith("."))
        stems = {name.rpartition(".")[0] for name in names if kind_by_name(name) and name[0] != "."}
        for name in sorted(names):
            stem, _, suffix = name.rpartition(".")
            if stem in stems and (kind_by_name(name) or suffix.lower() in (*TEXT_SUFFIXES, "json")):
                with suppress(FileNotFoundError):
                    size = Path(home, name).stat().st_size
                    checksum = zlib.crc32(b"%s %d" % (os.fsencode(name), size), checksum)
    return checksum
