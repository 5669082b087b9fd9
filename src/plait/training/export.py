"""Exports a checkpoint as a Hugging Face folder, a shard at a time so that no process holds it whole."""

import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from transformers.utils import GENERATION_CONFIG_NAME

from plait.checkpoint.base_fingerprint import base_change, model_files_change
from plait.checkpoint.manifest import INDEX, MANIFEST, WEIGHTS, Damaged, check_file, read_manifest
from plait.checkpoint.reading import Checkpoint
from plait.core.durable import publish, sync
from plait.core.errors import PlaitError
from plait.models.interface import ModelSource
from plait.models.lora.new_tokens import merge_new_rows
from plait.models.processing.processor_files import save_sampling
from plait.models.registry import open_model
from plait.models.weights.generation_config import save_ends
from plait.models.weights.lazy_model import LazyModel
from plait.models.weights.saving import ShardWriter
from plait.recipe import Recipe, load_recipe
from plait.recipe.changes import changes
from plait.training.output.folder import Output
from plait.training.resume.earlier_processor import as_trained


@contextmanager
def written(
    checkpoint: Checkpoint, source: ModelSource, recipe: Recipe, partial: Path, *, in_run: bool = False
) -> Iterator[None]:
    """Writes the model to `partial`, which the caller then publishes.

    It reads the base model afresh, so that names are the stock ones and frozen weights keep every bit. With
    LoRA the folder also has `adapter/`, and `base/` if no other folder holds that model.
    """
    base, run = source.lazy_model(recipe.train.seed), checkpoint.manifest.run
    preprocessor = source.preprocessor()  # It also fetches the files of a hub model, which are checked next.
    # A run holds on to its hub model's commit, whatever has been published since.
    if change := base_change(run, base) or model_files_change(run, recipe.model, of_hub=not in_run):
        raise PlaitError(f"cannot export {checkpoint.folder}: {change}. Put back the one that it began with.")

    def save(model: LazyModel, folder: Path) -> None:
        ShardWriter(model, folder).write()
        source.save_processor(folder)
        save_ends(folder, preprocessor.end_ids)

    partial.mkdir(parents=True)
    try:
        trained = checkpoint.over(base)
        lora = recipe.model.lora
        save(_merge(checkpoint, source, recipe, partial, save) if lora else merge_new_rows(trained), partial)
        video, own = recipe.data.video, preprocessor.sampling
        sampled_video = checkpoint.manifest.progress.sampled_video
        # 0.1.0 recorded its own defaults, also in a run that had no video.
        if own and (sampled_video or (run.same_rows_until is None and (video.fps or video.max_frames))):
            save_sampling(partial, own.overridden(video.fps, video.max_frames), by_default=sampled_video)
        if lora:
            shutil.copy(partial / GENERATION_CONFIG_NAME, Output(partial).adapter)
        for file in partial.rglob("*"):
            # safetensors writes for the owner alone. The folder was made under the user's umask.
            if file.is_file():
                file.chmod(partial.stat().st_mode & 0o666)
            sync(file)
        yield
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _merge(
    checkpoint: Checkpoint, source: Any, recipe: Recipe, folder: Path, save: Callable[[LazyModel, Path], None]
) -> LazyModel:
    from plait.models.lora import merging

    base, config, output = source.base.lazy_model(recipe.train.seed), source.config(), Output(folder)
    if len(origins := recipe.model.origins) == 1 and recipe.model.pretrained:
        config.base_model_name_or_path = origins[0]
    else:
        output.base.mkdir()
        save(merge_new_rows(source.base.lazy_model(recipe.train.seed)), output.base)
    model = merging.merged(base, checkpoint.weights, config)
    merging.save_adapter(model, checkpoint.weights, config, output.adapter)
    return model


def export(output: Path, overrides: Sequence[str], step: int | None, to: Path | None) -> Path:
    folder = _find(output, step)
    try:
        manifest = read_manifest(folder)
        to = _target(folder, manifest.progress.step, to)
        for name, stamp in manifest.files.items():
            if name == INDEX or name.startswith(WEIGHTS):
                check_file(folder / name, stamp)
    except Damaged as error:
        raise PlaitError(f"{folder} is damaged: {error}. Choose another with --step.") from None
    recipe = load_recipe(manifest.run.recipe, overrides)
    if changed := [each for each in changes(manifest.run.recipe, recipe) if not each.is_move]:
        raise PlaitError(f"cannot export {folder}: {changed[0]}. Only a model's folder may be given anew.")
    if manifest.run.same_rows_until is not None:
        recipe = replace(recipe, model=as_trained(recipe.model))
    partial = to.with_name(f".{to.name}.{os.getpid()}.partial")
    try:
        with written(Checkpoint(folder, manifest), open_model(recipe.model), recipe, partial):
            publish(partial, to)
    except (OSError, SafetensorError) as error:
        raise PlaitError(f"cannot write {to} ({error}); choose a writable folder with room") from None
    return to


def _target(checkpoint: Path, step: int, to: Path | None) -> Path:
    """The folder to export to, which is never one that the run would take for its own, or remove."""
    in_run = checkpoint.parent.name == Output(checkpoint).checkpoints.whole.name
    run = Output(checkpoint.parents[1] if in_run else checkpoint.parent)
    to = to or run.folder / f"export-{step}"
    kept = (checkpoint, *run.files, run.checkpoints.whole, run.checkpoints.damaged, run.replaced, run.scratch)
    if any(to.resolve().is_relative_to(path.resolve()) for path in (kept if in_run else kept[:1])):
        raise PlaitError(f"{to} is in a place that the run itself writes to; choose another with --to")
    if os.path.lexists(to) and not (os.path.isdir(to) and not any(to.glob("*"))):  # noqa: PTH112
        raise PlaitError(f"{to} exists; remove it, or choose another folder with --to")
    return to


def _find(output: Path, step: int | None) -> Path:
    """Finds a checkpoint in a run's `output`, which may also be the checkpoint's own folder."""
    folders = Output(output).checkpoints
    if os.path.lexists(output / MANIFEST) and step is None:
        return output
    if not (steps := folders.steps()):
        raise PlaitError(f"{output} holds no checkpoint; give the output folder of a run that has saved one")
    if step is not None and step not in steps:
        raise PlaitError(
            f"{output} has no checkpoint of step {step}; its steps are {', '.join(map(str, steps[::-1]))}"
        )
    return folders.of(steps[0] if step is None else step)
