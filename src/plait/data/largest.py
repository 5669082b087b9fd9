"""The shapes of the largest samples that a length and the processor's limits on media allow."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate, cycle, takewhile

from plait.core.errors import RowError
from plait.core.parts import AUDIO, GENERATORS
from plait.core.sample.conversation import AudioSlot, ImageSlot, Turn
from plait.core.sample.preprocessor import Preprocessor
from plait.core.shapes import SampleShape

Items = Sequence[tuple[int, int]]

# Media are tried from this side and this duration downwards, until one fits in a sample.
_LARGEST_SIDE, _LONGEST_S = 8192, 600
_SCALES = [0.9**power for power in range(64)]


def largest_shapes(
    preprocessor: Preprocessor, length: int, microbatch_tokens: int, typical: Sequence[SampleShape]
) -> list[SampleShape]:
    """Samples of that `length`: one of text, and for each phase one filled with its largest image or clip.

    A `typical` item, such as a video's, gets one too if it has more tokens for each of the backbone's.
    """
    shapes = [SampleShape(length, length - 1)]
    for phase in sorted(preprocessor.phases):
        media = list(filter(None, [_largest_input(preprocessor, phase, length)]))
        seen = [[item] for shape in typical for item in shape.items.get(phase, ()) if item[1] < length]
        if (densest := max([*media, *seen], key=_density, default=None)) and densest not in media:
            media.append(densest)
        for one in media:
            totals = takewhile(lambda rows: rows < length, accumulate(rows for _, rows in cycle(one)))
            items = [item for item, _ in zip(cycle(one), totals, strict=False)]
            if phase in GENERATORS:
                # Its passes are freed one by one, so more than a microbatch would only take time.
                items = items[: max(1, microbatch_tokens // one[0][0])]
            text = length - sum(rows for _, rows in items)
            shapes.append(SampleShape(text, text - 1, {phase: items}))
    return shapes


def _largest_input(preprocessor: Preprocessor, phase: str, length: int) -> Items:
    slot = AudioSlot() if phase == AUDIO else ImageSlot("target" if phase in GENERATORS else "input")
    turns = [Turn("user", (slot, "a")), Turn("assistant", ("a",))]
    for scale in _SCALES:
        side, samples = round(scale * _LARGEST_SIDE), round(scale * _LONGEST_S * preprocessor.sampling_rate)
        sizes, clips = ([], [samples]) if phase == AUDIO else ([(side, side)], [])
        with suppress(RowError):
            if (shape := preprocessor.tokenize(turns, sizes, clips).shape).tokens <= length:
                return shape.items.get(phase, [])
    return []


def _density(items: Items) -> float:
    return sum(tokens for tokens, _ in items) / max(1, sum(rows for _, rows in items))
