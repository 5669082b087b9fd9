"""Inputs of the right shapes but without data, for measuring a step's time and memory."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from plait.core.parts import BACKBONE
from plait.core.program import Microbatch
from plait.core.sample.preprocessor import Preprocessor, Sample
from plait.core.shape_table import ShapeTable
from plait.core.shapes import SampleShape
from plait.loader.collate import collate_step, weightless_sample
from plait.loader.host_to_device import as_meta, pin
from plait.models.inputs import Inputs, ItemInputs


def dummy_inputs(
    microbatches: Sequence[Microbatch], table: ShapeTable, preprocessor: Preprocessor, device: torch.device
) -> dict[Microbatch, Inputs]:
    needed = {member for each in microbatches if each.phase == BACKBONE for member in each.members}
    samples = {at: _dummy_sample(table.shape_of(at)) for at in needed}
    inputs = {}
    # Without their packed items, the items are dummies too.
    table = replace(table, packed_items=b"")
    for each, arrays in collate_step(microbatches, table, samples, (), (0, 0)).items():
        if isinstance(arrays, ItemInputs):
            items = [preprocessor.blank(each.phase, tokens) for tokens in arrays.lengths]
            arrays = replace(arrays, items=items)
        inputs[each] = as_meta(arrays) if each.phase != BACKBONE and each.stage else pin(arrays, device)
    return inputs


def _dummy_sample(shape: SampleShape) -> Sample:
    sample = weightless_sample(shape)
    sample.labels[len(sample.labels) - shape.supervised :] = 0
    return sample
