"""Reading a recipe, checking its keys against each other, and writing it back."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from plait.core.errors import PlaitError
from plait.core.redaction import redact
from plait.recipe.conflicts import conflicts
from plait.recipe.entries import Entry, from_file, from_python, to_yaml
from plait.recipe.overrides import apply_overrides, find
from plait.recipe.parsing import parse
from plait.recipe.pieces import DIMENSIONS
from plait.recipe.resuming import inherit_unset_keys
from plait.recipe.settings import Recipe

RecipeSource = str | os.PathLike[str] | Mapping[str, Any] | Recipe


def load_recipe(
    source: RecipeSource, overrides: Sequence[str] = (), *, resuming: Mapping[str, Any] | None = None
) -> Recipe:
    """A checked recipe with absolute paths. Any error is a `PlaitError`.

    Keys that are left out come from the recipe of a run that it is `resuming`. What depends on the model's
    parts is left to `check_parts`.
    """
    root = apply_overrides(_entries_of(source), overrides)
    root = inherit_unset_keys(root, resuming) if resuming else root
    recipe: Recipe = parse(root, Recipe)
    for keys, message in conflicts(recipe):
        origins = dict.fromkeys((find(root, key) or root).origin for key in keys)
        raise PlaitError(f"{' and '.join(origins)}: {message}")
    return recipe


def dump_recipe(recipe: Recipe) -> str:
    """YAML that loads back equal from any folder, but for the secrets in its URLs."""
    return to_yaml(redacted_recipe(load_recipe(recipe)))


def redacted_recipe(recipe: Recipe) -> dict[str, Any]:
    """The recipe as plain values without secrets, which may be stored or shown."""
    values = plain_recipe(recipe)
    return values | {"data": without_secrets(values["data"])}


def without_secrets(value: Any) -> Any:
    """Settings of the data with their URLs redacted. A prompt is text to train on, so it stays."""
    if isinstance(value, dict):
        return {
            key: each if key in ("prompt", "columns") else without_secrets(each)
            for key, each in value.items()
        }
    if isinstance(value, list):
        return [without_secrets(each) for each in value]
    return redact(value) if isinstance(value, str) and "://" in value else value


def plain_recipe(recipe: Recipe) -> dict[str, Any]:
    """Every key but unused dimensions, with values that JSON can hold."""
    values = _entries_of(recipe).plain()
    model = values["model"]
    for piece in filter(
        None, (model["backbone"], *model["encoders"].values(), *model["generators"].values())
    ):
        for key in DIMENSIONS:
            if piece.get(key) is None:
                piece.pop(key, None)
    return values


def _entries_of(source: RecipeSource) -> Entry:
    if isinstance(source, Recipe):
        source = asdict(source)
    if isinstance(source, Mapping):
        return from_python(source, "recipe")
    return from_file(Path(os.path.expanduser(source)))  # noqa: PTH111
