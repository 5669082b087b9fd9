"""A released model's preprocessor. A family says how each medium is spelled in the text, and cut."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from PIL.Image import Image

from plait.core.errors import RowError
from plait.core.parts import VISION
from plait.core.sample.conversation import AudioSlot, ImageSlot, Turn, VideoSlot
from plait.core.sample.preprocessor import Item, Payload, Sample
from plait.core.sample.video_info import VideoInfo
from plait.models.chat.tokenizer import ChatTokenizer
from plait.models.processing.media_rules import MediaRules
from plait.models.processing.processor_files import ProcessorFiles


class Piece(NamedTuple):
    """An item, before it has a place."""

    tokens: int
    """In the encoder."""
    rows: int
    """In the backbone, where they follow each other."""
    note: tuple[int, ...] = ()
    """Handed to the encoder with it."""


@dataclass(frozen=True)
class Spelled:
    text: str
    """Has a filler token for each of the pieces' rows."""
    pieces: Sequence[Piece]
    first: int = 0
    """Where the pieces begin among those that `cut` gives."""


class SpellingPreprocessor(MediaRules, ABC):
    phases: Collection[str] = (VISION,)
    sampling_rate = 0
    frames_per_item = 1

    def __init__(
        self, processor: ProcessorFiles, fillers: Sequence[int], marker: str, video_marker: str = "<video>"
    ) -> None:
        """A marker is what the chat template writes for a medium. `fillers` are replaced by encoded rows."""
        self.processor, self.fillers = processor, fillers
        self.chat = ChatTokenizer(
            processor.tokenizer,
            processor.chat_template,
            marker,
            video_token=video_marker,
            media_tokens=processor.tokenizer.convert_ids_to_tokens(list(fillers)),
        )
        self.control_tokens: Collection[str] = self.chat.controls
        self.opening_token, self.ends_answers = self.chat.opening_token, bool(self.chat.end_token)
        self.end_ids: Sequence[int] = self.chat.end_ids

    @abstractmethod
    def spell_medium(self, extent: Any, alone: bool) -> Spelled:
        """An image by its (width, height), or a clip by its samples. `alone` if its row has no other."""

    @abstractmethod
    def cut(self, phase: str, medium: Any) -> Sequence[Payload]: ...

    @abstractmethod
    def blank(self, phase: str, tokens: int) -> Payload: ...

    def spell_video(self, video_info: VideoInfo) -> Spelled:
        """As a run of images, for a model that knows no video and makes one item of an image."""
        frame, count = self.spell_medium(video_info.size, alone=False), len(video_info.frames)
        return Spelled(frame.text * count, [*frame.pieces] * count)

    def cut_frames(self, video_info: VideoInfo, frames: Sequence[Image]) -> Payload:
        (payload,) = self.cut(VISION, frames[0])
        return payload

    def scaled_size(self, phase: str, size: tuple[int, int]) -> tuple[int, int]:
        return size

    def cut_scaled(self, phase: str, image: Image) -> Sequence[Payload]:
        return self.cut(phase, image)

    def decode(self, input_ids: Sequence[int]) -> str:
        return self.processor.tokenizer.decode(input_ids)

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
        media = list(self._media(turns, image_sizes or clip_lengths, videos))
        input_ids, labels, spans, weights, postponed = self.chat.encode(
            turns, [spelled.text for *_, spelled in media], as_prompt=as_prompt, supervise_all=supervise_all
        )
        slots = np.flatnonzero(np.isin(input_ids, self.fillers))
        if len(slots) != (filled := sum(piece.rows for *_, spelled in media for piece in spelled.pieces)):
            raise RowError(f"it has {len(slots)} tokens for media, but its media fill {filled}")
        items = []
        for (source, video_info, spelled), (start, _) in zip(media, spans, strict=True):
            slot = int(np.searchsorted(slots, start))
            for number, (tokens, rows, note) in enumerate(spelled.pieces, spelled.first):
                items.append(Item(source, number, tokens, int(slots[slot]), rows, video_info, note))
                slot += rows
        (phase,) = self.phases
        items.sort(key=lambda item: item.start)
        return Sample(input_ids, labels, {phase: items}, sorted(spans), weights=weights, postponed=postponed)

    def _media(
        self, turns: Sequence[Turn], extents: Sequence[Any], videos: Sequence[VideoInfo]
    ) -> Iterator[tuple[int, VideoInfo | None, Spelled]]:
        others, clips = enumerate(extents), enumerate(videos)
        for part in (part for turn in turns for part in turn.content):
            if isinstance(part, VideoSlot):
                source, video_info = next(clips)
                yield source, video_info, self.spell_video(video_info)
            elif isinstance(part, ImageSlot | AudioSlot):
                source, extent = next(others)
                yield source, None, self.spell_medium(extent, alone=len(extents) == 1)
