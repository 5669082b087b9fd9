"""Whether each of a row's images is an input or a target, and whether the model has parts for its media."""

from collections.abc import Collection
from dataclasses import replace

from plait.core.errors import PlaitError, RowError
from plait.core.parts import AUDIO, IMAGE_GENERATOR, VISION
from plait.core.sample.conversation import Conversation, ImageSlot, ImageUse, Role, Turn
from plait.recipe import PIECE_KEYS, SourceSettings

_NEEDED = {"target": (IMAGE_GENERATOR,), "both": (IMAGE_GENERATOR, VISION)}


def check_image_use(source: SourceSettings, phases: Collection[str]) -> None:
    if lacking := [PIECE_KEYS[phase] for phase in _NEEDED.get(source.images, ()) if phase not in phases]:
        raise PlaitError(
            f"the source {source.path} has images: {source.images}, which this model has no part for; "
            f"set it to auto, or compose a model with {' and '.join(lacking)}"
        )


def with_image_use(conversation: Conversation, use: ImageUse) -> list[Conversation]:
    """What a row teaches under its source's `images`. A captioned image is generated from its caption."""
    if use == "auto":
        return [conversation]
    if use != "input" and _is_captioned_image(conversation):
        image, caption = conversation.turns
        generation = replace(
            conversation, turns=(Turn("user", caption.content), Turn("assistant", image.content))
        )
        return [generation] if use == "target" else [conversation, generation]
    slot = ImageSlot(use)
    turns = tuple(
        replace(turn, content=tuple(slot if isinstance(part, ImageSlot) else part for part in turn.content))
        for turn in conversation.turns
    )
    return [replace(conversation, turns=turns)]


def require_phases(conversation: Conversation, phases: Collection[str]) -> None:
    lacking, can_draw = {}, IMAGE_GENERATOR in phases
    seen = roles_of_images(conversation, VISION, phases)
    if seen and VISION not in phases:
        lacking[VISION] = (
            "an image outside the answers" if can_draw and "assistant" not in seen else "an image"
        )
    elif conversation.videos and VISION not in phases:
        lacking[VISION] = "a video"
    if conversation.audios and AUDIO not in phases:
        lacking[AUDIO] = "audio"
    if not lacking:
        return
    remedy = "add " + " and ".join(f"model.encoders.{phase}" for phase in lacking)
    if VISION in lacking and not can_draw and "assistant" in seen:
        remedy += ", or model.generators.image to draw the images in answers"
    elif VISION in lacking and can_draw and seen:
        remedy += ", or give its source images: target"
    raise RowError(
        f"the row has {' and '.join(lacking.values())}, but this model takes only {_taken(phases)}; {remedy}"
    )


def roles_of_images(conversation: Conversation, phase: str, phases: Collection[str]) -> set[Role]:
    """The roles of the turns that hold an image for this one of a model's `phases`."""
    return {
        turn.role
        for turn in conversation.turns
        for piece in turn.content
        if isinstance(piece, ImageSlot)
        and phase in piece.phases(turn.role, can_draw=IMAGE_GENERATOR in phases)
    }


def _is_captioned_image(conversation: Conversation) -> bool:
    if [turn.role for turn in conversation.turns] != ["user", "assistant"]:
        return False
    if conversation.audios or conversation.videos:
        return False
    question, answer = conversation.turns
    shown = sum(isinstance(piece, ImageSlot) for piece in question.content)
    return 0 < shown == len(conversation.images) and answer.has_text and not question.has_text


def _taken(phases: Collection[str]) -> str:
    taken = ["text"]
    if AUDIO in phases:
        taken.append("audio")
    if VISION in phases:
        taken.append("images")
    elif IMAGE_GENERATOR in phases:
        taken.append("images in answers")
    *others, last = taken
    return f"{', '.join(others)} and {last}" if others else last
