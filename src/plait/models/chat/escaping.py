"""Escapes a special token in a row's text, by inserting a separator character that the row does not use."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from plait.core.errors import RowError
from plait.core.sample.conversation import Functions, Slot
from plait.models.chat.audit import map_strings

# Rare but printable, since Python escapes any other character where a template prints a list or an object.
_SEPARATORS = range(0x20000, 0x2A6D7)


class TokenEscaper:
    """Finds a set of tokens in text, and escapes them."""

    def __init__(self, tokens: Iterable[str]) -> None:
        self.pattern = any_of(tokens)

    def places(self, text: str) -> Iterator[int]:
        """Yield the position at which each token begins."""
        done = 0
        # One character at a time, since tokens may overlap.
        while found := self.pattern.search(text, done):
            yield found.start()
            done = found.start() + 1

    def escaped(self, value: Any, separator: str) -> Any:
        """Return any field of a turn, with the separator after the first character of each token."""

        def in_text(text: str) -> str:
            cuts = [0, *(place + 1 for place in self.places(text)), len(text)]
            return separator.join(text[start:stop] for start, stop in pairwise(cuts))

        if isinstance(value, Functions):
            return replace(value, entries=map_strings(value.entries, in_text), text=in_text(value.text))
        return map_strings(self._joined(value) if isinstance(value, tuple) else value, in_text)

    def _joined(self, content: tuple[str | Slot, ...]) -> tuple[str | Slot, ...]:
        """Join neighbouring texts if together they form a token that neither holds alone."""
        joined: list[str | Slot] = []
        for part in content:
            if joined and isinstance(part, str) and isinstance(joined[-1], str):
                joined[-1] += part
            else:
                joined.append(part)
        texts = [part for part in content if isinstance(part, str)]
        together = max(self._count(["".join(each)]) for each in (texts, map(str.strip, texts)))
        return tuple(joined) if together > self._count(texts) else content

    def _count(self, texts: Sequence[str]) -> int:
        return sum(len(self.pattern.findall(text)) for text in texts)


def unused_separator(text: str) -> str:
    if chr(_SEPARATORS[0]) not in text:
        return chr(_SEPARATORS[0])
    if unused := set(_SEPARATORS).difference(map(ord, text)):
        return chr(min(unused))
    raise RowError("the text holds every character of CJK Extension B, of which plait needs one to be unused")


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of `tokens` at a place, as the tokenizer does."""
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")
