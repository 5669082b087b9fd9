"""Finds where the rows of a JSON file start and stop, holding only a chunk of it at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any

from plait.core.errors import PlaitError
from plait.data import limits
from plait.data.files.rows import TOO_DEEP
from plait.data.files.text_file import Span, TextFile

_SPACE = re.compile(r"[ \t\r\n]*")
# Values are thrown away, so numbers need no converting; a huge integer would be refused if they did.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str)
# A token that the end of a chunk cuts short fails no further than this from the end.
_LONGEST_TOKEN = 16
_HEAD_CHARACTERS = 1 << 20


def scan_rows(file: TextFile) -> Iterator[Span]:
    """Finds the span of each element of an array, each line, or each of several indented objects."""
    head = file.head(_HEAD_CHARACTERS).lstrip()
    if head.startswith("[") and not _is_first_of_many_lines(head):
        return _whole_array(Cursor(file))
    if _opens_with_indented_object(head):
        return _successive_values(Cursor(file))
    return file.filled_lines()


def opens_with_object(head: str) -> bool:
    """Prose may open with a bracket too."""
    return bool(re.match(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:', head))


def _first_value_length(head: str) -> int:
    try:
        return _DECODER.raw_decode(head)[1]
    except (ValueError, RecursionError):
        return 0


def _is_first_of_many_lines(head: str) -> bool:
    length = _first_value_length(head)
    return length > 0 and "\n" not in head[:length] and bool(re.match(r"[ \t]*[\r\n]\s*[\[{]", head[length:]))


def _opens_with_indented_object(head: str) -> bool:
    return bool(re.match(r'\{[ \t\r]*\n\s*"', head)) or "\n" in head[: _first_value_length(head)]


class Cursor:
    """A position in a file of JSON values. A syntax error is fatal here: no later row can be found."""

    def __init__(self, file: TextFile) -> None:
        self._file = file
        self._chunks = file.chunks()
        self._window = ""
        self._window_start = 0
        self._at = 0

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end of the file."""
        while True:
            if space := _SPACE.match(self._window, self._at):
                self._at = space.end()
            if self._at < len(self._window) or not self._read_more():
                return self._window[self._at : self._at + 1]

    def take(self, char: str) -> bool:
        found = self.peek() == char
        self._at += found
        return found

    def take_value(self) -> tuple[Span, Any]:
        """The value has its numbers as text, and only its ASCII is to be trusted."""
        self.peek()
        while True:
            try:
                value, stop = _DECODER.raw_decode(self._window, self._at)
            except json.JSONDecodeError as error:
                maybe_cut = error.msg.startswith("Unterminated") or self._is_near_end(error.pos)
                if maybe_cut and self._read_more():
                    continue
                self._at = error.pos
                raise self.error(syntax_problem(error)) from None
            except RecursionError:
                raise self.error(TOO_DEEP) from None
            # A number that is cut short still parses.
            if not (self._is_near_end(stop) and self._read_more()):
                start, self._at = self._at, stop
                return (self._window_start + start, self._window_start + stop), value

    def take_elements(self) -> Iterator[tuple[Span, Any]]:
        self.take("[")
        while not self.take("]"):
            yield self.take_value()
            if not self.take(",") and self.peek() != "]":
                raise self.error("expecting ',' or ']'")

    def take_keys(self) -> Iterator[str]:
        """An object's keys. The caller takes each one's value."""
        self.take("{")
        while not self.take("}"):
            key = self.take_value()[1]
            if not (isinstance(key, str) and self.take(":")):
                raise self.error("expecting a key and ':'")
            yield key
            if not self.take(",") and self.peek() != "}":
                raise self.error("expecting ',' or '}'")

    def error(self, problem: str) -> PlaitError:
        line, column = self._file.line_and_column(self._window_start + self._at)
        if not self.peek():
            problem = "the file ends too early"
        return PlaitError(
            f"{self._file.path} is not valid JSON at line {line}, column {column}: {problem}. "
            "Fix the file there, or write it again."
        )

    def _is_near_end(self, position: int) -> bool:
        return len(self._window) - position <= _LONGEST_TOKEN

    def _read_more(self) -> bool:
        kept = self._window[self._at :]
        if (room := limits.ROW_BYTES - len(kept)) < -_LONGEST_TOKEN:
            line, column = self._file.line_and_column(self._window_start + self._at)
            raise PlaitError(
                f"{self._file.path} has a value at line {line}, column {column} that is larger than the "
                f"limit of {limits.in_words(limits.ROW_BYTES)} for a row. Put large media in files."
            )
        more = bytearray()
        # Doubling keeps the scan linear when one value spans many chunks.
        while len(more) <= min(len(kept), max(room, 0)) and (chunk := next(self._chunks, None)) is not None:
            more += chunk
        if more:
            self._window_start += self._at
            self._window, self._at = kept + more.decode("latin-1"), 0
        return bool(more)


def _whole_array(cursor: Cursor) -> Iterator[Span]:
    for span, _ in cursor.take_elements():
        yield span
    if cursor.peek():
        raise cursor.error("there is more text after the array")


def _successive_values(cursor: Cursor) -> Iterator[Span]:
    while cursor.peek():
        yield cursor.take_value()[0]
        cursor.take(",")


def syntax_problem(error: json.JSONDecodeError) -> str:
    """The parser's error as a clause, without the position."""
    problem = error.msg.removesuffix(" at").removesuffix(" starting")
    return problem[0].lower() + problem[1:]
