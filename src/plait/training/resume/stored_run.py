"""What an output folder says of the run in it, before any rank has started."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from plait.checkpoint.manifest import MANIFEST, Damaged, Manifest, read_manifest_file
from plait.core.errors import PlaitError
from plait.recipe import Recipe, load_recipe
from plait.recipe.changes import differences
from plait.recipe.loading import RecipeSource
from plait.training.output.folder import Output


def newest_manifest(output: Output) -> Manifest | None:
    """The newest readable manifest. A finished run keeps a copy, since its checkpoints may be deleted."""

    def read(file: Path) -> Manifest | None:
        with suppress(Damaged):
            return read_manifest_file(file)
        return None

    saved = (read(output.checkpoints.of(step) / MANIFEST) for step in output.checkpoints.steps())
    found = next(filter(None, saved), None), read(output.finished) if output.has_model else None
    return max(filter(None, found), key=lambda each: each.progress.step, default=None)


def begun_with(output: Output) -> Mapping[str, Any] | None:
    """The recipe of the run that would be resumed. `recipe.yaml` comes last, since users edit it."""
    with suppress(PlaitError, OSError):
        if manifest := newest_manifest(output):
            return manifest.run.recipe
        if output.has_model:
            return output.stored_recipe()
    return None


def load_resuming(source: RecipeSource, overrides: Sequence[str]) -> tuple[Recipe, dict[str, Any]]:
    """The recipe, with the run's values for the keys that it leaves out, and those that made a difference."""
    given = load_recipe(source, overrides)
    if not (stored := begun_with(Output(given.output))):
        return given, {}
    recipe = load_recipe(source, overrides, resuming=stored)
    # The model itself fills in its pieces' settings, and what is new in it.
    filled = ("model.encoders.", "model.generators.", "model.train_new")
    return recipe, {
        each.key: each.now
        for each in differences(given, recipe)
        if each.is_move or not each.key.startswith(filled)
    }
