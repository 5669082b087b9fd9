"""Audio files as one channel at the encoder's rate, and their lengths without decoding them."""

import io
import re
import struct
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from itertools import islice
from typing import Any, BinaryIO

import numpy as np

from plait.core.arithmetic import ceil_div
from plait.core.errors import RowError
from plait.core.sample.media_source import MediaSource, Segment
from plait.core.sample.preprocessor import Sound
from plait.data import limits
from plait.data.media.ffmpeg import library, read_at
from plait.data.media.lossy_audio import LossyAudio
from plait.data.media.opening import open_media, rejecting, unreadable

_RATES = range(100, 1_000_001)
_UNKNOWN_FRAMES = 2**63 - 1
_BLOCK_FRAMES = 1 << 16
# Lossy codecs and resampling overshoot a little. Anything louder is a float file on another scale.
_MOST_OVERSHOOT = 2.0
# Manifests round durations, and tools count a lossy codec's padding differently.
_ROUNDING_SECONDS, _MOST_OVERRUN_SECONDS = 0.01, 0.1
_ID3 = re.compile(rb"ID3[\2-\4]\0(.)([\0-\x7f]{4})", re.DOTALL)
# A program that writes to a pipe cannot go back to fill the size in, and leaves about 2**31 or 2**32.
_UNKNOWN_WAV_BYTES = 0x7FFF0000


def clip_length(source: MediaSource, sampling_rate: int) -> int:
    """A clip's length after resampling. It is decoded only if neither header nor packets give that."""
    with _opened(source) as audio:
        return _resampled_length(_span(audio, source)[1], audio.rate, sampling_rate)


def load_clip(source: MediaSource, sampling_rate: int) -> Sound:
    """The mean of the channels, resampled. Its length is `clip_length(source, sampling_rate)`."""
    with _opened(source) as audio:
        resampler = library("soxr").ResampleStream(audio.rate, sampling_rate, 1)
        start, promised = _span(audio, source)
        length, frames, pieces = _resampled_length(promised, audio.rate, sampling_rate), 0, []
        # In blocks, so that a long recording is never held with all its channels or at its own rate.
        with closing(audio.blocks(start)) as blocks:
            for block in blocks:
                kept, frames = block[: max(0, promised - frames)], frames + len(block)
                pieces.append(kept if audio.rate == sampling_rate else resampler.resample_chunk(kept))
                if is_longer := frames > promised + 2 * _MOST_OVERRUN_SECONDS * audio.rate:
                    break
        if frames < promised or (is_longer and not isinstance(source, Segment)):
            raise ValueError(f"it is truncated or damaged: {frames:,} of its {promised:,} samples decode")
        # soxr rounds the length to the nearest sample, so one more may be needed.
        pieces += [resampler.resample_chunk(np.zeros(0, np.float32), last=True), np.zeros(1, np.float32)]
        return _within_full_scale(np.concatenate(pieces)[:length])


def as_wav(samples: object, rate: object) -> bytes:
    """Encodes a clip that a row holds as numbers. Raises `RowError`."""
    file = io.BytesIO()
    try:
        with np.errstate(over="ignore"):
            sound = np.asarray(samples, np.float32)
    except (TypeError, ValueError, OverflowError):
        sound = None
    if sound is None or sound.ndim != 1 or type(rate) is not int or rate not in _RATES:
        raise RowError("an audio clip's 'array' must be one list of numbers, beside its 'sampling_rate'")
    library("soundfile").write(file, sound, rate, "FLOAT", format="WAV")
    return file.getvalue()


class _LosslessAudio:
    """WAV and FLAC, through soundfile."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        with self._opened() as sound:
            self.rate, self._frames = sound.samplerate, sound.frames
            if sound.subtype.startswith("MPEG"):
                raise ValueError("it is an MP3 inside a WAV, whose length is unreliable; save it as either")
        if _end_of_wav_sound(file) > file.seek(0, io.SEEK_END):
            raise ValueError("it is truncated: it holds less sound than its header states")

    def length(self, enough: int) -> int:
        """The length in samples. Counting may stop at `enough`."""
        if self._frames != _UNKNOWN_FRAMES:
            return self._frames
        return sum(map(len, islice(self.blocks(0), enough // _BLOCK_FRAMES + 1)))

    def blocks(self, start: int) -> Generator[Sound, None, None]:
        """Yields blocks from this sample on, with the channels averaged."""
        with self._opened() as sound:
            at = sound.seek(start) if start and self._frames != _UNKNOWN_FRAMES else 0
            # soundfile would seek after every read, which fails in a FLAC of unknown length.
            sound.seekable = lambda: False
            while len(block := sound.read(min(_BLOCK_FRAMES, self._frames - at), "float32", always_2d=True)):
                with np.errstate(invalid="ignore", over="ignore"):
                    mono = block[max(0, start - at) :].mean(axis=1)
                yield mono
                at += len(block)

    def _opened(self) -> Any:
        self._file.seek(0)
        return library("soundfile").SoundFile(self._file)


def _end_of_wav_sound(file: BinaryIO) -> int:
    """The end of the sound by the header, or 0. libsndfile would take a cut file for a shorter one."""
    head, at = read_at(file, 0, 36), 12
    chunk = struct.Struct(">4sI" if head.startswith(b"RIFX") else "<4sI")
    while head[8:12] == b"WAVE" and len(header := read_at(file, at, chunk.size)) == chunk.size:
        (name, size), at = chunk.unpack(header), at + chunk.size
        if name == b"data" and head.startswith(b"RF64"):
            return at + int.from_bytes(head[28:], "little")
        if name == b"data":
            return at + size if size < _UNKNOWN_WAV_BYTES else 0
        at += size + size % 2
    return 0


@contextmanager
def _opened(source: MediaSource) -> Iterator[_LosslessAudio | LossyAudio]:
    with rejecting("audio", source, _problem), open_media(source) as stream:
        file = _without_id3(stream)
        is_lossless = read_at(file, 0, 4) in (b"RIFF", b"RIFX", b"RF64", b"fLaC")
        audio = _LosslessAudio(file) if is_lossless else LossyAudio(file)
        if audio.rate not in _RATES:
            raise ValueError(f"its header is damaged: it gives a sampling rate of {audio.rate:,} Hz")
        yield audio


def _problem(error: Any) -> str | None:
    if isinstance(error, library("soundfile").LibsndfileError | library("av").FFmpegError):
        cause = (getattr(error, "error_string", None) or error.strerror).removeprefix("Error : ").rstrip(".")
        return f"cannot be read: it is truncated, damaged or in an unknown codec ({cause})"
    return unreadable(error) if isinstance(error, OSError | ValueError) else None


def _without_id3(file: BinaryIO) -> BinaryIO:
    """Taggers put ID3 before any container, and MP3s that were joined have it between their frames."""
    if not read_at(file, 0, 3).startswith((b"ID3", b"\xff")):
        return file
    content, pieces, at = read_at(file, 0, -1), [], 0
    while tag := _ID3.search(content, at):
        if (piece := content[at : tag.start()].lstrip(b"\0")) and not piece.startswith(b"\xff"):
            break
        pieces.append(piece)
        size = sum(byte << shift for byte, shift in zip(tag[2], (21, 14, 7, 0), strict=True))
        at = tag.end() + size + (10 if tag[1][0] & 0x10 else 0)
    if not (content := b"".join([*pieces, content[at:]])):
        raise ValueError("it is truncated: nothing follows its ID3 tag")
    return io.BytesIO(content)


def _span(audio: _LosslessAudio | LossyAudio, source: MediaSource) -> tuple[int, int]:
    """The first frame to read, and how many."""
    rate, most = audio.rate, limits.CLIP_SECONDS * audio.rate
    start, seconds = (
        (round(source.start * rate), source.seconds) if isinstance(source, Segment) else (0, None)
    )
    wanted = most if seconds is None else round(seconds * rate)
    frames = audio.length(enough=start + wanted + rate)
    stop = frames if seconds is None else start + wanted
    if isinstance(source, Segment) and (start >= frames or stop - frames > _MOST_OVERRUN_SECONDS * rate):
        raise ValueError(
            f"its segment from {source.start:g} s to {max(start, stop) / rate:g} s "
            f"runs past its end at {frames / rate:g} s"
        )
    if stop > frames or (not start and frames - stop < _ROUNDING_SECONDS * rate):
        stop = frames
    if stop - start > most:
        raise ValueError(f"it lasts more than {limits.CLIP_SECONDS / 3600:g} hours; cut it into clips")
    return start, stop - start


def _resampled_length(frames: int, rate: int, sampling_rate: int) -> int:
    if not frames:
        raise ValueError("it holds no samples")
    return ceil_div(frames * sampling_rate, rate)


def _within_full_scale(sound: Sound) -> Sound:
    peak = np.abs(sound).max()
    if not np.isfinite(peak):
        raise ValueError("some of its samples are NaN or infinite")
    return sound / peak if peak > _MOST_OVERSHOOT else sound.clip(-1, 1)
