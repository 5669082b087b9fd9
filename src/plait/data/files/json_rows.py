"""The rows of one JSON or JSON-lines file, by index."""

import json
from typing import Any, Self

from plait.core.errors import RowError
from plait.data import limits
from plait.data.cache import kept_index
from plait.data.files.json_scan import scan_rows, syntax_problem
from plait.data.files.rows import TOO_DEEP, Row, brief, kind_of, unpacked, within_nesting
from plait.data.files.text_file import SpannedRows, TextFile, as_array


class JsonRows(SpannedRows):
    @classmethod
    def scan(cls, file: TextFile) -> Self:
        return cls(file, kept_index(file.path, "json", lambda: as_array(scan_rows(file))))

    def row(self, index: int) -> Row:
        return parse_object(self.text(index))


def parse_object(text: str) -> Row:
    if not isinstance(value := parse_json(text), dict):
        raise RowError(f"the row is {kind_of(value)}, not a JSON object")
    return value


def parse_json(text: str) -> Any:
    try:
        value = json.loads(text, object_pairs_hook=_unambiguous_object, parse_constant=_constant)
    except json.JSONDecodeError as error:
        raise RowError(f"not valid JSON at column {error.pos + 1}: {syntax_problem(error)}") from None
    except RecursionError:
        raise RowError(TOO_DEEP) from None
    except ValueError:
        raise RowError("the row holds a number with too many digits") from None
    return within_nesting(value) if text.count("[") + text.count("{") >= limits.NESTING else value


def parse_cell(value: Any) -> Any:
    """What a table's cell holds as text, in JSON or as pandas writes it. Anything else as it is."""
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value)
    except RowError:
        if value.lstrip().startswith(("{'", "[{'")) and isinstance(held := unpacked(f"[{value}]"), list):
            return held[0]
        raise


def parse_object_cell(value: Any, key: str) -> Row:
    if not isinstance(parsed := parse_cell(value), dict):
        raise RowError(f"'{key}' is {kind_of(parsed)}, not an object")
    return parsed


def _constant(name: str) -> float | None:
    """pandas gives NaN for an empty cell."""
    return None if name == "NaN" else float(name)


def _unambiguous_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    merged = dict(pairs)
    if len(merged) < len(pairs):
        for key, value in pairs:
            if merged[key] != value:
                raise RowError(f"the key {brief(key)} appears twice, with different values")
    return merged
