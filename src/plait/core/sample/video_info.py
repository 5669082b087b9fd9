"""A video as its header describes it, and which of its frames a model is shown."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from plait.core.sample.sizing import UNSIZED, Sizing


class Sampling(NamedTuple):
    fps: float
    max_frames: int

    def overridden(self, fps: float | None, max_frames: int | None) -> "Sampling":
        """What a model with this sampling of its own trains with, under these settings of `data.video`."""
        # Qwen3-VL's 768 frames would make a long video slow to thin and to decode.
        return Sampling(fps or self.fps, max_frames or min(self.max_frames, USUAL_SAMPLING.max_frames))


USUAL_SAMPLING = Sampling(fps=2.0, max_frames=64)


@dataclass(frozen=True)
class VideoInfo:
    size: tuple[int, int]
    """A frame's upright (width, height), within `data.video.max_pixels`."""
    length: int
    """The number of its frames."""
    rate: float
    """Frames a second. Frame k is what is on the screen at k / rate, also where a file's rate varies."""
    frames: tuple[int, ...] = ()
    """The numbers of those that are shown, ascending."""
    sizing: Sizing = UNSIZED
    presampled: bool = False
    """Whether it is a list of frames, all of which are meant to be shown."""
    taken: Mapping[int, float] = field(default_factory=dict, compare=False)
    """Where the rate varies: the second at which each frame was taken, and came on the screen."""

    @property
    def seconds(self) -> float:
        return self.length / self.rate

    @property
    def sampled_rate(self) -> float:
        """Frames shown a second. Time positions follow this, whatever rate was asked for."""
        return len(self.frames) / self.length * self.rate

    def time_of(self, frame: int) -> float:
        """In seconds, for a time stamp."""
        return self.taken.get(frame, frame / self.rate)

    def showing(self, frames: Sequence[int]) -> Self:
        """The other frames' times are left out, since it travels with each item."""
        taken = {frame: self.taken[frame] for frame in frames} if self.taken else {}
        return replace(self, frames=tuple(frames), taken=taken)

    def groups(self, size: int) -> list[Sequence[int]]:
        """The frames of each item. The last frame is repeated to fill the last."""
        padded = self.frames + self.frames[-1:] * (-len(self.frames) % size)
        return [padded[first : first + size] for first in range(0, len(padded), size)]


def evenly(video_info: VideoInfo, fps: float, most: int) -> list[int]:
    """Samples frames evenly from the first to the last."""
    count = max(1, min(round(fps * video_info.seconds), most, video_info.length))
    return [(video_info.length - 1) * at // max(1, count - 1) for at in range(count)]
