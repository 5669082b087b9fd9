"""The size and the frames that a row asks for one of its images or videos, and the scaling down of images."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple


class FinalSize(NamedTuple):
    """The size at which a model sees an image, which its processor's bounds no longer change."""

    width: int
    height: int


@dataclass(frozen=True)
class Sizing:
    """Named as Qwen's rows name them. In a video, pixels are those of each frame."""

    min_pixels: int | None = None
    max_pixels: int | None = None
    detail_pixels: int | None = None
    """What OpenAI's `detail` leaves. Unlike `max_pixels`, it never lifts a processor's own bound."""
    total_pixels: int | None = None
    """Of a whole video, in which the frames of one item count once."""
    resized_width: int | None = None
    resized_height: int | None = None
    fps: float | None = None
    nframes: int | None = None
    min_frames: int | None = None
    max_frames: int | None = None
    may_describe: bool = False
    """Whether `fps` and `nframes` are columns of the row, which often only state the file's own."""

    @property
    def resized(self) -> tuple[int, int] | None:
        if self.resized_width and self.resized_height:
            return self.resized_width, self.resized_height
        return None

    @property
    def least_pixels(self) -> int:
        return max(self.min_pixels or 0, math.prod(self.resized or [0]))

    def over(self, wider: "Sizing") -> "Sizing":
        """With what it leaves open taken from `wider`. A rate or a count of frames displaces both."""
        timing = self if self.fps or self.nframes else wider
        merged = replace(wider, **{key: value for key, value in vars(self).items() if value})
        return replace(merged, fps=timing.fps, nframes=timing.nframes, may_describe=timing.may_describe)


UNSIZED = Sizing()


def capped_size(size: tuple[int, int], max_pixels: int | None) -> tuple[int, int]:
    """The largest size of that shape with at most so many pixels."""
    width, height = size
    if max_pixels is None or width * height <= max_pixels:
        return size
    # A thin image keeps one pixel across, which its length then pays for.
    new_width, new_height = math.isqrt(max_pixels * width // height), math.isqrt(max_pixels * height // width)
    return min(max(new_width, 1), max_pixels), min(max(new_height, 1), max_pixels)
