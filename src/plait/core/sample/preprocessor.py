"""What the data pipeline needs from a model family."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import numpy as np
from numpy.typing import NDArray

from plait.core.parts import VISION
from plait.core.sample.boxes import BoxConvention, Window
from plait.core.sample.conversation import Turn
from plait.core.sample.sizing import Sizing
from plait.core.sample.video_info import Sampling, VideoInfo
from plait.core.shapes import Ints, SampleShape

if TYPE_CHECKING:
    from PIL.Image import Image

UNSUPERVISED = -100

Weights = NDArray[np.float32]
"""A factor on the loss for each token."""
Sound = NDArray[np.float32]
"""One channel, from -1 to 1, at the preprocessor's sampling rate."""
Payload = NDArray[np.uint8] | NDArray[np.float32]
"""What an item is computed from: pixels as bytes, channels first, or an audio encoder's input."""


@dataclass(frozen=True)
class Item:
    """The least work of an encoder or generator that can move alone, and its place in the sample."""

    source: int
    """Which of the row's images it comes from, or of its clips in the audio phase, or of its videos."""
    piece: int
    """Which of that image's tiles, that clip's windows, or that video's groups of frames it is."""
    tokens: int
    start: int
    backbone_tokens: int
    video_info: VideoInfo | None = None
    """The video that it comes from, if any."""
    note: tuple[int, ...] = ()
    """What else its encoder must know of it, such as its image's size."""
    weight: float = 1.0
    """The factor on a generated image's loss, which the data loader copies from `Sample.weight_of`."""


@dataclass(frozen=True, eq=False)
class Sample:
    """A row, or a part of one, as the backbone sees it. Labels are unshifted."""

    input_ids: Ints
    labels: Ints
    items: Mapping[str, Sequence[Item]]
    media: Sequence[tuple[int, int]] = ()
    """The start and stop of each whole image and clip, with the tokens that wrap it."""
    continues: bool = False
    """Whether it comes from the same row as the sample before it."""
    positions: Ints | None = None
    """(axes, tokens), in a model whose positions do not simply count its tokens."""
    weights: Weights | None = None
    """Unshifted, like the labels, and read only at labels and drawings. None weighs them all 1."""
    postponed: tuple[int, ...] = ()
    """The turns of answers that have no labels here, since the template shows them otherwise than served."""

    def weight_of(self, target: Item) -> float:
        """A generated image's loss has the weight of the token that starts it."""
        return 1.0 if self.weights is None else float(self.weights[target.start - 1])

    @property
    def shape(self) -> SampleShape:
        items = {
            phase: [(item.tokens, item.backbone_tokens) for item in listed]
            for phase, listed in self.items.items()
            if listed
        }
        filled = sum(rows for listed in items.values() for _, rows in listed)
        # Nothing predicts the first token, so its label never counts.
        supervised = int(np.count_nonzero(self.labels[1:] != UNSUPERVISED))
        has_video_file = any(
            item.video_info and not item.video_info.presampled for item in self.items.get(VISION, ())
        )
        return SampleShape(len(self.input_ids) - filled, supervised, items, self.continues, has_video_file)


class Preprocessor(Protocol):
    """Picklable, since it runs in worker processes. Its methods raise `RowError` for a bad row."""

    phases: Collection[str]
    """The model's encoders and generators."""
    sampling_rate: int
    """Of the audio encoder, or 0 without one."""
    frames_per_item: int
    """The number of a video's frames that make one item."""
    sampling: Sampling | None
    """How its video processor chooses frames when told nothing. None if that has no rate of its own."""
    end_ids: Sequence[int]
    """The tokens at which generation must stop, since training ends answers and documents with them."""
    ends_answers: bool
    """Whether the chat template closes an answer with a token, from which the model learns to stop."""
    control_tokens: Collection[str]
    """Those that frame turns or stand for media. A row's text is never one of them."""
    opening_token: int
    """Opens each later part of a split row, so that the token after it is predicted."""
    boxes: BoxConvention

    def tokenize(
        self,
        turns: Sequence[Turn],
        image_sizes: Sequence[tuple[int, int]],
        clip_lengths: Sequence[int] = (),
        videos: Sequence[VideoInfo] = (),
        *,
        as_prompt: bool = False,
        supervise_all: bool = False,
    ) -> Sample:
        """Lay a conversation out from its text, its images' upright (width, height) and its clips' samples.

        The model must have a phase for each of them. `as_prompt` opens an answer after the last turn.
        `supervise_all` labels all of a chat's text, as a document's always is.
        """

    def cut(self, phase: str, medium: Image | Sound) -> Sequence[Payload]:
        """An upright RGB image, or a clip, as its items in this phase."""

    def window(self, size: tuple[int, int], alone: bool) -> Window:
        """What the model sees of an image after cropping and padding. `alone` if its row has no other."""

    def fit_image(self, size: tuple[int, int], sizing: Sizing) -> tuple[int, int]:
        """The (width, height) to which an image is first brought, so that its row's settings are obeyed."""

    def fit_video(self, video_info: VideoInfo) -> VideoInfo:
        """Changed so that its `sizing` is obeyed."""

    def choose_frames(self, video_info: VideoInfo, fps: float, most: int) -> Sequence[int]:
        """At least one, at most `most`, and otherwise about `fps` a second."""

    def cut_frames(self, video_info: VideoInfo, frames: Sequence[Image]) -> Payload:
        """One item of a video, from its `frames_per_item` frames, which have the video's size."""

    def scaled_size(self, phase: str, size: tuple[int, int]) -> tuple[int, int]:
        """The (width, height) at which `cut` takes its items from an image of this size."""

    def cut_scaled(self, phase: str, image: Image) -> Sequence[Payload]:
        """The same items as `cut` gives, from an image that has been brought to its `scaled_size`."""

    def blank(self, phase: str, tokens: int) -> Payload:
        """What stands in for an item of this many tokens whose file failed to decode."""

    def decode(self, input_ids: Sequence[int]) -> str:
        """Tokens as text, special ones included."""
