"""Trains a shrunken model on CPU ranks, and reads its gradients back from the checkpoints."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from plait.checkpoint.manifest import read_manifest
from plait.checkpoint.reading import Checkpoint
from plait.core.errors import PlaitError
from plait.data.dataset import open_dataset
from plait.data.discovery.splits import EVERY
from plait.data.samples import Rejection, SampleReader
from plait.distributed.events import Event, Started, Stepped
from plait.launch import launcher
from plait.models.reference import gradient_floor
from plait.models.registry import open_model
from plait.models.weights.hub import quiet_transformers
from plait.planner.layouts import Layouts
from plait.recipe import CheckpointSettings, ParallelSettings, Recipe, SourceSettings, TrainSettings
from plait.training.output.folder import Output
from plait.verification.choosing import with_telling_batch
from plait.verification.one_process import backpropagate
from plait.verification.shrinking import save_shrunken

# The whole vocabulary's logits of a sample must fit in memory, and a pipeline needs several microbatches.
_MOST_TOKENS, _MOST_PIXELS, _MOST_FRAMES, _MICROBATCH = 2048, 448**2, 4, 256
_LEAST_ROWS, _MOST_ROWS = 6, 16


@dataclass(frozen=True)
class Comparison:
    parallel: ParallelSettings
    """The settings that the trial ran with."""
    samples: int
    unchecked: list[str]
    """The phases that no sample reached."""
    errors: dict[str, float]
    """The relative error of the loss and of each trainable tensor's gradient, against one process."""


def compare(recipe: Recipe, layouts: Layouts, scratch: Path) -> Comparison:
    longest, recipe, events = recipe.data.max_length, _shrunken(recipe, layouts, scratch), list[Event]()
    source, data = open_model(recipe.model), recipe.data
    reader = SampleReader.of(open_dataset(data.sources, data), source.preprocessor(), data)
    recipe = with_telling_batch(recipe, reader, longest)
    launcher.train(recipe, events.append, restart=False)
    reader, seed = replace(reader, max_length=recipe.data.max_length), recipe.train.seed
    batches = reader.batches(recipe.train.global_batch, seed, shuffle=True)

    def after(step: int) -> tuple[Any, list[str]]:
        lazy_model, folder = source.lazy_model(seed), Output(recipe.output).checkpoints.of(max(step, 1))
        checkpoint = Checkpoint(folder, read_manifest(folder))
        return (checkpoint.over(lazy_model) if step else lazy_model).filled().eval(), list(checkpoint.weights)

    metrics = [each.metrics for each in events if isinstance(each, Stepped)][-1]
    (module, trainable), (trained, _) = after(metrics.step - 1), after(metrics.step)
    with quiet_transformers():
        rows = batches.indices(metrics.step - 1)
        loss, samples = backpropagate(module.requires_grad_(), source, reader, rows, seed, metrics.step - 1)
    if not samples:
        first = next(each for each in events if isinstance(each, Rejection))
        raise PlaitError(f"no row that was tried can be checked: {first}")
    errors = {"the loss": abs((metrics.loss or 0.0) / loss - 1)} | _errors(
        module, trained, trainable, metrics.lr
    )
    ran = next(each for each in events if isinstance(each, Started)).recipe.parallel
    return Comparison(ran, len(samples), sorted(set(reader.preprocessor.phases).difference(*samples)), errors)


@torch.no_grad()
def _errors(module: Any, trained: Any, trainable: list[str], rate: float) -> dict[str, float]:
    weights = {name: module.get_parameter(name) for name in trainable}
    true = {
        name: torch.zeros_like(each) if each.grad is None else each.grad for name, each in weights.items()
    }
    floor, errors = gradient_floor(true.values()), {}
    for name, weight in weights.items():
        rounding = torch.finfo(weight.dtype).eps * weight.abs()
        missed = ((weight - trained.get_parameter(name) - rate * true[name]).abs() - rounding).clamp(min=0)
        errors[name] = (
            float(missed.norm().nan_to_num(torch.inf)) / rate / max(float(true[name].norm()), floor)
        )
    return errors


def _with_any_split(source: SourceSettings) -> SourceSettings:
    """Without `data.validation`, a folder's names may not show what to train on. Any rows serve a trial."""
    return replace(source, split=source.split or EVERY) if isinstance(source.path, Path) else source


def _shrunken(recipe: Recipe, layouts: Layouts, scratch: Path) -> Recipe:
    parallel, data = recipe.parallel, recipe.data
    assert isinstance(parallel.devices, int)
    stages = {name: each.pp * each.virtual_stages for name, each in layouts.items()}
    tokens = (
        _MICROBATCH if parallel.microbatch_tokens == "auto" else min(parallel.microbatch_tokens, _MICROBATCH)
    )
    # A large rate keeps the gradient's digits. Half of an adapter has no gradient before the second step.
    steps, rate = (2, 1.0) if recipe.model.lora else (1, 1024.0)
    return Recipe(
        save_shrunken(recipe.model, stages, scratch / "model"),
        replace(
            data,
            max_length=min(data.max_length, _MOST_TOKENS),
            overlong="truncate",
            image=replace(data.image, max_pixels=min(data.image.max_pixels or _MOST_PIXELS, _MOST_PIXELS)),
            video=replace(
                data.video,
                max_frames=min(data.video.max_frames or _MOST_FRAMES, _MOST_FRAMES),
                max_pixels=min(data.video.max_pixels or _MOST_PIXELS, _MOST_PIXELS),
            ),
            max_rejected=1.0,
            path=tuple(map(_with_any_split, data.sources)) if data.validation else data.path,
            validation=None,
            shapes=None,
            workers=0,
            scheduler=None,
        ),
        scratch / "run",
        TrainSettings(
            steps=steps,
            global_batch=min(recipe.train.global_batch, max(2 * parallel.devices, _LEAST_ROWS), _MOST_ROWS),
            optimizer="sgd",
            lr=rate,
            lr_schedule="constant",
            grad_clip=None,
            precision="fp32",
        ),
        replace(parallel, device_type="cpu", microbatch_tokens=tokens),
        CheckpointSettings(every=1, background=False),
    )
