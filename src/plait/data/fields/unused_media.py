"""Rejects a row that names a media file, under any key and at any depth, which the model would not get."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import Any

from plait.core.errors import RowError
from plait.core.sample.conversation import Conversation
from plait.core.sample.media_source import Member, Stored, Url, stored
from plait.data import limits
from plait.data.fields.content import CALL_TYPES
from plait.data.fields.references import (
    MEDIA_LIKE_KEYS,
    NOUNS,
    MediaRoot,
    is_inline,
    media_source,
    stored_files,
)
from plait.data.fields.tools import CALL_KEYS
from plait.data.files.rows import OWN_TEXT, Row, brief, first_filled, parsed, plain_key, with_plain_keys
from plait.data.formats import alpaca, captions, chat, pairs
from plait.data.media.opening import Kind, kind_by_name, kind_of_source, open_media

# What the model reads or writes may be a file's name.
_TEXTS = frozenset(
    (
        *(*chat.CONTENT_KEYS, *alpaca.QUESTIONS, *alpaca.INPUTS, *alpaca.ANSWERS, *captions.TEXTS, OWN_TEXT),
        *("gpt", "system", "system_prompt", "history", "texts", "text_list"),
        *("reasoning_content", "reasoning", "thinking", "thought"),
    )
)
_TOOLS = frozenset(("tools", "functions", *CALL_KEYS))
_OWN_IDS = frozenset(("id", "uid", "key", "__key__"))
# MMC4 and OBELICS have several addresses for each of their images.
_WEB_NOTES = {"text_list": ("image_info",), "texts": ("metadata", "general_metadata")}
_WORDS: dict[Kind, str] = {
    "image": "image|img|picture|pic|photo|figure|screenshot|thumbnail",
    "video": "video",
    "audio": "audio|speech|sound|wav|recording",
}
_PLACE = "path|file|ur[il]|link|src|name|file_?name|file_?path"
_MEDIA_KEYS = {
    kind: re.compile(f".*({words})s?(_?({_PLACE}|list|bytes|data|base64)s?)?(_?\\d+|_[a-z])?")
    for kind, words in _WORDS.items()
}
_HOLDING_KEY = re.compile(f"{_PLACE}|file_?ur[il]|bytes|data|base64|value|content|source")
_TYPE_KEYS = ("mime_type", "mimetype", "media_type", "type")
_MEDIA_ID = re.compile("(image|img|video|audio)_?ids?")
_WHENCE = r"orig|original|source|src|raw|full|coco|flickr|download|content|page|metadata|(thumbnail)?\d+k"
_ORIGIN_KEY = re.compile(f"(({_WHENCE})_?)*({_PLACE}|source)|.+_id")
_NOTES_KEY = re.compile(r"(.+_)?(meta|metadata|info|json|extra|source|origin|provenance)")
# A camera titles a photo with its file's name.
_PROSE_KEY = re.compile(r"(.+_)?(title|caption|description|alt|alt_text|exif)")
_TAG = re.compile(r"<(?:img|video|audio)>[^<>]+</\w+>|</?\w+>")
_MOST_SPACES_IN_NAME = 5
_BYTES_COMPARED = 4 * limits.MIB


@dataclass(frozen=True)
class _Value:
    keys: tuple[str, ...]
    value: Any
    kind: Kind | None
    """What its key, or the object that holds it, says that it is."""


def refuse_unused_media(row: Row, conversation: Conversation, root: MediaRoot) -> None:
    notes = [key for column, keys in _WEB_NOTES.items() if column in row for key in keys]
    ids = [key for key in _OWN_IDS if not isinstance(row.get(key), dict | list)]
    skipped = (*ids, *(notes if conversation.is_document else ()))
    fields = {key: value for key, value in row.items() if key not in skipped}
    if not (suspects := list(_suspects(fields, (), None, conversation))):
        return
    used = stored_files(conversation)
    inline = [each for each in suspects if _is_held(each.value) and not _is_said(each, conversation)]
    # Comparing them would decode each a second time.
    if len(inline) <= sum(isinstance(file, bytes) for file in used):
        suspects = [each for each in suspects if not _is_held(each.value)]
    for each in suspects:
        if _MEDIA_ID.fullmatch(each.keys[-1]) and not (used or conversation.is_document):
            raise RowError(
                f"the key {brief('.'.join(each.keys))} is the id of media whose file the row does not "
                "give; add the file's path under 'image', 'video' or 'audio', or set the key to null in "
                "data.columns"
            )
        if (file := _file(each, root)) in used or _is_said(each, conversation):
            continue
        if kind := _kind(each, file, used):
            shown = stored_files(conversation, [kind])
            alike = {str(other.value) for other in suspects if other.keys == each.keys}
            if len(alike) > len(shown) or not _is_origin(each, file, shown):
                raise RowError(_advice(each, kind, has_others=bool(shown)))


def _suspects(value: Any, keys: tuple[str, ...], kind: Kind | None, said: Conversation) -> Iterator[_Value]:
    """The values that may name a media file. This looks at every value of every row, so it opens no file."""
    if isinstance(value, str):
        if value[:1] in "[{" and not _is_said(_Value(keys, value, kind), said):
            value = parsed(value)
        if isinstance(value, str):
            is_id = bool(_MEDIA_ID.fullmatch(keys[-1]))
            if value and (kind or is_id or kind_by_name(value) or is_inline(value)):
                yield _Value(keys, value, kind)
            return
    if isinstance(value, dict):
        yield from _suspects_in_object(with_plain_keys(value), keys, kind, said)
    elif isinstance(value, list):
        # Long lists hold samples or embeddings.
        for inner in value[:1] if {*map(type, value)} <= {int, float} else value:
            yield from _suspects(inner, keys, kind, said)
    elif isinstance(value, bytes | Member | Path) or (type(value) is int and _MEDIA_ID.fullmatch(keys[-1])):
        yield _Value(keys, value, kind)


def _suspects_in_object(
    fields: Row, keys: tuple[str, ...], kind: Kind | None, said: Conversation
) -> Iterator[_Value]:
    if fields.get("array") is not None and "sampling_rate" in fields and keys:
        yield _Value(keys, fields, "audio")
        return
    if keys and isinstance(name := first_filled(fields, _TYPE_KEYS), str):
        if name in CALL_TYPES:
            return
        kind = _kind_of_key(name.partition("/")[0]) or kind
    for key, value in fields.items():
        is_json = key in chat.CONTENT_KEYS and not isinstance(value, str) and not chat.says_content(fields)
        # Beside its bytes, a file's path is only where they came from.
        if key in _TOOLS or is_json or (key == "path" and fields.get("bytes")):
            continue
        inherited = kind if kind and _HOLDING_KEY.fullmatch(key) else None
        yield from _suspects(value, (*keys, key), _kind_of_key(key) or inherited, said)


@lru_cache(4096)
def _kind_of_key(key: str) -> Kind | None:
    return next((kind for kind, pattern in _MEDIA_KEYS.items() if pattern.fullmatch(plain_key(key))), None)


def _is_held(value: object) -> bool:
    return isinstance(value, bytes | dict) or (isinstance(value, str) and is_inline(value))


def _file(suspect: _Value, root: MediaRoot) -> Stored | None:
    with suppress(RowError):
        return stored(media_source(suspect.value, suspect.kind or "image", root))
    return None


def _is_said(suspect: _Value, conversation: Conversation) -> bool:
    if suspect.keys[-1] not in _TEXTS or not isinstance(suspect.value, str):
        return False
    # Tags have been taken out of the text.
    words = max(_TAG.split(suspect.value), key=len).strip()
    return any(
        isinstance(text, str) and words in text
        for turn in conversation.turns
        for text in (*turn.content, turn.reasoning, turn.calls and turn.calls.text)
    )


def _kind(suspect: _Value, file: Stored | None, used: Sequence[Stored]) -> Kind | None:
    """The kind of media, or None for what is none, such as a sentence that ends with a file's name."""
    if not isinstance(text := suspect.value, str) or is_inline(text):
        return (kind_of_source(file) if file else None) or (None if isinstance(text, int) else suspect.kind)
    if kind := kind_by_name(text):
        is_name = "\n" not in text.strip() and text.count(" ") <= _MOST_SPACES_IN_NAME
        is_prose = "://" not in text and any(map(_PROSE_KEY.fullmatch, suspect.keys))
        return kind if (is_name and not is_prose) or suspect.kind or _opening(file) else None
    if "://" in text:
        return suspect.kind
    if not (suspect.kind and len(text.split()) == 1):
        return None
    is_plain_key = not used and any(MEDIA_LIKE_KEYS[suspect.kind].fullmatch(key) for key in suspect.keys)
    if is_plain_key:
        return suspect.kind
    return kind_of_source(file) if file else None


def _is_origin(suspect: _Value, file: Stored | None, shown: Sequence[Stored]) -> bool:
    """Whether it only tells where a file that the row shows came from, as LAION's `url` does."""
    *holders, key = suspect.keys
    if not (_is_own_name(key) or _ORIGIN_KEY.fullmatch(key)) or _is_held(suspect.value):
        return False
    if opening := _opening(file):
        return opening in map(_opening, shown)
    if not all(_NOTES_KEY.fullmatch(each) or _is_own_name(each) for each in holders):
        return False
    if any(_stem(each.address if isinstance(each, Url) else each) == _stem(suspect.value) for each in shown):
        return True
    if "://" in str(suspect.value) and _is_own_name(key):
        # `image_url` is where a copy came from, but a second `image` is a second image.
        return ("url" in key or not holders) and not any(isinstance(each, Url) for each in shown)
    is_elsewhere = "://" in str(suspect.value) or key.endswith("_id")
    return is_elsewhere or any(isinstance(each, bytes | Member) for each in shown)


def _is_own_name(key: str) -> bool:
    return any(pattern.fullmatch(key) for pattern in MEDIA_LIKE_KEYS.values())


def _stem(name: object) -> str:
    return PurePosixPath(str(name).replace("\\", "/")).stem


def _opening(file: Stored | None) -> bytes | None:
    """Enough of a file to tell it from others, or None if it is not at hand."""
    if file is not None and not isinstance(file, Url):
        with suppress(OSError, ValueError), open_media(file) as stream:
            return stream.read(_BYTES_COMPARED)
    return None


def _advice(suspect: _Value, kind: Kind, *, has_others: bool) -> str:
    key = ".".join(suspect.keys)[:200]
    if suspect.keys[0] in pairs.LISTS:
        use = "make it a part of the turn's content"
    elif has_others:
        use = f"list it in data.columns.{kind}s with the row's other column, as in {kind},{key}"
    else:
        use = f"set data.columns.{kind}s={key}"
    return (
        f"the key {brief(key)} names {NOUNS[kind]} that the model would not get; {use}, "
        "or set the key to null in data.columns"
    )
