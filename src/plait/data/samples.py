"""Rows as samples: first their shapes, from text and headers, and later their pixels and sound."""

from collections.abc import Collection, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Self

from PIL.Image import Image

from plait.core.errors import RowError
from plait.core.parts import AUDIO, IMAGE_GENERATOR, VISION
from plait.core.redaction import redact
from plait.core.sample.conversation import Conversation
from plait.core.sample.media_source import MediaSource
from plait.core.sample.preprocessor import Item, Payload, Preprocessor, Sample
from plait.core.sample.token_limit import token_limit
from plait.core.sample.video_info import VideoInfo
from plait.core.sampler.batches import Batches
from plait.core.sampler.mix import Mix
from plait.core.sampler.row_order import Blocks
from plait.data.boxes import with_boxes
from plait.data.dataset import Dataset
from plait.data.media.audio import clip_length, load_clip
from plait.data.media.frame_sampling import thinned
from plait.data.media.opening import Kind, describe
from plait.data.media.resizing import cut_image, fitted_size, fitted_video_info
from plait.data.media.video import load_frames
from plait.data.modalities import check_image_use, require_phases, roles_of_images, with_image_use
from plait.data.overlong import Overlong, split, teaches, truncate
from plait.data.supervision import supervised, unmarked, weighted, with_only
from plait.recipe import DataSettings, VideoSettings

_USUAL = DataSettings()

CHANGED_ON_DISK = "it changed on disk while it was being read"


def lay_out(
    conversation: Conversation,
    preprocessor: Preprocessor,
    *,
    as_prompt: bool = False,
    supervise_all: bool = False,
    video: VideoSettings = _USUAL.video,
    max_length: int = _USUAL.max_length,
) -> Sample:
    """Tokens and items, from the text and the media's headers, with videos thinned to `max_length`.

    Raises `RowError`.
    """
    require_phases(conversation, preprocessor.phases)
    conversation = with_boxes(conversation, preprocessor)
    sizes = [fitted_size(source, preprocessor) for source in conversation.images]
    lengths = [clip_length(source, preprocessor.sampling_rate) for source in conversation.audios]
    videos = [fitted_video_info(source, preprocessor, video) for source in conversation.videos]

    def tokenize(shown: Sequence[VideoInfo]) -> Sample:
        return preprocessor.tokenize(
            conversation.turns, sizes, lengths, shown, as_prompt=as_prompt, supervise_all=supervise_all
        )

    return thinned(videos, tokenize, preprocessor, video, max_length)


def payloads(
    conversation: Conversation,
    preprocessor: Preprocessor,
    wanted: Sequence[tuple[str, Item]],
    *,
    reduced: bool = False,
) -> list[Payload]:
    """What each (phase, item) is computed from, in that order. Raises `RowError`."""
    uses: dict[tuple[Kind, MediaSource, VideoInfo | None], list[int]] = {}
    for position, (phase, item) in enumerate(wanted):
        uses.setdefault((*_origin(conversation, phase, item), item.video_info), []).append(position)
    found: dict[int, Payload] = {}
    # A file at a time, so that a row of many photographs never holds them all at full size.
    for (kind, source, video_info), positions in uses.items():
        own = [wanted[at] for at in positions]
        if video_info:
            cut = _payloads_of_video(source, video_info, preprocessor, [item.piece for _, item in own])
        else:
            cut = _payloads_of(kind, source, preprocessor, own, reduced)
        found.update(zip(positions, cut, strict=True))
    return [found[position] for position in range(len(wanted))]


@dataclass(frozen=True)
class Rejection:
    file: str
    row: int
    reason: str

    def __post_init__(self) -> None:
        for name in ("file", "reason"):
            object.__setattr__(self, name, redact(getattr(self, name)))

    def __str__(self) -> str:
        return f"{self.file}, row {self.row}: {self.reason}"


@dataclass(frozen=True)
class SampleReader:
    """Picklable. Its methods raise `RowError` for a row that cannot be trained on."""

    dataset: Dataset
    preprocessor: Preprocessor
    max_length: int
    overlong: Overlong = "reject"
    reduced: bool = False
    """Whether images are decoded straight to the size that the model needs."""
    video: VideoSettings = _USUAL.video

    @classmethod
    def of(cls, dataset: Dataset, preprocessor: Preprocessor, data: DataSettings) -> Self:
        reduced = data.image.decode == "reduced"
        return cls(dataset, preprocessor, data.max_length, data.overlong, reduced, data.video)

    def __post_init__(self) -> None:
        for source in self.dataset.sources:
            check_image_use(source.settings, self.preprocessor.phases)

    @property
    def mix(self) -> Mix:
        sources = self.dataset.sources
        return Mix.of([source.rows for source in sources], [source.settings.weight for source in sources])

    def batches(self, size: int, seed: int, *, shuffle: bool) -> Batches:
        sources = self.dataset.sources
        blocks = [source.blocks for source in sources]
        # Without weights the sources are one pool, unless one of them must be shuffled by its blocks.
        apart = any(source.settings.weight or (shuffle and source.blocks.need_windows) for source in sources)
        if apart and sources[1:]:
            return Batches(len(self.dataset), size, seed, shuffle, self.mix, blocks)
        if sources[1:]:
            # In file order, blocks change nothing but what is fetched ahead.
            runs = [run for source in sources for run in source.blocks.runs or [source.rows]]
            blocks = [] if shuffle else [Blocks(runs)]
        return Batches(len(self.dataset), size, seed, shuffle, blocks=blocks)

    def samples(self, index: int) -> list[Sample]:
        return self.tokenize(index, self.dataset.conversation(index))

    def tokenize(self, index: int, parsed: Conversation) -> list[Sample]:
        """Turns a parsed row into at least one sample."""
        settings = self.dataset.source_of(index).settings
        whole = with_boxes(parsed, self.preprocessor)
        first, *others = (
            sample
            for conversation in with_image_use(whole, settings.images)
            for sample in self._samples_of(conversation, settings.supervise)
        )
        return [first, *(replace(sample, continues=True) for sample in others)]

    def decodable_samples(self, index: int) -> list[Sample]:
        """Returns the samples, after finding the faults that training would find only in decoding."""
        samples = self.samples(index)
        self.payloads(
            index,
            [(phase, item) for each in samples for phase, items in each.items.items() for item in items],
        )
        return samples

    def payloads(self, row_index: int, wanted: Sequence[tuple[str, Item]]) -> list[Payload]:
        if not wanted:
            return []
        return payloads(self.dataset.conversation(row_index), self.preprocessor, wanted, reduced=self.reduced)

    def rejection(self, index: int, error: RowError) -> Rejection:
        """Raises `PlaitError` if the fault is that the row's file has just gone or changed."""
        with suppress(RowError):
            self.dataset.conversation(index)
        return Rejection(*self.dataset.locate(index), reason=str(error))

    def _samples_of(self, conversation: Conversation, supervise: str) -> list[Sample]:
        conversation = supervised(conversation, supervise)
        supervise_all = conversation.is_document or supervise == "all"
        _require_something_to_learn(conversation, self.preprocessor.phases, supervise_all)
        laid_out = [(conversation, self._lay_out(conversation, supervise_all), supervise_all)]
        # Answers that the template shows otherwise once the chat goes on are learned where it ends with them.
        while postponed := laid_out[0][1].postponed:
            earlier = with_only(conversation, postponed)
            laid_out.insert(0, (earlier, self._lay_out(earlier, supervise_all=False), False))
        if not (teaching := [each for each in laid_out if teaches(each[1])]):
            raise RowError("no token is supervised: the chat template leaves nothing of the answers")
        samples = self._fitted(*teaching[0])
        for later in teaching[1:]:
            try:
                samples += self._fitted(*later)
            except RowError:
                # Truncating may leave nothing of a later answer.
                if self.overlong != "truncate":
                    raise
        return samples

    def _lay_out(self, conversation: Conversation, supervise_all: bool) -> Sample:
        with token_limit(self.max_length if self.overlong == "reject" else None):
            sample = lay_out(
                conversation,
                self.preprocessor,
                supervise_all=supervise_all,
                video=self.video,
                max_length=self.max_length,
            )
        return weighted(sample, conversation.weight)

    def _fitted(self, conversation: Conversation, sample: Sample, supervise_all: bool) -> list[Sample]:
        shape = sample.shape
        if shape.tokens <= self.max_length:
            return [sample]
        if self.overlong == "truncate":
            return [truncate(sample, self.max_length)]
        if self.overlong == "split":
            plain = None if sample.weights is None else self._lay_out(unmarked(conversation), supervise_all)
            opening = self.preprocessor.opening_token
            return split(sample, self.max_length, opening, supervise_all=supervise_all, unmarked=plain)
        listed = {
            "images": conversation.images,
            "video at its fewest frames": conversation.videos,
            "audio": conversation.audios,
        }
        media = " and ".join(name for name, sources in listed.items() if sources)
        share = f" ({shape.tokens - shape.text} of them for {media})" if media else ""
        smaller = "lower data.video.max_pixels, " if conversation.videos else ""
        raise RowError(
            f"the row has {shape.tokens} tokens{share}, more than data.max_length ({self.max_length}); "
            f"raise that, {smaller}or set data.overlong to truncate or split"
        )


def _origin(conversation: Conversation, phase: str, item: Item) -> tuple[Kind, MediaSource]:
    kind: Kind = "audio" if phase == AUDIO else "video" if item.video_info else "image"
    sources = {"audio": conversation.audios, "video": conversation.videos, "image": conversation.images}[kind]
    if item.source >= len(sources):
        raise RowError(CHANGED_ON_DISK)
    return kind, sources[item.source]


def _payloads_of(
    kind: Kind,
    source: MediaSource,
    preprocessor: Preprocessor,
    wanted: Sequence[tuple[str, Item]],
    reduced: bool,
) -> list[Payload]:
    if kind == "audio":
        pieces = {AUDIO: preprocessor.cut(AUDIO, load_clip(source, preprocessor.sampling_rate))}
    else:
        pieces = cut_image(source, preprocessor, list(dict(wanted)), reduced=reduced)
    for phase, item in wanted:
        if item.piece >= len(pieces[phase]):
            raise RowError(
                f"{describe(kind, source)} gave too few pieces: {len(pieces[phase])}, "
                f"where its header promised at least {item.piece + 1}"
            )
    return [pieces[phase][item.piece] for phase, item in wanted]


def _payloads_of_video(
    source: MediaSource, video_info: VideoInfo, preprocessor: Preprocessor, pieces: Sequence[int]
) -> list[Payload]:
    """Only these items' frames are decoded, and only one item's are held at a time."""
    groups = video_info.groups(preprocessor.frames_per_item)
    numbers = sorted({number for piece in pieces for number in groups[piece]})
    cut, held = {}, dict[int, Image]()
    with closing(load_frames(source, video_info.size, numbers)) as frames:
        numbered = zip(numbers, frames, strict=True)
        for piece in sorted(set(pieces)):
            group = groups[piece]
            held = {number: frame for number, frame in held.items() if number in group}
            held.update(islice(numbered, len(set(group)) - len(held)))
            cut[piece] = preprocessor.cut_frames(video_info, [held[number] for number in group])
    return [cut[piece] for piece in pieces]


def _require_something_to_learn(
    conversation: Conversation, phases: Collection[str], supervise_all: bool
) -> None:
    turns = [turn for turn in conversation.turns if turn.is_learned(supervise_all)]
    if not turns and any(turn.marks for turn in conversation.turns):
        raise RowError("every answer is marked as not to be learned, so nothing is supervised")
    if any(turn.has_text for turn in turns) or roles_of_images(conversation, IMAGE_GENERATOR, phases):
        return
    if supervise_all:
        raise RowError("the row holds no text, so nothing is supervised")
    if not turns:
        raise RowError("the conversation has no assistant turn, so nothing is supervised")
    if "assistant" not in roles_of_images(conversation, VISION, phases):
        raise RowError("every answer is blank, so nothing is supervised")
    if IMAGE_GENERATOR in phases:
        raise RowError("the answers hold only images, and its source has images: input, so none is drawn")
    raise RowError("the answers hold only images, which this model cannot draw; add model.generators.image")
