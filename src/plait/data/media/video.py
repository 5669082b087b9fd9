"""A video's size and length, without decoding it, and then the frames that are wanted of it."""

import math
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from plait.core.errors import RowError
from plait.core.sample.media_source import MediaSource, Segment, Stills, Stored, sizing_of, stored, unsized
from plait.core.sample.sizing import Sizing, capped_size
from plait.core.sample.video_info import USUAL_SAMPLING, VideoInfo
from plait.core.shapes import Ints
from plait.data.fields.sizes import require_room
from plait.data.media.ffmpeg import library
from plait.data.media.images import image_size, load_image
from plait.data.media.opening import describe, open_media, rejecting, unreadable
from plait.data.media.video_frames import read_frames
from plait.data.media.video_index import VideoIndex, read_index
from plait.recipe import VideoSettings

_FILES_REMEMBERED = 64
# Annotations round their times, often to whole seconds.
_MOST_OVERRUN_SECONDS = 1.0
_ROUNDING_SECONDS = 0.001
_ABOUT = 0.95


def read_video_info(source: MediaSource, settings: VideoSettings) -> VideoInfo:
    """A video's size, length and rate, with no frames chosen yet."""
    source, sizing, taken = unsized(source), sizing_of(source), {}
    if isinstance(source, Stills):
        size, length, rate = image_size(source.images[0]), len(source.images), source.rate
        # Unless their rate is given apart, the `fps` of a list of frames is that at which they were taken.
        if rate is None:
            rate, sizing = sizing.fps or settings.fps or USUAL_SAMPLING.fps, replace(sizing, fps=None)
        sizing = _without_description(sizing, length, rate)
    else:
        with _explaining(source):
            index = _index(stored(source))
            size = index.size[::-1] if index.orientation.transpose else index.size
            timeline, rate = _timeline(index, source)
            length = len(timeline)
            if index.uneven is not None:
                start, _ = _bounds(index, source)
                taken = dict(enumerate(np.maximum(index.uneven[timeline] - start, 0).tolist()))
        sizing = _without_description(sizing, index.length, index.rate)
    require_room(sizing, settings.max_pixels, "data.video.max_pixels")
    size = capped_size(capped_size(size, settings.max_pixels), sizing.detail_pixels)
    return VideoInfo(size, length, rate, sizing=sizing, presampled=isinstance(source, Stills), taken=taken)


def _without_description(sizing: Sizing, length: int, rate: float) -> Sizing:
    """Columns that give about the file's own rate or length, or more, tell of it or of its original."""
    if not sizing.may_describe:
        return sizing
    return replace(
        sizing,
        fps=None if (sizing.fps or 0) >= _ABOUT * rate else sizing.fps,
        nframes=None if (sizing.nframes or 0) >= _ABOUT * length else sizing.nframes,
    )


def load_frames(
    source: MediaSource, size: tuple[int, int], numbers: Sequence[int]
) -> Generator[Image.Image, None, None]:
    """Yields frames upright, in RGB and at the video's `size`. `numbers` ascend, and none repeats."""
    source = unsized(source)
    for frame in _stills(source, numbers) if isinstance(source, Stills) else _decoded(source, numbers):
        yield frame if frame.size == size else frame.resize(size, Image.Resampling.BICUBIC)


def _decoded(source: MediaSource, numbers: Sequence[int]) -> Iterator[Image.Image]:
    with _explaining(source), open_media(source) as file:
        index = _index(stored(source))
        timeline, _ = _timeline(index, source)
        repeats = Counter(timeline[number] for number in numbers)
        with closing(read_frames(file, index, list(repeats))) as frames:
            for frame, count in zip(frames, repeats.values(), strict=True):
                yield from [frame] * count


def _stills(source: Stills, numbers: Sequence[int]) -> Iterator[Image.Image]:
    size = image_size(source.images[0])
    for image in (source.images[number] for number in numbers):
        if (frame := load_image(image)).size != size:
            raise RowError(f"{describe('image', image)} is not of the size of its video's first frame")
        yield frame


def _explaining(source: MediaSource) -> AbstractContextManager[None]:
    damaged = library("av").FFmpegError

    def problem(error: Any) -> str:
        # PyAV raises many types for damaged files.
        return (
            f"cannot be read: it is damaged ({error.strerror})"
            if isinstance(error, damaged)
            else unreadable(error)
        )

    return rejecting("video", source, problem)


def _index(source: Stored) -> VideoIndex:
    """A row is laid out again just before it is decoded, and rows often share a file."""
    if isinstance(source, Path):
        status = source.stat()
        return _remembered(source, status.st_size, status.st_mtime_ns)
    return _read(source)


@lru_cache(_FILES_REMEMBERED)
def _remembered(path: Path, size: int, modified: int) -> VideoIndex:
    return _read(path)


def _read(source: Stored) -> VideoIndex:
    with open_media(source) as file:
        return read_index(file)


def _timeline(index: VideoIndex, source: MediaSource) -> tuple[Sequence[int], float]:
    """The file's number of each of the video's frames, and their rate.

    Processors sample, and Qwen2.5-VL counts time, as if frame k were at k / rate. Where a file's rate varies,
    that is made true by repeating and skipping frames, as a conversion to a constant rate would.
    """
    start, stop = _bounds(index, source)
    starts = np.arange(index.length) / index.rate if index.uneven is None else index.uneven
    first, end = np.searchsorted(starts, np.array([start, stop]) - _ROUNDING_SECONDS).tolist()
    stop = min(stop, index.length / index.rate)
    if index.uneven is not None and start < stop:
        count = max(1, end - int(_on_screen(starts, np.array(start))))
        rate = count / (stop - start) if isinstance(source, Segment) else index.rate
        return _on_screen(starts, start + np.arange(count) / rate).tolist(), rate
    if first == end:
        raise ValueError(f"no frame begins within its segment at {start:g} s")
    return range(first, end), index.rate


def _bounds(index: VideoIndex, source: MediaSource) -> tuple[float, float]:
    """A segment's start and end, in seconds from the first frame."""
    if not isinstance(source, Segment):
        return 0, math.inf
    seconds, end = index.length / index.rate, source.start + (source.seconds or 0)
    if end > seconds + _MOST_OVERRUN_SECONDS:
        raise ValueError(f"its segment reaches {end:g} s, and it is only {seconds:g} s long")
    return source.start, end if source.seconds else math.inf


def _on_screen(starts: NDArray[np.floating], seconds: NDArray[np.floating]) -> Ints:
    return np.searchsorted(starts, seconds + _ROUNDING_SECONDS) - 1
