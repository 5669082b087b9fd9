"""Audio files as one channel at the encoder's rate, and their lengths without decoding them."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np

from plait.core.errors import PlaitError, RowError
from plait.core.media_source import MediaSource
from plait.core.preprocessor import Sound
from plait.data.audio_containers import decodable
from plait.data.media import MISSING, describe, open_media, unreadable

_MOST_HOURS = 2
_RATES = range(100, 1_000_001)
_UNKNOWN_FRAMES = 2**63 - 1
_BLOCK_FRAMES = 1 << 16
# Lossy codecs and resampling overshoot a little. Anything louder is a float file on another scale.
_MOST_OVERSHOOT = 2.0


def clip_length(source: MediaSource, sampling_rate: int) -> int:
    """Samples after resampling. Only a FLAC that does not state its length is decoded for it."""
    with _opened(source) as file:
        frames = sum(map(len, _mono_blocks(file))) if file.frames == _UNKNOWN_FRAMES else file.frames
        return _resampled_length(frames, file.samplerate, sampling_rate)


def load_clip(source: MediaSource, sampling_rate: int) -> Sound:
    """The mean of the channels, resampled. Its length is `clip_length(source, sampling_rate)`."""
    soxr = _library("soxr")
    with _opened(source) as file:
        resampler = soxr.ResampleStream(file.samplerate, sampling_rate, 1)
        frames, pieces = 0, []
        for block in _mono_blocks(file):
            frames += len(block)
            pieces.append(block if file.samplerate == sampling_rate else resampler.resample_chunk(block))
        if file.frames not in (frames, _UNKNOWN_FRAMES):
            raise ValueError(f"it is truncated or damaged: {frames:,} of its {file.frames:,} samples decode")
        length = _resampled_length(frames, file.samplerate, sampling_rate)
        # soxr rounds the length to the nearest sample, so one more may be needed.
        pieces += [resampler.resample_chunk(np.zeros(0, np.float32), last=True), np.zeros(1, np.float32)]
        return _within_full_scale(np.concatenate(pieces)[:length])


@contextmanager
def _opened(source: MediaSource) -> Iterator[Any]:
    """Turns every failure, the caller's decoding included, into a `RowError`."""
    soundfile = _library("soundfile")
    try:
        with open_media(source) as stream, _forward_only_file()(decodable(stream)) as file:
            if file.samplerate not in _RATES:
                raise ValueError(f"its header is damaged: it gives a sampling rate of {file.samplerate:,} Hz")
            if file.frames != _UNKNOWN_FRAMES:
                _refuse_endless(file.frames, file.samplerate)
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


def _mono_blocks(file: Any) -> Iterator[Sound]:
    """In blocks, so that a long recording is never held with all its channels or at its own rate."""
    frames = 0
    while len(block := file.read(min(_BLOCK_FRAMES, file.frames - frames), "float32", always_2d=True)):
        frames += len(block)
        _refuse_endless(frames, file.samplerate)
        with np.errstate(invalid="ignore", over="ignore"):
            mono = block.mean(axis=1)
        yield mono


def _refuse_endless(frames: int, rate: int) -> None:
    if frames > _MOST_HOURS * 3600 * rate:
        raise ValueError(f"it lasts more than {_MOST_HOURS} hours; cut it into clips")


def _resampled_length(frames: int, rate: int, sampling_rate: int) -> int:
    if not frames:
        raise ValueError("it holds no samples")
    return -(-frames * sampling_rate // rate)


def _within_full_scale(sound: Sound) -> Sound:
    peak = np.abs(sound).max()
    if not np.isfinite(peak):
        raise ValueError("some of its samples are NaN or infinite")
    return sound / peak if peak > _MOST_OVERSHOOT else sound.clip(-1, 1)
