"""Turns, content parts and references to media, which a CSV file can hold only as text."""

from contextlib import suppress
from typing import Any

from plait.core.errors import RowError
from plait.data.fields.content import is_content
from plait.data.files.json_rows import parse_cell
from plait.data.files.rows import Row, unpacked
from plait.data.formats.alpaca import ANSWERS, QUESTIONS
from plait.data.formats.chat import TURN_LISTS, role_of
from plait.data.media.opening import KINDS

# The keys of a part in Qwen's examples, which leave its type out.
_UNTYPED = [{key} for key in ("text", *KINDS)]
# An object there names a media file, or has a list for each key of the turns.
_MAY_HOLD_OBJECTS = (*KINDS, *(f"{kind}s" for kind in KINDS), *TURN_LISTS)


def with_cells_parsed(row: Row) -> Row:
    parsed = {**row, **_questions_and_answers(row)}
    for key in _MAY_HOLD_OBJECTS:
        if isinstance(cell := row.get(key), str) and cell.lstrip().startswith("{"):
            with suppress(RowError):
                parsed[key] = parse_cell(cell)
    return parsed


def _questions_and_answers(row: Row) -> dict[str, Any]:
    """An answer may be JSON that the model is to write, so more is asked of it than of a question."""
    cells = {key: _objects(row.get(key)) for key in (*QUESTIONS, "system", "system_prompt")}
    lists = {key: listed for key, listed in cells.items() if _are_turns(listed) or _are_parts(listed)}
    is_asked_in_a_list = not lists.keys().isdisjoint(QUESTIONS)
    for key in ANSWERS:
        listed = _objects(row.get(key))
        is_answer = _are_turns(listed) and role_of(listed[0]) == "assistant"
        if is_answer or (is_asked_in_a_list and _are_parts(listed)):
            lists[key] = listed
    return lists


def _objects(cell: object) -> list[Row]:
    """The list of objects that a cell holds, or else an empty list."""
    listed = unpacked(cell)
    return listed if isinstance(listed, list) and all(isinstance(each, dict) for each in listed) else []


def _are_turns(listed: list[Row]) -> bool:
    return bool(listed) and all("role" in turn and role_of(turn) for turn in listed)


def _are_parts(listed: list[Row]) -> bool:
    return bool(listed) and all(is_content([part]) or set(part) in _UNTYPED for part in listed)
