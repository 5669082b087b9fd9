"""Laying `dotted.key=value` arguments over a recipe's entries."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, get_args, get_origin

from plait.core.errors import PlaitError
from plait.recipe.conflicts import ALTERNATIVES
from plait.recipe.data import SourceSettings
from plait.recipe.entries import Entry, from_argument, from_python
from plait.recipe.pieces import PIECE_KEYS
from plait.recipe.schema import choices_of, is_piece, keys_of, options_of, section_of
from plait.recipe.settings import DEFAULT, Recipe


def apply_overrides(root: Entry, overrides: Sequence[str]) -> Entry:
    # Displacing comes first, so that it removes only what the file gave and never an override.
    overridden = _assign_all(root, overrides)
    kept = _displace_alternatives(root, overridden)
    if _is_given("model.pretrained", root, overridden):
        # Left in place, the file's names would replace the trained pieces with fresh ones.
        for key in PIECE_KEYS.values():
            kept = _without_name(kept, key)
    return _assign_all(kept, overrides)


def find(root: Entry, key: str) -> Entry | None:
    entry = root
    for name in key.split("."):
        if not isinstance(entry.value, dict) or name not in entry.value:
            return None
        entry = entry.value[name]
    return entry


def _assign_all(root: Entry, overrides: Sequence[str]) -> Entry:
    for override in overrides:
        key, equals, text = override.partition("=")
        names, origin = key.strip().split("."), f"override '{override}'"
        if not equals or not all(names):
            raise PlaitError(f"{origin}: write it as dotted.key=value, such as train.lr=2e-5.")
        root = _assign(root, Recipe, None, names, from_argument(text, origin))
    return root


def _assign(old: Entry | None, hint: Any, default: Any, names: Sequence[str], new: Entry) -> Entry:
    if old and is_piece(hint):
        old, new = _as_mapping(old), new if names else _as_mapping(new)
    if old and names and section_of(hint) is SourceSettings:
        old = _as_source(old, new)
    if not names:
        # Sources are replaced whole: the old one's settings would not fit the new one's rows.
        is_section = keys_of(hint) and section_of(hint) is not SourceSettings
        if not (old and is_section and isinstance(new.value, dict)):
            return new
        # A mapping given for a section sets its keys and leaves the others.
        for name, inner in new.value.items():
            old = _assign(old, hint, default, [name], inner)
        return old
    if old is None or old.value is None:
        old = from_python(default, new.origin)
    if not isinstance(old.value, dict):
        if old.value is not None and keys_of(hint):
            return old  # A malformed section is reported by the parser.
        old = replace(new, value=_as_default(old, hint), text=None)
    name, inner_hint = names[0], keys_of(hint).get(names[0])
    inner = _assign(old.value.get(name), inner_hint, getattr(section_of(hint), name, None), names[1:], new)
    return replace(old, value=old.value | {name: inner})


def _as_mapping(piece: Entry) -> Entry:
    """Expands a piece that is written as its name alone."""
    return piece if piece.text is None else replace(piece, value={"pretrained": piece}, text=None)


def _as_source(given: Entry, new: Entry) -> Entry:
    """Expands the only source to a mapping, so that `data.path.split=test` keeps its path."""
    if isinstance(given.value, list):
        if len(given.value) != 1:
            raise new.error("it does not say which of the sources to change. Give the whole list.")
        given = given.value[0]
    return given if given.text is None else replace(given, value={"path": given}, text=None)


def _as_default(shared: Entry, hint: Any) -> dict[str, Entry]:
    """Makes one value the default of all parts, so that `train.lr.backbone` changes only its own."""
    mappings = [option for option in options_of(hint) if get_origin(option) is dict]
    has_default = any(DEFAULT in choices_of(get_args(mapping)[0]) for mapping in mappings)
    return {DEFAULT: shared} if has_default and shared.value is not None else {}


def _displace_alternatives(original: Entry, overridden: Entry) -> Entry:
    """The file without its `epochs` when an override gives `steps`, and the like."""
    root = original
    for section, *pair in ALTERNATIVES:
        for given, other in (pair, pair[::-1]):
            key, other_key = f"{section}.{given}", f"{section}.{other}"
            if _is_given(key, original, overridden) and _is_set(find(original, other_key)):
                root = _without(root, other_key)
    return root


def _is_given(key: str, original: Entry, overridden: Entry) -> bool:
    new = find(overridden, key)
    return _is_set(new) and new is not find(original, key)


def _is_set(entry: Entry | None) -> bool:
    return entry is not None and entry.value is not None


def _without_name(root: Entry, key: str) -> Entry:
    """A piece keeps its settings, and goes altogether if it has none."""
    piece = find(root, key)
    if piece is None or not isinstance(entries := _as_mapping(piece).value, dict):
        return root
    has_settings = any(_is_set(entry) for name, entry in entries.items() if name != "pretrained")
    return _without(root, f"{key}.pretrained" if has_settings else key)


def _without(root: Entry, key: str) -> Entry:
    name, _, rest = key.partition(".")
    if rest:
        return replace(root, value=root.value | {name: _without(root.value[name], rest)})
    return replace(root, value={other: entry for other, entry in root.value.items() if other != name})
