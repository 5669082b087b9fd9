"""Conversations as a composed model's tokens and items."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL.Image import Image

from plait.core.errors import RowError
from plait.core.parts import AUDIO, IMAGE_GENERATOR, VISION
from plait.core.sample.conversation import AudioSlot, ImageSlot, Marks, Turn, VideoSlot
from plait.core.sample.preprocessor import Item, Payload, Sample, Sound
from plait.core.sample.video_info import VideoInfo
from plait.core.shapes import Ints
from plait.models.chat.tokenizer import ChatTokenizer
from plait.models.composed.config import ComposedConfig
from plait.models.composed.vocabulary import DRAW, IMAGE_TOKEN
from plait.models.processing.media_rules import MediaRules


def chat_tokenizer(tokenizer: Any) -> ChatTokenizer:
    # A language model's template knows nothing of media, so they stand in its text.
    return ChatTokenizer(tokenizer, tokenizer.chat_template, IMAGE_TOKEN, strings_only=True)


@dataclass(frozen=True)
class _Medium:
    phase: str
    source: int
    items: list[tuple[int, int]]
    """The tokens and backbone rows of each."""
    turn: int
    video_info: VideoInfo | None = None


class ComposedPreprocessor(MediaRules):
    """An input is a placeholder for each of its rows. A target is the draw token and then the queries."""

    frames_per_item = 1

    def __init__(self, config: ComposedConfig, tokenizer: Any) -> None:
        self.encoders = encoders = config.open_encoders()
        self.pieces = encoders | config.open_generators()
        self.phases: Collection[str] = tuple(self.pieces)
        self.sampling_rate = encoders[AUDIO].sampling_rate if AUDIO in encoders else 0
        self.tokenizer, self.chat, self.ids = tokenizer, chat_tokenizer(tokenizer), config.token_ids
        self.opening_token, self.ends_answers = self.chat.opening_token, bool(self.chat.end_token)
        self.control_tokens: Collection[str] = self.chat.controls
        self.end_ids: Sequence[int] = self.chat.end_ids
        self.spelled = {role: "".join(tokenizer.convert_ids_to_tokens(ids)) for role, ids in self.ids.items()}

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
        slots = list(self._slots(turns, image_sizes, clip_lengths, videos))
        prompts = ["".join(map(self._prompt, slot)) for slot in slots]
        input_ids, labels, spans, weights, postponed = self.chat.encode(
            turns, prompts, as_prompt=as_prompt, supervise_all=supervise_all
        )
        media = [medium for slot in slots for medium in slot]
        items = {phase: self._place(phase, media, input_ids) for phase in self.phases}
        drawing = [medium.turn for medium in media if medium.phase == IMAGE_GENERATOR]
        if weights is None and set(drawing) & set(postponed):
            weights = np.ones(len(input_ids), np.float32)
        for target, at in zip(items.get(IMAGE_GENERATOR, ()), drawing, strict=True):
            turn = replace(turns[at], marks=Marks(0.0)) if at in postponed else turns[at]
            # The model learns when to draw. The queries that follow are never its choice.
            draw, weight = target.start - 1, turn.marks.weight if turn.marks else None
            if weight != 0 and turn.is_learned(supervise_all):
                labels[draw] = input_ids[draw]
            if weights is not None:
                weights[draw] = 1 if weight is None else weight
        return Sample(input_ids, labels, items, spans, weights=weights, postponed=postponed)

    def cut(self, phase: str, medium: Image | Sound) -> Sequence[Payload]:
        return self.pieces[phase].cut(medium)

    def cut_frames(self, video_info: VideoInfo, frames: Sequence[Image]) -> Payload:
        (frame,) = frames
        return self.encoders[VISION].cut_frame(frame)

    def scaled_size(self, phase: str, size: tuple[int, int]) -> tuple[int, int]:
        return self.pieces[phase].scaled_size(size)

    def cut_scaled(self, phase: str, image: Image) -> Sequence[Payload]:
        return self.cut(phase, image)

    def blank(self, phase: str, tokens: int) -> Payload:
        return self.pieces[phase].blank(tokens)

    def decode(self, input_ids: Sequence[int]) -> str:
        return self.tokenizer.decode(input_ids)

    def _slots(
        self,
        turns: Sequence[Turn],
        image_sizes: Sequence[tuple[int, int]],
        clip_lengths: Sequence[int],
        videos: Sequence[VideoInfo],
    ) -> Iterator[list[_Medium]]:
        """What stands in each. An image may be both a target and an input."""
        images, clips, films = enumerate(image_sizes), enumerate(clip_lengths), enumerate(videos)
        for at, turn in enumerate(turns):
            for part in turn.content:
                if isinstance(part, ImageSlot):
                    source, size = next(images)
                    phases = part.phases(turn.role, can_draw=IMAGE_GENERATOR in self.phases)
                    yield [_Medium(each, source, self.pieces[each].measure(size), at) for each in phases]
                elif isinstance(part, AudioSlot):
                    source, length = next(clips)
                    yield [_Medium(AUDIO, source, self.pieces[AUDIO].measure(length), at)]
                elif isinstance(part, VideoSlot):
                    source, video_info = next(films)
                    frames = [self.encoders[VISION].measure_frame(video_info.size)] * len(video_info.frames)
                    yield [_Medium(VISION, source, frames, at, video_info)]

    def _prompt(self, medium: _Medium) -> str:
        if medium.phase == IMAGE_GENERATOR:
            return self.spelled[DRAW] + self.spelled[IMAGE_GENERATOR]
        return self.spelled[medium.phase] * sum(rows for _, rows in medium.items)

    def _place(self, phase: str, media: Sequence[_Medium], input_ids: Ints) -> list[Item]:
        listed = [
            (medium, piece, tokens, rows)
            for medium in media
            if medium.phase == phase
            for piece, (tokens, rows) in enumerate(medium.items)
        ]
        slots = np.flatnonzero(np.isin(input_ids, self.ids[phase]))
        firsts = np.cumsum([0, *(rows for *_, rows in listed)])
        if len(slots) != firsts[-1]:
            raise RowError(f"it has {len(slots)} {phase} tokens, but its media fill {firsts[-1]}")
        return [
            Item(medium.source, piece, tokens, int(slots[first]), rows, medium.video_info)
            for (medium, piece, tokens, rows), first in zip(listed, firsts, strict=False)
        ]
