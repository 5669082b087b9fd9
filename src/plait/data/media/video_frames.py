"""Chosen frames of a video, each decoded from the keyframe before it."""

from bisect import bisect_right
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from plait.core.shapes import Ints
from plait.data.media.ffmpeg import library
from plait.data.media.video_containers import Track, open_track
from plait.data.media.video_index import VideoIndex

# Seeking in others is a guess, so their packets are passed over instead.
_INDEXED = ("mov", "matroska", "avi")


def read_frames(
    file: BinaryIO, index: VideoIndex, numbers: Sequence[int]
) -> Generator[Image.Image, None, None]:
    """Yields frames upright and in RGB. `numbers` ascend. Raises `ValueError` with the cause."""
    done = 0
    if index.times is not None:
        with open_track(file) as track, suppress(library("av").FFmpegError):
            for frame in _from_keyframes(track, index.keys, index.times[list(numbers)]):
                yield _to_image(frame, index, numbers[done])
                done += 1
    # A file may call a frame a keyframe that is none.
    if numbers[done:]:
        with open_track(file) as track:
            frames = enumerate(track.frames(track.packets()))
            for wanted in numbers[done:]:
                if (frame := next((frame for at, frame in frames if at == wanted), None)) is None:
                    raise ValueError(f"it is truncated or damaged: it ends before frame {wanted:,}")
                yield _to_image(frame, index, wanted)


def _from_keyframes(track: Track, keys: Sequence[int], times: Ints) -> Iterator[Any]:
    """The frames at these times. It stops early where the file is not as its index has it."""
    packets = track.packets()
    frames = track.frames(packets)
    # The first packet may tell the decoder which encoder's quirks to expect.
    frame = next(frames, None)
    for time in times.tolist():
        key = keys[max(0, bisect_right(keys, time) - 1)]
        if frame is not None and frame.pts < key <= time:
            # The decoder reads ahead, so a keyframe that is near may have gone into it already.
            frame = _near(frames, key, track.stream.codec_context.reorder_depth + 1, frame)
        if frame is not None and frame.pts < key <= time:
            if track.format in _INDEXED:
                track.container.seek(key, stream=track.stream)
                packets = track.packets()
            track.stream.codec_context.flush_buffers()
            if (start := next((each for each in packets if each.pts == key), None)) is None:
                return
            frames = track.frames(chain([start], packets))
            frame = _reach(frames, key)
            if frame is None or not frame.key_frame:
                return
        if frame is not None and frame.pts < time:
            frame = _reach(frames, time)
        if frame is None or frame.pts != time:
            return
        yield frame


def _near(frames: Iterator[Any], time: int, most: int, frame: Any) -> Any:
    for _ in range(most):
        if (frame := next(frames, None)) is None or frame.pts >= time:
            break
    return frame


def _reach(frames: Iterator[Any], time: int) -> Any:
    return next((frame for frame in frames if frame.pts >= time), None)


def _to_image(frame: Any, index: VideoIndex, number: int) -> Image.Image:
    if (frame.width, frame.height) != index.size:
        raise ValueError(
            f"its size changes from {index.size[0]}x{index.size[1]} to {frame.width}x{frame.height} "
            f"by frame {number:,}; convert it to one size"
        )
    if frame.is_corrupt:
        raise ValueError(f"frame {number:,} is damaged")
    pixels = frame.to_ndarray(format="rgb24", threads=1)
    transpose, mirror, flip = index.orientation
    pixels = pixels.swapaxes(0, 1) if transpose else pixels
    return Image.fromarray(np.ascontiguousarray(pixels[:: -1 if flip else 1, :: -1 if mirror else 1]))
