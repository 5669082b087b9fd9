"""Rows of random media, as a family's preprocessor lays them out."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL import Image

from plait.core.parts import AUDIO
from plait.core.sample.conversation import AudioSlot, ImageSlot, Slot, Turn, VideoSlot
from plait.core.sample.preprocessor import Payload, Preprocessor, Sample
from plait.core.sample.video_info import VideoInfo

_SIZES = [(64, 48), (37, 90), (120, 31)]
_SECONDS = [0.83, 0.37, 2.6]


@dataclass(frozen=True)
class Example:
    sample: Sample
    payloads: Sequence[Payload]


def examples(preprocessor: Preprocessor, seed: int) -> list[Example]:
    """One medium, none, and two. Then, for a model that sees, a video alone and one beside an image."""
    rng, (phase,) = np.random.default_rng(seed), preprocessor.phases

    def image(size: tuple[int, int]) -> Image.Image:
        return Image.fromarray(rng.integers(256, size=(*size[::-1], 3), dtype=np.uint8))

    def example(media: Sequence[Any], video_length: int = 0) -> Example:
        slots: list[Slot] = [AudioSlot() if phase == AUDIO else ImageSlot() for _ in media]
        video_info = VideoInfo((56, 40), max(1, video_length), 3.0)
        video_info = replace(video_info, frames=tuple(preprocessor.choose_frames(video_info, 2, 8)))
        question = (*([VideoSlot()] if video_length else []), "What is this?", *slots)
        turns = [Turn("user", question), Turn("assistant", ("It is only noise, " * (1 + len(media)),))]
        extents: Any = [each.size for each in media]
        sizes, lengths = ((), extents) if phase == AUDIO else (extents, ())
        sample = preprocessor.tokenize(turns, sizes, lengths, [video_info])
        groups = video_info.groups(preprocessor.frames_per_item)
        payloads = [
            preprocessor.cut_frames(video_info, [image(video_info.size) for _ in groups[item.piece]])
            if item.video_info
            else preprocessor.cut(phase, media[item.source])[item.piece]
            for item in sample.items[phase]
        ]
        return Example(sample, payloads)

    if phase == AUDIO:
        lengths = [round(seconds * preprocessor.sampling_rate) for seconds in _SECONDS]
        sounds = [rng.uniform(-0.5, 0.5, length).astype(np.float32) for length in lengths]
        return [example(sounds[:1]), example([]), example(sounds[1:])]
    images = list(map(image, _SIZES))
    return [example(images[:1]), example([]), example(images[1:]), example([], 10), example(images[:1], 5)]
