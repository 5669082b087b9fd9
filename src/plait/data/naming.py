"""Which of a file's columns are what: as the recipe says, and otherwise as their names and values show."""

import os.path
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path

from plait.core.errors import RowError
from plait.data.columns import ABSENT, NAMES, TAGS, Columns, look_up
from plait.data.layouts import alpaca, captions, chat
from plait.data.media import KINDS, Kind, kind_by_name, kind_of_source
from plait.data.references import (
    FILE_LIKE_KEY,
    FILES,
    MEDIA_LIKE_KEYS,
    MediaRoot,
    media_source,
)
from plait.data.rows import OWN_TEXT, Row, as_list, first_filled, is_filled, name_keys
from plait.data.segments import SPAN_KEYS

_SYNONYMS = {
    **{other: name for name, others in NAMES.items() for other in others},
    **{name: name for name in (*NAMES, *TAGS)},
    **{"role": "role_tag", "from": "role_tag", "content": "content_tag", "value": "content_tag"},
    **{"label": "text", "file_name": FILES},
}
_SPEAKERS = {"user": "user_tag", "human": "user_tag", "assistant": "assistant_tag", "gpt": "assistant_tag"}
_PLACE_KEY = re.compile(r"(file_?)?path|file|ur[il]|link|src")
_MEDIA_WORD = re.compile("image|img|picture|photo|screenshot|audio|speech|wav|video|clip")
_RECORDINGS = {"audio": ("audios", "audio", "audio_filepath"), "video": ("videos", "video")}
_NUMBER = re.compile(r"[_ -]?\d+\Z")
_BY_CONTENT = 6
"""The rank of a column that only its values show to be media. It counts where there is no other."""
# Columns that may be the caption, the likeliest first.
_CAPTION_KEYS = (
    re.compile(OWN_TEXT),
    re.compile("|".join([*(f"{name}s?" for name in captions.TEXTS), *alpaca.ANSWERS])),
    re.compile(r".*(caption|transcript|description|sentence|utterance).*|(.+[_ ])?te?xt([_ ].+)?|content"),
    re.compile("label|labels|class|class_name|category"),
)
_NO_CAPTION_KEY = re.compile(
    r"(.+[_ ])?(id|key|uid|url|path|file|hash|md5|sha\d*|width|height|duration|offset|split|source)s?"
    r"|.+[_ ]names?|license|lang|language|speaker|status|system|unnamed.*"
)


class Unclear(Exception):
    """What the file does not show, as the rest of a sentence that opens with its name."""


def given_columns(given: Mapping[str, str | None], sample: Sequence[Row], *, strict: bool) -> Columns:
    """`strict` refuses a name that is unknown, or a column that no row of the sample has."""
    plain = {name.strip().lower(): column and column.strip().lower() for name, column in given.items()}
    has_turns = any(
        _SYNONYMS.get(each or "") == "messages" for pair in plain.items() for each in pair
    ) or any(map(chat.matches, sample))
    taken, tags = {}, {}
    for name, column in plain.items():
        if column is None:
            continue
        # ms-swift writes the file's name first.
        if not _is_in(sample, column) and _is_in(sample, name) and column in _SYNONYMS:
            name, column = column, name
        known = (has_turns and _SPEAKERS.get(name)) or _SYNONYMS.get(name)
        if name == "query" and "prompt" in plain:
            known = "input"  # As LLaMA-Factory has it.
        elif name == "content" and not has_turns:
            known = "text"
        if known in TAGS:
            tags[known] = column
        elif known and _is_in(sample, column):
            taken[known] = (column,)
        elif known and not strict:
            taken |= {known: (column,)} if known not in ("prompt", "response", "messages") else {}
        elif known:
            found = name_keys(key for row in sample for key in row)
            raise Unclear(f"has no column {column!r}, which data.columns names. Its columns are {found}")
        elif strict:
            raise Unclear(f"is given {name!r} in data.columns, whose keys are {', '.join([*NAMES][:12])}")
    return Columns(taken, [name for name, column in plain.items() if column is None], tags)


def media_columns(sample: Sequence[Row], root: MediaRoot, present: Collection[str]) -> dict[str, list[str]]:
    """The columns with media under other names, for the kinds that are not `present`."""
    found: dict[str | None, dict[int, list[str]]] = {}
    columns = list(dict.fromkeys(key for row in sample for key in row))
    is_pictured = "caption" in columns or {"width", "height"} <= {*columns}
    for key in columns:
        values = [value for row in sample for value in as_list(row.get(key))[:1]]
        if values and key not in _SYNONYMS.keys() - {"file_name", "audio_filepath"}:
            rank, kind = _as_media(key, values, root, is_pictured=is_pictured)
            if kind and kind not in present:
                found.setdefault(None if rank == 0 else kind, {}).setdefault(rank, []).append(key)
    if None in found:
        return {FILES: found[None][0]}
    taken = {}
    for kind in KINDS:
        numbered = [key for key in columns if _NUMBER.sub("", key) == kind]
        if kind in numbered and numbered[1:] and _is_filled_in(sample, kind):
            taken[f"{kind}s"] = _in_order(numbered)
    has_surer = present or any(min(ranks) < _BY_CONTENT for ranks in found.values())
    for name, ranks in found.items():
        keys = ranks[min(ranks)]
        if has_surer and min(ranks) == _BY_CONTENT:
            continue
        if len({_NUMBER.sub("", key) for key in keys}) > 1:
            raise Unclear(f"has {name} files in {name_keys(keys)}. Choose one with data.columns.{name}s")
        taken[f"{name}s"] = _in_order(keys)
    return taken


def segment_columns(sample: Sequence[Row]) -> dict[str, list[str]]:
    """`start` and `end` may tell where a clip was once cut from. Rows that share a file show otherwise."""
    taken: dict[str, list[str]] = {}
    for (kind, keys), (start, end) in product(_RECORDINGS.items(), SPAN_KEYS):
        spans = {
            (file, str(row[start]))
            for row in sample
            for file in as_list(first_filled(row, (*keys, FILES)))
            if isinstance(file, str) and start in row and end in row and "offset" not in row
        }
        if len(spans) > len(dict(spans)):
            taken = {f"{kind}_start": [start], f"{kind}_end": [end]} | taken
    return taken


def caption_columns(sample: Sequence[Row]) -> list[str]:
    """Several, where rows differ in what they call it."""
    keys = [key for key in dict.fromkeys(key for row in sample for key in row) if _is_filled_in(sample, key)]
    keys = [key for key in keys if not _NO_CAPTION_KEY.fullmatch(key) or key == "class_name"]
    tiers = [[key for key in keys if pattern.fullmatch(key)] for pattern in _CAPTION_KEYS]
    reserved = {*_SYNONYMS, FILES}
    if not any(key in alpaca.QUESTIONS for key in keys):
        tiers.append([key for key in keys if key not in reserved and _holds_words(sample, key)])
    # A folder's metadata may call its only text anything, and fill it with digits.
    if FILES in keys and len(rest := [key for key in keys if key != FILES]) == 1:
        is_text = rest == ["prompt"] or rest[0] not in reserved
        tiers.append(rest if is_text and any(isinstance(row.get(rest[0]), str) for row in sample) else [])
    chosen = next(filter(None, tiers), [])
    for row in sample:
        filled = [key for key in chosen if is_filled(row.get(key))]
        if any(row[key] != row[filled[0]] for key in filled):
            raise Unclear(
                f"has text in {name_keys(filled)}. Choose one with data.columns.text, or name a question "
                "and its answer with data.columns.prompt and data.columns.response"
            )
    return chosen


def kinds_listed(sample: Sequence[Row]) -> set[str]:
    if _is_filled_in(sample, FILES):
        return {*KINDS}
    return {kind for kind in KINDS for key in (kind, f"{kind}s") if _is_filled_in(sample, key)}


def _as_media(
    key: str, values: Sequence[object], root: MediaRoot, *, is_pictured: bool
) -> tuple[int, str | None]:
    """How sure a sign of media the column is, from 0, and of which kind."""
    stem = key if key.endswith("base64") else _NUMBER.sub("", key)
    named = next((kind for kind, pattern in MEDIA_LIKE_KEYS.items() if pattern.fullmatch(stem)), None)
    is_held = isinstance(first := values[0], bytes) or (isinstance(first, dict) and "bytes" in first)
    if not (named or is_held or FILE_LIKE_KEY.fullmatch(key) or _PLACE_KEY.fullmatch(key)):
        return _BY_CONTENT, _kind_named(key, values[:8], root)
    shown = Counter(_kind(value, root) for value in values[:8]).most_common(1)[0][0]
    if FILE_LIKE_KEY.fullmatch(key):
        return 0, shown or named
    if is_held:
        return 1, shown or named
    is_url = isinstance(first, str) and first.startswith(("http://", "https://"))
    if named:
        return 2 + is_url, named if shown or is_url else None
    return 4 + is_url, shown or ("image" if is_url and is_pictured else None)


def _kind_named(key: str, values: Sequence[object], root: MediaRoot) -> Kind | None:
    """Text may only mention a file, so either its key speaks of media or the file is there."""
    names = [value for value in values if isinstance(value, str)]
    kinds = set(map(kind_by_name, names))
    if len(kinds) != 1 or None in kinds or any(pattern.fullmatch(key) for pattern in _CAPTION_KEYS):
        return None
    is_there = isinstance(root, Path) and any(os.path.lexists(root / name) for name in names)
    return kinds.pop() if is_there or _MEDIA_WORD.search(key) else None


def _in_order(keys: Sequence[str]) -> list[str]:
    return sorted(keys, key=lambda key: (len(key), key))


def _kind(reference: object, root: MediaRoot) -> Kind | None:
    with suppress(RowError):
        return kind_of_source(media_source(reference, "image", root))
    return None


def _is_in(sample: Sequence[Row], column: str) -> bool:
    return any(look_up(row, column) is not ABSENT for row in sample)


def _is_filled_in(sample: Sequence[Row], key: str) -> bool:
    return any(is_filled(row.get(key)) for row in sample)


def _holds_words(sample: Sequence[Row], key: str) -> bool:
    return any(isinstance(value := row.get(key), str) and any(map(str.isalpha, value)) for row in sample)
