"""Shapes files: a sample's token counts on each line, gzipped or not."""

import gzip
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from plait.core.durable import atomic_write
from plait.core.errors import PlaitError
from plait.core.overwriting import check_replaceable
from plait.core.parts import ENCODERS, GENERATORS
from plait.core.shapes import SampleShape
from plait.data.files.raw import open_stream
from plait.data.files.rows import name_keys
from plait.data.overlong import Overlong, fit_shape

_COUNTS, _PHASES = ("text", "supervised"), (*ENCODERS, *GENERATORS)
_CONTINUES = "continues"
_KEYS = (*_COUNTS, *_PHASES, _CONTINUES)
_LONGEST_LINE = 2**20
_MOST_TOKENS = 10**8
_EXAMPLE = '{"text": 87, "supervised": 43, "vision": [[1024, 256]]}'


def read_shapes(file: Path) -> list[SampleShape]:
    try:
        with open_stream(file) as stream:
            content = stream.read()
        text = content.decode(json.detect_encoding(content))
    except (OSError, UnicodeError) as error:
        raise PlaitError(f"data.shapes: cannot read {file} ({error})") from None
    shapes = []
    for number, line in enumerate(text.splitlines(), start=1):
        try:
            shapes += [_shape(json.loads(line))] if line.strip() else []
        except (ValueError, RecursionError) as error:
            raise PlaitError(
                f"data.shapes: {file}, line {number}: {error}. Write lines like {_EXAMPLE}"
            ) from None
    if not shapes:
        raise PlaitError(f"data.shapes: {file} holds no sample. Write lines like {_EXAMPLE}")
    return shapes


def _shape(row: Any) -> SampleShape:
    if not isinstance(row, dict):
        raise ValueError("it is not an object")
    if unknown := [key for key in row if key not in _KEYS]:
        raise ValueError(f"{name_keys(unknown)} is not among {', '.join(_KEYS)}")
    text, supervised = (_count(row.get(key), key, least=0) for key in _COUNTS)
    if supervised > text:
        raise ValueError("supervised is more than text")
    if not isinstance(continues := row.get(_CONTINUES, False), bool):
        raise ValueError(f"{_CONTINUES} is neither true nor false")
    items = {phase: _items(row[phase], phase) for phase in _PHASES if row.get(phase)}
    shape = SampleShape(text, supervised, items, continues)
    if not shape.tokens:
        raise ValueError("it has no tokens")
    return shape


def _items(listed: Any, phase: str) -> list[tuple[int, int]]:
    if not (isinstance(listed, list) and all(isinstance(item, list) and len(item) == 2 for item in listed)):
        raise ValueError(f"{phase} is not a list of pairs")
    return [(_count(tokens, phase, least=1), _count(rows, phase, least=1)) for tokens, rows in listed]


def _count(value: Any, key: str, least: int) -> int:
    if type(value) not in (int, float) or not least <= value <= _MOST_TOKENS or value != int(value):
        raise ValueError(f"{key} needs whole numbers from {least} to {_MOST_TOKENS:,}")
    return int(value)


def accepted_shapes(path: Path, max_length: int, overlong: Overlong = "reject") -> list[SampleShape]:
    """Reads a shapes file, and treats the samples that are too long as training would."""
    shapes = read_shapes(path)
    if accepted := [part for shape in shapes for part in fit_shape(shape, max_length, overlong)]:
        return accepted
    shortest = min(shape.tokens for shape in shapes)
    raise PlaitError(
        f"data.max_length is {max_length}, but the shortest sample in {path} has {shortest} tokens; raise it"
    )


@contextmanager
def writing_shapes(file: Path) -> Iterator[Callable[[SampleShape], None]]:
    """Yields a function that adds a line. The file appears once it is whole, if it has any line."""
    lines = 0

    def write(shape: SampleShape) -> None:
        nonlocal lines
        optional = {**shape.items, _CONTINUES: shape.continues}
        row = {"text": shape.text, "supervised": shape.supervised}
        stream.write(json.dumps(row | {key: value for key, value in optional.items() if value}) + "\n")
        lines += 1

    try:
        check_replaceable(file, "a shapes file", _begins_with_shapes)
        with atomic_write(file, f".{file.name}.partial") as partial:
            with gzip.open(partial, "wt") if file.suffix.lower() == ".gz" else partial.open("w") as stream:
                yield write
            if not lines:
                partial.unlink()
    except OSError as error:
        raise PlaitError(f"cannot write the shapes to {file} ({error}); choose another file") from error


def _begins_with_shapes(file: Path) -> bool:
    """Whether a file is empty, or begins with a line of shapes."""
    try:
        with open_stream(file) as stream:
            if line := stream.readline(_LONGEST_LINE):
                _shape(json.loads(line))
    except (OSError, ValueError, RecursionError):
        return False
    return True
