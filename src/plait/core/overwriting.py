"""A command overwrites a file only with one of the same kind, so a mistyped path loses nothing."""

from collections.abc import Callable
from contextlib import suppress
from os.path import lexists
from pathlib import Path

from plait.core.errors import PlaitError


def check_replaceable(file: Path, kind: str, is_of_kind: Callable[[Path], object]) -> None:
    """`is_of_kind` may also say no by raising what a reader raises for another kind of file."""
    if not lexists(file):
        return
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError, PlaitError):
        if file.is_file() and is_of_kind(file):
            return
    raise PlaitError(f"{file} exists, and is not {kind}; move it away, or write somewhere else")
