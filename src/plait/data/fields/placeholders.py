"""Pairs a row's media with their places in its turns. Every data set format ends here."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace

from plait.core.errors import RowError
from plait.core.sample.conversation import (
    AudioSlot,
    BesideContent,
    Conversation,
    ImageSlot,
    Marks,
    Role,
    Slot,
    Turn,
    VideoSlot,
)
from plait.core.sample.media_source import MediaSource, sized, sizing_of, unsized
from plait.core.sample.sizing import UNSIZED, Sizing
from plait.data.fields.references import MediaRoot, media_source
from plait.data.media.opening import KINDS, Kind


@dataclass(frozen=True)
class Place:
    kind: Kind
    inline: MediaSource | None = None
    """The media that the placeholder holds itself. Without it, it takes the next that the row lists."""
    tag: str = field(default="", compare=False)
    """The tag as it was typed, unless the placeholder is a content part."""
    sizing: Sizing = UNSIZED
    """The size settings for the media that it takes from the row's list."""


Piece = str | Place


@dataclass(frozen=True)
class DraftTurn(BesideContent):
    """A turn whose placeholders have no media yet."""

    role: Role
    pieces: Sequence[Piece]
    marks: Marks | None = None


_SLOTS: dict[Kind, Slot] = {"image": ImageSlot(), "video": VideoSlot(), "audio": AudioSlot()}
_PLURALS = {"image": "images", "video": "videos", "audio": "clips"}
_TAGS = {f"<{kind}>": kind for kind in KINDS}
_ANY_TAG = re.compile(
    "<img>(?P<image>[^<>]+)</img>|<video>(?P<video>[^<>]+)</video>|<audio>(?P<audio>[^<>]+)</audio>|"
    + "|".join(_TAGS)
)
_TAG_WITH_FILE = re.compile(r"<\w+>\s*(?:(?:[a-z0-9]+://|data:)\S+|.*\.\w{2,5})\s*</\w+>")
_BESIDE_CONTENT = [each.name for each in fields(BesideContent)]
_SURROGATE = re.compile("[\ud800-\udfff]")


def as_typed(text: str) -> list[Piece]:
    """Text in which nothing is a placeholder."""
    if surrogate := _SURROGATE.search(text):
        raise RowError(f"the text holds half of a Unicode character, the lone surrogate {surrogate[0]!a}")
    return [text] if text else []


def split_at_tags(text: str, media_root: MediaRoot, kinds: Collection[Kind] = KINDS) -> list[Piece]:
    """Qwen's tags, such as `<img>path</img>` and `<video>path</video>`, hold their own file."""
    pieces, at = [], 0
    for tag in _ANY_TAG.finditer(text):
        kind = _TAGS[f"<{tag.lastgroup}>" if tag.lastgroup else tag[0]]
        if kind in kinds:
            inline = media_source(tag[kind], kind, media_root) if tag.lastgroup else None
            pieces += [*as_typed(text[at : tag.start()]), Place(kind, inline, tag=tag[0])]
            at = tag.end()
    return pieces + as_typed(text[at:])


def joined(runs: Iterable[Sequence[Piece]], separator: str) -> list[Piece]:
    """Concatenates the runs. Where one's text meets the next one's, they become one string."""
    pieces: list[Piece] = []
    for first, *rest in filter(None, runs):
        if pieces and isinstance(last := pieces[-1], str) and isinstance(first, str):
            pieces[-1] = last + separator + first
        else:
            pieces.append(first)
        pieces += rest
    return pieces


def as_document(pieces: Sequence[Piece], between_texts: str) -> Conversation:
    """Pre-training text whose places each hold their own file."""
    draft = DraftTurn("document", joined(([piece] for piece in pieces), between_texts))
    return place_media([draft], dict.fromkeys(KINDS, ()))


def place_media(drafts: Sequence[DraftTurn], listed: Mapping[Kind, Sequence[MediaSource]]) -> Conversation:
    """Fill the placeholders in order. Those that are missing open the first user turn, images first."""
    drafts = _with_surplus_tags_as_text(drafts, listed)
    missing = [Place(kind) for kind in KINDS for _ in range(_count_missing(drafts, kind, listed[kind]))]
    if missing:
        drafts = _open_first_user_turn(drafts, missing)
    turns = tuple(
        Turn(
            draft.role,
            tuple(piece if isinstance(piece, str) else _SLOTS[piece.kind] for piece in draft.pieces),
            draft.marks,
            **{name: getattr(draft, name) for name in _BESIDE_CONTENT},
        )
        for draft in drafts
    )
    media = {kind: _fill(drafts, kind, listed[kind]) for kind in KINDS}
    return Conversation(turns, media["image"], media["audio"], media["video"])


def _with_surplus_tags_as_text(
    drafts: Sequence[DraftTurn], listed: Mapping[Kind, Sequence[MediaSource]]
) -> Sequence[DraftTurn]:
    """An answer may speak of HTML. A tag in it is text if it names no file and none is left for it."""
    tags = [
        piece
        for draft in drafts
        for piece in draft.pieces
        if draft.role == "assistant" and isinstance(piece, Place) and piece.tag
    ]
    if not tags:
        return drafts
    as_text = {id(tag) for tag in tags if tag.inline is not None and not _TAG_WITH_FILE.fullmatch(tag.tag)}
    for kind in KINDS:
        inline = [place.inline for place in _places(drafts, kind) if id(place) not in as_text]
        only_repeats = _only_repeats(listed[kind], [source for source in inline if source is not None])
        surplus = inline.count(None) - (0 if only_repeats else len(listed[kind]))
        empty = [tag for tag in reversed(tags) if tag.kind == kind and tag.inline is None]
        as_text.update(map(id, empty[: max(0, surplus)]))

    def restored(draft: DraftTurn) -> DraftTurn:
        if as_text.isdisjoint(map(id, draft.pieces)):
            return draft
        runs = (
            [each.tag if isinstance(each, Place) and id(each) in as_text else each] for each in draft.pieces
        )
        return replace(draft, pieces=joined(runs, ""))

    return list(map(restored, drafts))


def _places(drafts: Sequence[DraftTurn], kind: Kind) -> list[Place]:
    return [
        piece for draft in drafts for piece in draft.pieces if isinstance(piece, Place) and piece.kind == kind
    ]


def _count_missing(drafts: Sequence[DraftTurn], kind: Kind, listed: Sequence[MediaSource]) -> int:
    inline = [place.inline for place in _places(drafts, kind)]
    if _only_repeats(listed, inline):
        return 0
    empty = inline.count(None)
    if empty > len(listed):
        raise RowError(
            f"more {kind} placeholders ({empty}) than {_PLURALS[kind]} ({len(listed)}); "
            f"list a file in '{kind}' or '{kind}s' for each <{kind}> tag and {kind} part"
        )
    return len(listed) - empty


def _fill(drafts: Sequence[DraftTurn], kind: Kind, listed: Sequence[MediaSource]) -> tuple[MediaSource, ...]:
    places, unplaced = _places(drafts, kind), iter(listed)
    inline = [place.inline for place in places if place.inline is not None]
    if _only_repeats(listed, [place.inline for place in places]):
        return tuple(map(sized, inline, map(sizing_of, listed)))
    return tuple(
        sized(next(unplaced), place.sizing) if place.inline is None else place.inline for place in places
    )


def _only_repeats(listed: Sequence[MediaSource], inline: Sequence[MediaSource | None]) -> bool:
    """Whether a column lists just what the turns hold."""
    return None not in inline and [each and unsized(each) for each in inline] == list(map(unsized, listed))


def _open_first_user_turn(drafts: Sequence[DraftTurn], slots: Sequence[Piece]) -> list[DraftTurn]:
    roles = [draft.role for draft in drafts]
    if "user" in roles or roles == ["document"]:
        at = roles.index("user") if "user" in roles else 0
        return [*drafts[:at], replace(drafts[at], pieces=[*slots, *drafts[at].pieces]), *drafts[at + 1 :]]
    at = roles.index("assistant") if "assistant" in roles else len(roles)
    return [*drafts[:at], DraftTurn("user", slots), *drafts[at:]]
