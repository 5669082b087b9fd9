"""A question and an answer in columns: Alpaca, ms-swift's `query`, and TRL's `prompt` and `completion`."""

import re
from typing import Any

from plait.core.errors import RowError
from plait.core.sample.conversation import Conversation
from plait.data.fields.reasoning import reasoning_columns
from plait.data.files.rows import Row, first_key, is_filled, kind_of, name_keys, unpacked
from plait.data.formats import chat
from plait.data.formats.context import Context

QUESTIONS = ("prompt", "instruction", "query", "question", "problem", "user", "human")
INPUTS = ("input", "context")
ANSWERS = ("response", "output", "completion", "answer", "solution", "assistant")
_CHOICES = re.compile(r"choices|options|(choice|option)[_ ]?[a-e0-5]")


def matches(row: Row) -> bool:
    return bool(first_key(row, (*QUESTIONS, *INPUTS)) and first_key(row, ANSWERS))


def read(row: Row, context: Context) -> Conversation:
    if choices := _choices(row):
        raise RowError(
            f"the model would not see {name_keys(choices)}; write the choices into the question, "
            "or set their columns to null in data.columns"
        )
    if not first_key(row, ANSWERS):
        raise RowError(f"the row has no 'output', 'response' or 'completion', only the keys {name_keys(row)}")
    question, answer = question_of(row), _sole(row, ANSWERS, "response")
    if question is None:
        question = context.prompt or ""
    # A table holds TRL's turns as text. One side alone may be JSON that a user typed.
    if "completion" in row and all(_are_turns(unpacked(each)) for each in (question, answer)):
        question, answer = unpacked(question), unpacked(answer)
    turns = [*_history(row), *_as_turns(question, "user"), *_as_turns(answer, "assistant")]
    turns[-1] = {**turns[-1], **reasoning_columns(row)}
    return chat.read_turns(turns, row, context)


def question_of(row: Row) -> Any:
    """An instruction and its input are joined by a line break, as LLaMA-Factory joins them."""
    first, second = map(row.get, INPUTS)
    said = _sole(row, QUESTIONS, "prompt"), first, None if second == first else second
    parts = list(filter(is_filled, said))
    if len(parts) < 2:
        return next(iter(parts), None)
    for part in parts:
        if not (isinstance(part, str) or type(part) is int):
            raise RowError(f"a question and its 'input' must both be text, and one is {kind_of(part)}")
    return "\n".join(map(str, parts))


def _choices(row: Row) -> list[str]:
    filled = [key for key in row if is_filled(row[key])]
    lettered = [key for key in "abcde" if key in filled] if {"a", "b"} <= {*filled} else []
    return [*filter(_CHOICES.fullmatch, filled), *lettered]


def _sole(row: Row, keys: tuple[str, ...], name: str) -> Any:
    filled = [key for key in keys if is_filled(row.get(key))]
    if any(row[key] != row[filled[0]] for key in filled):
        raise RowError(f"the keys {name_keys(filled)} differ; choose one with data.columns.{name}")
    return row[filled[0]] if filled else None


def _are_turns(value: object) -> bool:
    return (
        is_filled(value)
        and isinstance(value, list)
        and all(isinstance(turn, dict) and "role" in turn for turn in value)
    )


def _as_turns(value: Any, role: str) -> list[Any]:
    """TRL's columns may hold turns."""
    if _are_turns(value):
        return value
    if isinstance(value, list) and len(value) > 1 and all(isinstance(each, str) for each in value):
        raise RowError(f"the {role}'s text is a list; choose one in data.columns, as in `response: answer.0`")
    return [{"role": role, "content": "" if value is None else value}]


def _history(row: Row) -> list[Row]:
    if not is_filled(history := unpacked(row.get("history"))):
        return []
    if not (isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)):
        raise RowError("'history' is not a list of [question, answer] pairs")
    return [turn for pair in history for turn in chat.exchange(*pair)]
