"""Reading type hints: which keys exist, what each accepts, and how to say so."""

from dataclasses import is_dataclass
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from plait.recipe.constraints import HubNameOrFolder, OneOf, PathOrRemote, Range
from plait.recipe.pieces import PieceSettings

_TYPE_NAMES = {
    NoneType: "null",
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    Path: "a path",
}
_ORIGIN_NAME = "a hub name or folder"


def section_of(hint: Any) -> Any:
    """The dataclass of a section, optional or not. It is None for any other hint."""
    return next(filter(is_dataclass, options_of(hint)), None)


def is_piece(hint: Any) -> bool:
    section = section_of(hint)
    return section is not None and issubclass(section, PieceSettings)


def keys_of(hint: Any) -> dict[str, Any]:
    """A section's keys with their hints. Any other hint has none."""
    section = section_of(hint)
    return get_type_hints(section, include_extras=True) if section else {}


def options_of(hint: Any) -> tuple[Any, ...]:
    return get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)


def unwrap(hint: Any) -> tuple[Any, Any]:
    """A hint's type, and its constraint or None."""
    return get_args(hint) if get_origin(hint) is Annotated else (hint, None)


def choices_of(hint: Any) -> tuple[str, ...]:
    _, constraint = unwrap(hint)
    if isinstance(constraint, OneOf):
        return constraint.names() if callable(constraint.names) else constraint.names
    return get_args(hint) if get_origin(hint) is Literal else ()


def describe(hint: Any) -> str:
    if len(options := options_of(hint)) > 1:
        return ", or ".join(map(describe, options))
    if choices := choices_of(hint):
        return choices[0] if len(choices) == 1 else f"one of {', '.join(choices)}"
    kind, constraint = unwrap(hint)
    if get_origin(kind) is tuple:
        item, *rest = get_args(kind)
        length = "" if rest == [...] else f" of {len(rest) + 1}"
        return f"a list{length} in [brackets], each {describe(item)}"
    if get_origin(kind) is dict:
        names, value = get_args(kind)
        return "a mapping" if value is Any else f"a mapping from {describe(names)} to {describe(value)}"
    if keys := keys_of(kind):
        shorthand = f"{_ORIGIN_NAME}, or " if is_piece(kind) else ""
        return f"{shorthand}a mapping with keys among {', '.join(keys)}"
    if isinstance(constraint, HubNameOrFolder):
        return _ORIGIN_NAME
    if isinstance(constraint, PathOrRemote):
        return "a path"
    return _TYPE_NAMES[kind] + (f" ({constraint})" if isinstance(constraint, Range) else "")
