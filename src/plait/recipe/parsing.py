"""Turning entries into settings, as their type hints direct."""

import os
import re
import reprlib
from dataclasses import MISSING, fields, is_dataclass, replace
from numbers import Real
from pathlib import Path
from types import NoneType
from typing import Any, get_args, get_origin
from urllib.parse import unquote, urlsplit

from plait.core.errors import PlaitError
from plait.core.redaction import redact
from plait.recipe.advice import advise_on_unknown_key, nearest
from plait.recipe.constraints import HubNameOrFolder, Origin, PathOrRemote, Range
from plait.recipe.entries import Entry
from plait.recipe.schema import choices_of, describe, is_piece, keys_of, options_of, unwrap

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_NUMBER_OR_FLAG = re.compile(r"\d+(\.\d+)?(e-?\d+)?|true|false", re.IGNORECASE)
_URL = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_FILE_SUFFIX = re.compile(r"\.[a-z]{2,7}\Z", re.IGNORECASE)
_MISMATCH = object()


def parse(entry: Entry, hint: Any, key: str = "") -> Any:
    """The value of `entry` as a `hint`, or a `PlaitError` that names the dotted `key`."""
    if entry.value is None and NoneType in options_of(hint):
        return None  # An empty section that is optional is left out, not filled with defaults.
    for option in options_of(hint):
        if (value := _fit(entry, option, key)) is not _MISMATCH:
            return value
    raise _mismatch(entry, hint, key)


def _fit(entry: Entry, hint: Any, key: str) -> Any:
    kind, constraint = unwrap(hint)
    if kind is Any:
        return entry.plain()
    if choices := choices_of(hint):
        return entry.value if entry.value in choices else _MISMATCH
    if is_piece(kind) and entry.text is not None:
        return kind(pretrained=parse(entry, Origin, key))
    if is_dataclass(kind):
        return _fit_section(entry, kind, key)
    if get_origin(kind) is tuple:
        return _fit_list(entry, get_args(kind), key)
    if get_origin(kind) is dict:
        return _fit_mapping(entry, get_args(kind), key)
    if kind in (int, float):
        return _fit_number(entry.value, kind, constraint or Range())
    if kind in (bool, NoneType):
        return entry.value if isinstance(entry.value, kind) else _MISMATCH
    if not entry.text or entry.text.isspace() or "\0" in entry.text:
        return _MISMATCH
    if isinstance(constraint, HubNameOrFolder):
        return _hub_name_or_folder(entry.text, entry, key)
    if isinstance(constraint, PathOrRemote):
        return _path_or_remote(entry.text, entry.base, may_be_hub_name=not key.endswith("media_root"))
    return _absolute(entry.text, entry.base) if kind is Path else entry.text


def _fit_section(entry: Entry, section: Any, key: str) -> Any:
    given = {} if entry.value is None else entry.value
    if not isinstance(given, dict):
        return _MISMATCH
    hints, prefix = keys_of(section), f"{key}." if key else ""
    for name, inner in given.items():
        if name not in hints:
            raise inner.error(f"unknown key {prefix}{name}. {advise_on_unknown_key(name, section, prefix)}")
    values = {name: parse(inner, hints[name], prefix + name) for name, inner in given.items()}
    for field in fields(section):
        name = field.name
        if name not in values and field.default is MISSING and field.default_factory is MISSING:
            if not is_dataclass(hints[name]):
                raise entry.error(f"{prefix}{name} is required. Add it, as {describe(hints[name])}.")
            values[name] = parse(replace(entry, value=None), hints[name], prefix + name)
    return section(**values)


def _fit_list(entry: Entry, hints: tuple[Any, ...], key: str) -> Any:
    items = entry.value
    if hints[-1] is ...:
        if isinstance(items, str) and items.isidentifier():
            items = [entry]
        hints = hints[:1] * len(items) if isinstance(items, list) else ()
    if not isinstance(items, list) or len(items) != len(hints):
        return _MISMATCH
    return tuple(
        parse(item, hint, f"{key}[{at}]" if isinstance(item.value, dict) else f"each of {key}")
        for at, (item, hint) in enumerate(zip(items, hints, strict=True))
    )


def _fit_mapping(entry: Entry, hints: tuple[Any, ...], key: str) -> Any:
    name_hint, value_hint = hints
    if entry.value is None and value_hint is Any:
        return {}
    if not isinstance(entry.value, dict):
        return _MISMATCH
    for name, inner in entry.value.items():
        parse(replace(inner, value=name, text=name), name_hint, f"each key of {key}")
    return {name: parse(inner, value_hint, f"{key}.{name}") for name, inner in entry.value.items()}


def _fit_number(value: Any, kind: type, allowed: Range) -> Any:
    if isinstance(value, bool) or not isinstance(value, Real):
        return _MISMATCH
    try:
        number = kind(value)
    except (OverflowError, ValueError):  # Infinity, NaN, or too many digits for a float.
        return _MISMATCH
    # A count may be written as 1e4, but not as 2.5.
    return number if number in allowed and (kind is float or number == value) else _MISMATCH


def _absolute(text: str, base: Path) -> Path:
    # Unlike Path.expanduser, this leaves a name such as ~draft alone.
    path = base / os.path.expanduser(text)  # noqa: PTH111
    return path.resolve() if ".." in path.parts else path


def _path_or_remote(text: str, base: Path, *, may_be_hub_name: bool) -> Path | str:
    if text.lower().startswith("file://"):
        return Path(unquote(urlsplit(text).path))
    if _URL.match(text):
        return text
    path = _absolute(text, base)
    # A mistyped file is reported as missing, and not looked for on the hub.
    looks_local = "/" not in text or _FILE_SUFFIX.search(text) or os.path.lexists(path.parent)
    return text if may_be_hub_name and _HUB_NAME.fullmatch(text) and not looks_local else path


def _hub_name_or_folder(text: str, entry: Entry, key: str) -> str:
    folder = _absolute(text, entry.base)
    if folder.is_dir():
        return str(folder)
    if isinstance(entry.value, bool) or text.lower() == "none":
        raise entry.error(f"{key} is {text}. Give a hub name or folder, or null to leave it out.")
    if _HUB_NAME.fullmatch(text) and not folder.exists():
        return text
    raise entry.error(
        f"{key}: there is no folder {folder}. Give a model's folder, or a hub name such as owner/model."
    )


def _mismatch(entry: Entry, hint: Any, key: str) -> PlaitError:
    found = "empty" if entry.value in (None, "") else reprlib.repr(entry.plain())
    if entry.text and not isinstance(entry.value, str):
        found = entry.text
    elif redact(whole := repr(entry.plain())) != whole:
        found = whole  # A URL that is cut short could no longer be redacted.
    message = f"{key or 'the recipe'} must be {describe(hint)}, but is {found}."
    choices = [choice for option in options_of(hint) for choice in choices_of(option)]
    if entry.text and (meant := nearest(entry.text, choices)):
        message += f" Did you mean {meant}?"
    elif isinstance(entry.value, str) and _NUMBER_OR_FLAG.fullmatch(entry.value):
        message += " Write it without quotes."
    return entry.error(message)
