"""The one row type that every reader gives."""

from dataclasses import dataclass
from typing import Literal

from plait.core.media_source import MediaSource

Role = Literal["system", "user", "assistant", "tool", "document"]
"""A "tool" turn holds a tool's result; the call itself is text in an assistant's turn."""


@dataclass(frozen=True)
class ImageSlot:
    """Where an image stands in a turn. The n-th of a conversation shows its n-th image."""


@dataclass(frozen=True)
class AudioSlot:
    """The same for an audio clip."""


Slot = ImageSlot | AudioSlot


@dataclass(frozen=True)
class Turn:
    role: Role
    content: tuple[str | Slot, ...]


@dataclass(frozen=True)
class Conversation:
    """A chat, or pre-training text: exactly one turn, whose role is "document"."""

    turns: tuple[Turn, ...]
    images: tuple[MediaSource, ...] = ()
    audios: tuple[MediaSource, ...] = ()

    @property
    def is_document(self) -> bool:
        return len(self.turns) == 1 and self.turns[0].role == "document"
