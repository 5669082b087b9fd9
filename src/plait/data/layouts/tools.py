"""Tools and calls to them as text, so that they train alike under every chat template."""

import json
from contextlib import suppress
from typing import Any

from plait.core.errors import RowError
from plait.data.rows import Row, as_list, first_filled, is_filled, kind_of, unpacked, within_nesting


def offered_tools(row: Row) -> str | None:
    """What the system turn ends with."""
    tools = unpacked(first_filled(row, ("tools", "functions")))
    return as_json(tools) if is_filled(tools) else None


def calls_in(turn: Row) -> list[str]:
    """OpenAI's calls, each as the text that ShareGPT's `function_call` turn would hold."""
    return [_call(call) for call in as_list(first_filled(turn, ("tool_calls", "function_call")))]


def as_json(value: Any) -> str:
    if isinstance(value, str):
        return value
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError):
        raise RowError("a tool or a call to one holds a value that JSON cannot") from None


def _call(call: Any) -> str:
    function = call.get("function") or call if isinstance(call, dict) else call
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise RowError(f"a tool call is {kind_of(function)} with no function's 'name'")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = within_nesting(json.loads(arguments))
    return as_json({"name": function["name"], "arguments": arguments})
