"""Audio files as one channel at the encoder's rate, and their lengths without decoding them."""

import importlib
import io
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np

from plait.core.errors import PlaitError, RowError
from plait.core.media_source import MediaSource, Segment
from plait.core.preprocessor import Sound
from plait.data import limits
from plait.data.audio_containers import decodable
from plait.data.media import MISSING, describe, open_media, unreadable

_RATES = range(100, 1_000_001)
_UNKNOWN_FRAMES = 2**63 - 1
_BLOCK_FRAMES = 1 << 16
# Lossy codecs and resampling overshoot a little. Anything louder is a float file on another scale.
_MOST_OVERSHOOT = 2.0
# Manifests round durations, and tools count a lossy codec's padding differently.
_ROUNDING_SECONDS, _MOST_OVERRUN_SECONDS = 0.01, 0.1
# A lossy decoder needs the frames before a segment to give its first samples right.
_LEAD_IN_SECONDS = 1


def clip_length(source: MediaSource, sampling_rate: int) -> int:
    """Samples after resampling. Only a FLAC that does not state its length is decoded for it."""
    with _opened(source) as file:
        start, frames = _span(file, source)
        if file.frames == _UNKNOWN_FRAMES:
            frames = sum(map(len, _mono_blocks(file, start, frames)))
        return _resampled_length(frames, file.samplerate, sampling_rate)


def load_clip(source: MediaSource, sampling_rate: int) -> Sound:
    """The mean of the channels, resampled. Its length is `clip_length(source, sampling_rate)`."""
    soxr = _library("soxr")
    with _opened(source) as file:
        resampler = soxr.ResampleStream(file.samplerate, sampling_rate, 1)
        start, promised = _span(file, source)
        frames, pieces = 0, []
        for block in _mono_blocks(file, start, promised):
            frames += len(block)
            pieces.append(block if file.samplerate == sampling_rate else resampler.resample_chunk(block))
        if frames != promised and file.frames != _UNKNOWN_FRAMES:
            raise ValueError(f"it is truncated or damaged: {frames:,} of its {promised:,} samples decode")
        length = _resampled_length(frames, file.samplerate, sampling_rate)
        # soxr rounds the length to the nearest sample, so one more may be needed.
        pieces += [resampler.resample_chunk(np.zeros(0, np.float32), last=True), np.zeros(1, np.float32)]
        return _within_full_scale(np.concatenate(pieces)[:length])


def as_wav(samples: object, rate: object) -> bytes:
    """A clip that a row holds as numbers. Raises `RowError`."""
    file = io.BytesIO()
    try:
        with np.errstate(over="ignore"):
            sound = np.asarray(samples, np.float32)
    except (TypeError, ValueError, OverflowError):
        sound = None
    if sound is None or sound.ndim != 1 or type(rate) is not int or rate not in _RATES:
        raise RowError("an audio clip's 'array' must be one list of numbers, beside its 'sampling_rate'")
    _library("soundfile").write(file, sound, rate, "FLOAT", format="WAV")
    return file.getvalue()


@contextmanager
def _opened(source: MediaSource) -> Iterator[Any]:
    """Turns every failure, the caller's decoding included, into a `RowError`."""
    soundfile = _library("soundfile")
    try:
        with open_media(source) as stream, _forward_only_file()(decodable(stream)) as file:
            if file.samplerate not in _RATES:
                raise ValueError(f"its header is damaged: it gives a sampling rate of {file.samplerate:,} Hz")
            yield file
    except (FileNotFoundError, NotADirectoryError):
        problem = MISSING
    except soundfile.LibsndfileError as error:
        cause = error.error_string.removeprefix("Error : ").rstrip(".")
        problem = f"cannot be read: it is truncated, damaged or in an unknown codec ({cause})"
    except (OSError, ValueError) as error:
        problem = unreadable(error)
    else:
        return
    raise RowError(f"{describe('audio', source)} {problem}")


def _library(name: str) -> ModuleType:
    """Imported late, so that everything but audio works where these are not installed."""
    try:
        return importlib.import_module(name)
    except (ImportError, OSError) as error:
        raise PlaitError(
            f"Reading audio needs {name}, which failed to load: {error}. Run `pip install soundfile soxr`."
        ) from None


@cache
def _forward_only_file() -> type:
    """soundfile seeks after every read, which garbles an MP3 and fails in a FLAC of unknown length."""
    return type("ForwardOnlyFile", (_library("soundfile").SoundFile,), {"seekable": lambda _: False})


def _span(file: Any, source: MediaSource) -> tuple[int, int]:
    """The first frame to read, and how many."""
    start, stop, rate = 0, file.frames, file.samplerate
    if isinstance(source, Segment):
        start = round(source.start * rate)
        stop = stop if source.seconds is None else start + round(source.seconds * rate)
        if start >= file.frames or stop - file.frames > _MOST_OVERRUN_SECONDS * rate:
            raise ValueError(
                f"its segment from {source.start:g} s to {max(start, stop) / rate:g} s "
                f"runs past its end at {file.frames / rate:g} s"
            )
        if stop > file.frames or (not start and file.frames - stop < _ROUNDING_SECONDS * rate):
            stop = file.frames
    if stop != _UNKNOWN_FRAMES:
        _refuse_endless(stop - start, rate)
    return start, stop - start


def _skip_to(file: Any, start: int) -> None:
    at = 0 if file.frames == _UNKNOWN_FRAMES else max(0, start - _LEAD_IN_SECONDS * file.samplerate)
    if at:
        file.seek(at)
    while at < start and len(block := file.read(min(_BLOCK_FRAMES, start - at), "float32")):
        at += len(block)


def _mono_blocks(file: Any, start: int, most: int) -> Iterator[Sound]:
    """In blocks, so that a long recording is never held with all its channels or at its own rate."""
    _skip_to(file, start)
    frames = 0
    while len(block := file.read(min(_BLOCK_FRAMES, most - frames), "float32", always_2d=True)):
        frames += len(block)
        _refuse_endless(frames, file.samplerate)
        with np.errstate(invalid="ignore", over="ignore"):
            mono = block.mean(axis=1)
        yield mono


def _refuse_endless(frames: int, rate: int) -> None:
    if frames > limits.CLIP_SECONDS * rate:
        raise ValueError(f"it lasts more than {limits.CLIP_SECONDS / 3600:g} hours; cut it into clips")


def _resampled_length(frames: int, rate: int, sampling_rate: int) -> int:
    if not frames:
        raise ValueError("it holds no samples")
    return -(-frames * sampling_rate // rate)


def _within_full_scale(sound: Sound) -> Sound:
    peak = np.abs(sound).max()
    if not np.isfinite(peak):
        raise ValueError("some of its samples are NaN or infinite")
    return sound / peak if peak > _MOST_OVERSHOOT else sound.clip(-1, 1)
