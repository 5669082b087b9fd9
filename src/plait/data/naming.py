"""Which of a file's columns are what: as the recipe says, and otherwise as their names and values show."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

from plait.core.errors import RowError
from plait.data.columns import ABSENT, NAMES, TAGS, Columns, look_up
from plait.data.layouts import alpaca, captions, chat
from plait.data.media import KINDS, FileKind, kind_of_source
from plait.data.references import (
    AUDIO_LIKE_KEY,
    FILE_LIKE_KEY,
    FILES,
    IMAGE_LIKE_KEY,
    MediaRoot,
    media_source,
)
from plait.data.rows import OWN_TEXT, Row, as_list, is_filled, name_keys

_SYNONYMS = {
    **{other: name for name, others in NAMES.items() for other in others},
    **{name: name for name in (*NAMES, *TAGS)},
    **{"role": "role_tag", "from": "role_tag", "content": "content_tag", "value": "content_tag"},
    **{"label": "text", "file_name": FILES},
}
_SPEAKERS = {"user": "user_tag", "human": "user_tag", "assistant": "assistant_tag", "gpt": "assistant_tag"}
_PLACE_KEY = re.compile(r"(file_?)?path|file|ur[il]|link|src")
_NUMBER = re.compile(r"[_ -]?\d+\Z")
# Columns that may be the caption, the likeliest first.
_CAPTION_KEYS = (
    re.compile(OWN_TEXT),
    re.compile("text"),
    re.compile("|".join(f"{name}s?" for name in captions.TEXTS)),
    re.compile("|".join(alpaca.ANSWERS)),
    re.compile(r".*(caption|transcript|description|sentence|utterance).*|(.+[_ ])?te?xt([_ ].+)?|content"),
    re.compile("label|labels|class|class_name|category"),
)
_NO_CAPTION_KEY = re.compile(
    r"(.+[_ ])?(id|key|uid|url|path|file|name|hash|md5|sha\d*|width|height|duration|offset|split|source)s?"
    r"|license|lang|language|speaker|status|system|unnamed.*"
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
    """The columns with images or clips under other names, for the kinds that are not `present`."""
    found: dict[str | None, dict[int, list[str]]] = {}
    for key in dict.fromkeys(key for row in sample for key in row):
        values = [value for row in sample for value in as_list(row.get(key))[:1]]
        if values and key not in _SYNONYMS.keys() - {"file_name", "audio_filepath"}:
            rank, kind = _as_media(key, values, root, has_caption=_is_in(sample, "caption"))
            if kind and kind not in present:
                found.setdefault(None if rank == 0 else kind, {}).setdefault(rank, []).append(key)
    if None in found:
        return {FILES: found[None][0]}
    taken = {}
    for name, ranks in found.items():
        keys = ranks[min(ranks)]
        if len({_NUMBER.sub("", key) for key in keys}) > 1:
            raise Unclear(f"has {name} files in {name_keys(keys)}. Choose one with data.columns.{name}s")
        taken[f"{name}s"] = sorted(keys, key=lambda key: (len(key), key))
    return taken


def caption_column(sample: Sequence[Row]) -> str | None:
    keys = [key for key in dict.fromkeys(key for row in sample for key in row) if _is_filled_in(sample, key)]
    keys = [key for key in keys if not _NO_CAPTION_KEY.fullmatch(key) or key == "class_name"]
    tiers = [[key for key in keys if pattern.fullmatch(key)] for pattern in _CAPTION_KEYS]
    reserved = {*_SYNONYMS, FILES}
    if not any(key in alpaca.QUESTIONS for key in keys):
        tiers.append([key for key in keys if key not in reserved and _holds_words(sample, key)])
    for first, *others in filter(None, tiers):
        if any(row.get(other) != row.get(first) for other in others for row in sample):
            raise Unclear(f"has text in {name_keys([first, *others])}. Choose one with data.columns.text")
        return first
    return None


def kinds_listed(sample: Sequence[Row]) -> set[str]:
    if _is_filled_in(sample, FILES):
        return {*KINDS, "video"}
    return {kind for kind in (*KINDS, "video") for key in (kind, f"{kind}s") if _is_filled_in(sample, key)}


def _as_media(
    key: str, values: Sequence[object], root: MediaRoot, *, has_caption: bool
) -> tuple[int, str | None]:
    """How sure a sign of media the column is, from 0, and of which kind."""
    stem = _NUMBER.sub("", key)
    named = "image" if IMAGE_LIKE_KEY.fullmatch(stem) else "audio" if AUDIO_LIKE_KEY.fullmatch(stem) else None
    is_held = isinstance(first := values[0], bytes) or (isinstance(first, dict) and "bytes" in first)
    if not (named or is_held or FILE_LIKE_KEY.fullmatch(key) or _PLACE_KEY.fullmatch(key)):
        return 0, None
    shown = Counter(_kind(value, root) for value in values[:8]).most_common(1)[0][0]
    if FILE_LIKE_KEY.fullmatch(key):
        return 0, shown or named
    if is_held:
        return 1, shown or named
    is_url = isinstance(first, str) and first.startswith(("http://", "https://"))
    if named:
        return 2 + is_url, named if shown or is_url else None
    return 4 + is_url, shown or ("image" if is_url and has_caption else None)


def _kind(reference: object, root: MediaRoot) -> FileKind | None:
    with suppress(RowError):
        return kind_of_source(media_source(reference, "image", root))
    return None


def _is_in(sample: Sequence[Row], column: str) -> bool:
    return any(look_up(row, column) is not ABSENT for row in sample)


def _is_filled_in(sample: Sequence[Row], key: str) -> bool:
    return any(is_filled(row.get(key)) for row in sample)


def _holds_words(sample: Sequence[Row], key: str) -> bool:
    return any(isinstance(value := row.get(key), str) and any(map(str.isalpha, value)) for row in sample)
