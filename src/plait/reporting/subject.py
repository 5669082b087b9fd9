"""What `plan` and `simulate` need of a recipe: its parts' sizes and its data's shapes, and no weights."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from plait.core.errors import PlaitError, RowError
from plait.core.parts import AUDIO, BACKBONE, IMAGE_GENERATOR, VISION, PartSize
from plait.core.shapes import SampleShape, count_samples
from plait.data.shapes_file import accepted_shapes
from plait.planner.inline import backbone_size, piece_sizes
from plait.planner.workload import Workload
from plait.recipe import EncoderSettings, GeneratorSettings, ModelSettings, Recipe, check_parts, check_shapes

if TYPE_CHECKING:
    from plait.models.interface import ModelSource

_LEAST_ROWS_MEASURED, _MOST_ROWS_MEASURED = 1024, 4096


def sizes_and_workload(recipe: Recipe) -> tuple[Mapping[str, PartSize], Workload]:
    if recipe.model.inline and not recipe.data.shapes:
        raise PlaitError(
            f"{recipe.model.inline[0]} has only dimensions, which cannot measure rows; give data.shapes"
        )
    data = recipe.data
    if data.shapes:
        sizes, shapes = sizes_of(recipe.model), accepted_shapes(data.shapes, data.max_length, data.overlong)
    else:
        source = _opened(recipe.model)
        sizes, shapes = source.sizes, _measure(recipe, source)
    check_parts(recipe, sizes)
    check_shapes(shapes, sizes)
    size = count_samples(recipe.train.global_batch, shapes)
    return sizes, Workload.of(shapes, size, recipe.train.seed, data.shuffle)


def sizes_of(model: ModelSettings) -> Mapping[str, PartSize]:
    """The sizes of a model's parts. If it is given by dimensions alone, PyTorch is never imported."""
    named = {phase: piece for phase, piece in model.pieces.items() if not piece.is_inline}
    pieces: dict[str, Any] = named
    rest = replace(
        model,
        lora=None,
        encoders=EncoderSettings(pieces.get(VISION), pieces.get(AUDIO)),
        generators=GeneratorSettings(pieces.get(IMAGE_GENERATOR)),
    )
    if model.backbone and model.backbone.is_inline:
        sizes = {BACKBONE: backbone_size(model.backbone)}
        if named:
            from plait.models.composed.composition import Composition

            sizes = {**Composition.sizes_for_width(sizes[BACKBONE].width, rest), **sizes}
    else:
        sizes = dict(_opened(rest).sizes)
    for phase in model.pieces.keys() - named.keys():
        sizes |= piece_sizes(phase, model.pieces[phase], sizes[BACKBONE].width)
    return dict(sorted(model.with_new_rows(model.lora.resize(sizes) if model.lora else sizes).items()))


def _opened(model: ModelSettings) -> "ModelSource":
    from plait.models.registry import open_model

    return open_model(model)


def _measure(recipe: Recipe, source: "ModelSource") -> list[SampleShape]:
    """The shapes of the rows that training would begin with."""
    from plait.data.dataset import open_dataset
    from plait.data.samples import SampleReader

    data, shapes, reason = recipe.data, [], ""
    reader = SampleReader.of(open_dataset(data.sources, data), source.preprocessor(), data)
    wanted = min(max(3 * recipe.train.global_batch, _LEAST_ROWS_MEASURED), _MOST_ROWS_MEASURED)
    rows = reader.batches(wanted, recipe.train.seed, shuffle=data.shuffle).indices(0)
    for row in sorted(rows) if data.shuffle else rows:
        try:
            shapes += [sample.shape for sample in reader.samples(row)]
        except RowError as error:
            reason = str(error)
    if not shapes:
        raise PlaitError(f"data.path: every row that was tried is rejected, the last since {reason}")
    return shapes
