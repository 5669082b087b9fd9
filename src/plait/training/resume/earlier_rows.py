"""Tells which rows give other samples than they gave in plait 0.1.0, for a run that began there.

A row is read twice: whole, and with only the keys that 0.1.0 knew. So any key that has since gained a meaning
shows, with no rule of its own. The rules are for what 0.1.0 rejected, and for known keys that are now read
otherwise. Where they cannot tell, they take the row to have changed. None needs a row's tokens or pixels, so
all the rows that a run has yet to read can be checked.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from plait.core.errors import RowError
from plait.core.sample.conversation import Conversation
from plait.core.sample.media_source import MediaSource, sizing_of, unsized
from plait.core.sample.sizing import UNSIZED
from plait.data.data_files import DataFile
from plait.data.fields.cells import with_cells_parsed
from plait.data.files.archives import is_tar
from plait.data.files.arrow_rows import ARROW_FILE, ARROW_STREAM, PARQUET
from plait.data.files.raw import open_bytes
from plait.data.files.rows import Row, brief, first_filled, is_filled, records, unpacked, with_plain_keys
from plait.data.formats.chat import CONTENT_KEYS, empty_result, role_of, says_content
from plait.data.media.video import read_video_info
from plait.data.samples import SampleReader
from plait.data.supervision import supervised
from plait.training.resume.earlier_keys import ANSWERS, LISTS, OF_ROWS, QUESTIONS, AsRead
from plait.training.resume.earlier_tokens import media_change, template_change

_REFUSED_FLAGS = ("loss", "weight", "loss_scale", "loss_weight", "loss_mask", "train", "training")
_REFUSED_PARTS = ("reasoning", "thinking", "tool_call", "tool_use")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_FUNCTIONS = ("tools", "functions", "tool_calls", "function_call")
_MEDIA_TAG = re.compile("<(image|video|audio)>|<img>[^<>]+</img>")


def row_change(reader: SampleReader, index: int) -> str | None:
    """What is now done otherwise with a row, or None if it trains, or is rejected, as it was."""
    file, number = reader.dataset.opened(index)
    supervise = reader.dataset.source_of(index).settings.supervise
    try:
        raw = file.rows.row(number)
        match = replace(file.reading, cells_are_text=False).match(raw, file.context)
    except RowError:
        return None
    row = match.row

    def read(fields: Row) -> Conversation | None:
        with suppress(RowError):
            return supervised(match.format.read(fields, file.context), supervise)
        return None

    conversation = read(row)
    if file.reading.cells_are_text and read(with_cells_parsed(row)) != conversation:
        return "the lists or objects in its cells are no longer text"
    if refused := next(_refused(row), None):
        return f"it was rejected for its {brief(refused)}, which is now read" if conversation else None
    if (earlier := AsRead(row)).ignored:
        now = _in_effect(conversation, reader)
        if _in_effect(read(earlier.row), reader) != now:
            named = [key for key in earlier.ignored if _in_effect(read(AsRead(row, key).row), reader) != now]
            return f"its {' or '.join(map(brief, named or earlier.ignored))} is now read"
    if conversation is None:
        return None
    if match.format is not file.reading.usual_format or _has_rare_column(file, raw):
        return "it is now read by its own keys, not by those of the other rows"
    try:
        reader.dataset.conversation(index)
    except RowError as error:
        return f"it is now rejected: {error}"
    return (
        _container_change(row, file)
        or _text_change(conversation, row, has_turns=match.format.has_turns)
        or media_change(conversation, reader)
        or template_change(conversation, reader.preprocessor)
    )


def _guessed(file: DataFile, raw: Row) -> set[str]:
    """The columns that are read though neither a format nor `data.columns` names them."""
    with suppress(RowError):
        named, read = file.reading.columns.apply(raw), file.reading.match(raw, file.context).row
        return {key for key in named.keys() - read.keys() if is_filled(named[key])}
    return set()


def _has_rare_column(file: DataFile, raw: Row) -> bool:
    """0.1.0 guessed once for each file, from a sample of its rows."""
    return not all(
        any(key in _guessed(file, row) for row in file.reading.survey.sample()) for key in _guessed(file, raw)
    )


def _in_effect(conversation: Conversation | None, reader: SampleReader) -> Conversation | None:
    """The conversation without template variables, which rendering checks, or mere video metadata."""

    def video(source: MediaSource) -> MediaSource:
        with suppress(RowError):
            if sizing_of(source).may_describe:
                asked = replace(read_video_info(source, reader.video).sizing, may_describe=False)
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


def _container_change(row: Row, file: DataFile) -> str | None:
    for key in OF_ROWS & row.keys():
        if isinstance(cell := row[key], str) and cell[:1].isspace() and unpacked(cell) is not cell:
            return f"its {brief(key)} is now read as a list, though it begins with a space"
    if _has_json_type(file.path):
        return "its file has columns of Arrow's JSON type, which were text"
    if not all(isinstance(each, str) for each in _json_values(row)):
        if _signature(file.path).startswith((PARQUET, ARROW_FILE, ARROW_STREAM)):
            return "its tools, calls and results no longer get the nulls and floats of their table"
        if file.path.is_dir() or is_tar(_signature(file.path)):
            return "a file's name in its tools or calls is now text"
    return None


@lru_cache(64)
def _signature(path: Path) -> bytes:
    if path.is_dir():
        return b""
    with open_bytes(path) as stream:
        return stream.read(512)


@lru_cache(64)
def _has_json_type(path: Path) -> bool:
    if not (head := _signature(path)).startswith((PARQUET, ARROW_FILE, ARROW_STREAM)):
        return False
    from pyarrow import ipc, memory_map, parquet

    with memory_map(str(path)) as file:
        if head.startswith(PARQUET):
            schema = parquet.ParquetFile(file).schema_arrow
        else:
            schema = (ipc.open_file if head.startswith(ARROW_FILE) else ipc.open_stream)(file).schema
    return any("arrow.json" in str(kind) for kind in schema.types)


def _text_change(conversation: Conversation, row: Row, *, has_turns: bool) -> str | None:
    if conversation.objects is not None:
        return "its boxes are now written in the model's own convention"
    answers = (part for turn in conversation.turns if turn.role == "assistant" for part in turn.content)
    if has_turns and any(_MEDIA_TAG.search(str(part)) for part in answers):
        return "a media tag in its answer is now text"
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
    """The values that are rendered as JSON text: tools, calls and results."""
    turns = _turns(row)
    values = [fields.get(key) for fields in (row, *turns) for key in _FUNCTIONS]
    return filter(
        is_filled, values + [first_filled(turn, CONTENT_KEYS) for turn in turns if not says_content(turn)]
    )


def _lists(row: Row) -> dict[str, Any]:
    """The row's lists of turns or pairs. A `prompt` or a `completion` may be text that looks like one."""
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
