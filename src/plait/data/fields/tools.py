"""Tools and calls to them, from each format's spelling into the one that `apply_chat_template` takes."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from plait.core.errors import RowError
from plait.core.sample.conversation import Functions
from plait.data.fields.loss_keys import as_number, loss_keys_of, weight_of
from plait.data.fields.placeholders import as_typed
from plait.data.files.rows import (
    Row,
    as_list,
    first_filled,
    is_filled,
    kind_of,
    parsed,
    records,
    unpacked,
    with_plain_keys,
    within_nesting,
)

CALL_KEYS = ("tool_calls", "function_call", "tool_call", "function_calls", "toolcalls", "functioncall")
_CALL_TAG = re.compile("</?tool_call>")


def offered_tools(fields: Row) -> Functions | None:
    tools = unpacked(first_filled(fields, ("tools", "functions")))
    if not (is_filled(tools) and (listed := _listed(tools))):
        return None
    return _functions(map(_tool, listed), as_json(tools))


def calls_in(turn: Row) -> Functions | None:
    """OpenAI's `tool_calls`, its older `function_call`, or another spelling of those."""
    # A flag or a count under such a key is a note about the turn.
    if (calls := first_filled(turn, CALL_KEYS)) is None or as_number(calls) is not None:
        return None
    return joined_calls(map(one_call, _listed(calls)))


def one_call(call: Any) -> Functions:
    """Parses a tool call. Its text is what ShareGPT's `function_call` turn would hold."""
    function = _function(call := parsed(call))
    if function is None:
        raise RowError(f"a tool call is {kind_of(call)} with no function's 'name'")
    return _functions([_call(call)], as_json({"name": function["name"], "arguments": _arguments(function)}))


def calls_as_turn(content: Any) -> Functions:
    """The content of ShareGPT's `function_call` turn or ms-swift's `tool_call`: one call, or several."""
    is_tagged = isinstance(content, str) and content.lstrip().startswith("<tool_call>")
    written = list(filter(str.strip, _CALL_TAG.split(content))) if is_tagged else _listed(content)
    return _functions(map(_call, written), as_json(content))


def joined_calls(calls: Iterable[Functions | None]) -> Functions | None:
    """Joins parallel calls into those of one answer."""
    if not (made := [each for each in calls if each]):
        return None
    entries = [entry for each in made for entry in each.entries or [None]]
    return _functions(entries, "\n".join(each.text for each in made))


def as_json(value: Any) -> str:
    if isinstance(value, str):
        return value
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError):
        raise RowError("a tool or a call to one holds a value that JSON cannot") from None


def _functions(entries: Iterable[Row | None], text: str) -> Functions:
    """If any could not be read, only the text is kept, for a template that knows no tools."""
    listed = list(entries)
    read = tuple(entry for entry in listed if entry)
    as_typed(text + as_json(read))
    return Functions(read if len(read) == len(listed) else (), text)


def _tool(tool: Any) -> Row | None:
    """A bare function is wrapped, as it is in every request to a server."""
    if (function := _function(tool := parsed(tool))) is None:
        return None
    if isinstance(schema := parsed(function.get("parameters")), dict):
        function = function | {"parameters": schema}
    if is_filled(tool.get("function")):
        return tool | {"function": function}
    if function.get("type") == "function":
        function = {key: value for key, value in function.items() if key != "type"}
    return {"type": "function", "function": function}


def _call(call: Any) -> Row | None:
    if (function := _function(call := parsed(call))) is None:
        return None
    if not isinstance(arguments := parsed(_arguments(function)), dict):
        return None
    loss_keys = loss_keys_of(with_plain_keys(call | function))
    if any(weight_of(key, value) != 1 for key, value in loss_keys.items()):
        raise RowError("a tool call cannot have a loss weight of its own; give it to its turn instead")
    entry = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return entry | ({"id": str(call["id"])} if is_filled(call.get("id")) else {})


def _function(entry: Any) -> dict[str, Any] | None:
    function = parsed(entry.get("function")) or entry if isinstance(entry, dict) else None
    return function if isinstance(function, dict) and isinstance(function.get("name"), str) else None


def _arguments(function: Row) -> Any:
    arguments = first_filled(function, ("arguments", "parameters", "args", "input")) or {}
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            return within_nesting(json.loads(arguments))
    return arguments


def _listed(value: Any) -> list[Any]:
    """A list, which may be text, an entry to a line, or Hugging Face's object of lists."""
    if isinstance(value := records(parsed(value)), str):
        return [line for line in value.split("\n") if line.strip() not in ("", "null")]
    return as_list(value)
