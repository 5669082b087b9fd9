"""Choosing and resizing frames as a released model's own video processor does."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL.Image import Image
from transformers.video_utils import VideoMetadata

from plait.core.sample.preprocessor import Payload
from plait.core.sample.video_info import USUAL_SAMPLING, Sampling, VideoInfo
from plait.models.processing.pixels import Normalisation, as_bytes
from plait.models.processing.processor_files import ProcessorFiles
from plait.models.tiled import TilePreprocessor


def own_sampling(video_processor: Any) -> Sampling | None:
    """The usual one if it has no rate. None for a model without a video processor."""
    if video_processor is None:
        return None
    fps, *bounds = (getattr(video_processor, key, None) for key in ("fps", "num_frames", "max_frames"))
    return Sampling(fps, next(filter(None, bounds), USUAL_SAMPLING.max_frames)) if fps else USUAL_SAMPLING


def sampled_frames(video_processor: Any, video_info: VideoInfo, count: int) -> list[int]:
    metadata = VideoMetadata(video_info.length, video_info.rate, duration=video_info.seconds)
    numbers = video_processor.sample_frames(metadata, num_frames=count).tolist()
    # Those that step in floating point may give one more, past the end.
    return sorted({min(number, video_info.length - 1) for number in numbers[:count]})


def resized_frames(processor: ProcessorFiles, frames: Sequence[Image], size: tuple[int, int]) -> Payload:
    """An encoder normalises all its items as images, and a video processor may have other statistics."""
    resample = int(processor.video.resample)
    pixels = np.array([as_bytes(frame.resize(size, resample)) for frame in frames], np.uint8)
    return Normalisation.of(processor.medium).emulating(Normalisation.of(processor.video), pixels)


class VideoTilePreprocessor(TilePreprocessor):
    """For a model with a video processor that makes one tile of each frame."""

    def __init__(
        self, processor: ProcessorFiles, fillers: Sequence[int], marker: str, video_marker: str
    ) -> None:
        super().__init__(processor, fillers, marker, video_marker)
        self.video = processor.video
        self.sampling = own_sampling(self.video)

    def choose_frames(self, video_info: VideoInfo, fps: float, most: int) -> Sequence[int]:
        count = max(1, min(int(video_info.seconds * fps), most, video_info.length))
        return sampled_frames(self.video, video_info, count)

    def cut_frames(self, video_info: VideoInfo, frames: Sequence[Any]) -> Payload:
        return resized_frames(self.processor, frames, (self.tile, self.tile))[0]
