"""Pairs a row's images and clips with their places in its turns. Every layout ends here."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from plait.core.conversation import AudioSlot, Conversation, ImageSlot, Role, Slot, Turn
from plait.core.errors import RowError
from plait.core.media_source import MediaSource
from plait.data.media import KINDS, Kind


@dataclass(frozen=True)
class Place:
    kind: Kind
    inline: MediaSource | None = None
    """Without it, the place takes the next of its kind that the row lists."""


Piece = str | Place


@dataclass(frozen=True)
class Draft:
    """A turn whose placeholders have no media yet."""

    role: Role
    pieces: Sequence[Piece]


_SLOTS: dict[Kind, Slot] = {"image": ImageSlot(), "audio": AudioSlot()}
_PLURALS = {"image": "images", "audio": "clips"}
_TAGS = {f"<{kind}>": Place(kind) for kind in KINDS}
_ANY_TAG = re.compile(f"({'|'.join(_TAGS)})")
_QWEN_TAGS = {"img": "image", "audio": "audio"}
_QWEN_TAG = re.compile(rf"<({'|'.join(_QWEN_TAGS)})>[^<>]+</\1>")
_SURROGATE = re.compile("[\ud800-\udfff]")


def split_at_tags(text: str) -> list[Piece]:
    if surrogate := _SURROGATE.search(text):
        raise RowError(f"the text holds half of a Unicode character, the lone surrogate {surrogate[0]!a}")
    if found := _QWEN_TAG.search(text):
        tag, kind = found[1], _QWEN_TAGS[found[1]]
        raise RowError(
            f"<{tag}>path</{tag}> tags are not supported; write <{kind}> and list the path in '{kind}s'"
        )
    return [_TAGS.get(piece, piece) for piece in _ANY_TAG.split(text) if piece]


def place_media(drafts: Sequence[Draft], listed: Mapping[Kind, Sequence[MediaSource]]) -> Conversation:
    """Fill the placeholders in order. Those that are missing open the first user turn, images first."""
    missing = [Place(kind) for kind in KINDS for _ in range(_count_missing(drafts, kind, listed[kind]))]
    if missing:
        drafts = _open_first_user_turn(drafts, missing)
    turns = tuple(
        Turn(
            draft.role,
            tuple(piece if isinstance(piece, str) else _SLOTS[piece.kind] for piece in draft.pieces),
        )
        for draft in drafts
    )
    return Conversation(
        turns, _fill(drafts, "image", listed["image"]), _fill(drafts, "audio", listed["audio"])
    )


def _places(drafts: Sequence[Draft], kind: Kind) -> list[Place]:
    return [
        piece for draft in drafts for piece in draft.pieces if isinstance(piece, Place) and piece.kind == kind
    ]


def _count_missing(drafts: Sequence[Draft], kind: Kind, listed: Sequence[MediaSource]) -> int:
    inline = [place.inline for place in _places(drafts, kind)]
    if inline == list(listed):
        return 0  # The column only repeats what the turns hold.
    empty = inline.count(None)
    if empty > len(listed):
        raise RowError(
            f"more {kind} placeholders ({empty}) than {_PLURALS[kind]} ({len(listed)}); "
            f"list a file in '{kind}' or '{kind}s' for each <{kind}> tag and {kind} part"
        )
    return len(listed) - empty


def _fill(drafts: Sequence[Draft], kind: Kind, listed: Sequence[MediaSource]) -> tuple[MediaSource, ...]:
    unplaced = iter(listed)
    return tuple(next(unplaced) if place.inline is None else place.inline for place in _places(drafts, kind))


def _open_first_user_turn(drafts: Sequence[Draft], slots: Sequence[Piece]) -> list[Draft]:
    roles = [draft.role for draft in drafts]
    if "user" in roles:
        at = roles.index("user")
        return [*drafts[:at], Draft("user", [*slots, *drafts[at].pieces]), *drafts[at + 1 :]]
    at = roles.index("assistant") if "assistant" in roles else len(roles)
    return [*drafts[:at], Draft("user", slots), *drafts[at:]]
