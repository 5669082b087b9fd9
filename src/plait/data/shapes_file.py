"""Shapes files: a sample's token counts on each line, gzipped or not."""

import gzip
import json
import zlib
from pathlib import Path
from typing import Any

from plait.core.errors import PlaitError
from plait.core.parts import ENCODERS, GENERATORS
from plait.core.shapes import SampleShape
from plait.data.rows import name_keys

_COUNTS, _PHASES = ("text", "supervised"), (*ENCODERS, *GENERATORS)
_MOST_TOKENS = 10**8
_EXAMPLE = '{"text": 87, "supervised": 43, "vision": [[1024, 256]]}'


def read_shapes(file: Path) -> list[SampleShape]:
    try:
        content = file.read_bytes()
        content = gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
        text = content.decode(json.detect_encoding(content))
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise PlaitError(f"data.shapes: cannot read {file} ({error})") from error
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
    if unknown := [key for key in row if key not in _COUNTS + _PHASES]:
        raise ValueError(f"{name_keys(unknown)} is not among {', '.join(_COUNTS + _PHASES)}")
    text, supervised = (_count(row.get(key), key, least=0) for key in _COUNTS)
    if supervised > text:
        raise ValueError("supervised is more than text")
    shape = SampleShape(
        text, supervised, {phase: _items(row[phase], phase) for phase in _PHASES if row.get(phase)}
    )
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


def accepted_shapes(path: Path, max_length: int) -> list[SampleShape]:
    """Without the samples that training would reject as too long."""
    shapes = read_shapes(path)
    if accepted := [shape for shape in shapes if shape.tokens <= max_length]:
        return accepted
    shortest = min(shape.tokens for shape in shapes)
    raise PlaitError(
        f"data.max_length is {max_length}, but the shortest sample in {path} has {shortest} tokens; raise it"
    )
