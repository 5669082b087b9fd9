"""The ways in which a row refers to an image or an audio clip."""

import base64
import os.path
import re
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, unquote

from plait.core.conversation import Conversation
from plait.core.errors import RowError
from plait.core.media_source import MediaSource, Member, Segment, Url, stored
from plait.data.archives import Archives
from plait.data.audio import as_wav
from plait.data.media import KINDS, Kind, kind_of_source
from plait.data.rows import Row, as_list, brief, first_filled, is_filled, kind_of, name_keys, with_plain_keys
from plait.data.storage import is_object

MediaRoot = Path | Url | Archives
"""Where relative paths start."""

FILES = "__files__"
"""The key of files whose column does not say whether they are images or clips."""

_URL = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_FILE_URL = re.compile(r"file://(localhost(?=/))?", re.IGNORECASE)
_DATA_URI = re.compile(r"data:[^,]*;base64,", re.IGNORECASE)
# How a JPEG, PNG, GIF, WebP or WAV, FLAC, Ogg and MP3 file begin.
_BARE_BASE64 = re.compile(r"(/9j/|iVBORw0KGg|R0lGOD|UklGR|ZkxhQ|T2dnU|SUQz)[A-Za-z0-9+/=\s]{40,}")
_KEY_ENDING = r"s?([_ -]?(path|file|url|file_?name|file_?path|name|list|base64))?s?"
IMAGE_LIKE_KEY = re.compile(f"(image|img|picture|photo){_KEY_ENDING}")
AUDIO_LIKE_KEY = re.compile(f"(audio|speech|sound|wav){_KEY_ENDING}")
FILE_LIKE_KEY = re.compile("(.+_)?file[_ -]?names?")
_NOUNS = {"image": "an image", "audio": "an audio clip"}
_MOST_SECONDS = 1e9


def has_media(row: Row) -> bool:
    keys = (FILES, *(kind + plural for kind in (*KINDS, "video") for plural in ("", "s")))
    return any(as_list(row.get(key)) for key in keys)


def listed_media(row: Row, kind: Kind, media_root: MediaRoot) -> list[MediaSource]:
    """What the row lists under `image` or `images`, or under `audio` or `audios`."""
    columns = [
        [media_source(reference, kind, media_root) for reference in as_list(value)]
        for value in (row.get(f"{kind}s"), row.get(kind))
        if is_filled(value)
    ]
    if columns and columns[0] != columns[-1]:
        raise RowError(f"the row has both '{kind}' and '{kind}s', and they differ; keep one")
    files = [media_source(reference, "image", media_root) for reference in as_list(row.get(FILES))]
    sources = [*(columns[0] if columns else ()), *(file for file in files if _kind(file) == kind)]
    if kind == "audio" and sources and (span := _span(row)):
        if len(sources) > 1 or isinstance(sources[0], Segment):
            raise RowError("the row gives one segment for several clips; give each clip its own 'offset'")
        return [Segment(stored(sources[0]), *span)]
    return sources


def refuse_misnamed_media(row: Row, found: Conversation) -> None:
    """A row must not train without its image or its clip because it names it under another key."""
    suspects = (
        (IMAGE_LIKE_KEY, found.images, _NOUNS["image"], "'image'"),
        (AUDIO_LIKE_KEY, found.audios, _NOUNS["audio"], "'audio'"),
        # A document often names the file that its text came from.
        (FILE_LIKE_KEY, found.images or found.audios or found.is_document, "a file", "'image' or 'audio'"),
    )
    for pattern, sources, noun, name in suspects:
        for key, value in row.items():
            if not sources and pattern.fullmatch(key) and as_list(value):
                raise RowError(
                    f"the key {brief(key)} seems to name {noun}; rename it to {name} in data.columns, "
                    "or set it to null there"
                )
    if found.audios and _span(row) and not isinstance(found.audios[0], Segment):
        raise RowError("the row gives a segment for a clip inside a turn; put 'offset' in the clip's part")


def media_source(reference: object, kind: Kind, media_root: MediaRoot) -> MediaSource:
    noun = _NOUNS[kind]
    if isinstance(reference, dict):
        source = _held_source(reference := with_plain_keys(reference), kind, media_root)
        return with_segment(source, reference) if kind == "audio" else source
    if isinstance(reference, bytes | Member):
        return reference
    if isinstance(reference, os.PathLike):
        reference = os.fspath(reference)
    if not isinstance(reference, str):
        raise RowError(f"{noun} is given as {kind_of(reference)}, not as a path")
    if not reference.strip():
        raise RowError(f"{noun}'s path is blank")
    if prefix := _DATA_URI.match(reference):
        return _decode_base64(unquote(reference[prefix.end() :]), kind)
    if _BARE_BASE64.fullmatch(reference):
        return _decode_base64(reference, kind)
    if prefix := _FILE_URL.match(reference):
        written = reference[prefix.end() :]
        return _below(media_root, unquote(written), written)
    if _URL.match(reference.lstrip()):
        return Url(reference.strip())
    return _below(media_root, reference.replace("\\", "/").strip(), reference)


def with_segment(source: MediaSource, fields: Row) -> MediaSource:
    """Ignoring these fields would pair a whole recording with the text of a part of it."""
    span = _span(fields)
    return Segment(stored(source), *span) if span else source


def _held_source(holder: Row, kind: Kind, media_root: MediaRoot) -> MediaSource:
    encoded = first_filled(holder, ("bytes", "data"))
    # Some services take a URI where OpenAI's `input_audio` has bare base64.
    if isinstance(encoded, str) and not (_DATA_URI.match(encoded) or _URL.match(encoded)):
        return _decode_base64(encoded, kind)
    if kind == "audio" and encoded is None and holder.get("array") is not None:
        return as_wav(holder["array"], holder.get("sampling_rate"))
    is_usable = isinstance(encoded, str | bytes) and encoded
    location = encoded if is_usable else first_filled(holder, ("path", "url"))
    if location is None:
        raise RowError(f"{_NOUNS[kind]} has no 'path' or 'url', only the keys {name_keys(holder)}")
    return media_source(location, kind, media_root)


def _kind(file: MediaSource) -> Kind:
    if (kind := kind_of_source(file)) == "video":
        raise RowError("video is not supported (one of the row's files is a video)")
    return kind or "image"


def _span(fields: Row) -> tuple[float, float | None] | None:
    """A start and a length. `duration` alone only describes a clip."""
    if (offset := _seconds(fields, "offset")) is not None:
        span = offset, _seconds(fields, "duration") or None
    else:
        start, end = _seconds(fields, "audio_start") or 0.0, _seconds(fields, "audio_end")
        if end is not None and end <= start:
            raise RowError("the segment's 'audio_end' is not after its 'audio_start'")
        span = start, None if end is None else end - start
    return span if any(span) else None


def _seconds(fields: Row, key: str) -> float | None:
    if not is_filled(value := fields.get(key)):
        return None
    # A CSV file holds numbers as text.
    with suppress(ValueError, TypeError, OverflowError):
        if not isinstance(value, bool) and 0 <= (seconds := float(fields[key])) < _MOST_SECONDS:
            return seconds
    raise RowError(f"'{key}' is {brief(str(value))}, not a number of seconds")


def _below(media_root: MediaRoot, tidied: str, written: str) -> Path | Url | Member:
    if isinstance(media_root, Path):
        return _first_existing(media_root, tidied, written)
    if isinstance(media_root, Url):
        name = tidied if is_object(media_root.address) else quote(tidied, errors="replace")
        return Url(f"{media_root.address.rstrip('/')}/{name.lstrip('/')}")
    if member := media_root.find(tidied):
        return member
    first = brief(str(media_root.paths[0]), 400)
    raise RowError(f"the file {brief(written, 400)} is not in the archives, the first of which is {first}")


def _first_existing(media_root: Path, tidied: str, written: str) -> Path:
    """A file that really has a backslash, an outer space or a percent sign in its name still wins."""
    # Unlike Path.exists, this never raises for a name that is too long.
    if written != tidied and os.path.lexists(media_root / written):
        return media_root / written
    return media_root / tidied


def _decode_base64(encoded: str, kind: Kind) -> bytes:
    digits = "".join(encoded.split()).rstrip("=")
    try:
        return base64.b64decode(digits + "=" * (-len(digits) % 4), altchars=b"-_", validate=True)
    except ValueError:
        raise RowError(f"the inline {kind} is not valid base64") from None
