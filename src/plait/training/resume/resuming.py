"""Finds the checkpoint to resume from, and refuses what would not be the same run."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from plait.checkpoint.base_fingerprint import base_change, model_files_change
from plait.checkpoint.folders import CheckpointFolders
from plait.checkpoint.manifest import Damaged, Manifest, Run, check_file, read_manifest
from plait.checkpoint.reading import Checkpoint
from plait.core.errors import PlaitError
from plait.core.parts import BACKBONE
from plait.core.sampler.batches import Batches
from plait.distributed.world import World
from plait.loader.fingerprinting import Fingerprints
from plait.loader.workers import Workers
from plait.models.interface import ModelSource
from plait.recipe import Recipe
from plait.recipe.changes import LENGTH, Change, changes, stored_recipe
from plait.recipe.legacy_defaults import keep_legacy_defaults
from plait.training.output.folder import Output
from plait.training.resume.data_fingerprint import content_change, media_loss, order_change
from plait.training.resume.earlier_processor import as_trained
from plait.training.resume.earlier_runs import ways_to_continue
from plait.training.resume.stored_run import begun_with, newest_manifest

_AFRESH = "or start afresh, with --restart or another output"


def as_begun(recipe: Recipe) -> Recipe:
    """The recipe with the legacy behaviour of the run in its output folder, if there is one."""
    output = Output(recipe.output)
    with suppress(PlaitError):
        if stored := begun_with(output):
            recipe = keep_legacy_defaults(recipe, stored)
        manifest = newest_manifest(output) if recipe.model.processor else None
        if manifest and manifest.run.same_rows_until is not None:
            recipe = replace(recipe, model=as_trained(recipe.model))
    return recipe


def is_finished(recipe: Recipe, output: Output, same: "SameRun") -> bool:
    """Whether the output holds this run, finished. False for a finished run that this recipe makes longer."""
    if not output.has_model:
        if output.has_result and not output.checkpoints.steps():
            raise PlaitError(
                f"output: {output.folder} holds the adapter of a finished run; "
                "choose another folder, or pass --restart to replace it"
            )
        return False
    manifest = newest_manifest(output)
    found = changes(manifest.run.recipe if manifest else output.stored_recipe(), recipe)
    if any(change.key in LENGTH for change in found) and output.checkpoints.steps():
        return False
    if manifest:
        change = _listed([each for each in found if each.key in LENGTH]) or same.change(manifest)
        change = change or base_change(manifest.run, same.source.lazy_model(recipe.train.seed))
    else:
        change = _listed(found)
    if change:
        raise PlaitError(
            f"output: {output.folder} holds a finished run, in which {change}; "
            "choose another folder, or pass --restart to replace it"
        )
    return True


@dataclass(frozen=True)
class SameRun:
    """The run that is starting, to be compared with a stored one. Its weights are compared as they load."""

    recipe: Recipe
    source: ModelSource
    workers: Workers
    batches: Batches
    fingerprints: Fingerprints

    def change(self, manifest: Manifest) -> str | None:
        run, recipe = manifest.run, self.recipe
        # What has moved is known by its content.
        found = [each for each in changes(run.recipe, recipe) if not each.is_move and each.key not in LENGTH]
        if found and not _drops_only_what_was_ignored(run, recipe, found):
            return _listed(found)
        return (
            order_change(run.data, self.workers, self.batches)
            or _length_change(manifest, recipe, recipe.train.total_steps(self.batches.steps_per_epoch))
            or model_files_change(run, recipe.model)
            or self._content_change(manifest)
        )

    def _content_change(self, manifest: Manifest) -> str | None:
        if self.recipe.data.allow_changes:
            return None
        change, row = (
            content_change(manifest.run.data, self.workers, self.fingerprints),
            manifest.progress.vanished_row,
        )
        if not change and row is not None:
            change = media_loss(self.workers, row)
        return change and f"{change} (data.allow_changes=true would accept that)"


def newest_whole(folders: CheckpointFolders, world: World, warn: Callable[[str], None]) -> Checkpoint | None:
    """Finds the newest intact checkpoint. The ranks share the checking of its files."""
    damage: list[str] = []
    for step in world.from_rank0(folders.steps):
        found = _checked(folders.of(step), step, world)
        if isinstance(found, Checkpoint):
            for each in damage:
                warn(f"{each}. It is set aside in {folders.damaged}.")
            return found
        damage.append(f"{folders.of(step)} is damaged: {found}")
    if damage:
        raise PlaitError(f"no checkpoint is whole. {'. '.join(damage)}. Restore one, {_AFRESH}.")
    return None


def refusal(checkpoint: Checkpoint, change: str) -> PlaitError:
    message = f"cannot resume from {checkpoint.folder}: {change}. Put that back, {_AFRESH}."
    if checkpoint.manifest.run.same_rows_until is not None:
        # There may be nothing to put back, as when a hub name now gives other files.
        message += (
            f" plait 0.1.0 began this run, and read some data otherwise. {ways_to_continue(checkpoint)}"
        )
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
            return read_manifest(folder, step)
        except Damaged as error:
            return error

    if isinstance(manifest := world.from_rank0(read), Damaged):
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
