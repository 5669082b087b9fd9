"""The ways in which a row refers to an image or an audio clip."""

import base64
import os.path
import re
from pathlib import Path
from urllib.parse import unquote

from plait.core.conversation import Conversation
from plait.core.errors import RowError
from plait.core.media_source import MediaSource
from plait.data.media import Kind
from plait.data.rows import Row, brief, first_filled, is_filled, kind_of, name_keys

_URL = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_FILE_URL = re.compile(r"file://(localhost(?=/))?", re.IGNORECASE)
_DATA_URI = re.compile(r"data:[^,]*;base64,", re.IGNORECASE)
_KEY_ENDING = r"s?([_ -]?(path|file|url|file_?name|file_?path|name|list|base64))?s?"
_IMAGE_LIKE_KEY = re.compile(f"(image|img|picture|photo){_KEY_ENDING}")
_AUDIO_LIKE_KEY = re.compile(f"(audio|speech|sound|wav){_KEY_ENDING}")
_FILE_LIKE_KEY = re.compile("file_?names?")
_NOUNS = {"image": "an image", "audio": "an audio clip"}


def listed_media(row: Row, kind: Kind, media_root: Path) -> list[MediaSource]:
    """What the row lists under `image` or `images`, or under `audio` or `audios`."""
    columns = [
        [
            media_source(reference, kind, media_root)
            for reference in (value if isinstance(value, list) else [value])
        ]
        for value in (row.get(f"{kind}s"), row.get(kind))
        if is_filled(value)
    ]
    if columns and columns[0] != columns[-1]:
        raise RowError(f"the row has both '{kind}' and '{kind}s', and they differ; keep one")
    return columns[0] if columns else []


def refuse_misnamed_media(row: Row, found: Conversation) -> None:
    """A row must not train without its image or its clip because it names it under another key."""
    suspects = (
        (_IMAGE_LIKE_KEY, found.images, _NOUNS["image"], "'image'"),
        (_AUDIO_LIKE_KEY, found.audios, _NOUNS["audio"], "'audio'"),
        (_FILE_LIKE_KEY, found.images or found.audios, "a file", "'image' or 'audio'"),
    )
    for pattern, sources, noun, name in suspects:
        for key, value in row.items():
            if not sources and pattern.fullmatch(key) and is_filled(value):
                raise RowError(f"the key {brief(key)} seems to name {noun}; rename it to {name} or remove it")


def media_source(reference: object, kind: Kind, media_root: Path) -> MediaSource:
    noun = _NOUNS[kind]
    if isinstance(reference, dict):
        if kind == "audio":
            refuse_segment(reference)
        encoded = first_filled(reference, ("bytes", "data"))
        # Some services take a URI where OpenAI's `input_audio` has bare base64.
        if isinstance(encoded, str) and not (_DATA_URI.match(encoded) or _URL.match(encoded)):
            return _decode_base64(encoded, kind)
        location = encoded if isinstance(encoded, str) else first_filled(reference, ("path", "url"))
        if location is None:
            raise RowError(f"{noun} has no 'path' or 'url', only the keys {name_keys(reference)}")
        reference = location
    if isinstance(reference, os.PathLike):
        reference = os.fspath(reference)
    if not isinstance(reference, str):
        raise RowError(f"{noun} is given as {kind_of(reference)}, not as a path")
    if not reference.strip():
        raise RowError(f"{noun}'s path is blank")
    if prefix := _DATA_URI.match(reference):
        return _decode_base64(unquote(reference[prefix.end() :]), kind)
    if prefix := _FILE_URL.match(reference):
        written = reference[prefix.end() :]
        return _first_existing(media_root, unquote(written), written)
    if _URL.match(reference.lstrip()):
        raise RowError(f"the {kind} {brief(reference, 200)} is a remote URL; download it and give its path")
    return _first_existing(media_root, reference.replace("\\", "/").strip(), reference)


def refuse_segment(fields: Row) -> None:
    """Ignoring these keys would pair a whole recording with the text of a part of it."""
    for key in ("offset", "audio_start", "audio_end"):
        if fields.get(key):
            raise RowError(f"a segment of a clip is not supported (the key '{key}'); save it as its own file")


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
