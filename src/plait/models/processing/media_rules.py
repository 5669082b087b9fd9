"""How a model takes sizes, frames and boxes, unless its family says otherwise."""

from collections.abc import Sequence
from dataclasses import replace

from plait.core.errors import RowError
from plait.core.sample.boxes import WHOLE, BoxConvention, Window
from plait.core.sample.sizing import Sizing, capped_size
from plait.core.sample.video_info import Sampling, VideoInfo, evenly

_ENLARGING = ("min_pixels", "total_pixels", "resized_height")


class MediaRules:
    """For a model that brings images to sizes of its own, so that a row can only scale them down first."""

    boxes = BoxConvention()
    sampling: Sampling | None = None

    def window(self, size: tuple[int, int], alone: bool) -> Window:
        return WHOLE

    def fit_image(self, size: tuple[int, int], sizing: Sizing) -> tuple[int, int]:
        for key in _ENLARGING:
            if getattr(sizing, key):
                raise RowError(
                    f"'{key}' cannot be obeyed, since this model chooses its images' sizes itself; "
                    "remove it, or give 'max_pixels'"
                )
        return capped_size(size, sizing.max_pixels)

    def fit_video(self, video_info: VideoInfo) -> VideoInfo:
        return replace(video_info, size=self.fit_image(video_info.size, video_info.sizing))

    def choose_frames(self, video_info: VideoInfo, fps: float, most: int) -> Sequence[int]:
        return evenly(video_info, fps, most)
