"""The ways in which a row refers to an image, a video or an audio clip."""

import base64
import os.path
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote, unquote

from plait.core.errors import RowError
from plait.core.sample.conversation import Conversation
from plait.core.sample.media_source import (
    MediaSource,
    Member,
    Segment,
    Stills,
    Stored,
    Url,
    sized,
    sizing_of,
    stored,
    unsized,
)
from plait.data.discovery.usual_folders import UsualFolders
from plait.data.fields.segments import refuse_unclear_segment, span_of, with_segment
from plait.data.fields.sizes import sizing_in
from plait.data.files.archives import Archives
from plait.data.files.rows import (
    Row,
    as_list,
    brief,
    first_filled,
    is_filled,
    kind_of,
    name_keys,
    with_plain_keys,
)
from plait.data.media.audio import as_wav
from plait.data.media.opening import KINDS, Kind, kind_by_name, kind_of_source
from plait.data.remote.storage import is_object

MediaRoot = Path | UsualFolders | Url | Archives
"""Where relative paths start."""

FILES = "__files__"
"""The key of files whose column does not say which kind of media they are."""

_URL = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_FILE_URL = re.compile(r"file://(localhost(?=/))?", re.IGNORECASE)
_DATA_URI = re.compile(r"data:[^,]*;base64,", re.IGNORECASE)
# How a JPEG, PNG, GIF, WebP, WAV or AVI, FLAC, Ogg, MP3, MP4 and WebM file begin.
_BARE_BASE64 = re.compile(
    r"(/9j/|iVBORw0KGg|R0lGOD|UklGR|ZkxhQ|T2dnU|SUQz|AAAA\wGZ0eX|GkXfo)[A-Za-z0-9+/=\s]{40,}"
)
_KEY_ENDING = r"s?([_ -]?(path|file|url|file_?name|file_?path|name|list|base64))?s?"
MEDIA_LIKE_KEYS: dict[Kind, re.Pattern[str]] = {
    "image": re.compile(f"(image|img|picture|photo){_KEY_ENDING}"),
    "video": re.compile(f"video{_KEY_ENDING}"),
    "audio": re.compile(f"(audio|speech|sound|wav){_KEY_ENDING}"),
}
FILE_LIKE_KEY = re.compile("(.+_)?file[_ -]?names?")
NOUNS = {"image": "an image", "video": "a video", "audio": "an audio clip"}
_START_KEYS = {"video": "video_start", "audio": "offset"}


def has_media(row: Row) -> bool:
    keys = (FILES, *(kind + plural for kind in KINDS for plural in ("", "s")))
    return any(as_list(row.get(key)) for key in keys)


def media_of(conversation: Conversation) -> dict[Kind, tuple[MediaSource, ...]]:
    return {"image": conversation.images, "video": conversation.videos, "audio": conversation.audios}


def stored_media(conversation: Conversation) -> Iterator[tuple[Kind, Stored]]:
    for kind, sources in media_of(conversation).items():
        for source in map(unsized, sources):
            for each in source.images if isinstance(source, Stills) else [stored(source)]:
                yield kind, each


def stored_files(conversation: Conversation, kinds: Collection[Kind] = KINDS) -> list[Stored]:
    return [file for kind, file in stored_media(conversation) if kind in kinds]


def listed_media(row: Row, kind: Kind, media_root: MediaRoot) -> list[MediaSource]:
    """What the row lists under `image` or `images`, and likewise for the other kinds."""
    columns = [
        [media_source(reference, kind, media_root) for reference in _references(value, kind)]
        for value in (row.get(f"{kind}s"), row.get(kind))
        if is_filled(value)
    ]
    if columns and columns[0] != columns[-1]:
        raise RowError(f"the row has both '{kind}' and '{kind}s', and they differ; keep one")
    files = [media_source(reference, "image", media_root) for reference in as_list(row.get(FILES))]
    sources = [
        *(columns[0] if columns else ()),
        *(file for file in files if (kind_of_source(file) or "image") == kind),
    ]
    if sources and span_of(kind, row):
        if len(sources) > 1 or isinstance(unsized(sources[0]), Segment):
            raise RowError(
                f"the row gives one segment for several clips; give each clip its own '{_START_KEYS[kind]}'"
            )
        return [sized(with_segment(unsized(sources[0]), kind, row), sizing_of(sources[0]))]
    return sources


def refuse_misnamed_media(row: Row, found: Conversation) -> None:
    """A row must not train without its media, or on a whole clip for a segment, because of a misnamed key."""
    media = media_of(found)
    suspects = (
        *((MEDIA_LIKE_KEYS[kind], bool(media[kind]), NOUNS[kind], f"'{kind}'") for kind in KINDS),
        # A document often names the file that its text came from.
        (FILE_LIKE_KEY, any(media.values()) or found.is_document, "a file", "'image', 'video' or 'audio'"),
    )
    for pattern, is_found, noun, name in suspects:
        for key, value in row.items():
            if not is_found and pattern.fullmatch(key) and as_list(value):
                raise RowError(
                    f"the key {brief(key)} seems to name {noun}; rename it to {name} in data.columns, "
                    "or set it to null there"
                )
    for kind, sources in media.items():
        if sources and span_of(kind, row) and not all(isinstance(unsized(each), Segment) for each in sources):
            raise RowError(
                "the row gives a segment for a clip inside a turn; "
                f"put '{_START_KEYS[kind]}' in the clip's part"
            )
    if found.videos:
        refuse_unclear_segment(row, has_audio=bool(found.audios))


def is_inline(text: str) -> bool:
    """Whether the text is itself a media file, in base64."""
    return bool(_DATA_URI.match(text, 0, 200) or _BARE_BASE64.fullmatch(text, 0, 200))


def media_source(reference: object, kind: Kind, media_root: MediaRoot) -> MediaSource:
    noun = NOUNS[kind]
    if isinstance(reference, dict):
        source = _held_source(reference := with_plain_keys(reference), kind, media_root)
        return as_qualified(source, kind, reference)
    if kind == "video" and isinstance(reference, list) and reference:
        frames = [media_source(frame, "image", media_root) for frame in reference]
        if len({sizing_of(frame) for frame in frames}) > 1:
            raise RowError("a video's frames ask for different sizes; give the size beside the list")
        return sized(Stills(tuple(map(stored, frames))), sizing_of(frames[0]))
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


def as_qualified(source: MediaSource, kind: Kind, fields: Row) -> MediaSource:
    """The source as the keys beside its path describe it."""
    if kind == "video":
        refuse_unclear_segment(fields)
    source, sizing = unsized(source), sizing_of(source).over(sizing_in(fields, kind))
    if isinstance(source, Stills) and is_filled(fields.get("timestamps")):
        raise RowError("'timestamps' are not supported; list evenly spaced frames, and give their 'fps'")
    if isinstance(source, Stills) and sizing.fps:
        source, sizing = Stills(source.images, sizing.fps), replace(sizing, fps=None)
    return sized(with_segment(source, kind, fields), sizing)


def _references(column: object, kind: Kind) -> list[object]:
    """Still images in a column of videos are the frames of one. A GIF may move."""
    listed = as_list(column)
    are_frames = kind == "video" and all(
        isinstance(name, str) and kind_by_name(name) == "image" and ".gif" not in name.lower()
        for name in listed
    )
    return [listed] if listed and are_frames else listed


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
        raise RowError(f"{NOUNS[kind]} has no 'path' or 'url', only the keys {name_keys(holder)}")
    return media_source(location, kind, media_root)


def _below(media_root: MediaRoot, tidied: str, written: str) -> Path | Url | Member:
    if isinstance(media_root, UsualFolders):
        as_written = media_root.folder_of(written)
        is_there = written == tidied or os.path.lexists(as_written / written)
        media_root = as_written if is_there else media_root.folder_of(tidied)
    if isinstance(media_root, Path):
        # A file that really has a backslash, an outer space or a percent sign in its name still wins.
        # Unlike Path.exists, lexists never raises for a name that is too long.
        return media_root / (
            written if written != tidied and os.path.lexists(media_root / written) else tidied
        )
    if isinstance(media_root, Url):
        if is_object(media_root.address):
            return Url(f"{media_root.address.rstrip('/')}/{tidied.lstrip('/')}")
        # A query, such as a container's signature, goes with every file.
        folder, mark, query = media_root.address.partition("?")
        return Url(f"{folder.rstrip('/')}/{quote(tidied.lstrip('/'), errors='replace')}{mark}{query}")
    if member := media_root.find(tidied):
        return member
    first = brief(str(media_root.paths[0]), 400)
    raise RowError(f"the file {brief(written, 400)} is not in the archives, the first of which is {first}")


def _decode_base64(encoded: str, kind: Kind) -> bytes:
    digits = "".join(encoded.split()).rstrip("=")
    try:
        return base64.b64decode(digits + "=" * (-len(digits) % 4), altchars=b"-_", validate=True)
    except ValueError:
        raise RowError(f"the inline {kind} is not valid base64") from None
