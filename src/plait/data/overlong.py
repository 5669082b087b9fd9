"""`data.overlong`: what becomes of a sample with more tokens than `data.max_length`."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Literal

import numpy as np

from plait.core.errors import RowError
from plait.core.parts import GENERATORS
from plait.core.sample.preprocessor import UNSUPERVISED, Sample
from plait.core.shapes import SampleShape

Overlong = Literal["reject", "truncate", "split"]


def teaches(sample: Sample) -> bool:
    drawn = (item for phase in GENERATORS for item in sample.items.get(phase, ()))
    return bool(sample.shape.supervised) or any(map(sample.weight_of, drawn))


def truncate(sample: Sample, most: int) -> Sample:
    """Keeps a sample's first tokens, without an image or a clip that the limit would cut."""
    kept = _part(sample, 0, _outside_media(sample, most))
    if not teaches(kept):
        raise RowError(f"nothing is supervised within the first data.max_length ({most}) tokens")
    return kept


def split(
    sample: Sample, most: int, opening_token: int, *, supervise_all: bool, unmarked: Sample | None = None
) -> list[Sample]:
    """Splits a sample into parts that together have all its labels, after an answer where it can.

    `unmarked` is the same sample without its row's loss weights. Its labels show where masked answers end.
    """
    plain = unmarked or sample
    ends = [] if supervise_all else _ends_of_answers(plain)
    # What follows the last answer teaches nothing, unless it has a loss weight.
    length = max([ends[-1], *_ends_of_answers(sample)]) if ends else len(sample.input_ids)
    parts, start = [], 0
    while start < length:
        opening = [opening_token] if start else []
        stop = _outside_media(sample, min(start + most - len(opening), length))
        if stop <= start:
            raise RowError(_no_room(sample, start, most))
        if stop < length and (fitting := bisect_right(ends, stop)) and ends[fitting - 1] > start:
            stop = ends[fitting - 1]
        if teaches(part := _part(sample, start, stop, opening)):
            parts.append(part)
        elif not supervise_all and not teaches(_part(plain, start, stop, opening)):
            raise RowError(f"a question leaves no room for its answer within data.max_length ({most})")
        start = stop
    return parts


def fit_shape(shape: SampleShape, most: int, overlong: Overlong) -> list[SampleShape]:
    """What becomes of a sample of which only the counts are known, if its items come before its text."""
    if shape.tokens <= most:
        return [shape]
    if overlong == "reject":
        return []
    parts: list[dict[str, list[tuple[int, int]]]] = [{}]
    room = most
    for phase, item in ((phase, item) for phase, items in shape.items.items() for item in items):
        if item[1] > room:
            if overlong == "truncate" or item[1] > most:
                return []
            parts.append({})
            room = most
        parts[-1].setdefault(phase, []).append(item)
        room -= item[1]
    texts = [0] * (len(parts) - 1) + [min(room, shape.text)]
    if overlong == "split":
        texts += [min(most, shape.text - start) for start in range(room, shape.text, most)]
    return [
        SampleShape(
            text, text * shape.supervised // max(1, shape.text), items or {}, shape.continues or at > 0
        )
        for at, (text, items) in enumerate(zip_longest(texts, parts))
    ]


def _ends_of_answers(sample: Sample) -> list[int]:
    """The positions where runs of labels stop. An image or a clip inside an answer does not end it."""
    inside = sample.labels != UNSUPERVISED
    for start, stop in sample.media:
        inside[start:stop] = inside[start] or (start > 0 and inside[start - 1])
    return (np.flatnonzero(inside & ~np.append(inside[1:], False)) + 1).tolist()


def _outside_media(sample: Sample, place: int) -> int:
    """Moves a position that lies inside an image or a clip back to its start."""
    if before := bisect_left(sample.media, (place,)):
        start, stop = sample.media[before - 1]
        return start if place < stop else place
    return place


def _no_room(sample: Sample, start: int, most: int) -> str:
    if start not in (stops := dict(sample.media)):
        return f"data.max_length ({most}) leaves no room for a token to predict"
    return (
        f"an image or a clip takes {stops[start] - start} tokens, "
        f"which no part within data.max_length ({most}) has room for"
    )


def _part(sample: Sample, start: int, stop: int, opening: Sequence[int] = ()) -> Sample:
    shift, lead = len(opening) - start, np.array(opening, np.int64)
    if (positions := sample.positions) is not None:
        # A part begins outside any image, where all axes agree.
        kept = positions[:, start:stop] - positions[0, start] + len(opening)
        positions = np.hstack([np.tile(np.arange(len(opening)), (len(kept), 1)), kept])
    return Sample(
        np.concatenate([lead, sample.input_ids[start:stop]]),
        np.concatenate([np.full_like(lead, UNSUPERVISED), sample.labels[start:stop]]),
        {
            phase: [replace(item, start=item.start + shift) for item in items if start <= item.start < stop]
            for phase, items in sample.items.items()
        },
        [(first + shift, last + shift) for first, last in sample.media if start <= first < stop],
        positions=positions,
        weights=None if sample.weights is None else np.pad(sample.weights[start:stop], (len(opening), 0)),
    )
