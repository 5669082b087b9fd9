"""Decoded samples and items as the tensors of a microbatch."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plait.core.parts import BACKBONE, GENERATORS
from plait.core.program import Microbatch
from plait.core.sample.preprocessor import UNSUPERVISED, Item, Payload, Sample, Weights
from plait.core.shape_table import ShapeTable
from plait.core.shapes import Ints, SampleShape
from plait.loader.packed_items import unpack_items
from plait.models.inputs import Inputs, ItemInputs, TextInputs

Arrays = Inputs[NDArray[Any]]
"""Inputs as NumPy arrays, since a worker would send each tensor through a shared file of its own."""


def collate_step(
    microbatches: Iterable[Microbatch],
    table: ShapeTable,
    samples: Mapping[int, Sample],
    failed: Collection[int],
    noise: tuple[int, int],
) -> dict[Microbatch, Arrays]:
    """Collates all but the items' payloads. `noise` is the run's seed and the step."""
    batch, numbers = (
        table.batch,
        {phase: table.number_items(phase) for phase in table.batch.generators},
    )

    def sample(at: int) -> Sample:
        # A row stands or falls with all its samples.
        return weightless_sample(table.shape_of(at)) if table.rows[at] in failed else samples[at]

    @cache
    def items_of(at: int) -> Mapping[str, Sequence[Item]]:
        shape = table.shape_of(at)
        is_dummy = table.rows[at] in failed or not shape.packed_items
        return weightless_sample(shape).items if is_dummy else unpack_items(shape.packed_items)

    def collate(phase: str, members: Sequence[int]) -> Arrays:
        if phase == BACKBONE:
            return collate_samples(list(map(sample, members)), batch.encoders, batch.generators)
        items = [items_of(at)[phase][place] for at, place in map(batch.items[phase].locate, members)]
        inputs = collate_items(items, [])
        if phase not in GENERATORS:
            return inputs
        # By the row and the image's place in it, so that neither the layout nor other rows change the noise.
        keys = [[column.item(member) for column in numbers[phase]] for member in members]
        seeds = [int(np.random.SeedSequence([*noise, *key]).generate_state(1, np.uint64)[0]) for key in keys]
        weights = np.array([item.weight for item in items], np.float32)
        return replace(inputs, seeds=seeds, loss_weights=weights)

    return {each: collate(each.phase, each.members) for each in microbatches}


def collate_samples(
    samples: Sequence[Sample], encoders: Sequence[str], generators: Sequence[str]
) -> TextInputs[NDArray[Any]]:
    """One packed sequence. Items' positions are listed phase by phase, as their rows are joined."""
    lengths = [len(sample.input_ids) for sample in samples]
    cu_seqlens = np.cumsum([0, *lengths])
    # A position predicts the next label of its own sample, never its neighbour's first.
    targets = np.concatenate([np.append(sample.labels[1:], UNSUPERVISED) for sample in samples])
    supervised = np.flatnonzero(targets != UNSUPERVISED)

    def positions(phases: Sequence[str]) -> list[Ints]:
        return [
            offset + item.start + np.arange(item.backbone_tokens)
            for phase in phases
            for offset, sample in zip(cu_seqlens, samples, strict=False)
            for item in sample.items.get(phase, ())
        ]

    slots = positions(encoders)
    counted = [np.arange(length) for length in lengths]
    if axes := max(0 if sample.positions is None else len(sample.positions) for sample in samples):
        counted = [
            np.tile(plain, (axes, 1)) if sample.positions is None else sample.positions
            for sample, plain in zip(samples, counted, strict=True)
        ]
    weights = None
    if any(sample.weights is not None for sample in samples):
        weights = np.concatenate([_shifted_weights(sample) for sample in samples])[supervised]
    return TextInputs(
        lengths=lengths,
        input_ids=np.concatenate([sample.input_ids for sample in samples]),
        position_ids=np.concatenate(counted, axis=-1),
        cu_seqlens=cu_seqlens.astype(np.int32),
        output_positions=np.concatenate([supervised, *positions(generators)]),
        targets=targets[supervised],
        feature_positions=np.concatenate(slots) if slots else None,
        item_spans=tuple((int(each[0]), int(each[-1]) + 1) for each in slots if len(each)),
        # Masks alone are in the labels already.
        loss_weights=weights if weights is not None and (weights != 1).any() else None,
    )


def _shifted_weights(sample: Sample) -> Weights:
    return np.ones(len(sample.labels), np.float32) if sample.weights is None else np.roll(sample.weights, -1)


def collate_items(items: Sequence[Item], payloads: Sequence[Payload]) -> ItemInputs[NDArray[Any]]:
    return ItemInputs(
        items=list(payloads),
        lengths=tuple(item.tokens for item in items),
        backbone_tokens=tuple(item.backbone_tokens for item in items),
        notes=tuple(item.note for item in items),
    )


def weightless_sample(shape: SampleShape) -> Sample:
    """Keeps a failed row's place in a program that is already compiled, and adds nothing to the loss."""
    items: dict[str, list[Item]] = {}
    start = 0
    for phase, listed in shape.items.items():
        for tokens, rows in listed:
            items.setdefault(phase, []).append(Item(0, 0, tokens, start, rows, weight=0.0))
            start += rows
    return Sample(np.zeros(shape.tokens, np.int64), np.full(shape.tokens, UNSUPERVISED, np.int64), items)
