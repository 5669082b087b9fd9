"""Opens a file's video stream."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, BinaryIO

from plait.data import limits
from plait.data.media.ffmpeg import library, open_container, read_at
from plait.data.media.opening import kind_of_source

_FORMATS = "mov,matroska,avi,mpeg,mpegts,asf,flv,ogg,gif"
_NO_VIDEO = {
    "audio": "it holds only sound",
    "image": "it is a still image",
    "video": "its header is damaged",
    None: "it is not MP4, MOV, WebM, MKV, AVI, MPEG, WMV, FLV, Ogg or GIF, or its header is damaged",
}


@dataclass(frozen=True)
class Track:
    """A file's first video stream, as PyAV's objects."""

    container: Any
    stream: Any

    @property
    def format(self) -> str:
        return self.container.format.name.partition(",")[0]

    def packets(self) -> Iterator[Any]:
        """The packets from the current position, without the empty one with which PyAV ends them."""
        return (packet for packet in self.container.demux(self.stream) if packet.size)

    def frames(self, packets: Iterator[Any]) -> Iterator[Any]:
        for packet in packets:
            yield from self.stream.codec_context.decode(packet)
        yield from self.stream.codec_context.decode(None)


@contextmanager
def open_track(file: BinaryIO) -> Iterator[Track]:
    """Opens the track at its start. Raises `ValueError` with the cause."""
    av = library("av")
    # Workers are processes, and have the cores between them.
    decoding = {"threads": "1", "max_pixels": str(limits.PIXELS)}
    try:
        container = open_container(file, _FORMATS, options=decoding)
    except av.FFmpegError:
        raise ValueError(_NO_VIDEO[kind_of_source(read_at(file, 0, 16))]) from None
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
