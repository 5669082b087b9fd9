"""Finds where a run goes on from, and refuses what would not be the same run."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from plait.core.batches import Batches
from plait.core.errors import PlaitError
from plait.core.parts import BACKBONE
from plait.recipe import Recipe
from plait.recipe.changes import LENGTH, Change, changes, stored_recipe
from plait.recipe.earlier import keeping_earlier_ways
from plait.runtime.checkpoints.earlier_processor import as_trained
from plait.runtime.checkpoints.earlier_runs import way_on
from plait.runtime.checkpoints.folders import CheckpointFolders
from plait.runtime.checkpoints.manifest import Damaged, Manifest, Run, check_file, read_manifest
from plait.runtime.checkpoints.marks import data_change
from plait.runtime.checkpoints.reading import Checkpoint
from plait.runtime.output import Output
from plait.runtime.workers import Workers
from plait.runtime.world import World

_AFRESH = "or start afresh, with --restart or another output"


def as_begun(recipe: Recipe) -> Recipe:
    """With the ways of the run in its output, if there is one. Damage there is found and reported later."""
    output = Output(recipe.output)
    with suppress(PlaitError, OSError):
        for step in output.checkpoints.steps():
            with suppress(Damaged):
                return keeping_earlier_ways(recipe, read_manifest(output.checkpoints.of(step)).run.recipe)
        if output.has_model:
            return keeping_earlier_ways(recipe, output.stored_recipe())
    return recipe


def is_finished(recipe: Recipe, output: Output) -> bool:
    """False for a finished run that this recipe makes longer."""
    if not output.has_model:
        if output.has_result and not output.checkpoints.steps():
            raise PlaitError(
                f"output: {output.folder} holds the adapter of a finished run; "
                "choose another folder, or pass --restart to replace it"
            )
        return False
    found = changes(output.stored_recipe(), recipe)
    lengthened = any(change.key in LENGTH for change in found) and output.checkpoints.steps()
    if found and not lengthened:
        raise PlaitError(
            f"output: {output.folder} holds a finished run, in which {_listed(found)}; "
            "choose another folder, or pass --restart to replace it"
        )
    return not found


def newest_whole(folders: CheckpointFolders, world: World, warn: Callable[[str], None]) -> Checkpoint | None:
    """The ranks share the checking of its files."""
    damage: list[str] = []
    for step in world.from_first(folders.steps):
        found = _checked(folders.of(step), step, world)
        if isinstance(found, Checkpoint):
            for each in damage:
                warn(f"{each}. It is set aside in {folders.damaged}.")
            return found
        damage.append(f"{folders.of(step)} is damaged: {found}")
    if damage:
        raise PlaitError(f"no checkpoint is whole. {'. '.join(damage)}. Restore one, {_AFRESH}.")
    return None


def check_same_run(checkpoint: Checkpoint, recipe: Recipe, workers: Workers, batches: Batches) -> None:
    run = checkpoint.manifest.run
    # What has moved is known by its content.
    found = [each for each in changes(run.recipe, recipe) if not each.is_move and each.key not in LENGTH]
    if found and not _drops_only_what_was_ignored(run, recipe, found):
        raise refusal(checkpoint, _listed(found))
    total = recipe.train.total_steps(batches.steps_per_epoch)
    if change := data_change(run.data, workers, batches) or _length_change(
        checkpoint.manifest, recipe, total
    ):
        raise refusal(checkpoint, change)


def refusal(checkpoint: Checkpoint, change: str) -> PlaitError:
    message = f"cannot resume from {checkpoint.folder}: {change}. Put that back, {_AFRESH}."
    if checkpoint.manifest.run.same_rows_until is not None:
        # There may be nothing to put back, as when a hub name now gives other files.
        message += f" plait 0.1.0 began this run, and read some data otherwise. {way_on(checkpoint)}"
    return PlaitError(message)


def _drops_only_what_was_ignored(run: Run, recipe: Recipe, found: Sequence[Change]) -> bool:
    """A run that 0.1.0 began may have settings of the processor that are now refused."""
    if run.same_rows_until is None or not all(each.key.startswith("model.processor.") for each in found):
        return False
    begun = replace(recipe.model, processor=stored_recipe(run.recipe).model.processor)
    return as_trained(begun) == recipe.model


def _checked(folder: Path, step: int, world: World) -> Checkpoint | Damaged:
    def read() -> Manifest | Damaged:
        try:
            manifest = read_manifest(folder)
        except Damaged as error:
            return error
        found = manifest.progress.step
        return manifest if found == step else Damaged(f"it is of step {found}, not of the one in its name")

    if isinstance(manifest := world.from_first(read), Damaged):
        return manifest
    damage = None
    with world.together():
        try:
            for name in sorted(manifest.files)[world.rank :: world.size]:
                check_file(folder / name, manifest.files[name])
        except Damaged as error:
            damage = error
    return next(filter(None, world.gather(damage)), Checkpoint(folder, manifest))


def _length_change(manifest: Manifest, recipe: Recipe, total: int) -> str | None:
    """A run may get another length if an unbroken run of that length would have reached the same state."""
    before, done = manifest.run.steps, manifest.progress.step
    change = f"train.steps or train.epochs gave {before:,} steps and now gives {total:,}"
    if total < done:
        return f"{change}, but {done:,} are done"
    rate = recipe.train.learning_rate
    parts = recipe.train.lr if isinstance(recipe.train.lr, dict) else [BACKBONE]
    if total != before and any(
        rate(part, step, before) != rate(part, step, total) for step in range(done) for part in parts
    ):
        return (
            f"{change}, which changes the rates of steps that are done "
            "(it would not with train.lr_schedule=constant and no train.warmup_ratio)"
        )
    return None


def _listed(found: Sequence[Change]) -> str:
    return ", and ".join(map(str, found))
