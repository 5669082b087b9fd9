"""Decoded samples and items as the tensors of a microbatch."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from plait.core.preprocessor import UNSUPERVISED, Item, Payload, Sample
from plait.core.shapes import Ints, SampleShape
from plait.models.family import Bundle


def collate_samples(samples: Sequence[Sample], encoders: Sequence[str], generators: Sequence[str]) -> Bundle:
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
    spans = tuple((int(each[0]), int(each[-1]) + 1) for each in slots if len(each))
    return {"spans": spans, **{name: torch.from_numpy(array) for name, array in arrays.items()}}


def collate_items(payloads: Sequence[Payload], notes: Sequence[tuple[int, ...]] = ()) -> Bundle:
    """A blank has no note."""
    return {"items": list(map(torch.from_numpy, payloads)), "notes": tuple(notes) or ((),) * len(payloads)}


def collate_targets(payloads: Sequence[Payload], seeds: Sequence[int], counted: Sequence[bool]) -> Bundle:
    return {**collate_items(payloads), "seeds": list(seeds), "counted": torch.tensor(counted)}


def map_tensors(bundle: Mapping[str, Any], change: Callable[[Tensor], Tensor]) -> Bundle:
    def changed(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(changed, value))
        return change(value) if isinstance(value, Tensor) else value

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
