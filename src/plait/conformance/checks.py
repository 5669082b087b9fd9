"""A family's parts, packed and cut into stages, against its unmodified class on one sample at a time."""

import os
import pickle
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from plait.conformance.examples import Example, examples
from plait.core.parts import BACKBONE, PartSize, projector_of
from plait.core.sample.preprocessor import UNSUPERVISED
from plait.loader.collate import collate_items, collate_samples
from plait.loader.host_to_device import pin
from plait.models.inputs import Inputs
from plait.models.interface import Model, ModelSource
from plait.models.registry import open_model
from plait.models.sublayers import find_sublayers
from plait.models.weights.saving import ShardWriter
from plait.models.weights.tensor_files import find_tensors
from plait.parallel.stage_module import StageModule
from plait.recipe import ModelSettings

_TOLERANCE = 1e-4
_CPU = torch.device("cpu")


def check_family(folder: str | os.PathLike[str], **processor: Any) -> None:
    """Raises an `AssertionError` that says what is wrong. `folder` holds a small model with its processor."""
    source = open_model(ModelSettings(str(folder), processor=processor))
    preprocessor = pickle.loads(pickle.dumps(source.preprocessor()))
    module = source.lazy_model().filled().eval()
    model, rows = source.split(module), examples(preprocessor, seed=0)
    _check_sizes(source.sizes, model)
    logits = _packed_logits(source.sizes, model, rows)
    _check_gradients(source, module, model, logits, rows)
    _check_neighbours(source.sizes, model, rows, examples(preprocessor, seed=1)[2], logits)
    (phase,) = preprocessor.phases
    blanks = [
        Example(
            replace(row.sample, items={phase: [replace(item, note=()) for item in row.sample.items[phase]]}),
            [preprocessor.blank(phase, item.tokens) for item in row.sample.items[phase]],
        )
        for row in rows
    ]
    _require(
        _packed_logits(source.sizes, model, blanks).isfinite().all(), "blank items give no finite logits"
    )
    _check_export(source, str(folder))


def _require(holds: object, complaint: str) -> None:
    if not holds:
        raise AssertionError(complaint)


def _check_sizes(sizes: Mapping[str, PartSize], model: Model) -> None:
    _require(sizes.keys() == model.parts.keys(), "`sizes` and `split` name different parts")
    tied = any(model.vocabulary.weight is weight for weight in model.parts[BACKBONE].parameters(slice(0, 0)))
    _require(sizes[BACKBONE].tied == tied, "the size of backbone is wrong about tied embeddings")
    for name, part in model.parts.items():
        size = sizes[name]
        _require(
            size.blocks == max(1, len(part.layers)), f"the size of {name} has the wrong number of blocks"
        )
        for block in part.layers if size.heads > 1 else ():
            try:
                find_sublayers(block)
            except ValueError:
                raise AssertionError(
                    f"plait cannot split the blocks of {name}; give its size heads=1"
                ) from None


def _in_stages(name: str, size: PartSize, model: Model, inputs: Inputs) -> Tensor:
    """Runs a part with a pipeline stage for each block."""
    stage_module = StageModule(model.parts[name], width=size.width)
    for block in range(size.blocks - 1):
        rows = stage_module(inputs, slice(block, block + 1)).hidden
        shape = sum(inputs.lengths), size.width * (1 + sum(block + 1 in each for each in size.deepstack))
        _require(
            rows.shape == shape, f"block {block} of {name} gives {tuple(rows.shape)}, but {shape} is promised"
        )
        inputs = replace(inputs, features=rows)
    return stage_module(inputs, slice(size.blocks - 1, None)).hidden


def _packed_logits(sizes: Mapping[str, PartSize], model: Model, rows: Sequence[Example]) -> Tensor:
    """Returns the logits at the supervised positions of the packed rows."""
    samples = [row.sample for row in rows]
    (phase,) = samples[0].items
    items = [item for sample in samples for item in sample.items[phase]]
    inputs = pin(collate_items(items, [each for row in rows for each in row.payloads]), _CPU)
    encoded = _in_stages(phase, sizes[phase], model, inputs)
    features = model.parts[projector_of(phase)](replace(inputs, features=encoded))
    _require(
        len(features) == sum(item.backbone_tokens for item in items),
        "the projector gives other rows than the pieces promise",
    )
    inputs = replace(pin(collate_samples(samples, [phase], []), _CPU), features=features)
    return model.vocabulary(_in_stages(BACKBONE, sizes[BACKBONE], model, inputs))


def _check_gradients(
    source: ModelSource, module: Any, model: Model, logits: Tensor, rows: Sequence[Example]
) -> None:
    stock, expected, targets = source.lazy_model().filled().eval(), [], []
    for row in rows:
        (phase,), labels = row.sample.items, torch.from_numpy(row.sample.labels[1:])
        arguments = source.forward_arguments(row.sample, {phase: list(map(torch.from_numpy, row.payloads))})
        input_ids = torch.from_numpy(row.sample.input_ids)[None]
        outputs = stock(input_ids=input_ids, attention_mask=torch.ones_like(input_ids), **arguments)
        expected.append(outputs.logits[0, :-1][labels != UNSUPERVISED])
        targets.append(labels[labels != UNSUPERVISED])
    error = (logits - torch.cat(expected)).norm() / logits.norm()
    _require(error < _TOLERANCE, f"the logits differ from the unmodified model's by {error:.1e}")
    for each in (logits, torch.cat(expected)):
        cross_entropy(each, torch.cat(targets)).backward()
    true = {name: weight.grad for name, weight in stock.named_parameters() if weight.grad is not None}
    # Some, such as those of key biases, are zero but for rounding.
    floor = 1e-3 * max(gradient.norm() for gradient in true.values())
    held = {weight for part in model.parts.values() for weight in part.parameters()}
    fixed = {weight for part in model.parts.values() for weight in part.fixed}
    for name, weight in module.named_parameters():
        if weight in fixed or (name not in true and weight not in held):
            continue
        _require(name in true, f"{name} never gets a gradient; list it as fixed, or leave it out")
        _require(weight in held and weight.grad is not None, f"{name} should learn, but no part trains it")
        error = (weight.grad - true[name]).norm() / true[name].norm().clamp(min=floor)
        _require(
            error < _TOLERANCE, f"the gradient of {name} differs from the unmodified model's by {error:.1e}"
        )


@torch.no_grad()
def _check_neighbours(
    sizes: Mapping[str, PartSize], model: Model, rows: Sequence[Example], other: Example, logits: Tensor
) -> None:
    """The third row's media and its first answer token are changed."""
    input_ids = other.sample.input_ids.copy()
    input_ids[(other.sample.labels != UNSUPERVISED).argmax()] = input_ids[-1]
    other = replace(other, sample=replace(other.sample, input_ids=input_ids))
    changed = _packed_logits(sizes, model, [*rows[:2], other, *rows[3:]]) - logits
    moved = [each.abs().max() > 1e-6 for each in changed.split([row.sample.shape.supervised for row in rows])]
    _require(moved.pop(2), "changing a sample does not change its logits")
    _require(not any(moved), "changing a packed sample changes its neighbours' logits")


def _check_export(source: ModelSource, folder: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        ShardWriter(source.lazy_model(), Path(scratch)).write()
        source.save_processor(Path(scratch))
        base, exported = (find_tensors(each, "main", "model.safetensors") for each in (folder, scratch))
        _require(
            exported.keys() <= base.keys(),
            f"an export renames tensors: {sorted(exported.keys() - base.keys())[:3]}",
        )
        open_model(ModelSettings(scratch)).preprocessor()
