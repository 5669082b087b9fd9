"""Reasoning that a row gives beside an answer, and what it tells the chat template about thinking."""

from collections.abc import Sequence

from plait.core.errors import RowError
from plait.core.sample.conversation import Conversation
from plait.data.fields.loss_keys import as_number
from plait.data.fields.placeholders import as_typed
from plait.data.fields.tools import as_json
from plait.data.files.json_rows import parse_object_cell
from plait.data.files.rows import Row, is_filled, kind_of, name_keys

_KEYS = ("reasoning_content", "thinking", "reasoning")
_RESERVED = ("tools", "chat_template", "add_generation_prompt", "continue_final_message")


def reasoning_in(turn: Row, parts: Sequence[str]) -> str:
    """A turn's reasoning, from one of its keys or from its reasoning parts."""
    keys = [key for key in _KEYS if is_filled(turn.get(key))]
    if isinstance(turn.get("thought"), str) and is_filled(turn["thought"]):
        keys.append("thought")
    if not (keys or parts):
        if is_filled(turn.get("reasoning_details")):
            raise RowError("'reasoning_details' is not supported; give its text as 'reasoning_content'")
        return ""
    spelled = [turn[key] for key in keys] + (["".join(parts)] if parts else [])
    if not isinstance(reasoning := spelled[0], str):
        raise RowError(f"'{keys[0]}' is {kind_of(reasoning)}, not a string")
    if any(other != reasoning for other in spelled):
        raise RowError(f"the reasoning is given twice, as in {name_keys(keys)}, and differs; keep one")
    as_typed(reasoning)
    if reasoning.lstrip().startswith("<think>"):
        reasoning = reasoning.strip().removeprefix("<think>").removesuffix("</think>")
    return reasoning if reasoning.strip() else ""


def reasoning_columns(fields: Row) -> Row:
    """The reasoning columns of a row. There, `reasoning` may be a note, and `thinking` a switch."""
    texts = {key: fields[key] for key in _KEYS[:2] if isinstance(fields.get(key), str)}
    return {key: text for key, text in texts.items() if as_number(text) is None}


def refuse_unplaced_reasoning(row: Row, conversation: Conversation) -> None:
    """A column beside a list of turns may repeat their reasoning, but belongs to no one answer."""
    if not (keys := [key for key, text in reasoning_columns(row).items() if text.strip()]):
        return
    said = "".join(f"{turn.reasoning}{''.join(map(str, turn.content))}" for turn in conversation.turns)
    if unplaced := [key for key in keys if row[key].strip() not in said]:
        raise RowError(
            f"the row's '{unplaced[0]}' is in none of its turns; move it into its answer, "
            "or set it to null in data.columns"
        )


def template_variables(row: Row) -> Row | None:
    """TRL's and vLLM's `chat_template_kwargs`, and `enable_thinking`, which verl keeps in a column."""
    thinks = as_number(row.get("enable_thinking"))
    switch = {} if thinks is None else {"enable_thinking": bool(thinks)}
    if not is_filled(written := row.get("chat_template_kwargs")):
        return switch or None
    variables = parse_object_cell(written, "chat_template_kwargs")
    as_typed(as_json(variables))
    stated = {key: value for key, value in variables.items() if value is not None}
    if reserved := [key for key in _RESERVED if key in stated]:
        raise RowError(f"'chat_template_kwargs' cannot set {name_keys(reserved)}, which plait sets itself")
    return switch | stated or None
