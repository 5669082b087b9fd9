"""A video or audio file opened with PyAV, which may read that one file and nothing that it refers to."""

import importlib
import io
from types import ModuleType
from typing import Any, BinaryIO

from plait.core.errors import PlaitError

MATROSKA, _SEGMENT = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"
_BOXES = (b"ftyp", b"moov", b"mdat", b"moof", b"sidx", b"mfra", b"free", b"skip", b"wide", b"uuid")
_OGG_HEADER_BYTES, _MOST_OGG_PAGE_BYTES = 27, 65_307


def library(name: str) -> ModuleType:
    """Imported late, so that everything but audio and video works where their libraries are missing."""
    try:
        return importlib.import_module(name)
    except (ImportError, OSError) as error:
        raise PlaitError(
            f"Reading audio or video needs {name}, which failed to load: {error}. Run `pip install {name}`."
        ) from None


def open_container(file: BinaryIO, formats: str, **keywords: Any) -> Any:
    """Raises `ValueError` if it is truncated, and PyAV's errors if it has none of these formats."""
    av, size = library("av"), file.seek(0, io.SEEK_END)
    if (promised := _promised_size(file, size)) > size:
        raise ValueError(f"it is truncated: it has {size:,} bytes of at least {promised:,}")
    if int(av.__version__.partition(".")[0]) < 19:
        keywords["metadata_errors"] = "ignore"  # Or it refuses a file whose metadata is not UTF-8.
    file.seek(0)
    # Playlists and scripts are formats too, and would have FFmpeg open other files and URLs.
    alone = {"format_whitelist": formats, "protocol_whitelist": "none"}
    return av.open(file, "r", container_options=alone, **keywords)


def read_at(file: BinaryIO, offset: int, count: int) -> bytes:
    file.seek(min(offset, file.seek(0, io.SEEK_END)))
    return file.read(count)


def _promised_size(file: BinaryIO, size: int) -> int:
    """The least size that a container states. FFmpeg would take a cut file for a shorter recording."""
    head = read_at(file, 0, 256)
    if head.startswith(b"RIFF"):
        stated = int.from_bytes(head[4:8], "little")
        return 0 if stated == 0xFFFFFFFF else 8 + stated
    if head.startswith(b"OggS"):
        page = b"OggS" + read_at(file, max(0, size - _MOST_OGG_PAGE_BYTES), -1).rpartition(b"OggS")[2]
        segments = sum(page[_OGG_HEADER_BYTES - 1 : _OGG_HEADER_BYTES])
        return size - len(page) + _OGG_HEADER_BYTES + segments + sum(page[_OGG_HEADER_BYTES:][:segments])
    if head.startswith(MATROSKA) and (rest := head.partition(_SEGMENT)[2]):
        width = 9 - rest[0].bit_length()
        # All ones stand for a length that was not known, as in a pipe.
        unknown = (1 << 7 * width) - 1
        stated = int.from_bytes(rest[:width]) & unknown
        return 0 if stated == unknown else len(head) - len(rest) + width + stated
    end = 0
    while (box := read_at(file, end, 16))[4:8] in _BOXES:
        stated = int.from_bytes(box[:4])
        if (stated := int.from_bytes(box[8:]) if stated == 1 else stated) < 8:
            break
        end += stated
    return end
