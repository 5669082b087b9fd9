"""What all media share: how they are told apart and opened, and how a rejection names them."""

import io
import re
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, Literal

from plait.core.errors import RowError
from plait.core.sample.media_source import MediaSource, Member, Url, stored
from plait.data import limits
from plait.data.files.raw import open_bytes
from plait.data.files.rows import brief
from plait.data.media.ffmpeg import MATROSKA
from plait.data.remote.downloads import fetch_media

Kind = Literal["image", "video", "audio"]
KINDS: tuple[Kind, ...] = ("image", "video", "audio")

MEDIA_ROOT_ADVICE = "; set data.media_root to the folder that the rows' paths start at"

# Formats that cannot be decoded are here too, so that such a file is rejected and never overlooked.
_SUFFIXES: dict[Kind, str] = {
    "image": "jpg jpeg jpe jfif png apng webp gif bmp tif tiff ppm pgm pbm pnm jp2 avif heic heif jxl tga",
    "audio": "wav wave flac mp3 ogg oga opus m4a m4b aac weba mka wma amr aif aiff sph caf pcm",
    "video": "mp4 m4v mov avi mkv webm mpg mpeg wmv flv ogv 3gp m2ts",
}
_KIND_OF_SUFFIX = {suffix: kind for kind, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
# A track's codec begins with A for audio, or V for video. Vorbis's tables may lie between two tracks.
_MATROSKA_CODEC, _HEAD_BYTES = re.compile(rb"\x86[\x85-\x9f]([AV])_[A-Z]{2}"), 1 << 14
# What a file is, by the bytes at an offset.
_SIGNATURES: tuple[tuple[Kind, int, tuple[bytes, ...]], ...] = (
    ("image", 0, (b"\xff\xd8\xff", b"\x89PNG", b"GIF87a", b"GIF89a", b"II*\0", b"MM\0*")),
    ("image", 8, (b"WEBP", b"avif", b"heic")),
    ("audio", 0, (b"fLaC", b"OggS", b"ID3", b"\xff\xfb", b"\xff\xf3", b"\xff\xe3", b"\xff\xf1")),
    ("audio", 8, (b"WAVE", b"M4A ")),
    ("video", 4, (b"ftyp",)),
    ("video", 0, (MATROSKA, b"FLV\x01", b"\0\0\x01\xba")),
    ("video", 8, (b"AVI ",)),
)


def kind_by_name(name: str) -> Kind | None:
    """The kind of media, by the suffix of a path or a URL."""
    _, dot, suffix = (name.partition("?")[0] if "://" in name else name).rpartition(".")
    return _KIND_OF_SUFFIX.get(suffix.strip().lower()) if dot else None


def kind_of_source(source: MediaSource) -> Kind | None:
    """The kind of media, by its name or else by its first bytes. A URL is not fetched for this."""
    name = "" if isinstance(source := stored(source), bytes) else _name(source)
    named = kind_by_name(name)
    # Browsers record sound alone as .webm too.
    if isinstance(source, Url) or (named and not name.lower().endswith(".webm")):
        return named
    try:
        with open_media(source) as stream:
            head = stream.read(_HEAD_BYTES)
    except (OSError, ValueError):
        return named
    if head.startswith(MATROSKA) and set(_MATROSKA_CODEC.findall(head)) == {b"A"}:
        return "audio"
    return next((kind for kind, offset, magic in _SIGNATURES if head.startswith(magic, offset)), named)


def describe(kind: Kind, source: MediaSource) -> str:
    if isinstance(source := stored(source), bytes):
        return f"the inline {kind} of {len(source)} bytes"
    archive = f" in {brief(source.archive.name)}" if isinstance(source, Member) else ""
    return f"the {kind} {brief(_name(source), 400)}{archive}"


def open_media(source: MediaSource) -> BinaryIO:
    if isinstance(source := stored(source), Url):
        return fetch_media(source.address)
    if isinstance(source, Member):
        source = _read_member(source)
    if isinstance(source, bytes):
        if not source:
            raise OSError("it is empty")
        return io.BytesIO(source)
    # Opening a FIFO would block for ever, so look first.
    status = source.stat()
    if stat.S_ISDIR(status.st_mode):
        raise OSError("it is a folder")
    if not stat.S_ISREG(status.st_mode):
        raise OSError("it is not a regular file")
    if not status.st_size:
        raise OSError("the file is empty")
    return source.open("rb")


@contextmanager
def rejecting(kind: Kind, source: MediaSource, explain: Callable[[Exception], str | None]) -> Iterator[None]:
    """Turns a failure to open or decode a file into a `RowError`, unless `explain` gives None for it."""
    try:
        yield
    except (FileNotFoundError, NotADirectoryError):
        raise RowError(f"{describe(kind, source)} does not exist{MEDIA_ROOT_ADVICE}") from None
    except Exception as error:
        if (problem := explain(error)) is None:
            raise
        raise RowError(f"{describe(kind, source)} {problem}") from None


def unreadable(error: Exception) -> str:
    return f"cannot be read: {getattr(error, 'strerror', None) or str(error) or type(error).__name__}"


def _name(source: Path | Url | Member) -> str:
    if isinstance(source, Url):
        return source.address
    return source.name if isinstance(source, Member) else str(source)


def _read_member(member: Member) -> bytes:
    if member.size > limits.MEDIA_BYTES:
        raise OSError(f"it is larger than the limit of {limits.in_words(limits.MEDIA_BYTES)}")
    with open_bytes(member.archive) as archive:
        archive.seek(member.offset)
        return archive.read(member.size)
