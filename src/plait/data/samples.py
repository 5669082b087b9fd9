"""Rows as samples: first their shapes, from text and headers, and later their pixels and sound."""

from collections.abc import Sequence
from dataclasses import dataclass

from PIL.Image import Image

from plait.core.conversation import Conversation
from plait.core.errors import RowError
from plait.core.media_source import MediaSource
from plait.core.parts import AUDIO, IMAGE_GENERATOR
from plait.core.preprocessor import Item, Payload, Preprocessor, Sample, Sound
from plait.data.audio import clip_length, load_clip
from plait.data.dataset import Dataset
from plait.data.images import image_size, load_image
from plait.data.media import Kind, describe
from plait.data.modalities import images_in_answers, require_phases


def lay_out(conversation: Conversation, preprocessor: Preprocessor, *, as_prompt: bool = False) -> Sample:
    """Tokens and items, from the text and the media's headers. Raises `RowError`."""
    require_phases(conversation, preprocessor.phases)
    sizes = [image_size(source) for source in conversation.images]
    lengths = [clip_length(source, preprocessor.sampling_rate) for source in conversation.audios]
    return preprocessor.tokenize(conversation.turns, sizes, lengths, as_prompt=as_prompt)


def payloads(
    conversation: Conversation, preprocessor: Preprocessor, wanted: Sequence[tuple[str, Item]]
) -> list[Payload]:
    """What each (phase, item) is computed from, in that order. Raises `RowError`."""
    uses: dict[tuple[Kind, MediaSource], list[int]] = {}
    for position, (phase, item) in enumerate(wanted):
        uses.setdefault(_origin(conversation, phase, item), []).append(position)
    found: dict[int, Payload] = {}
    # A file at a time, so that a row of many photographs never holds them all at full size.
    for (kind, source), positions in uses.items():
        cut = _payloads_of(kind, source, preprocessor, [wanted[position] for position in positions])
        found.update(zip(positions, cut, strict=True))
    return [found[position] for position in range(len(wanted))]


@dataclass(frozen=True)
class Rejection:
    file: str
    row: int
    reason: str


@dataclass(frozen=True)
class SampleReader:
    """Picklable. `sample` and `payloads` raise `RowError` for a row that cannot be trained on."""

    dataset: Dataset
    preprocessor: Preprocessor
    max_length: int

    def sample(self, index: int) -> Sample:
        conversation = self.dataset.conversation(index)
        _require_answer(conversation, draws=IMAGE_GENERATOR in self.preprocessor.phases)
        sample = lay_out(conversation, self.preprocessor)
        shape = sample.shape
        if shape.tokens > self.max_length:
            listed = {"images": conversation.images, "audio": conversation.audios}
            media = " and ".join(name for name, sources in listed.items() if sources)
            share = f" ({shape.tokens - shape.text} of them for {media})" if media else ""
            raise RowError(
                f"the row has {shape.tokens} tokens{share}, more than data.max_length ({self.max_length})"
            )
        if not shape.supervised and not sample.items.get(IMAGE_GENERATOR):
            raise RowError("no token is supervised: the chat template leaves nothing of the answers")
        return sample

    def payloads(self, row_index: int, wanted: Sequence[tuple[str, Item]]) -> list[Payload]:
        return payloads(self.dataset.conversation(row_index), self.preprocessor, wanted) if wanted else []

    def rejection(self, index: int, error: RowError) -> Rejection:
        return Rejection(*self.dataset.locate(index), reason=str(error))


def _origin(conversation: Conversation, phase: str, item: Item) -> tuple[Kind, MediaSource]:
    if phase == AUDIO:
        return "audio", conversation.audios[item.source]
    return "image", conversation.images[item.source]


def _payloads_of(
    kind: Kind, source: MediaSource, preprocessor: Preprocessor, wanted: Sequence[tuple[str, Item]]
) -> list[Payload]:
    medium: Image | Sound
    medium = load_clip(source, preprocessor.sampling_rate) if kind == "audio" else load_image(source)
    pieces = {phase: preprocessor.cut(phase, medium) for phase in dict(wanted)}
    for phase, item in wanted:
        if item.piece >= len(pieces[phase]):
            raise RowError(
                f"{describe(kind, source)} gave too few pieces: {len(pieces[phase])}, "
                f"where its header promised at least {item.piece + 1}"
            )
    return [pieces[phase][item.piece] for phase, item in wanted]


def _require_answer(conversation: Conversation, *, draws: bool) -> None:
    answers = [turn.content for turn in conversation.turns if turn.role == "assistant"]
    if not answers:
        raise RowError("the conversation has no assistant turn, so nothing is supervised")
    if any(isinstance(piece, str) and piece.strip() for answer in answers for piece in answer):
        return
    if not images_in_answers(conversation):
        raise RowError("every answer is blank, so nothing is supervised")
    if not draws:
        raise RowError(
            "the answers hold only images, which this model cannot draw; add model.generators.image"
        )
