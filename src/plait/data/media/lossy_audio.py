"""MP3, Ogg, M4A, AAC and WebM through PyAV. Their headers may misstate a length, so packets are counted."""

import re
import sys
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any, BinaryIO

import numpy as np

from plait.core.sample.preprocessor import Sound
from plait.data.media.ffmpeg import library, open_container, read_at

# These state their length. For a bare stream of MP3 or AAC frames, FFmpeg guesses it from the bit rate.
_CONTAINERS = ("ogg", "mov", "matroska")
_UNKNOWN = (
    "it is truncated or not audio in a known format; plait reads WAV, FLAC, MP3, Ogg, M4A, AAC and WebM"
)
_MP3_START = re.compile(rb"\0*\xff[\xe2\xe3\xf2\xf3\xfa\xfb]")
_MP3_FRAME_COUNT = re.compile(rb"(?:Xing|Info)\0\0\0[\1\3\5\7\x09\x0b\x0d\x0f](....)", re.DOTALL)
_MP3_TAGS = (b"TAG", b"APE", b"LYR")
# A decoder needs the packets before a sample to give it right.
_LEAD_IN_SECONDS, _LEAD_IN_PACKETS = 1, 8
# Muxers round times, and count a codec's delay and padding differently.
_SLACK_SECONDS = 0.1
_BLOCK_SAMPLES = 1 << 14


class LossyAudio:
    """A lossy audio file. Its methods raise `ValueError` with the cause, or PyAV's errors."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._head = file, read_at(file, 0, 1 << 12)
        with self._opened() as stream:
            if (first := next(self._decoded(stream), None)) is None:
                raise ValueError("it holds no samples")
        self.rate: int = first.rate
        self._origin: float = first.time or 0.0

    def length(self, enough: int) -> int:
        """The length in samples. Counting may stop at `enough`."""
        with self._opened() as stream:
            if (stated := self._stated_seconds(stream) * self.rate) > enough + self.rate:
                return enough
            if (codec := stream.codec.canonical_name) == "vorbis" and self._format == "ogg" and stated:
                # FFmpeg misjudges the lengths of its packets, but their times still show a gap.
                deque(self._packets(stream), maxlen=0)
                return round(stated)
            length, slack = self._count(stream, codec, enough), _SLACK_SECONDS * self.rate
        if length < min(stated, enough) - 2 * slack:
            raise ValueError(f"it is damaged: it holds {length:,} of its {stated:,.0f} samples")
        # Only the container knows where AAC's padding begins.
        return round(stated) if codec == "aac" and stated and 0 < length - stated < slack else length

    def blocks(self, start: int) -> Generator[Sound, None, None]:
        """Yields blocks from this sample on, with the channels averaged."""
        # A codec's frames are too short to be worth an array each.
        as_floats = library("av").AudioResampler("flt", frame_size=_BLOCK_SAMPLES)
        with self._opened() as stream:
            frames, surplus = self._from(stream, start)
            for frame in chain(frames, [None]):
                for floats in as_floats.resample(frame):
                    yield floats.to_ndarray().reshape(floats.samples, -1)[surplus:].mean(axis=1)
                    surplus = max(0, surplus - floats.samples)
        # The packets may promise a few more samples than they give.
        yield np.zeros(round(_SLACK_SECONDS / 2 * self.rate), np.float32)

    def _from(self, stream: Any, start: int) -> tuple[Iterator[Any], int]:
        """The frames from the one that has this sample, and the samples before it in that frame."""
        at = 0
        if is_seeking := (seconds := start / self.rate - _LEAD_IN_SECONDS) > 0:
            stream.container.seek(int((self._origin + seconds) / stream.time_base), stream=stream)
            at = sys.maxsize
        for frame in (frames := map(self._checked, self._decoded(stream))):
            # Where Vorbis changes the size of its blocks, FFmpeg's time is late.
            if is_seeking and (timed := round(((frame.time or 0) - self._origin) * self.rate)) < start:
                at = min(at, timed)
            if at == sys.maxsize:
                raise ValueError("it is damaged where its segment begins")
            if at + frame.samples > start:
                return chain([frame], frames), start - at
            at += frame.samples
        return frames, 0

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        try:
            # FFmpeg would not recognize an MP3 of very few frames.
            known = "mp3" if _MP3_START.match(self._head) else None
            container = open_container(self._file, ",".join(("mp3", "aac", *_CONTAINERS)), format=known)
        except library("av").FFmpegError:
            is_pointer = self._head.startswith(b"version https://git-lfs")
            pointer = "it is a Git LFS pointer, whose content `git lfs pull` fetches"
            raise ValueError(pointer if is_pointer else _UNKNOWN) from None
        with container:
            if not container.streams.audio or container.streams.audio[0].codec_context is None:
                raise ValueError("it has no sound that PyAV can decode")
            self._format = container.format.name.partition(",")[0]
            yield container.streams.audio[0]

    def _stated_seconds(self, stream: Any) -> float:
        if self._format not in _CONTAINERS:
            return 0
        if stream.duration:
            return float(stream.duration * stream.time_base)
        # Beside a video, the file's length may be the video's.
        return 0 if stream.container.streams.video else (stream.container.duration or 0) / 1e6

    def _count(self, stream: Any, codec: str, enough: int) -> int:
        decoder, packets, length = stream.codec_context, self._packets(stream), 0
        is_countable = codec in ("aac", "opus") or self._format == "mp3"
        # Only decoding shows how much of the first packets, and of the last, is padding.
        for packet in packets:
            length += sum(frame.samples for frame in decoder.decode(packet))
            if length and (is_countable or length >= enough):
                break
        ticks, count, last = 0, 0, deque[Any](maxlen=_LEAD_IN_PACKETS)
        for packet in packets:
            if not packet.is_discard:
                ticks, count = ticks + (packet.duration or 0), count + 1
                last.append(packet)
        if not last:
            return length
        ending = [[*map(self._checked, decoder.decode(each))] for each in last][-1] + decoder.decode(None)
        if self._format == "mp3":
            self._check_mp3(codec, last[-1], count)
        # A container may round the times of AAC's frames, but they are all of one size.
        by_time = round((ticks - (last[-1].duration or 0)) * stream.time_base * self.rate)
        middle = (count - 1) * decoder.frame_size if codec == "aac" else by_time
        return length + middle + sum(frame.samples for frame in ending)

    def _packets(self, stream: Any) -> Iterator[Any]:
        due, slack = None, _SLACK_SECONDS / stream.time_base
        for packet in stream.container.demux(stream):
            if self._format == "ogg" and packet.pts is not None:
                if due is not None and abs(packet.pts - due) > slack:
                    raise ValueError("it is damaged, or holds several Ogg streams; encode it again")
                due = packet.pts + (packet.duration or 0)
            if packet.size and not (self._format == "mp3" and memoryview(packet)[:3] in _MP3_TAGS):
                yield packet

    def _decoded(self, stream: Any) -> Iterator[Any]:
        for packet in self._packets(stream):
            yield from stream.codec_context.decode(packet)
        yield from stream.codec_context.decode(None)

    def _checked(self, frame: Any) -> Any:
        if frame.rate != self.rate:
            raise ValueError("its sampling rate changes midway; encode it again")
        return frame

    def _check_mp3(self, codec: str, last: Any, frames: int) -> None:
        # A few frames have gone to the encoder's delay.
        if (count := _MP3_FRAME_COUNT.search(self._head)) and int.from_bytes(count[1]) > frames + 4:
            raise ValueError("it is truncated or damaged: it has fewer MP3 frames than its header states")
        # A new decoder finds the bit rate of this very frame, and so its size.
        decoder = library("av").CodecContext.create(codec, "r")
        decoder.bit_rate = 0
        decoder.decode(last)
        if last.size < (decoder.bit_rate or 0) * decoder.frame_size // (8 * self.rate):
            raise ValueError("it is truncated: it ends inside an MP3 frame")
