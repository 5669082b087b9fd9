"""Decoded samples and items as the tensors of a microbatch."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from plait.core.parts import BACKBONE, GENERATORS
from plait.core.program import Microbatch
from plait.core.sample.preprocessor import UNSUPERVISED, Item, Payload, Sample, Weights
from plait.core.shape_table import ShapeTable
from plait.core.shapes import Ints, SampleShape
from plait.models.interface import Bundle

Arrays = dict[str, Any]
"""A bundle with arrays for its tensors, which a worker would send through a shared file each."""


def collate_step(
    microbatches: Iterable[Microbatch],
    census: ShapeTable,
    samples: Mapping[int, Sample],
    failed: Collection[int],
    noise: tuple[int, int],
) -> dict[Microbatch, Arrays]:
    """All but the `items`, which need not pass through here. `noise` is the run's seed and the step."""
    batch, numbers = census.batch, {phase: census.number_items(phase) for phase in census.batch.generators}

    def sample(at: int) -> Sample:
        # A row stands or falls with all its samples.
        return weightless_sample(census.shape_of(at)) if census.rows[at] in failed else samples[at]

    def collate(phase: str, members: Sequence[int]) -> Arrays:
        if phase == BACKBONE:
            return _pack(list(map(sample, members)), batch.encoders, batch.generators)
        places = map(batch.items[phase].locate, members)
        if phase not in GENERATORS:
            return {"notes": tuple(sample(at).items[phase][place].note for at, place in places)}
        # By the row and the image's place in it, so that neither the layout nor other rows change the noise.
        keys = [[column.item(member) for column in numbers[phase]] for member in members]
        seeds = [int(np.random.SeedSequence([*noise, *key]).generate_state(1, np.uint64)[0]) for key in keys]
        weights = [
            0.0 if census.rows[at] in failed else samples[at].weight_of(samples[at].items[phase][place])
            for at, place in places
        ]
        return _targets(seeds, weights)

    return {each: collate(each.phase, each.members) for each in microbatches}


def collate_samples(samples: Sequence[Sample], encoders: Sequence[str], generators: Sequence[str]) -> Bundle:
    return as_tensors(_pack(samples, encoders, generators))


def _pack(samples: Sequence[Sample], encoders: Sequence[str], generators: Sequence[str]) -> Arrays:
    """One packed sequence. Items' positions are listed phase by phase, as their rows are joined."""
    lengths = [len(sample.input_ids) for sample in samples]
    boundaries = np.cumsum([0, *lengths])
    # A position predicts the next label of its own sample, never its neighbour's first.
    targets = np.concatenate([np.append(sample.labels[1:], UNSUPERVISED) for sample in samples])
    supervised = np.flatnonzero(targets != UNSUPERVISED)

    def positions(phases: Sequence[str]) -> list[Ints]:
        return [
            offset + item.start + np.arange(item.backbone_tokens)
            for phase in phases
            for offset, sample in zip(boundaries, samples, strict=False)
            for item in sample.items.get(phase, ())
        ]

    slots = positions(encoders)
    counted = [np.arange(length) for length in lengths]
    if axes := max(0 if sample.positions is None else len(sample.positions) for sample in samples):
        counted = [
            np.tile(plain, (axes, 1)) if sample.positions is None else sample.positions
            for sample, plain in zip(samples, counted, strict=True)
        ]
    arrays = {
        "input_ids": np.concatenate([sample.input_ids for sample in samples]),
        "positions": np.concatenate(counted, axis=-1),
        "boundaries": boundaries.astype(np.int32),
        "read": np.concatenate([supervised, *positions(generators)]),
        "targets": targets[supervised],
        **({"slots": np.concatenate(slots)} if slots else {}),
    }
    if any(sample.weights is not None for sample in samples):
        weights = np.concatenate([_shifted_weights(sample) for sample in samples])[supervised]
        # Masks alone are in the labels already.
        if (weights != 1).any():
            arrays["loss_weights"] = weights
    spans = tuple((int(each[0]), int(each[-1]) + 1) for each in slots if len(each))
    return {"spans": spans, **arrays}


def _shifted_weights(sample: Sample) -> Weights:
    return np.ones(len(sample.labels), np.float32) if sample.weights is None else np.roll(sample.weights, -1)


def collate_items(payloads: Sequence[Payload], notes: Sequence[tuple[int, ...]] = ()) -> Bundle:
    """A blank has no note."""
    return {"items": list(map(torch.from_numpy, payloads)), "notes": tuple(notes) or ((),) * len(payloads)}


def collate_targets(payloads: Sequence[Payload], seeds: Sequence[int], counted: Sequence[bool]) -> Bundle:
    return as_tensors({"items": list(payloads), **_targets(seeds, counted)})


def _targets(seeds: Sequence[int], counted: Sequence[float]) -> Arrays:
    """`counted` has the weight of each image's loss."""
    return {"notes": ((),) * len(seeds), "seeds": list(seeds), "counted": np.array(counted, np.float32)}


def as_tensors(arrays: Arrays) -> Bundle:
    return map_values(arrays, np.ndarray, torch.from_numpy)


def map_values(bundle: Mapping[str, Any], kind: type, change: Callable[[Any], Any]) -> Bundle:
    """Changes those of a `kind`, also in lists."""

    def changed(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(changed, value))
        return change(value) if isinstance(value, kind) else value

    return {name: changed(value) for name, value in bundle.items()}


def weightless_sample(shape: SampleShape) -> Sample:
    """Keeps a failed row's place in a program that is already compiled, and adds nothing to the loss."""
    items: dict[str, list[Item]] = {}
    start = 0
    for phase, listed in shape.items.items():
        for tokens, rows in listed:
            items.setdefault(phase, []).append(Item(0, 0, tokens, start, rows))
            start += rows
    return Sample(np.zeros(shape.tokens, np.int64), np.full(shape.tokens, UNSUPERVISED, np.int64), items)
