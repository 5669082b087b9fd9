"""Keys whose default differs from an earlier release's. A resumed run keeps the behaviour it began with."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from typing import Any

from plait.recipe.loading import load_recipe, plain_recipe
from plait.recipe.settings import Recipe


def with_legacy_defaults(stored: Any) -> Any:
    """Fills the keys that a stored recipe lacks with the values that its run used."""
    stored = deepcopy(stored)
    for path, value in _legacy_defaults(stored):
        _section(stored, path[:-1]).setdefault(path[-1], value)
    return stored


def keep_legacy_defaults(recipe: Recipe, stored: Mapping[str, Any]) -> Recipe:
    """The recipe that continues a run. An unset key keeps the legacy default, if the run used it."""
    values, kept = plain_recipe(recipe), False
    for (*owner, key), value in _legacy_defaults(stored):
        section = _section(values, owner)
        if section and section[key] is None and _section(stored, owner).get(key) == value:
            section[key], kept = value, True
    return load_recipe(values) if kept else recipe


def _legacy_defaults(stored: Any) -> Iterator[tuple[tuple[str, ...], Any]]:
    if _section(stored, ("data", "video")):
        yield ("data", "video", "fps"), 2.0
        yield ("data", "video", "max_frames"), 64
    encoders, generators = (_section(stored, ("model", name)) for name in ("encoders", "generators"))
    if _section(stored, ("model", "backbone")) or any(encoders.values()) or any(generators.values()):
        yield ("model", "train_new"), []
    if _section(encoders, ("audio",)):
        yield ("model", "encoders", "audio", "pad"), False
    if _section(encoders, ("vision",)).get("max_patches"):
        yield ("model", "encoders", "vision", "min_patches"), 1


def _section(values: Any, path: Any) -> dict[str, Any]:
    """The section at a path, or an empty one if there is none."""
    for key in path:
        values = values.get(key) if isinstance(values, dict) else None
    return values if isinstance(values, dict) else {}
