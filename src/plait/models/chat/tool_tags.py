"""Finds the tags that a template writes around tool calls and results, and escapes them in a row's text.

Some data sets type their calls and results, and many prompts name the tags, which a server reads as tokens.
So the tags stay text only where they could forge a call or a result.
"""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace

from plait.core.errors import RowError
from plait.core.sample.conversation import Turn
from plait.models.chat.escaping import TokenEscaper, any_of
from plait.models.chat.template import ANSWER, CALL, QUESTION, RESULT, ChatTemplate

_OTHER_FIELDS = ("calls", "tools", "reasoning", "call_id", "name")


class ToolTags:
    def __init__(self, template: ChatTemplate, content_tokens: Collection[str]) -> None:
        def written(*turns: Turn) -> set[str]:
            with suppress(RowError):
                text = template.render(list(map(template.adapted, turns)))
                return {token for token in content_tokens if token[0] in "<[" and token in text}
            return set()

        plain = written(QUESTION, ANSWER)
        of_calls = written(QUESTION, CALL) - plain
        of_results = written(QUESTION, CALL, RESULT, ANSWER) - plain - of_calls
        self.tokens = of_calls | of_results
        self._all, self._of_results = TokenEscaper(self.tokens), TokenEscaper(of_results)
        self.pattern = self._all.pattern
        self._typed_call = any_of([*of_calls, "<tool_call>"])

    def escaped(self, turns: Sequence[Turn], separator: str) -> list[Turn]:
        """Escape the tags. Call this before `adapted`, which may move other fields into the text."""
        escaped, has_called = [], False
        for turn in turns:
            fields = {name: self._all.escaped(getattr(turn, name), separator) for name in _OTHER_FIELDS}
            if turn.role == "assistant":
                has_called = any(self._typed_call.search(str(part)) for part in turn.content)
            elif turn.role == "tool":
                fields["content"] = self._all.escaped(turn.content, separator)
            elif turn.role == "user" and not has_called:
                fields["content"] = self._of_results.escaped(turn.content, separator)
            escaped.append(replace(turn, **fields))
        return escaped
