"""Tells which rows give other samples than they gave in plait 0.1.0, for a run that began there.

Each rule names one of the changes in CHANGELOG.md. None needs a row's tokens or pixels, so all the rows that
a run has yet to read can be checked. Where a rule cannot tell, it takes the row to have changed.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from plait.core.conversation import Conversation
from plait.core.errors import RowError
from plait.core.media_source import MediaSource, sizing_of, unsized
from plait.core.sizing import UNSIZED
from plait.data.data_files import DataFile
from plait.data.layouts.alpaca import ANSWERS, QUESTIONS
from plait.data.layouts.cells import with_cells_parsed
from plait.data.layouts.chat import CONTENT_KEYS, empty_result, role_of, says_content
from plait.data.layouts.mark_keys import is_false, meaning_of
from plait.data.layouts.pairs import LISTS
from plait.data.layouts.tools import CALL_KEYS
from plait.data.rows import Row, brief, first_filled, is_filled, records, unpacked, with_plain_keys
from plait.data.samples import SampleReader
from plait.data.sizes import is_size_key
from plait.data.supervision import supervised
from plait.data.video import read_footage
from plait.runtime.checkpoints.earlier_tokens import media_change, template_change

_REFUSED_FLAGS = ("loss", "weight", "loss_scale", "loss_weight", "loss_mask", "train", "training")
_REFUSED_PARTS = ("reasoning", "thinking", "tool_call", "tool_use")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_IGNORED_KEYS = ("thought", "reasoning_details")
_FUNCTIONS = ("tools", "functions", "tool_calls", "function_call")
_UNREAD_CALLS = tuple(key for key in CALL_KEYS if key not in _FUNCTIONS)
_MEDIA_COLUMNS = ("image", "images", "video", "videos")
_MEDIA_TAG = re.compile("<(image|video|audio)>|<img>[^<>]+</img>")


def row_change(reader: SampleReader, index: int) -> str | None:
    """What is now done otherwise with a row, or None if it trains, or is rejected, as it was."""
    file, number = reader.dataset.opened(index)
    supervise = reader.dataset.source_of(index).settings.supervise
    try:
        match = replace(file.reading, cells_are_text=False).match(file.rows.row(number), file.context)
    except RowError:
        return None
    row = match.row

    def read(fields: Row) -> Conversation | None:
        with suppress(RowError):
            return supervised(match.layout.read(fields, file.context), supervise)
        return None

    conversation, unread = read(row), list[str]()
    if file.reading.cells_are_text and read(with_cells_parsed(row)) != conversation:
        return "the lists or objects in its cells are no longer text"
    if refused := next(_refused(row), None):
        return f"it was rejected for its {brief(refused)}, which is now read" if conversation else None
    earlier = _as_it_was_read(row, unread)
    if unread and _in_effect(read(earlier), reader) != _in_effect(conversation, reader):
        return f"its {' or '.join(map(brief, dict.fromkeys(unread)))} is now read"
    if conversation is None:
        return None
    if match.layout is not file.reading.usual_layout:
        return "it is now read by its own keys, not by those of the other rows"
    try:
        file.conversation(number)
    except RowError as error:
        return f"it is now rejected: {error}"
    return (
        _text_change(conversation, row, file, has_turns=match.layout.has_turns)
        or media_change(conversation, reader)
        or template_change(conversation, reader.preprocessor)
    )


def _in_effect(conversation: Conversation | None, reader: SampleReader) -> Conversation | None:
    """Without template variables, which rendering judges, and the columns that only describe a video."""

    def video(source: MediaSource) -> MediaSource:
        with suppress(RowError):
            if sizing_of(source).may_describe:
                asked = replace(read_footage(source, reader.video).sizing, may_describe=False)
                return unsized(source) if asked == UNSIZED else source
        return source

    if conversation is None:
        return None
    turns = tuple(replace(turn, template_variables=None) for turn in conversation.turns)
    return replace(conversation, turns=turns, videos=tuple(map(video, conversation.videos)))


def _refused(row: Row) -> Iterator[str]:
    """The keys and the types of parts for which the row was rejected."""
    if is_filled(row.get("loss_scale")):
        yield "loss_scale"
    for turn in _turns(row):
        usual = int(role_of(turn) == "assistant")
        yield from (key for key in _REFUSED_FLAGS if turn.get(key) not in (None, usual))
        yield from (key for key in _REASONING_KEYS if is_filled(turn.get(key)))
        for part in _objects(first_filled(turn, CONTENT_KEYS)) if says_content(turn) else ():
            if part.get("type") in _REFUSED_PARTS:
                yield part["type"]
            elif is_filled(part.get("value")):
                yield "value"


def _as_it_was_read(row: Row, unread: list[str]) -> Row:
    """Without the keys that were ignored, which are added to `unread`."""

    def kept(fields: Row, also: tuple[str, ...] = ()) -> dict[str, Any]:
        ignored = [key for key in fields if _was_ignored(key) or key in also]
        unread.extend(key for key in ignored if is_filled(fields[key]))
        return {key: value for key, value in fields.items() if key not in ignored}

    def inner(value: Any) -> Any:
        """A turn, a part, a reference to a medium, or a list of those."""
        if isinstance(value, list) and value and not isinstance(value[0], int | float):
            return list(map(inner, value))
        if not isinstance(value, dict):
            return value
        fields = kept(with_plain_keys(value), ("label", "tools", "functions", "timestamps", *_UNREAD_CALLS))
        data = _FUNCTIONS if says_content(fields) else (*_FUNCTIONS, *CONTENT_KEYS)
        return {key: each if key in data else inner(each) for key, each in fields.items()}

    media = {key: inner(unpacked(row[key])) for key in _MEDIA_COLUMNS if key in row}
    label = ("label",) if isinstance(row.get("label"), str) and is_false(row["label"]) else ()
    own = kept(row, ("chat_template_kwargs", *label))
    return own | media | {key: inner(listed) for key, listed in _lists(row).items()}


def _was_ignored(key: str) -> bool:
    return bool(meaning_of(key)) or is_size_key(key) or key in (*_REASONING_KEYS, *_IGNORED_KEYS)


def _text_change(conversation: Conversation, row: Row, file: DataFile, *, has_turns: bool) -> str | None:
    if conversation.objects is not None:
        return "its boxes are now written in the model's own convention"
    answers = (part for turn in conversation.turns if turn.role == "assistant" for part in turn.content)
    if has_turns and any(_MEDIA_TAG.search(str(part)) for part in answers):
        return "a media tag in its answer is now text"
    if file.name.endswith((".parquet", ".arrow")) and not all(
        isinstance(each, str) for each in _json_values(row)
    ):
        return "its tools, calls and results no longer get the nulls and floats of their table"
    for turn in _turns(row):
        if role_of(turn) == "tool" and empty_result(turn):
            return "its empty tool result is now written as JSON"
        calls = turn.get("tool_calls") or turn.get("function_call") or []
        for call in calls if isinstance(calls, list) else [calls]:
            function = call.get("function") or call if isinstance(call, dict) else None
            if not isinstance(function, dict) or function.keys() & {"parameters", "args", "input"}:
                return "the spelling of its tool call is now understood"
    return None


def _json_values(row: Row) -> Iterator[object]:
    """Those that become text: tools, calls and results."""
    turns = _turns(row)
    values = [fields.get(key) for fields in (row, *turns) for key in _FUNCTIONS]
    return filter(
        is_filled, values + [first_filled(turn, CONTENT_KEYS) for turn in turns if not says_content(turn)]
    )


def _lists(row: Row) -> dict[str, Any]:
    """Of turns or of pairs. A `prompt` or a `completion` may also be text that looks like one."""
    lists = {key: records(row[key]) for key in (*LISTS, *QUESTIONS, *ANSWERS) if key in row}
    return {
        key: listed
        for key, listed in lists.items()
        if key in LISTS or isinstance(row[key], list) or any(map(role_of, _objects(listed)))
    }


def _turns(row: Row) -> list[Row]:
    return [turn for listed in _lists(row).values() for turn in _objects(listed) if role_of(turn)]


def _objects(listed: object) -> list[Row]:
    return (
        [with_plain_keys(each) for each in listed if isinstance(each, dict)]
        if isinstance(listed, list)
        else []
    )
