"""The one row type that every reader gives."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from plait.core.parts import IMAGE_GENERATOR, VISION
from plait.core.sample.boxes import Objects
from plait.core.sample.media_source import MediaSource

Role = Literal["system", "user", "assistant", "tool", "document"]
"""A "tool" turn holds a tool's result; the call itself belongs to an assistant's turn."""
ImageUse = Literal["auto", "input", "target", "both"]


@dataclass(frozen=True)
class ImageSlot:
    """Where an image stands in a turn. The n-th of a conversation shows its n-th image."""

    use: ImageUse = "auto"

    def phases(self, role: Role, *, can_draw: bool) -> tuple[str, ...]:
        """Those that compute it, in order. An image that was seen first would only have to be copied."""
        if self.use == "both":
            return IMAGE_GENERATOR, VISION
        drawn = self.use == "target" or (self.use == "auto" and role == "assistant" and can_draw)
        return (IMAGE_GENERATOR if drawn else VISION,)


@dataclass(frozen=True)
class AudioSlot:
    """The same for an audio clip."""


@dataclass(frozen=True)
class VideoSlot:
    """The same for a video."""


Slot = ImageSlot | AudioSlot | VideoSlot


@dataclass(frozen=True)
class Marks:
    """What a row says about learning one of its turns. A weight multiplies the loss, and 0 masks it."""

    weight: float | None
    """Of the turn's tokens that lie in no passage, such as its end token. None is as without marks."""
    passages: tuple[tuple[str, float | None], ...] = ()
    """The turn's text, in order and with a weight for each stretch, if they are not all weighed alike."""


@dataclass(frozen=True)
class Functions:
    """The tools on offer, or an answer's calls to them."""

    entries: tuple[Mapping[str, Any], ...]
    """The entries as `apply_chat_template` takes them, or none if the row's text has no such form."""
    text: str
    """As the row spells them, which is what a chat template that knows no tools is given."""


@dataclass(frozen=True, kw_only=True)
class BesideContent:
    """What else a chat template is told of a turn."""

    reasoning: str = ""
    """That which the row gives beside an answer. Reasoning between <think> tags stays in `content`."""
    calls: Functions | None = None
    tools: Functions | None = None
    """Only on a conversation's first turn, which is then a system turn, if need be an empty one."""
    template_variables: Mapping[str, Any] | None = None
    """The row's `chat_template_kwargs`, also only on the first turn."""
    call_id: str = ""
    """With `name`, which call a tool's result answers, if the row says."""
    name: str = ""


@dataclass(frozen=True)
class Turn(BesideContent):
    role: Role
    content: tuple[str | Slot, ...]
    marks: Marks | None = None
    """Without them, the role and the source's `supervise` decide whether the turn is learned."""

    def is_learned(self, supervise_all: bool = False) -> bool:
        """Whether any of it has a loss."""
        usual = supervise_all or self.role in ("assistant", "document")
        if self.marks is None:
            return usual
        weights = [self.marks.weight, *(weight for _, weight in self.marks.passages)]
        return any(usual if weight is None else weight for weight in weights)

    @property
    def has_text(self) -> bool:
        said = any(isinstance(piece, str) and piece.strip() for piece in self.content)
        return said or bool(self.reasoning or self.calls)

    def with_functions_as_text(self) -> Self:
        """Its calls as the last lines of an answer, or its tools as the last paragraph of a system turn."""
        if not (functions := self.calls or self.tools):
            return self
        content, text = self.content, functions.text
        if content and isinstance(last := content[-1], str):
            content, text = content[:-1], last + ("\n" if self.calls else "\n\n") + text
        return replace(self, content=(*content, text), calls=None, tools=None)


@dataclass(frozen=True)
class Conversation:
    """A chat, or pre-training text: exactly one turn, whose role is "document"."""

    turns: tuple[Turn, ...]
    images: tuple[MediaSource, ...] = ()
    audios: tuple[MediaSource, ...] = ()
    videos: tuple[MediaSource, ...] = ()
    objects: Objects | None = None
    weight: float = 1.0
    """A factor on all of the row's loss."""

    @property
    def is_document(self) -> bool:
        return len(self.turns) == 1 and self.turns[0].role == "document"

    def with_first(self, turns: tuple[Turn, ...]) -> Self:
        """Cut down to these, which stand for its first turns, and to their media."""
        slots = [type(piece) for turn in turns for piece in turn.content]
        return replace(
            self,
            turns=turns,
            images=self.images[: slots.count(ImageSlot)],
            audios=self.audios[: slots.count(AudioSlot)],
            videos=self.videos[: slots.count(VideoSlot)],
        )
