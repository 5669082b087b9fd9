"""Finds the answers in a rendered chat, each from its generation prompt through its end token.

A served model writes an answer after the rendering of the turns before it. So an answer is supervised in
a longer chat only if that chat begins with the same text. Otherwise it is postponed to a sample that ends
with it. That happens where a template strips earlier reasoning, or moves the system prompt to the last
question.
"""

import re
from bisect import bisect_left
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace

from plait.core.errors import RowError
from plait.core.sample.conversation import Turn
from plait.models.chat.template import (
    ANSWER,
    CALL,
    QUESTION,
    REASONED,
    RESULT,
    SYSTEM,
    TOOLS,
    ChatTemplate,
    has_reasoning,
    unusable,
)

Span = tuple[int, int]

_PROBES = (
    (QUESTION, ANSWER, QUESTION, REASONED),
    (SYSTEM, QUESTION, ANSWER, QUESTION, ANSWER),
    (replace(TOOLS, content=()), QUESTION, CALL, RESULT, ANSWER, QUESTION, CALL),
)
_ANSWER_TEXT = str(ANSWER.content[0])


class AnswerFinder:
    def __init__(self, template: ChatTemplate, added_token: re.Pattern[str]) -> None:
        """`added_token` matches any of the tokenizer's added tokens, of which one may end an answer."""
        self._template = template
        try:
            before, _, after = template.render([QUESTION, ANSWER]).rpartition(_ANSWER_TEXT)
            asked, prompted = (template.render([QUESTION], as_prompt) for as_prompt in (False, True))
        except RowError as error:
            raise unusable(error) from None
        self._prompts = prompted != asked
        start, stop = (shared_length(each, prompted) for each in (asked, before))
        # Some templates ignore add_generation_prompt. A space belongs to the word after it.
        self.header = prompted[start:stop] or before.rpartition(str(QUESTION.content[0]))[2].rstrip(" ")
        self._from_header = len(before) - before.rfind(self.header)
        found = added_token.search(after)
        self.end_token = found[0] if found else None
        self._trailer = after[found.end() :] if found else after
        self.end_of_calls = self._end_of_calls(added_token) if found else None
        """The token that ends an answer of tool calls, which in some templates is another."""
        self._only_appends = all(map(self._headers_suffice, _PROBES))

    def find(self, turns: Sequence[Turn], text: str, wanted: Collection[int]) -> dict[int, Span]:
        """Locate the `wanted` answers that appear in the turns' `text` as they would be generated."""
        # Rendering every answer's prompt takes quadratic time, which most templates do not need.
        is_like_probes = not (turns[0].template_variables or any(map(has_reasoning, turns[:-1])))
        if self._only_appends and is_like_probes and (spans := self._by_headers(turns, text)):
            return {at: spans[at] for at in wanted}
        return {at: span for at in wanted if (span := self._by_prompt(turns, text, at))}

    def _end_of_calls(self, added_token: re.Pattern[str]) -> str | None:
        with suppress(RowError):
            text = self._template.render([replace(TOOLS, content=()), QUESTION, CALL])
            tokens = added_token.finditer(text := text.removesuffix(self._trailer))
            return next((each[0] for each in tokens if each.end() == len(text)), None)
        return None

    def _by_headers(self, turns: Sequence[Turn], text: str) -> dict[int, Span] | None:
        """Locate all answers, if the text has exactly one header and an end token for each."""
        answers = [at for at, turn in enumerate(turns) if turn.role == "assistant"]
        if not (self.header and self.end_token) or text.count(self.header) != len(answers):
            return None
        spans, stop = {}, 0
        for at in answers:
            header = text.find(self.header, stop)
            start = header + len(self.header)
            if header < 0 or not (stop := self._end_after(text, start)):
                return None
            spans[at] = start, stop
        return spans

    def _by_prompt(self, turns: Sequence[Turn], text: str, at: int) -> Span | None:
        own = text if at == len(turns) - 1 else self._template.render(turns[: at + 1])
        start = len(self._prompt(turns[:at], own))
        stop = max(start, len(own.removesuffix(self._trailer)))
        if text.startswith(own[:stop]):
            return start, stop
        # Qwen3's template opens only the last answer with an empty <think> block, which holds nothing.
        if has_reasoning(turns[at]) or not text.startswith(own[:start]):
            return None
        end = self._end_after(text, start)
        return (start, end) if end and own.endswith(text[start:end], start, stop) else None

    def _prompt(self, before: Sequence[Turn], answered: str) -> str:
        """The generation prompt after these turns, as far as the text with their answer has it."""
        for asked in (before, _with_thinking(before)) if self._prompts else ():
            with suppress(RowError):
                if answered.startswith(prompt := self._template.render(asked, as_prompt=True)):
                    return prompt
        lead = self._template.render([*before, ANSWER]).rpartition(_ANSWER_TEXT)[0]
        # What follows the header, such as an empty <think> block, is the model's to write.
        header = lead.rfind(self.header, max(0, len(lead) - self._from_header))
        if answered.startswith(
            prompt := lead.rstrip(" ") if header < 0 else lead[: header + len(self.header)]
        ):
            return prompt
        raise RowError("the chat template does not write an answer after its generation prompt")

    def _end_after(self, text: str, start: int) -> int:
        """Where the next end token stops, or 0 if there is none."""
        if not self.end_token or (found := text.find(self.end_token, start)) < 0:
            return 0
        return found + len(self.end_token)

    def _headers_suffice(self, probe: Sequence[Turn]) -> bool:
        turns = list(map(self._template.adapted, probe))
        try:
            text = self._template.render(turns)
        except RowError:
            return True  # Such rows are rejected.
        with suppress(RowError):
            if spans := self._by_headers(turns, text):
                return all(self._by_prompt(turns, text, at) == span for at, span in spans.items())
        return False


def _with_thinking(turns: Sequence[Turn]) -> list[Turn]:
    """Where thinking is off by default, an answer with reasoning is served with it switched on."""
    first = [
        replace(turn, template_variables={"enable_thinking": True, **(turn.template_variables or {})})
        for turn in turns[:1]
    ]
    return [*first, *turns[1:]]


def shared_length(left: str, right: str) -> int:
    """The length of the longest common prefix."""
    shorter = min(len(left), len(right))
    return bisect_left(range(shorter), True, key=lambda index: not right.startswith(left[: index + 1]))
