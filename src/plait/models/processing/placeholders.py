"""Tokenizes a conversation, with each image, video or audio clip expanded into its placeholder tokens."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from PIL.Image import Image

from plait.core.errors import RowError
from plait.core.parts import AUDIO, IMAGE_GENERATOR, VISION
from plait.core.sample.boxes import WHOLE, BoxConvention, Window
from plait.core.sample.conversation import AudioSlot, ImageSlot, Turn, VideoSlot
from plait.core.sample.preprocessor import Item, Payload, Sample
from plait.core.sample.sizing import Sizing, capped_size
from plait.core.sample.video_info import Sampling, VideoInfo, evenly
from plait.core.shapes import Ints
from plait.models.chat.tokenizer import ChatTokenizer
from plait.models.processing.processor_files import ProcessorFiles

_ENLARGING = ("min_pixels", "total_pixels", "resized_height")


class Piece(NamedTuple):
    """The size of an item whose position in the sample is not yet known."""

    tokens: int
    """The item's length in the encoder."""
    rows: int
    """The item's length in the backbone, where its tokens are consecutive."""
    note: tuple[int, ...] = ()
    """Metadata that the encoder gets with the item, such as its grid of patches."""


@dataclass(frozen=True)
class Spelled:
    """What one image, video or audio clip expands to."""

    text: str
    """Its text in the prompt, with one placeholder token for each of the pieces' `rows`."""
    pieces: Sequence[Piece]
    first: int = 0
    """The index of the first piece among the payloads that `cut` returns."""


class _Expansion(NamedTuple):
    phase: str
    source: int
    spelled: Spelled
    video_info: VideoInfo | None = None


class PlaceholderPreprocessor(ABC):
    """The `Preprocessor` of every model, released or composed. A subclass expands media and cuts them."""

    phases: Collection[str] = (VISION,)
    sampling_rate = 0
    frames_per_item = 1
    boxes = BoxConvention()
    sampling: Sampling | None = None

    def __init__(self, tokenizer: Any, chat: ChatTokenizer, ids: Mapping[str, Sequence[int]]) -> None:
        """`ids` has each phase's placeholder tokens."""
        self.tokenizer, self.chat, self.ids = tokenizer, chat, ids
        self.control_tokens: Collection[str] = chat.controls
        self.opening_token, self.ends_answers = chat.opening_token, bool(chat.end_token)
        self.end_ids: Sequence[int] = chat.end_ids

    @abstractmethod
    def expand(self, phase: str, extent: Any, alone: bool) -> Spelled:
        """Expand an image from its (width, height), or an audio clip from its number of samples.

        `alone` says that the row has no other image or clip.
        """

    @abstractmethod
    def cut(self, phase: str, medium: Any) -> Sequence[Payload]: ...

    @abstractmethod
    def blank(self, phase: str, tokens: int) -> Payload: ...

    def spell_video(self, video_info: VideoInfo) -> Spelled:
        """Expand a video. By default each frame is an image, which must then be one item."""
        frame, count = self.expand(VISION, video_info.size, alone=False), len(video_info.frames)
        return Spelled(frame.text * count, [*frame.pieces] * count)

    def finish(self, sample: Sample, turns: Sequence[Turn], supervise_all: bool) -> Sample:
        """Add what a model needs beyond tokens and items, such as multimodal positions."""
        return sample

    def cut_frames(self, video_info: VideoInfo, frames: Sequence[Image]) -> Payload:
        (payload,) = self.cut(VISION, frames[0])
        return payload

    def scaled_size(self, phase: str, size: tuple[int, int]) -> tuple[int, int]:
        return size

    def cut_scaled(self, phase: str, image: Image) -> Sequence[Payload]:
        return self.cut(phase, image)

    def window(self, size: tuple[int, int], alone: bool) -> Window:
        return WHOLE

    def fit_image(self, size: tuple[int, int], sizing: Sizing) -> tuple[int, int]:
        """By default the model resizes images itself, so a row can only scale them down first."""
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

    def decode(self, input_ids: Sequence[int]) -> str:
        return self.tokenizer.decode(input_ids)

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
        slots = list(self._expand_slots(turns, image_sizes, clip_lengths, videos))
        prompts = ["".join(each.spelled.text for each in slot) for slot in slots]
        input_ids, labels, spans, weights, postponed = self.chat.encode(
            turns, prompts, as_prompt=as_prompt, supervise_all=supervise_all
        )
        located = [(each, start) for slot, (start, _) in zip(slots, spans, strict=True) for each in slot]
        items = {phase: self._items(phase, located, input_ids) for phase in self.phases}
        sample = Sample(input_ids, labels, items, sorted(spans), weights=weights, postponed=postponed)
        return self.finish(sample, turns, supervise_all)

    def _expand_slots(
        self,
        turns: Sequence[Turn],
        image_sizes: Sequence[tuple[int, int]],
        clip_lengths: Sequence[int],
        videos: Sequence[VideoInfo],
    ) -> Iterator[list[_Expansion]]:
        """Yield each slot's expansions. An image has two if it is both a target and an input."""
        images, clips, infos = enumerate(image_sizes), enumerate(clip_lengths), enumerate(videos)
        for turn in turns:
            for part in turn.content:
                if isinstance(part, ImageSlot):
                    (source, size), alone = next(images), len(image_sizes) == 1
                    phases = part.phases(turn.role, can_draw=IMAGE_GENERATOR in self.phases)
                    yield [_Expansion(phase, source, self.expand(phase, size, alone)) for phase in phases]
                elif isinstance(part, AudioSlot):
                    source, length = next(clips)
                    yield [_Expansion(AUDIO, source, self.expand(AUDIO, length, len(clip_lengths) == 1))]
                elif isinstance(part, VideoSlot):
                    source, video_info = next(infos)
                    yield [_Expansion(VISION, source, self.spell_video(video_info), video_info)]

    def _items(self, phase: str, located: Sequence[tuple[_Expansion, int]], input_ids: Ints) -> list[Item]:
        """Return a phase's items in the order of their tokens. `located` has each expansion's first token."""
        own = [(each, start) for each, start in located if each.phase == phase]
        positions = np.flatnonzero(np.isin(input_ids, self.ids[phase]))
        if len(positions) != (filled := sum(piece.rows for each, _ in own for piece in each.spelled.pieces)):
            raise RowError(f"it has {len(positions)} {phase} tokens, but its media fill {filled}")
        items = []
        for (_, source, spelled, video_info), start in own:
            at = int(np.searchsorted(positions, start))
            for number, (tokens, rows, note) in enumerate(spelled.pieces, spelled.first):
                items.append(Item(source, number, tokens, int(positions[at]), rows, video_info, note))
                at += rows
        return sorted(items, key=lambda item: item.start)


class SpellingPreprocessor(PlaceholderPreprocessor):
    """The preprocessor of a released model, which has one encoder and a transformers processor."""

    def __init__(
        self, processor: ProcessorFiles, fillers: Sequence[int], marker: str, video_marker: str = "<video>"
    ) -> None:
        """`fillers` are the ids of the placeholder tokens, whose embeddings the encoder's features replace.

        `marker` and `video_marker` are what the chat template writes for an image or a clip, and a video.
        """
        tokenizer, self.processor, self.fillers = processor.tokenizer, processor, fillers
        tokens = tokenizer.convert_ids_to_tokens(list(fillers))
        chat = ChatTokenizer(
            tokenizer, processor.chat_template, marker, video_token=video_marker, media_tokens=tokens
        )
        super().__init__(tokenizer, chat, dict.fromkeys((VISION, AUDIO), fillers))

    @abstractmethod
    def spell_medium(self, extent: Any, alone: bool) -> Spelled:
        """Expand an image or an audio clip for the model's one encoder, as `expand` describes."""

    def expand(self, phase: str, extent: Any, alone: bool) -> Spelled:
        return self.spell_medium(extent, alone)
