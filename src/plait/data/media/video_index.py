"""How many frames a video has and where they are, from its packets, since headers often omit or misstate it.

Frame k is the k-th that decoding from the start gives. One frame is decoded, for its size and rotation.
Only a stream whose packets may not be a frame each is decoded whole.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from plait.core.shapes import Ints
from plait.data import limits
from plait.data.media.video_containers import Track, open_track

_A_FRAME_A_PACKET = (
    *("h264", "hevc", "av1", "vp8", "vp9", "mpeg1video", "mpeg2video", "mpeg4", "msmpeg4v2", "msmpeg4v3"),
    *("h263", "flv1", "mjpeg", "prores", "dnxhd", "ffv1", "huffyuv", "rawvideo"),
)
# Others may store only the order of decoding, from which FFmpeg guesses the times.
_STATING_TIMES = ("mov", "matroska", "mpegts", "flv")
_UNCODED_MPEG4_BYTES = 8
_WHOLE_PICTURES = (0, 1)
"""FFmpeg's field orders `unknown` and `progressive`."""
_MOST_REORDERED = 17
# Cameras' clocks jitter, and no model is told a time more finely than this.
_MOST_DRIFT_SECONDS = 0.1


class Orientation(NamedTuple):
    """What makes a frame upright, in this order."""

    transpose: bool = False
    mirror: bool = False
    flip: bool = False


@dataclass(frozen=True, eq=False)
class VideoIndex:
    size: tuple[int, int]
    """The frames' size as they are stored."""
    orientation: Orientation
    length: int
    rate: float
    """The mean frames per second."""
    uneven: NDArray[np.floating] | None
    """The second at which each frame appears, counted from the first, if the rate varies."""
    times: Ints | None
    """Each frame's time in the stream's ticks, where those can be trusted to name it."""
    keys: Sequence[int]
    """The times of the keyframes."""


class _Packet(NamedTuple):
    time: int | None
    key: bool
    shown: bool
    size: int


def read_index(file: BinaryIO) -> VideoIndex:
    """Indexes a video's frames. Raises `ValueError` with the cause."""
    with open_track(file) as track:
        packets = _packets(track)
        stream, decoder = track.stream, track.stream.codec_context
        tick, stated = float(stream.time_base), [stream.average_rate, stream.guessed_rate]
        regular = bool(packets) and _is_a_frame_a_packet(decoder, packets)
        timed = (track.format in _STATING_TIMES or not decoder.has_b_frames) and _are_timed(packets)
    shown = sorted(packet.time for packet in packets if packet.shown and packet.time is not None)
    with open_track(file) as track:
        frames = track.frames(track.packets())
        if (first := next(frames, None)) is None:
            raise ValueError("it has no frames")
        size, orientation, times = (first.width, first.height), _orientation(first), None
        if regular and timed and first.pts in shown:
            # A file that was cut from another may begin with frames that lack what they refer to.
            shown = shown[shown.index(first.pts) :]
            length, times = len(shown), np.array(shown, np.int64)
        elif regular and not timed:
            length = 0
        else:
            decoded = [first.pts, *(frame.pts for frame in frames)]
            length = len(decoded)
            if timed and None not in decoded and all(early < late for early, late in pairwise(decoded)):
                shown = decoded
    length = length or _count_untimed(file, packets)
    keys = [packet.time for packet in packets if packet.key and packet.time is not None]
    starts = (np.array(shown) - min(shown, default=0)) * tick
    rate = _rate([float(each) for each in stated if each], starts)
    drift = np.abs(starts - np.arange(len(starts)) / rate)
    varies = timed and len(starts) == length and drift.max() > _MOST_DRIFT_SECONDS
    return VideoIndex(size, orientation, length, rate, starts if varies else None, times, keys)


def _packets(track: Track) -> list[_Packet]:
    is_vp8, packets = track.stream.codec_context.codec.canonical_name == "vp8", list[_Packet]()
    for packet in track.packets():
        if packet.is_corrupt:
            raise ValueError(f"it is truncated or damaged after {len(packets):,} frames")
        if len(packets) == limits.VIDEO_FRAMES:
            raise ValueError(f"it has more than the limit of {limits.VIDEO_FRAMES:,} frames; cut it up")
        # An edit list hides frames, and VP8 has some that serve only to predict others.
        hidden = packet.is_discard or (is_vp8 and not memoryview(packet)[0] & 0x10)
        packets.append(_Packet(packet.pts, packet.is_keyframe, not hidden, packet.size))
    return packets


def _is_a_frame_a_packet(decoder: Any, packets: Sequence[_Packet]) -> bool:
    codec = decoder.codec.canonical_name
    if codec == "mpeg4" and min(packet.size for packet in packets) <= _UNCODED_MPEG4_BYTES:
        return False
    # Each field of an interlaced frame may have a packet.
    if codec == "h264" and getattr(decoder, "field_order", 0) not in _WHOLE_PICTURES:
        return False
    return codec in _A_FRAME_A_PACKET and packets[0].key


def _are_timed(packets: Sequence[_Packet]) -> bool:
    times = [packet.time for packet in packets if packet.shown]
    keys = [packet.time or 0 for packet in packets if packet.key]
    return None not in times and len(set(times)) == len(times) and keys == sorted(keys)


def _count_untimed(file: BinaryIO, packets: Sequence[_Packet]) -> int:
    """Without times, only decoding the first packets shows how many of them give no frame."""
    with open_track(file) as track:
        opening = sum(1 for _ in track.frames(islice(track.packets(), _MOST_REORDERED)))
    return opening + sum(packet.shown for packet in packets[_MOST_REORDERED:])


def _rate(stated: Sequence[float], starts: NDArray[np.floating]) -> float:
    """The mean rate. One that the header states is exact where the times are rounded, if it fits them."""
    steps, seconds = len(starts) - 1, float(starts.max(initial=0))
    for rate in stated:
        if not seconds or abs(seconds * rate - steps) < 0.5:
            return rate
    # Where the rate varies, the header's mean also counts the time for which the last frame stays.
    if stated and 0 < round(len(starts) / stated[0] - seconds, 3) <= round(np.diff(starts).max(), 3):
        return stated[0]
    return steps / seconds if seconds else 1.0


def _orientation(frame: Any) -> Orientation:
    """The rotation to the nearest quarter turn. The matrix shows the point (x, y) at (ax + cy, bx + dy)."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return Orientation()
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    return Orientation(True, c < 0, b < 0) if abs(b) > abs(a) else Orientation(False, a < 0, d < 0)
