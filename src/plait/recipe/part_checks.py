"""Checking a recipe against the parts that its model turns out to have."""

from collections.abc import Collection, Iterator, Sequence

from plait.core.errors import PlaitError
from plait.core.parts import BACKBONE, PART_NAMES, PHASE_NAMES, PartSize
from plait.core.shapes import SampleShape
from plait.recipe.pieces import PIECE_KEYS
from plait.recipe.settings import DEFAULT, Recipe, TrainSettings


def check_parts(recipe: Recipe, parts: Collection[str]) -> None:
    """Raise a `PlaitError` unless the recipe suits a model of these parts, projectors included."""
    present = [part for part in PART_NAMES if part in parts]
    phases = [phase for phase in PHASE_NAMES if phase in parts]
    schedule = recipe.parallel.schedule
    _check_names("model.freeze", recipe.model.freeze, "parts", present)
    if lora := recipe.model.lora:
        _check_names("model.lora.parts", lora.parts, "parts", present)
        _check_names("model.lora.also_train", lora.also_train, "parts", present)
    _check_names("train.lr", recipe.train.lr, "parts", present)
    _check_names("parallel.schedule.balance", schedule.balance, "phases", phases)
    _check_names("parallel.schedule.cost_model", schedule.cost_model, "phases", phases)
    _check_names("parallel.layout", recipe.parallel.layout.given, "phases", phases)
    trainable = [part for part in present if part not in recipe.model.frozen]
    if not trainable:
        raise PlaitError("model.freeze lists every part of the model, so nothing would train. Leave one out.")
    named = (*lora.parts, *lora.also_train) if lora else set(trainable) - set(recipe.model.freeze)
    for part in trainable:
        _check_rate(recipe.train, part, is_required=part in named or not recipe.train.lr)


def stays_random(recipe: Recipe, *, has_new_tokens: bool) -> Iterator[str]:
    """A warning for each thing that is new, and that the recipe keeps from training."""
    model = recipe.model
    for part in model.new_projectors:
        if part in model.freeze:
            yield f"{part} is new, and stays random, since model.freeze lists it."
        elif part in model.frozen:
            yield f"{part} is new, and stays random, since model.train_new lacks projectors."
        elif not recipe.train.peak_lr(part):
            yield f"{part} is new, and stays random, since its train.lr is 0."
    if has_new_tokens:
        tokens = "New tokens, such as a generator's <|draw|>, stay random, since"
        if model.freezes_vocabulary and not model.trains_new_tokens:
            yield f"{tokens} model.train_new lacks tokens."
        elif not recipe.train.peak_lr(BACKBONE):
            yield f"{tokens} the backbone's train.lr is 0."


def check_length(recipe: Recipe, backbone: PartSize) -> None:
    if backbone.longest and recipe.data.max_length > backbone.longest:
        raise PlaitError(
            f"data.max_length is {recipe.data.max_length}, but beyond {backbone.longest} tokens this model "
            "rescales its rotary positions, which is not exact when samples are packed; lower it to that"
        )


def check_shapes(shapes: Sequence[SampleShape], parts: Collection[str]) -> None:
    if lacking := sorted({phase for shape in shapes for phase in shape.items if phase not in parts}):
        raise PlaitError(
            f"data.shapes has {lacking[0]} items, but the model has no {PIECE_KEYS[lacking[0]]}; add one"
        )


def _check_names(key: str, setting: object, noun: str, present: Sequence[str]) -> None:
    names = setting if isinstance(setting, tuple | list | dict) else ()
    if lacking := [name for name in names if name not in (*present, DEFAULT)]:
        raise PlaitError(
            f"{key} names {' and '.join(lacking)}, which the model lacks. "
            f"Name only its {noun}: {', '.join(present)}."
        )


def _check_rate(train: TrainSettings, part: str, *, is_required: bool) -> None:
    if is_required and train.given_lr(part) is None:
        raise PlaitError(
            f"train.lr has no rate for {part}. "
            f"Add train.lr.{part} or train.lr.{DEFAULT}, or list {part} in model.freeze."
        )
    peak = train.peak_lr(part)
    if train.min_lr > peak and train.lr_schedule != "constant":
        raise PlaitError(f"train.min_lr is above the train.lr of {part}, {peak:g}. Lower it.")
