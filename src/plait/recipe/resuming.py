"""A key that is left out on resuming keeps the run's value."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from plait.recipe.conflicts import ALTERNATIVES
from plait.recipe.entries import Entry, from_python
from plait.recipe.overrides import find
from plait.recipe.pieces import PIECE_KEYS

# These are about the machines at hand, or are a permission for one start.
_NEVER_KEPT = ("parallel", "data.scheduler", "data.allow_changes")
# Other sources are not the run's, and their settings would not fit.
_TAKEN_WHOLE = ("data.validation",)
# The key that a bare string stands for, in sections that accept one.
_NAMED = {**dict.fromkeys(PIECE_KEYS.values(), "pretrained"), "data.path": "path"}
_ORIGIN = "the recipe that the run began with"


def inherit_unset_keys(root: Entry, stored: Mapping[str, Any]) -> Entry:
    left_out = set(_NEVER_KEPT)
    for section, *pair in ALTERNATIVES:
        for one, other in (pair, pair[::-1]):
            if (given := find(root, f"{section}.{one}")) and given.value is not None:
                left_out.add(f"{section}.{other}")
    return _filled(root, stored, "", left_out)


def _filled(entry: Entry, stored: Any, key: str, left_out: set[str]) -> Entry:
    if key in _TAKEN_WHOLE or key in left_out:
        return entry
    if key == "data.path":
        # A list of one source is that source.
        sources = stored if isinstance(stored, list) else [stored]
        stored = sources if isinstance(entry.value, list) or sources[1:] else sources[0]
    if isinstance(stored, list) and isinstance(entry.value, list) and len(stored) == len(entry.value):
        return replace(
            entry, value=[_filled(*pair, key, left_out) for pair in zip(entry.value, stored, strict=True)]
        )
    if not isinstance(stored, Mapping):
        return entry
    if key in _NAMED and entry.text is not None:
        entry = replace(entry, value={_NAMED[key]: entry}, text=None)
    elif entry.value is None and "." not in key:
        entry = replace(entry, value={})
    if not isinstance(entry.value, dict):
        return entry
    entries = dict(entry.value)
    for name, value in stored.items():
        dotted = f"{key}.{name}".lstrip(".")
        if name in entries:
            entries[name] = _filled(entries[name], value, dotted, left_out)
        elif dotted not in left_out:
            section = from_python({}, _ORIGIN)
            is_section = isinstance(value, Mapping) and not key
            entries[name] = (
                _filled(section, value, dotted, left_out) if is_section else from_python(value, _ORIGIN)
            )
    return replace(entry, value=entries)
