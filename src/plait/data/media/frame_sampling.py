"""Which frames of a row's videos are shown: those that the settings ask for, or the most that fit."""

from collections.abc import Callable, Sequence

import numpy as np

from plait.core.arithmetic import ceil_div
from plait.core.errors import RowError
from plait.core.parts import VISION
from plait.core.sample.preprocessor import Preprocessor, Sample
from plait.core.sample.video_info import USUAL_SAMPLING, Sampling, VideoInfo
from plait.recipe import VideoSettings


def thinned(
    videos: Sequence[VideoInfo],
    tokenize: Callable[[Sequence[VideoInfo]], Sample],
    preprocessor: Preprocessor,
    settings: VideoSettings,
    max_length: int,
) -> Sample:
    """All videos share one bound on their frames. If none is low enough, it is 1 and the sample too long.

    A model may shrink the frames of a longer video, so that more of them take fewer tokens, and bisection
    would miss those. This counts down, and passes over what cannot fit since fewer frames are never smaller.
    """
    if not videos:
        return tokenize(videos)
    sampling = (preprocessor.sampling or USUAL_SAMPLING).overridden(settings.fps, settings.max_frames)

    def chosen(most: int) -> list[VideoInfo]:
        return [video.showing(_frames(video, preprocessor, sampling, most)) for video in videos]

    def items(shown: Sequence[VideoInfo]) -> list[int]:
        return [ceil_div(len(video.frames), preprocessor.frames_per_item) for video in shown]

    sample = tokenize(tried := chosen(sampling.max_frames))
    tokens = _tokens_of_videos(sample, len(videos))
    for most in range(max(len(video.frames) for video in tried) - 1, 0, -1):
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


def _frames(video: VideoInfo, preprocessor: Preprocessor, sampling: Sampling, most: int) -> Sequence[int]:
    """A row's `nframes` and `min_frames` outrank `most`, so that a row is rejected rather than thinned."""
    asked = video.sizing
    if asked.fps and asked.nframes:
        raise RowError("a video has both 'fps' and a number of frames; keep one")
    least = asked.nframes or min(asked.min_frames or 1, video.length)
    if least > video.length:
        raise RowError(f"the row asks for {least} frames of a video that has {video.length}")
    if least > sampling.max_frames:
        raise RowError(
            f"the row asks for {least} frames; raise data.video.max_frames ({sampling.max_frames})"
        )
    if asked.max_frames and least > asked.max_frames:
        raise RowError(f"the row asks for {least} frames, more than its 'max_frames' ({asked.max_frames})")
    most = asked.nframes or max(least, min(most, asked.max_frames or most))
    fps = asked.fps or (video.rate if video.presampled else sampling.fps)
    if video.presampled and fps >= video.rate and most >= video.length:
        return range(video.length)
    if least > 1:
        # A quarter of a frame more gives that count whether the model rounds it or cuts it off.
        fps = max(fps, (least + 0.25) / video.seconds)
    return preprocessor.choose_frames(video, fps, most)


def _tokens_of_videos(sample: Sample, count: int) -> list[int]:
    """The tokens of each video, including those that wrap its frames."""
    owners = np.full(len(sample.input_ids), count)
    for item in sample.items[VISION]:
        if item.video_info:
            owners[item.start : item.start + item.backbone_tokens] = item.source
    for start, stop in sample.media:
        owners[start:stop] = owners[start:stop].min(initial=count)
    return np.bincount(owners, minlength=count)[:count].tolist()
