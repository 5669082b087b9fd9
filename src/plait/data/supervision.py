"""Decides which turns are supervised, from a source's `supervise` and a row's loss weights."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from plait.core.errors import RowError
from plait.core.sample.conversation import Conversation, Marks, Turn
from plait.core.sample.preprocessor import Sample


def supervised(conversation: Conversation, supervise: str) -> Conversation:
    """Masks the answers that `last` leaves out, and drops loss weights that only repeat the default."""
    if conversation.is_document and supervise in ("answers", "last"):
        raise RowError("a document has no answers, so nothing is supervised; give its source supervise: all")
    turns = conversation.turns
    if supervise != "last" and not any(turn.marks for turn in turns):
        return conversation
    last = max((at for at, turn in enumerate(turns) if turn.role == "assistant"), default=0)

    def marks(at: int, turn: Turn) -> Marks | None:
        usual = supervise == "all" or turn.role in ("assistant", "document")
        own = Marks(0.0) if supervise == "last" and at != last else turn.marks
        return None if own == Marks(float(usual)) else own

    marked = (replace(turn, marks=marks(at, turn)) for at, turn in enumerate(turns))
    return replace(conversation, turns=tuple(marked))


def with_only(conversation: Conversation, answers: Collection[int]) -> Conversation:
    """Cuts the conversation after the last of these turns, and masks every other turn."""
    turns = (
        turn if at in answers else replace(turn, marks=Marks(0.0) if turn.role == "assistant" else None)
        for at, turn in enumerate(conversation.turns[: max(answers) + 1])
    )
    return conversation.with_first(tuple(turns))


def unmarked(conversation: Conversation) -> Conversation:
    return replace(conversation, turns=tuple(replace(turn, marks=None) for turn in conversation.turns))


def weighted(sample: Sample, weight: float) -> Sample:
    """Scales a sample's loss weights by that of its whole row."""
    if weight == 1:
        return sample
    own = np.ones(len(sample.input_ids), np.float32) if sample.weights is None else sample.weights
    return replace(sample, weights=own * np.float32(weight))
