"""Rows as a file stores them, before a data set format gives them meaning."""

import ast
import json
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, Protocol, TypeVar

from plait.core.errors import RowError
from plait.core.redaction import redact
from plait.data import limits

T = TypeVar("T")
Row = Mapping[str, Any]

OWN_TEXT = "__text__"
"""The key of a text file beside an image or a clip. It outranks any caption in a JSON file there."""
TOO_DEEP = f"the row is nested too deeply: the limit is {limits.NESTING} levels"

_KINDS = {dict: "an object", list: "a list", str: "a string", bool: "a boolean", type(None): "null"}
_LONGEST_URL = 8192
_MOST_KEYS_NAMED = 12
_BETWEEN_WORDS = re.compile(r"[\s-]+")
_UNSEPARATED = re.compile(r"\w'\s+'\w")


class Rows(Protocol):
    """One file's rows. It is picklable, and holds no open file."""

    @property
    def blocks(self) -> Sequence[range]:
        """Runs of rows that are decoded together. Empty where each row is read alone."""

    def __len__(self) -> int: ...

    def row(self, index: int) -> Row:
        """Raises `RowError` if the row cannot be parsed."""


@lru_cache(4096)
def plain_key(key: object) -> str:
    """A key in lower case and with underscores, so that a column named "System Prompt" is not overlooked."""
    return _BETWEEN_WORDS.sub("_", str(key).strip().lower())


def with_plain_keys(row: Row) -> Row:
    """Of two keys that differ only in spelling, the plain or else the first one gets the plain name."""
    plain: dict[str, Any] = {}
    for key, value in row.items():
        name = plain_key(key)
        plain[str(key) if name in row or name in plain else name] = value
    return plain


def is_filled(value: object) -> bool:
    """Exporters write null or an empty value for a column that a row does not use."""
    return bool(value) if isinstance(value, str | list | dict) else value is not None


def first_filled(row: Row, keys: Iterable[str]) -> Any:
    return next((row[key] for key in keys if is_filled(row.get(key))), None)


def first_key(row: Row, keys: Iterable[str]) -> str | None:
    return next((key for key in keys if key in row), None)


def as_list(value: object) -> list[Any]:
    if not is_filled(value := unpacked(value)):
        return []
    return value if isinstance(value, list) else [value]


def unpacked(value: object) -> object:
    """The list that a table's cell holds as text, in JSON or as pandas writes it. Anything else as it is."""
    if isinstance(value, str) and value.lstrip().startswith("[") and value.rstrip().endswith("]"):
        with suppress(ValueError, RecursionError):
            return within_nesting(json.loads(value))
        # Python would warn of each backslash in a Windows path.
        quiet = warnings.catch_warnings(action="ignore")
        with quiet, suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            # numpy prints ['a' 'b'], which Python would read as one string.
            if not _UNSEPARATED.search(value) and isinstance(listed := ast.literal_eval(value), list):
                return within_nesting(listed)
    return value


def parsed(value: object) -> Any:
    """The list or the object that a table's cell holds as text. Anything else is returned as it is."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        listed = unpacked(f"[{value}]")
        return listed[0] if isinstance(listed, list) and len(listed) == 1 else value
    return unpacked(value)


def within_nesting(value: T) -> T:
    level: list[Any] = [value]
    for _ in range(limits.NESTING):
        level = [
            inner
            for outer in level
            if isinstance(outer, dict | list)
            for inner in (outer.values() if isinstance(outer, dict) else outer)
        ]
        if not level:
            return value
    raise RowError(TOO_DEEP)


def records(value: object) -> object:
    """A list of objects. Hugging Face stores some as an object of lists."""
    if isinstance(value, dict) and value and all(isinstance(column, list) for column in value.values()):
        with suppress(ValueError):
            return [dict(zip(value, cells, strict=True)) for cells in zip(*value.values(), strict=True)]
    return unpacked(value)


def kind_of(value: object) -> str:
    if type(value) in (int, float):
        return "a number"
    return _KINDS.get(type(value), f"a Python {type(value).__name__}")


def brief(text: str, limit: int = 60) -> str:
    """Text from a row, quoted so that it is short and safe to print."""
    text = redact(text[: limit + _LONGEST_URL])  # Before the cut, after which a password is not known as one.
    return repr(text if len(text) <= limit else f"{text[:limit]}...")


def name_keys(keys: Iterable[str]) -> str:
    named = [brief(key) for key in dict.fromkeys(keys)]
    return ", ".join(named[:_MOST_KEYS_NAMED]) + (", ..." if named[_MOST_KEYS_NAMED:] else "") or "(none)"
