"""A model's chat template, and what probe conversations reveal of the form in which it takes turns."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import count, product
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

from plait.core.errors import PlaitError, RowError
from plait.core.sample.conversation import AudioSlot, Functions, Role, Slot, Turn, VideoSlot

END_OF_REASONING = "</think>"

_PARAMETERS = {"type": "object", "properties": {"field": {"type": "string", "description": "Its name."}}}
_TOOL = {"name": "inspect_pasture", "description": "Looks around.", "parameters": _PARAMETERS}
_CALLED = {"name": "inspect_pasture", "arguments": {"field": "Upper meadow"}}

SYSTEM = Turn("system", ("Reply as a zoologist would.",))
QUESTION = Turn("user", ("Which animal grazes here?",))
ANSWER = Turn("assistant", ("Surely a goat.",))
REASONED = replace(ANSWER, reasoning="It has a beard.")
TOOLS = replace(SYSTEM, tools=Functions(({"type": "function", "function": _TOOL},), json.dumps([_TOOL])))
CALL = Turn(
    "assistant", (), calls=Functions(({"type": "function", "function": _CALLED},), json.dumps(_CALLED))
)
RESULT = Turn("tool", ("Hooves and horns",))

_PARTS: dict[type, dict[str, str]] = {
    AudioSlot: {"type": "audio", "audio_url": ""},
    VideoSlot: {"type": "video"},
}
_PRINTED_PART = re.compile(r"""['"]text['"]: ['"](Reply as|Which animal|Surely a|Hooves and)""")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


class ChatTemplate:
    """Renders turns as transformers does. What the template has no place for is given to it as text."""

    def __init__(
        self, source: str, variables: Mapping[str, Any], tokens: Mapping[type, str], strings_only: bool
    ) -> None:
        self.source = source
        self._variables = dict(variables)
        self._tokens, self._unknown_slots = tokens, set[type]()
        self._needs_call_ids = self._needs_string_arguments = False
        try:
            self._string_roles = self._find_string_roles(strings_only)
        except RowError as error:
            raise unusable(error) from None
        self._unknown_slots = {type(slot) for slot in (AudioSlot(), VideoSlot()) if not self._writes(slot)}
        self._knows_tools = any(
            "inspect_pasture" in self.attempt([system, QUESTION], as_prompt=True)
            for system in (TOOLS, replace(TOOLS, content=()))
        )
        self._knows_calls = self._find_form_of_calls()
        asked = [QUESTION, CALL if self._knows_calls else CALL.with_functions_as_text()]
        if strings_only or self._fault([*asked, RESULT, ANSWER], self._string_roles):
            self._string_roles += ("tool",)
        self._knows_results = self._has_tool_role(asked)
        as_field, inline = (
            self.attempt([QUESTION, turn]) for turn in (REASONED, _with_inline_reasoning(REASONED))
        )
        self._knows_reasoning = REASONED.reasoning in as_field
        self._knows_think_tags = not self._knows_reasoning or (
            REASONED.reasoning in inline
            and inline.count(END_OF_REASONING) == as_field.count(END_OF_REASONING)
        )

    def adapted(self, turn: Turn) -> Turn:
        """Move a turn's tools, calls and reasoning to where this template takes them."""
        if functions := turn.calls or turn.tools:
            if not (self._knows_calls if turn.calls else self._knows_tools):
                turn = turn.with_functions_as_text()
            elif not functions.entries:
                raise RowError(
                    "a tool call is not JSON with a 'name' and 'arguments', which the chat template needs"
                    if turn.calls
                    else "'tools' is not a JSON list of named functions, which the chat template needs"
                )
        if turn.reasoning:
            return turn if self._knows_reasoning else _with_inline_reasoning(turn)
        if turn.role == "assistant" and not self._knows_think_tags:
            return _with_reasoning_field(turn)
        return turn

    def render(self, turns: Sequence[Turn], as_prompt: bool = False) -> str:
        """Render turns that have been `adapted`."""
        return self._render(turns if self._knows_results else _as_users(turns), self._string_roles, as_prompt)

    def _render(self, turns: Sequence[Turn], string_roles: Collection[Role], prompt: bool = False) -> str:
        tools, variables = (turns[0].tools, turns[0].template_variables or {}) if turns else (None, {})
        if tools and not turns[0].content:
            turns = turns[1:]
        messages = [self._message(turn, turn.role in string_roles) for turn in turns]
        if self._needs_call_ids:
            _number_calls(messages)
        try:
            # Annotated as a string, but really the chats and their generation blocks.
            result: Any = render_jinja_template(
                [messages],
                tools=list(map(dict, tools.entries)) if tools else None,
                chat_template=self.source,
                add_generation_prompt=prompt,
                **self._variables,
                **variables,
            )
        except Exception as error:  # A template is a program, and can raise anything.
            line = f" at line {error.lineno}" if hasattr(error, "lineno") else ""
            raise RowError(f"the chat template fails{line}: {str(error).rstrip('.')}") from error
        return result[0][0]

    def attempt(self, turns: Sequence[Turn], as_prompt: bool = False) -> str:
        """Render the turns, or return an empty string if the template refuses them."""
        try:
            return self._render(turns, self._string_roles, as_prompt)
        except RowError:
            return ""

    def _message(self, turn: Turn, as_string: bool) -> dict[str, Any]:
        message: dict[str, Any] = {"role": turn.role}
        if as_string:
            message["content"] = "".join(
                part if isinstance(part, str) else self._tokens[type(part)] for part in turn.content
            )
        else:
            message["content"] = list(map(self._part, turn.content))
        if turn.reasoning:
            message |= dict.fromkeys(_REASONING_KEYS, turn.reasoning)
        if turn.calls:
            message["tool_calls"] = list(map(self._call, turn.calls.entries))
        if turn.call_id:
            message["tool_call_id"] = turn.call_id
        if turn.name:
            message["name"] = turn.name
        return message

    def _call(self, call: Mapping[str, Any]) -> dict[str, Any]:
        function = dict(call["function"])
        if self._needs_string_arguments:
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
        return {**call, "function": function}

    def _part(self, part: str | Slot) -> dict[str, str]:
        if isinstance(part, str) or type(part) in self._unknown_slots:
            return {"type": "text", "text": part if isinstance(part, str) else self._tokens[type(part)]}
        return _PARTS.get(type(part), {"type": "image"})

    def _writes(self, slot: Slot) -> bool:
        return self._tokens[type(slot)] in self.attempt([Turn("user", (slot,))])

    def _find_string_roles(self, strings_only: bool) -> tuple[Role, ...]:
        """Some templates take parts from the user, but only strings from the other roles."""
        candidates: list[tuple[Role, ...]] = [(), ("assistant",), ("user",), ("user", "assistant")]
        for roles in candidates[-1:] if strings_only else candidates:
            if not (fault := self._fault([QUESTION, ANSWER], roles)):
                also_system = strings_only or self._fault([SYSTEM, QUESTION, ANSWER], roles)
                return (*roles, "system") if also_system else roles
        raise RowError(str(fault))

    def _find_form_of_calls(self) -> bool:
        """Whether the template writes calls, with arguments as an object or a string, and ids if it must."""
        offer = [replace(TOOLS, content=())] * self._knows_tools
        for string_arguments, call_ids in product((False, True), repeat=2):
            self._needs_string_arguments, self._needs_call_ids = string_arguments, call_ids
            if "Upper meadow" in self.attempt([*offer, QUESTION, CALL]):
                return True
        self._needs_string_arguments = self._needs_call_ids = False
        return False

    def _has_tool_role(self, asked: Sequence[Turn]) -> bool:
        """Whether the template writes a tool's result, and not as the assistant's own words."""
        if self._fault(turns := [*asked, RESULT, ANSWER], self._string_roles):
            return False
        return self.attempt([*asked, replace(RESULT, role="assistant"), ANSWER]) != self.attempt(turns)

    def _fault(self, turns: Sequence[Turn], string_roles: Collection[Role]) -> str | None:
        try:
            text = self._render(turns, string_roles)
        except RowError as error:
            return str(error)
        if _PRINTED_PART.search(text) or any(
            str(part) not in text for turn in turns for part in turn.content
        ):
            return "the chat template leaves out a turn's text"
        return None


def one_template(saved: str | Mapping[str, str] | None) -> str | None:
    """Merge a model's named templates into one that, like transformers, uses `tool_use` given tools."""
    if not isinstance(saved, Mapping):
        return saved
    if not saved.keys() >= {"default", "tool_use"}:
        return saved.get("default")
    # Jinja drops the line break that ends a template, and the one after a tag.
    with_tools, without = (saved[name].removesuffix("\n") for name in ("tool_use", "default"))
    return f"{{% if tools %}}\n{with_tools}{{%+ else %}}\n{without}{{%+ endif %}}"


def unusable(error: RowError) -> PlaitError:
    return PlaitError(
        f"model.chat_template: on a plain question and answer, {error}. "
        "Set it to Jinja text that writes out every one of `messages`."
    )


def has_reasoning(turn: Turn) -> bool:
    return bool(turn.reasoning) or any(
        isinstance(part, str) and END_OF_REASONING in part for part in turn.content
    )


def _with_inline_reasoning(turn: Turn) -> Turn:
    thought, content = f"<think>\n{turn.reasoning.strip()}\n</think>\n\n", turn.content
    if content and isinstance(content[0], str):
        thought, content = thought + content[0], content[1:]
    return replace(turn, content=(thought, *content), reasoning="")


def _with_reasoning_field(turn: Turn) -> Turn:
    first = turn.content[0] if turn.content else ""
    if not (isinstance(first, str) and END_OF_REASONING in first):
        return turn
    thought, _, answer = first.partition(END_OF_REASONING)
    content = tuple(filter(None, (answer.lstrip(), *turn.content[1:])))
    return replace(turn, content=content, reasoning=thought.strip().removeprefix("<think>").strip())


def _number_calls(messages: Sequence[dict[str, Any]]) -> None:
    """Give calls and results without an id one of nine characters, as Mistral's templates demand."""
    numbers, unanswered = count(1), list[str]()
    for message in messages:
        if calls := message.get("tool_calls"):
            unanswered = [call.setdefault("id", f"call{next(numbers):05}") for call in calls]
        elif message["role"] == "tool" and unanswered:
            message.setdefault("tool_call_id", unanswered.pop(0))


def _as_users(turns: Sequence[Turn]) -> list[Turn]:
    """Rewrite tool results as user turns. Neighbours are joined, as templates may demand alternation."""
    written: list[Turn] = []
    for before, turn in zip([None, *turns], turns, strict=False):
        joins = before and {before.role, turn.role} in ({"tool"}, {"tool", "user"})
        if turn.role == "tool":
            turn = Turn("user", ("<tool_response>\n", *turn.content, "\n</tool_response>"))
        written.append(Turn("user", (*written.pop().content, "\n", *turn.content)) if joins else turn)
    return written
