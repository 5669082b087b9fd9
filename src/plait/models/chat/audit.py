"""Finds what a chat template loses, by rendering the turns again with numbered markers around each text."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, Literal

from plait.core.errors import RowError
from plait.core.sample.conversation import Functions, Role, Slot, Turn
from plait.models.chat.template import END_OF_REASONING, ChatTemplate, has_reasoning

Kind = Literal["text", "reasoning", "tool", "parameter", "call"]

REWRITTEN_ANSWER = "the chat template drops, repeats or rewrites an answer"
# In plain letters, so that it survives however a template quotes it.
_MARKER = re.compile(r"zq7xv(\d+)vx7qz")
_THINK_TAG = re.compile("(</?think>)")
# Some templates take a switch for thinking out of the text.
_NOT_COMPARED = re.compile(r"/(?:no_?)?think|[\W_]")
_ROLES = {
    "system": "a system turn",
    "user": "a question",
    "assistant": "an answer",
    "tool": "a tool's result",
}
_OTHER_KINDS = {
    "reasoning": "an answer's reasoning",
    "tool": "a tool",
    "parameter": "a tool's parameters",
    "call": "a tool call",
}


def require_nothing_lost(
    template: ChatTemplate, turns: Sequence[Turn], text: str, supervised: Collection[int], as_prompt: bool
) -> None:
    """Refuse a rendered `text` that drops anything but the reasoning of answers not in `supervised`."""
    if not _is_plainly_whole(template, turns, text, as_prompt):
        _audit(template, turns, supervised, as_prompt)


def _is_plainly_whole(template: ChatTemplate, turns: Sequence[Turn], text: str, as_prompt: bool) -> bool:
    """Spare most rows a second rendering: their texts appear in order, and their outline passes."""
    outline, done = [], 0
    for turn in turns:
        if turn.calls or turn.tools or turn.template_variables or has_reasoning(turn):
            return False
        parts: list[str | Slot] = []
        for part in turn.content:
            if isinstance(part, str) and (words := part.strip()):
                if (found := text.find(words, done)) < 0:
                    return False
                done, part = found + len(words), "Words."
            parts.append(part)
        outline.append((turn.role, tuple(parts)))
    return _keeps_outline(template, tuple(outline), as_prompt)


@lru_cache(1024)
def _keeps_outline(
    template: ChatTemplate, outline: tuple[tuple[Role, tuple[str | Slot, ...]], ...], as_prompt: bool
) -> bool:
    try:
        _audit(template, [Turn(*each) for each in outline], (), as_prompt)
    except RowError:
        return False
    return True


def _audit(
    template: ChatTemplate, turns: Sequence[Turn], supervised: Collection[int], as_prompt: bool
) -> None:
    markers = _Markers()
    marked = [markers.put_in(turn, at) for at, turn in enumerate(turns)]
    text, found = template.render(marked, as_prompt), defaultdict(list)
    for marker in _MARKER.finditer(text):
        found[int(marker[1])].append(marker)
    for number, (at, kind, words) in enumerate(markers.owners):
        if kind == "reasoning" and at not in supervised:
            continue
        ends = found[number]
        if kind == "text" and turns[at].role == "assistant" and len(ends) != 2:
            raise RowError(REWRITTEN_ANSWER)
        if len(ends) < 2 or not _holds(text[ends[0].end() : ends[1].start()], words):
            raise RowError(f"the chat template drops {_describe(turns, at, kind)}")


def _holds(written: str, words: str) -> bool:
    """Whether the letters and digits of `words` appear in order. A template may respace or escape them."""
    if words in written:
        return True
    compared, letters = _NOT_COMPARED.sub("", words), iter(written)
    if "\\u" in written:  # JSON may write letters beyond ASCII as numbers.
        compared = compared.encode("ascii", "ignore").decode()
    return all(letter in letters for letter in compared)


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """Apply `change` to each key and string of a JSON value."""
    if isinstance(value, Mapping):
        return {map_strings(key, change): map_strings(inner, change) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map_strings(inner, change) for inner in value)
    return change(value) if isinstance(value, str) else value


def _describe(turns: Sequence[Turn], at: int, kind: Kind) -> str:
    if kind != "text":
        return _OTHER_KINDS[kind]
    if turns[at].role == "system" and at:
        return "a system turn that is not the first turn; move its text into the first turn or a question"
    return f"text of {_ROLES[turns[at].role]}"


class _Markers:
    def __init__(self) -> None:
        self.owners: list[tuple[int, Kind, str]] = []
        """Each marker's turn, kind of text, and the text that it surrounds."""

    def put_in(self, turn: Turn, at: int) -> Turn:
        content = list(turn.content)
        thinking = False
        # Backwards, since reasoning is whatever comes before the last </think>.
        for index in reversed(range(len(content))):
            content[index], thinking = self._in_part(content[index], turn, at, thinking)
        return replace(
            turn,
            content=tuple(content),
            reasoning=self._around(turn.reasoning, at, "reasoning"),
            calls=turn.calls and self._in_functions(turn.calls, at, "call", "arguments"),
            tools=turn.tools and self._in_functions(turn.tools, at, "tool", "description"),
        )

    def _in_part(self, part: str | Slot, turn: Turn, at: int, thinking: bool) -> tuple[str | Slot, bool]:
        if not isinstance(part, str):
            return part, thinking
        pieces = _THINK_TAG.split(part) if turn.role == "assistant" else [part]
        for index in reversed(range(len(pieces))):
            if index % 2:
                thinking |= pieces[index] == END_OF_REASONING
            else:
                pieces[index] = self._around(pieces[index], at, "reasoning" if thinking else "text")
        return "".join(pieces), thinking

    def _in_functions(self, functions: Functions, at: int, kind: Kind, detail: str) -> Functions:
        entries = []
        for entry in functions.entries:
            function = dict(entry["function"])
            for key in function.keys() & {"name", detail}:
                function[key] = map_strings(function[key], lambda text: self._around(text, at, kind))
            if isinstance(schema := function.get("parameters"), Mapping):
                function["parameters"] = self._in_schema(schema, at)
            entries.append({**entry, "function": function})
        return replace(functions, entries=tuple(entries))

    def _in_schema(self, schema: Mapping[str, Any], at: int) -> Mapping[str, Any]:
        """Only its parameters' names are marked, since templates have their own ways to write a type."""
        if not isinstance(properties := schema.get("properties"), Mapping):
            return schema
        names = {name: self._around(str(name), at, "parameter") for name in properties}
        marked = {**schema, "properties": {names[name]: each for name, each in properties.items()}}
        if isinstance(required := schema.get("required"), list):
            marked["required"] = [names.get(str(name), name) for name in required]
        return marked

    def _around(self, text: str, at: int, kind: Kind) -> str:
        """Templates look at a text's outer tags, such as <tool_response>, so the markers go inside them."""
        if not (text := text.strip()):
            return text
        start = text.find(">") + 1 if text[0] == "<" else 0
        stop = text.rfind("<") if text[-1] == ">" else len(text)
        if start >= stop:
            start, stop = 0, len(text)
        marker = f"zq7xv{len(self.owners)}vx7qz"
        self.owners.append((at, kind, text[start:stop]))
        return text[:start] + marker + text[start:stop] + marker + text[stop:]
