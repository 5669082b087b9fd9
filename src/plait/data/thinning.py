"""Which frames of a row's videos are shown: those that the settings ask for, or the most that fit."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from plait.core.footage import Footage
from plait.core.parts import VISION
from plait.core.preprocessor import Preprocessor, Sample
from plait.recipe import VideoSettings


def thinned(
    videos: Sequence[Footage],
    tokenize: Callable[[Sequence[Footage]], Sample],
    preprocessor: Preprocessor,
    settings: VideoSettings,
    max_length: int,
) -> Sample:
    """All videos share one bound on their frames. If none is low enough, it is 1 and the sample too long.

    A model may shrink the frames of a longer video, so that more of them take fewer tokens, and bisection
    would miss those. This counts down, and passes over what cannot fit since fewer frames are never smaller.
    """

    def chosen(most: int) -> list[Footage]:
        return [
            replace(video, frames=tuple(preprocessor.choose_frames(video, settings.fps, most)))
            for video in videos
        ]

    def items(shown: Sequence[Footage]) -> list[int]:
        return [-(-len(video.frames) // preprocessor.frames_per_item) for video in shown]

    sample = tokenize(tried := chosen(settings.max_frames))
    tokens = _tokens_of_videos(sample, len(videos))
    for most in range(max((len(video.frames) for video in tried), default=0) - 1, 0, -1):
        if len(sample.input_ids) <= max_length:
            break
        fewer = chosen(most)
        # An item's grace for each video, since the text between frames varies in length.
        saved = sum(
            whole * (before - now + 1) / before
            for whole, before, now in zip(tokens, items(tried), items(fewer), strict=True)
        )
        if fewer != tried and (most == 1 or len(sample.input_ids) - saved <= max_length):
            sample = tokenize(tried := fewer)
            tokens = _tokens_of_videos(sample, len(videos))
    return sample


def _tokens_of_videos(sample: Sample, count: int) -> list[int]:
    """With those that wrap their frames."""
    if not count:
        return []
    owners = np.full(len(sample.input_ids), count)
    for item in sample.items[VISION]:
        if item.footage:
            owners[item.start : item.start + item.backbone_tokens] = item.source
    for start, stop in sample.media:
        owners[start:stop] = owners[start:stop].min(initial=count)
    return np.bincount(owners, minlength=count)[:count].tolist()
