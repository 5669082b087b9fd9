"""Turns conversations into a composed model's tokens and items."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from PIL.Image import Image

from plait.core.parts import AUDIO, IMAGE_GENERATOR, VISION
from plait.core.sample.conversation import ImageSlot, Marks, Turn
from plait.core.sample.preprocessor import Payload, Sample, Sound
from plait.core.sample.video_info import VideoInfo
from plait.models.chat.tokenizer import ChatTokenizer
from plait.models.composed.config import ComposedConfig
from plait.models.composed.vocabulary import DRAW, IMAGE_TOKEN
from plait.models.processing.placeholders import Piece, PlaceholderPreprocessor, Spelled


def chat_tokenizer(tokenizer: Any) -> ChatTokenizer:
    # A language model's template knows nothing of media, so they go into its text.
    return ChatTokenizer(tokenizer, tokenizer.chat_template, IMAGE_TOKEN, strings_only=True)


class ComposedPreprocessor(PlaceholderPreprocessor):
    """An input expands to its placeholder tokens, and a target image to the draw token and the queries."""

    def __init__(self, config: ComposedConfig, tokenizer: Any) -> None:
        super().__init__(tokenizer, chat_tokenizer(tokenizer), config.token_ids)
        self.encoders = encoders = config.open_encoders()
        self.pieces = encoders | config.open_generators()
        self.phases = tuple(self.pieces)
        self.sampling_rate = encoders[AUDIO].sampling_rate if AUDIO in encoders else 0
        self.texts = {role: "".join(tokenizer.convert_ids_to_tokens(ids)) for role, ids in self.ids.items()}

    def expand(self, phase: str, extent: Any, alone: bool) -> Spelled:
        pieces = [Piece(tokens, rows) for tokens, rows in self.pieces[phase].measure(extent)]
        if phase == IMAGE_GENERATOR:
            return Spelled(self.texts[DRAW] + self.texts[phase], pieces)
        return Spelled(self.texts[phase] * sum(piece.rows for piece in pieces), pieces)

    def spell_video(self, video_info: VideoInfo) -> Spelled:
        """A frame is only the last of an image's items, which shows it whole."""
        frame, count = self.expand(VISION, video_info.size, alone=False).pieces[-1], len(video_info.frames)
        return Spelled(self.texts[VISION] * (frame.rows * count), [frame] * count)

    def finish(self, sample: Sample, turns: Sequence[Turn], supervise_all: bool) -> Sample:
        """Label each draw token, so that the model learns when to generate. Queries are never predicted."""
        turn_of = [
            at for at, turn in enumerate(turns) for part in turn.content if isinstance(part, ImageSlot)
        ]
        targets, weights = sample.items.get(IMAGE_GENERATOR, ()), sample.weights
        if weights is None and any(turn_of[target.source] in sample.postponed for target in targets):
            weights = np.ones(len(sample.input_ids), np.float32)
        for target in targets:
            at = turn_of[target.source]
            turn = replace(turns[at], marks=Marks(0.0)) if at in sample.postponed else turns[at]
            draw, weight = target.start - 1, turn.marks.weight if turn.marks else None
            if weight != 0 and turn.is_learned(supervise_all):
                sample.labels[draw] = sample.input_ids[draw]
            if weights is not None:
                weights[draw] = 1 if weight is None else weight
        return replace(sample, weights=weights)

    def cut(self, phase: str, medium: Image | Sound) -> Sequence[Payload]:
        return self.pieces[phase].cut(medium)

    def cut_frames(self, video_info: VideoInfo, frames: Sequence[Image]) -> Payload:
        (frame,) = frames
        return self.encoders[VISION].cut_frame(frame)

    def scaled_size(self, phase: str, size: tuple[int, int]) -> tuple[int, int]:
        return self.pieces[phase].scaled_size(size)

    def blank(self, phase: str, tokens: int) -> Payload:
        return self.pieces[phase].blank(tokens)
