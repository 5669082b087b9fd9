"""A model's chat template, and what a plain exchange reveals of how it frames an answer."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

from plait.core.conversation import AudioSlot, Role, Slot, Turn, VideoSlot
from plait.core.errors import PlaitError, RowError

_SYSTEM = Turn("system", ("Reply as a zoologist would.",))
_QUESTION = Turn("user", ("Which animal grazes here?",))
_ANSWER = Turn("assistant", ("Surely a goat.",))
_CALL = Turn("assistant", ("Let me look.",))
_RESULT = Turn("tool", ("Hooves and horns",))
_PARTS: dict[type, dict[str, str]] = {
    AudioSlot: {"type": "audio", "audio_url": ""},
    VideoSlot: {"type": "video"},
}
_PRINTED_PART = re.compile(r"""['"]text['"]: ['"](Reply as|Which animal|Surely a|Hooves and)""")


class ChatTemplate:
    """Renders turns as transformers does, giving strings to a template that cannot take lists of parts."""

    def __init__(
        self, source: str, variables: Mapping[str, Any], tokens: Mapping[type, str], strings_only: bool
    ) -> None:
        self._source = source
        self._variables = dict(variables)
        self._tokens, self._unknown_slots = tokens, set[type]()
        try:
            self._string_roles = self._find_string_roles(strings_only)
            if strings_only or self._fault([_QUESTION, _CALL, _RESULT, _ANSWER], self._string_roles):
                self._string_roles += ("tool",)
            self._unknown_slots = {
                type(slot) for slot in (AudioSlot(), VideoSlot()) if not self._writes(slot)
            }
            self._knows_tools = self._has_tool_role()
            self.before_answer, self.after_answer = self._find_frame()
        except RowError as error:
            raise PlaitError(
                f"model.chat_template: on a plain question and answer, {error}. "
                "Set it to Jinja text that writes out every one of `messages`."
            ) from None

    def render(self, turns: Sequence[Turn], as_prompt: bool = False) -> str:
        return self._render(turns if self._knows_tools else _as_users(turns), self._string_roles, as_prompt)

    def _render(self, turns: Sequence[Turn], string_roles: Collection[Role], prompt: bool = False) -> str:
        messages = [self._message(turn, turn.role in string_roles) for turn in turns]
        try:
            # Annotated as a string, but really the chats and their generation blocks.
            result: Any = render_jinja_template(
                [messages], chat_template=self._source, add_generation_prompt=prompt, **self._variables
            )
        except Exception as error:  # A template is a program, and can raise anything.
            line = f" at line {error.lineno}" if hasattr(error, "lineno") else ""
            raise RowError(f"the chat template fails{line}: {str(error).rstrip('.')}") from error
        return result[0][0]

    def _message(self, turn: Turn, as_string: bool) -> dict[str, Any]:
        if as_string:
            text = "".join(
                part if isinstance(part, str) else self._tokens[type(part)] for part in turn.content
            )
            return {"role": turn.role, "content": text}
        return {"role": turn.role, "content": list(map(self._part, turn.content))}

    def _part(self, part: str | Slot) -> dict[str, str]:
        if isinstance(part, str) or type(part) in self._unknown_slots:
            return {"type": "text", "text": part if isinstance(part, str) else self._tokens[type(part)]}
        return _PARTS.get(type(part), {"type": "image"})

    def _writes(self, slot: Slot) -> bool:
        try:
            return self._tokens[type(slot)] in self._render([Turn("user", (slot,))], self._string_roles)
        except RowError:
            return False

    def _find_string_roles(self, strings_only: bool) -> tuple[Role, ...]:
        """Some templates take parts from the user, but only strings from the other roles."""
        candidates: list[tuple[Role, ...]] = [(), ("assistant",), ("user",), ("user", "assistant")]
        for roles in candidates[-1:] if strings_only else candidates:
            if not (fault := self._fault([_QUESTION, _ANSWER], roles)):
                also_system = strings_only or self._fault([_SYSTEM, _QUESTION, _ANSWER], roles)
                return (*roles, "system") if also_system else roles
        raise RowError(fault)

    def _has_tool_role(self) -> bool:
        """Not so if it fails on a result, leaves it out, or writes it as the assistant's own words."""
        asked, roles = [_QUESTION, _CALL], self._string_roles
        if self._fault([*asked, _RESULT, _ANSWER], roles):
            return False
        mistaken = [*asked, replace(_RESULT, role="assistant"), _ANSWER]
        if self._fault(mistaken, roles):
            return True
        return self._render(mistaken, roles) != self._render([*asked, _RESULT, _ANSWER], roles)

    def _fault(self, turns: Sequence[Turn], string_roles: Collection[Role]) -> str | None:
        try:
            text = self._render(turns, string_roles)
        except RowError as error:
            return str(error)
        if _PRINTED_PART.search(text) or any(str(turn.content[0]) not in text for turn in turns):
            return "the chat template leaves out a turn's text"
        return None

    def _find_frame(self) -> tuple[str, str]:
        """The generation prompt as it stands in a finished chat, and all that follows a last answer."""
        before, _, after = self.render([_QUESTION, _ANSWER]).rpartition(str(_ANSWER.content[0]))
        asked = self.render([_QUESTION])
        prompted = self.render([_QUESTION], as_prompt=True)
        start, stop = _shared_length(asked, prompted), _shared_length(before, prompted)
        if start < stop:
            return prompted[start:stop], after
        # The template ignores add_generation_prompt. A space belongs to the word after it.
        return before.rpartition(str(_QUESTION.content[0]))[2].rstrip(" "), after


def _as_users(turns: Sequence[Turn]) -> list[Turn]:
    """Tools' results as the user's words. Neighbours are joined, as templates may insist on alternation."""
    written: list[Turn] = []
    for before, turn in zip([None, *turns], turns, strict=False):
        content = turn.content
        if turn.role == "tool":
            content = ("<tool_response>\n", *content, "\n</tool_response>")
        if before and {before.role, turn.role} in ({"tool"}, {"tool", "user"}):
            content = (*written.pop().content, "\n", *content)
        written.append(Turn("user" if turn.role == "tool" else turn.role, content))
    return written


def _shared_length(left: str, right: str) -> int:
    shorter = min(len(left), len(right))
    return next((index for index in range(shorter) if left[index] != right[index]), shorter)
