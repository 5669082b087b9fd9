"""A file's own names for its columns and speakers, turned into those that the formats read."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from plait.data.fields.references import FILES
from plait.data.files.rows import (
    OWN_TEXT,
    Row,
    as_list,
    is_filled,
    parsed,
    plain_key,
    records,
    with_plain_keys,
)
from plait.data.formats import alpaca, captions, chat

# Each name, and the keys that a column given that name displaces.
NAMES: dict[str, tuple[str, ...]] = {
    "messages": (*chat.TURN_LISTS, "texts"),
    "prompt": alpaca.QUESTIONS,
    "input": alpaca.INPUTS,
    "response": alpaca.ANSWERS,
    "text": (OWN_TEXT, *captions.TEXTS),
    "images": ("image",),
    "audios": ("audio", "audio_filepath"),
    "videos": ("video",),
    "system": ("system_prompt",),
    **dict.fromkeys(("history", "tools", "objects", "offset", "duration", "texts", "text_list"), ()),
    **dict.fromkeys(("audio_start", "audio_end", "image_info", "chosen", "rejected", "kto_tag"), ()),
    **dict.fromkeys(("video_start", "video_end", "loss_weight", "split"), ()),
}
# LLaMA-Factory's names for what lies inside the turns.
SPEAKER_TAGS = {
    "user_tag": "user",
    "assistant_tag": "assistant",
    "system_tag": "system",
    "observation_tag": "tool",
    "function_tag": "function_call",
}
TAGS = ("role_tag", "content_tag", *SPEAKER_TAGS)
_LISTS_OF_FILES = ("images", "videos", "audios", FILES)
ABSENT = object()


@dataclass(frozen=True)
class Columns:
    taken: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The file's columns for each name. Several give one list of files, or else the first that is filled."""
    dropped: Sequence[str] = ()
    tags: Mapping[str, str] = field(default_factory=dict)

    def apply(self, row: Row) -> Row:
        row = with_plain_keys(row)
        if not (self.taken or self.dropped or self.tags):
            return row
        named = renamed(self._kept(row), self.taken, row)
        for key in chat.TURN_LISTS if self.tags else ():
            if isinstance(turns := records(named.get(key)), list):
                named[key] = [self._retagged(turn) if isinstance(turn, dict) else turn for turn in turns]
        return named

    def displaced(self, row: Row) -> Row:
        """The row's columns that others have taken the place of."""
        if not self.taken:
            return {}
        read = {column for columns in self.taken.values() for column in columns}
        return self._kept({key: row[key] for key in sorted(_displaced_by(self.taken) - read) if key in row})

    def _kept(self, row: Row) -> Row:
        for column in self.dropped:
            row = without(row, [column] if column in row else column.split("."))
        return row

    def _retagged(self, turn: Row) -> Row:
        turn = dict(with_plain_keys(turn))
        for tag, keys in (("role_tag", chat.ROLE_KEYS), ("content_tag", chat.CONTENT_KEYS)):
            if (key := self.tags.get(tag)) in turn:
                turn[keys[0]] = turn.pop(key)
        speakers = {self.tags[tag]: role for tag, role in SPEAKER_TAGS.items() if tag in self.tags}
        for key in turn.keys() & chat.ROLE_KEYS:
            turn[key] = speakers.get(plain_key(str(turn[key])), turn[key])
        return turn


def renamed(row: Row, taken: Mapping[str, Sequence[str]], whole: Row | None = None) -> dict[str, Any]:
    """The row with these columns under their new names. They are looked up in `whole`, if that is given."""
    gone = _displaced_by(taken).union(*taken.values())
    named = {key: value for key, value in row.items() if key not in gone}
    for name, columns in taken.items():
        values = [value for column in columns if (value := look_up(whole or row, column)) is not ABSENT]
        if name in _LISTS_OF_FILES and values:
            named[name] = [file for value in values for file in as_list(value)]
        elif values:
            named[name] = next(filter(is_filled, values), values[0])
    return named


def look_up(value: Any, column: str) -> Any:
    """A column, or a value inside one: `meta.caption`, `answers.0`, or each entry's in `media.path`."""
    step, _, rest = column.partition(".")
    if isinstance(value := parsed(value), Mapping):
        fields = with_plain_keys(value)
        if column in fields:
            return fields[column]
        inner = fields.get(step, ABSENT)
    elif isinstance(value, list) and step.isdecimal():
        inner = value[int(step)] if int(step) < len(value) else ABSENT
    elif isinstance(value, list):
        found = [look_up(each, column) for each in value]
        return [each for each in found if each is not ABSENT and is_filled(each)] or ABSENT
    else:
        return ABSENT
    return look_up(inner, rest) if rest else inner


def _displaced_by(names: Collection[str]) -> set[str]:
    # A column that is named as the text outranks a manifest's `answer`.
    others = [other for name in names for other in NAMES.get(name, ())]
    return {*names, *others, *(alpaca.ANSWERS if "text" in names else ())}


def without(value: Any, steps: Sequence[str]) -> Any:
    """Removes the key that these steps lead to, in each entry of the lists on the way."""
    if isinstance(held := parsed(value), list):
        return [without(each, steps) if isinstance(each, dict | list) else each for each in held]
    if not isinstance(held, Mapping):
        return value
    if not steps[1:]:
        return {key: inner for key, inner in held.items() if plain_key(key) != steps[0]}
    return {
        key: without(inner, steps[1:]) if plain_key(key) == steps[0] else inner for key, inner in held.items()
    }
