"""An Arrow cell as the JSON value that was saved in it.

All objects at one place in a column share a type. So each has a null for every key of the others, and a whole
number is a float wherever another row has a fraction. In a tool's schema or a call, both would become tokens.
"""

from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any

from plait.core.errors import RowError
from plait.data.files.json_rows import parse_json
from plait.data.files.rows import Row

# Under these keys a number is written into the prompt. Elsewhere 3.0 and 3 mean the same.
_WRITTEN_OUT = frozenset(("tools", "functions", "arguments", "parameters", "args", "input", "content"))

Steps = tuple[str | None, ...]
"""The way into a column: a struct's field, or None for a list's items."""
Restore = Callable[[Any, Any], Any]
"""Takes a value and the column that it is from."""


def cell(name: str, column: Any, index: int) -> Any:
    value, restore = column[index].as_py(), _restorer(column.type, (), name in _WRITTEN_OUT)
    return _restored(restore, value, column)


def _restored(restore: Restore | None, value: Any, column: Any) -> Any:
    return value if restore is None or value is None else restore(value, column)


@lru_cache(1024)
def _restorer(kind: Any, steps: Steps, is_written: bool) -> Restore | None:
    """The function that restores a type's values, or None if they need none, as a list of samples does."""
    from pyarrow import types

    if getattr(kind, "extension_name", None) == "arrow.json":
        return _from_json
    if types.is_struct(kind):
        fields = {
            each.name: _restorer(each.type, (*steps, each.name), is_written or each.name in _WRITTEN_OUT)
            for each in kind
        }
        return partial(_object, fields, is_written)
    if types.is_map(kind):
        item = _restorer(kind.item_type, (), False)
        return lambda value, column: {key: _restored(item, inner, column) for key, inner in value}
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        item = _restorer(kind.value_type, (*steps, None), is_written)
        return item and (lambda value, column: [_restored(item, inner, column) for inner in value])
    return partial(_number, steps) if is_written and types.is_floating(kind) else None


def _object(fields: Mapping[str, Restore | None], is_written: bool, value: Row, column: Any) -> Row:
    kept = {key: _restored(fields[key], inner, column) for key, inner in value.items() if inner is not None}
    # An image with neither bytes nor a path must not pass for no image.
    return kept if kept or is_written else value


def _from_json(text: str, _: Any) -> Any:
    """`datasets` stores objects of mixed shapes as JSON, and reads what is no JSON as a string."""
    try:
        return parse_json(text)
    except RowError:
        return text


def _number(steps: Steps, value: float, column: Any) -> float:
    """A whole float was an integer if a fraction at its place accounts for the type."""
    from pyarrow import compute

    if not value.is_integer():
        return value
    for step in steps:
        column = compute.list_flatten(column) if step is None else compute.struct_field(column, [step])
    return int(value) if compute.any(compute.not_equal(column, compute.floor(column))).as_py() else value
