"""Which of a row's columns are what: as the recipe says, and otherwise as the known formats name them."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache

from plait.core.errors import RowError
from plait.data.fields.references import FILE_LIKE_KEY, FILES, MEDIA_LIKE_KEYS, MediaRoot, media_source
from plait.data.files.rows import OWN_TEXT, Row, as_list, is_filled, name_keys, plain_key
from plait.data.formats import alpaca, captions, chat
from plait.data.formats.columns import ABSENT, NAMES, TAGS, Columns, look_up
from plait.data.formats.survey import RowSurvey, Unclear
from plait.data.media.opening import KINDS, Kind, kind_of_source

_SYNONYMS = {
    **{other: name for name, others in NAMES.items() for other in others},
    **{name: name for name in (*NAMES, *TAGS)},
    **{"role": "role_tag", "from": "role_tag", "content": "content_tag", "value": "content_tag"},
    **{"label": "text", "file_name": FILES},
}
_SPEAKERS = {"user": "user_tag", "human": "user_tag", "assistant": "assistant_tag", "gpt": "assistant_tag"}
_PLACE_KEY = re.compile(r"(file_?)?path|file|ur[il]|link|src")
_NUMBER = re.compile(r"_?\d+\Z")
_RESERVED = _SYNONYMS.keys() - {"file_name", "audio_filepath"}
# Columns that may be the caption, the surest first.
_CAPTION_KEYS = (
    re.compile("|".join([*(f"{name}s?" for name in captions.TEXTS), *alpaca.ANSWERS])),
    re.compile(r".*(caption|transcript|description|sentence|utterance).*|(.+_)?te?xt(_.+)?|content"),
    re.compile("label|labels|class|class_name|category"),
)
_NO_CAPTION_KEY = re.compile(
    r"(.+_)?(id|key|uid|url|path|file|hash|md5|sha\d*|width|height|duration|offset|split|source)s?"
    r"|(?!class_).+_names?|license|lang|language|speaker|status|system|unnamed.*"
)


def given_columns(given: Mapping[str, str | None], survey: RowSurvey, *, strict: bool) -> Columns:
    """`strict` refuses a name that is unknown, or a column that no row has."""
    plain = {plain_key(name): column and plain_key(column) for name, column in given.items()}
    sample = list(survey.sample()) if plain else []
    has_turns = any(
        _SYNONYMS.get(each or "") == "messages" for pair in plain.items() for each in pair
    ) or any(map(chat.matches, sample))
    taken, tags = {}, {}
    for name, column in plain.items():
        if column is None:
            continue
        # ms-swift writes the file's name first.
        is_reversed = column in _SYNONYMS and not _is_in(sample, column)
        if is_reversed and _is_in(sample if name in _SYNONYMS else survey.search_for(name), name):
            name, column = column, name
        known = (has_turns and _SPEAKERS.get(name)) or _SYNONYMS.get(name)
        if name == "query" and "prompt" in plain:
            known = "input"  # As LLaMA-Factory has it.
        elif name == "content" and not has_turns:
            known = "text"
        columns = [column] if _is_in(sample, column) else [each.strip("_") for each in column.split(",")]
        if known in TAGS:
            tags[known] = column
        elif known and strict:
            if absent := [each for each in columns if not _is_in(survey.search_for(each), each)]:
                found = name_keys(key for row in sample for key in row)
                raise Unclear(
                    f"has no column {absent[0]!r}, which data.columns names. Its columns are {found}"
                )
            taken[known] = columns
        elif known and (known not in ("prompt", "response", "messages") or _is_in(sample, column)):
            taken[known] = columns
        elif strict:
            raise Unclear(f"is given {name!r} in data.columns, whose keys are {', '.join([*NAMES][:12])}")
    return Columns(taken, [name for name, column in plain.items() if column is None], tags)


def media_columns(row: Row, root: MediaRoot, in_turns: Iterable[str]) -> dict[str, list[str]]:
    """The columns with media under the formats' other names, for the kinds that the row has no other of."""
    found = {
        key: sign
        for key, value in row.items()
        if key not in _RESERVED and key != FILES and (sign := _as_media(key, value, row, root))
    }
    if not found or is_filled(row.get(FILES)):
        return {}
    present = {*in_turns, *(kind for kind in KINDS if as_list(row.get(kind)) or as_list(row.get(f"{kind}s")))}
    if files := [key for key in found if FILE_LIKE_KEY.fullmatch(key) and found[key][1] not in present]:
        return {FILES: files}
    taken = {}
    for kind in KINDS:
        keys = [key for key in sorted(found, key=found.__getitem__) if found[key][1] == kind]
        if as_list(row.get(kind)) and not as_list(row.get(f"{kind}s")):
            keys.insert(0, kind)
        elif kind in present:
            continue
        series = [key for key in keys if _NUMBER.sub("", key) == _NUMBER.sub("", keys[0])]
        if series and series != [kind]:
            taken[f"{kind}s"] = sorted(series, key=lambda key: (len(key), key))
    return taken


def lacks_its_media(row: Row) -> bool:
    """Whether the row has a column for one image or clip, as a caption does, which is empty."""
    return any(_kind_named(key) and not key.endswith("s") and not is_filled(row[key]) for key in row)


def caption_column(row: Row) -> tuple[int, str] | None:
    """The caption's column, and the rank of its name as a sign of one (1 is surest). Raises `Unclear`."""
    if OWN_TEXT in row:
        return 1, OWN_TEXT
    ranks = {key: rank for key in row if (rank := _caption_rank(key))}
    rank = min(ranks.values(), default=len(_CAPTION_KEYS) + 1)
    keys = [key for key in ranks if ranks[key] == rank]
    # A folder's metadata may call its only text anything.
    if not keys and FILES in row:
        keys = [key for key in row if isinstance(row[key], str | None) and not _NO_CAPTION_KEY.fullmatch(key)]
        if len(keys) != 1 or (keys[0] in _SYNONYMS and keys != ["prompt"]):
            return None
    filled = [key for key in keys if is_filled(row[key])]
    if any(row[key] != row[filled[0]] for key in filled):
        raise Unclear(
            f"has text in {name_keys(filled)}. Choose one with data.columns.text, or name a question "
            "and its answer with data.columns.prompt and data.columns.response"
        )
    return (rank, (filled or keys)[0]) if keys else None


@lru_cache(4096)
def _caption_rank(key: str) -> int | None:
    ranks = (rank for rank, pattern in enumerate(_CAPTION_KEYS, start=1) if pattern.fullmatch(key))
    return None if _NO_CAPTION_KEY.fullmatch(key) else next(ranks, None)


@lru_cache(4096)
def _kind_named(key: str) -> Kind | None:
    stem = key if key.endswith("base64") else _NUMBER.sub("", key)
    return next((kind for kind, pattern in MEDIA_LIKE_KEYS.items() if pattern.fullmatch(stem)), None)


def _as_media(key: str, value: object, row: Row, root: MediaRoot) -> tuple[tuple[bool, ...], Kind] | None:
    """An order in which a row's own bytes come before a path and a path before a URL, and the kind."""
    named, first = _kind_named(key), value[0] if isinstance(value, list) and value else value
    is_held = isinstance(first, bytes) or (isinstance(first, dict) and "bytes" in first)
    if not (named or is_held or FILE_LIKE_KEY.fullmatch(key) or _PLACE_KEY.fullmatch(key)):
        return None
    if not (listed := as_list(value)):
        return None
    kind, is_url = None, isinstance(listed[0], str) and listed[0].startswith(("http://", "https://"))
    with suppress(RowError):
        kind = kind_of_source(media_source(listed[0], "image", root))
    if named and (kind or is_url or is_held):
        kind = named
    elif is_url and not kind and ("caption" in row or {"width", "height"} <= row.keys()):
        kind = "image"  # As in Conceptual Captions and LAION.
    return kind and ((not is_held, not named, is_url), kind)


def _is_in(rows: Iterable[Row], column: str) -> bool:
    return any(look_up(row, column) is not ABSENT for row in rows)
