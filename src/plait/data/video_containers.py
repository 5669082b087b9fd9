"""A video file opened with PyAV, which may read that one file and nothing that it refers to."""

import importlib
import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from types import ModuleType
from typing import Any, BinaryIO

from plait.core.errors import PlaitError
from plait.data import limits
from plait.data.media import kind_of_source

# Playlists and scripts are formats too, and would have FFmpeg open other files and URLs.
_ALONE = {"format_whitelist": "mov,matroska,avi,mpeg,mpegts,asf,flv,ogg,gif", "protocol_whitelist": "none"}
_NO_VIDEO = {
    "audio": "it holds only sound",
    "image": "it is a still image",
    "video": "its header is damaged",
    None: "it is not MP4, MOV, WebM, MKV, AVI, MPEG, WMV, FLV, Ogg or GIF, or its header is damaged",
}
_MATROSKA, _SEGMENT = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"
_BOXES = (b"ftyp", b"moov", b"mdat", b"moof", b"sidx", b"mfra", b"free", b"skip", b"wide", b"uuid")


@dataclass(frozen=True)
class Track:
    """A file's first moving picture, as PyAV's objects."""

    container: Any
    stream: Any

    @property
    def format(self) -> str:
        return self.container.format.name.partition(",")[0]

    def packets(self) -> Iterator[Any]:
        """From where the file stands, without the empty one with which PyAV ends them."""
        return (packet for packet in self.container.demux(self.stream) if packet.size)

    def frames(self, packets: Iterator[Any]) -> Iterator[Any]:
        for packet in packets:
            yield from self.stream.codec_context.decode(packet)
        yield from self.stream.codec_context.decode(None)


@cache
def pyav() -> ModuleType:
    try:
        return importlib.import_module("av")
    except ImportError as error:
        raise PlaitError(f"video needs PyAV, which cannot be imported ({error}): pip install av") from error


@contextmanager
def open_track(file: BinaryIO) -> Iterator[Track]:
    """At its start. Raises `ValueError` with the cause."""
    av, size = pyav(), file.seek(0, io.SEEK_END)
    if (promised := _promised_size(file)) > size:
        raise ValueError(f"it is truncated: it has {size:,} bytes of at least {promised:,}")
    # Workers are processes, and have the cores between them.
    decoding = {"threads": "1", "max_pixels": str(limits.PIXELS)}
    file.seek(0)
    try:
        container = av.open(file, "r", options=decoding, container_options=_ALONE, **_lenient(av.__version__))
    except av.FFmpegError:
        raise ValueError(_NO_VIDEO[kind_of_source(_read(file, 0, 16))]) from None
    with container:
        cover = av.stream.Disposition.attached_pic
        stream = next((each for each in container.streams.video if not each.disposition & cover), None)
        if stream is None:
            raise ValueError(_NO_VIDEO["audio"] if container.streams.audio else "it has no video stream")
        if (decoder := stream.codec_context) is None:
            raise ValueError("PyAV has no decoder for its codec; convert it to H.264")
        if decoder.width * decoder.height > limits.PIXELS:
            raise ValueError(f"a frame has more than {limits.PIXELS:,} pixels, too many to decode safely")
        decoder.thread_count, decoder.options = 1, dict(decoding)
        yield Track(container, stream)


def _promised_size(file: BinaryIO) -> int:
    """The least that its container states. FFmpeg would take a cut file for a shorter video."""
    head = _read(file, 0, 256)
    if head.startswith(b"RIFF"):
        stated = int.from_bytes(head[4:8], "little")
        return 0 if stated == 0xFFFFFFFF else 8 + stated
    if head.startswith(_MATROSKA) and (rest := head.partition(_SEGMENT)[2]):
        width = 9 - rest[0].bit_length()
        # All ones stand for a length that was not known, as in a pipe.
        unknown = (1 << 7 * width) - 1
        stated = int.from_bytes(rest[:width]) & unknown
        return 0 if stated == unknown else len(head) - len(rest) + width + stated
    end = 0
    while (box := _read(file, end, 16))[4:8] in _BOXES:
        stated = int.from_bytes(box[:4])
        if (stated := int.from_bytes(box[8:]) if stated == 1 else stated) < 8:
            break
        end += stated
    return end


def _read(file: BinaryIO, offset: int, count: int) -> bytes:
    file.seek(min(offset, file.seek(0, io.SEEK_END)))
    return file.read(count)


def _lenient(version: str) -> dict[str, Any]:
    """Before version 19, PyAV refuses a file whose metadata is not UTF-8 unless it is told not to."""
    return {"metadata_errors": "ignore"} if int(version.partition(".")[0]) < 19 else {}
