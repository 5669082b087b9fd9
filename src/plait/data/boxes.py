"""A row's objects, written into its text in the model's convention and for the image as the model sees it."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from plait.core.errors import RowError
from plait.core.parts import VISION
from plait.core.sample.boxes import Box, BoxConvention, Window
from plait.core.sample.conversation import Conversation, Functions, Turn
from plait.core.sample.media_source import MediaSource, stored
from plait.core.sample.preprocessor import Preprocessor
from plait.data.media.images import image_size
from plait.data.media.resizing import fitted_size

NAME_TAG, BOX_TAG = "<ref-object>", "<bbox>"
_TAG = re.compile(f"{NAME_TAG}|{BOX_TAG}")
# As in the answers that Qwen2.5-VL and Qwen3-VL were taught: {"bbox_2d": <bbox>, "label": "<ref-object>"}.
_JSON_VALUE = re.compile(rf'"\s*:[\s\[]*{BOX_TAG}')
_JSON_STRING = re.compile(r'"\s*:\s*"$')
_IN_JSON = {"box": "[{}, {}, {}, {}]", "point": "[{}, {}]", "around_box": ("", ""), "around_name": ("", "")}
# As a share of an image's side. Annotators overshoot an edge, but a box further out is in other units or
# another image.
_MOST_OVERHANG = 0.25

_Fillings = dict[str, list[str]]
"""For each tag, what is still to be written."""


@dataclass(frozen=True)
class _View:
    """One image's size in its file, and the window of it that the model sees."""

    stored_size: tuple[int, int]
    window: Window
    extent: Sequence[float]
    """What the model counts the window's right and bottom edges as."""


def texts_of(turn: Turn) -> list[str]:
    """A turn's texts whose tags are filled, in order."""
    said = (piece for piece in turn.content if isinstance(piece, str))
    return [turn.reasoning, *said, turn.calls.text if turn.calls else ""]


def with_boxes(conversation: Conversation, preprocessor: Preprocessor) -> Conversation:
    """The conversation with its tags filled, and no objects left. Raises `RowError`."""
    if (objects := conversation.objects) is None:
        return conversation
    convention: Any = preprocessor.boxes
    if any(_JSON_VALUE.search(text) for turn in conversation.turns for text in texts_of(turn)):
        convention = replace(convention, **_IN_JSON)
    images = conversation.images
    views = {
        image: _view(images[image], preprocessor, alone=len(images) == 1)
        for image in {box.image for box in objects.boxes}
    }
    fillings: _Fillings = {
        NAME_TAG: list(objects.names),
        BOX_TAG: [_written(box, views[box.image], convention) for box in objects.boxes],
    }
    turns = []
    for turn in conversation.turns:
        turns.append(_filled(turn, fillings, convention))
        fillings = _after(texts_of(turn), fillings)
    return replace(conversation, turns=tuple(turns), objects=None)


def _view(source: MediaSource, preprocessor: Preprocessor, *, alone: bool) -> _View:
    size, scale = fitted_size(source, preprocessor), preprocessor.boxes.scale
    extent = (scale, scale) if scale else preprocessor.scaled_size(VISION, size)
    return _View(image_size(stored(source)), preprocessor.window(size, alone), extent)


def _written(box: Box, view: _View, convention: BoxConvention) -> str:
    """Formats a box with its corners in order, clipped to what the model sees."""
    axes = []
    for axis, side in enumerate((box.scale, box.scale) if box.scale else view.stored_size):
        shares, (start, stop) = sorted(each / side for each in box.corners[axis::2]), view.window[axis::2]
        if shares[0] < -_MOST_OVERHANG or shares[-1] > 1 + _MOST_OVERHANG or shares[0] > 1 or shares[-1] < 0:
            units = f"0 to {box.scale}" if box.scale else "{}x{} pixels".format(*view.stored_size)
            raise RowError(
                f"the box {list(box.corners)} does not lie within its image of {units}; "
                "check its 'bbox_type' and 'image_id'"
            )
        if shares[0] > stop or shares[-1] < start:
            raise RowError(
                f"the box {list(box.corners)} lies in a part of its image that the processor crops off"
            )
        seen = (min(max(share, start, 0), stop, 1) for share in shares)
        axes.append([(share - start) / (stop - start) * view.extent[axis] for share in seen])
    numbers = [round(number, convention.decimals) for corner in zip(*axes, strict=True) for number in corner]
    return (convention.box if len(numbers) == 4 else convention.point).format(*numbers)


def _after(texts: Sequence[str], fillings: _Fillings) -> _Fillings:
    return {tag: rest[sum(text.count(tag) for text in texts) :] for tag, rest in fillings.items()}


def _filled(turn: Turn, fillings: _Fillings, convention: BoxConvention) -> Turn:
    """Fills a turn's tags. Its calls and loss weights hold copies of its text, which must be filled alike."""

    def fill(value: Any, earlier: Sequence[str] = ()) -> Any:
        return _fill(value, {tag: iter(rest) for tag, rest in _after(earlier, fillings).items()}, convention)

    *said, _ = texts_of(turn)
    calls, marks = turn.calls, turn.marks
    if calls:
        calls = Functions(fill(calls.entries, said), fill(calls.text, said))
    if marks and marks.passages:
        has_reasoning = (
            "".join(text for text, _ in marks.passages).lstrip().startswith(turn.reasoning.strip())
        )
        marks = replace(marks, passages=fill(marks.passages, [] if has_reasoning else [turn.reasoning]))
    reasoning, content = fill((turn.reasoning, turn.content))
    return replace(turn, reasoning=reasoning, content=content, calls=calls, marks=marks)


def _fill(value: Any, waiting: dict[str, Iterator[str]], convention: BoxConvention) -> Any:
    """Fills the tags in all the strings of a value."""

    def filling(tag: re.Match[str]) -> str:
        text = next(waiting[tag[0]], tag[0])
        opening, closing = convention.around_box if tag[0] == BOX_TAG else convention.around_name
        if tag[0] == NAME_TAG and _JSON_STRING.search(value, max(0, tag.start() - 64), tag.start()):
            return json.dumps(text, ensure_ascii=False)[1:-1]
        # A row may spell the model's tokens around a tag itself.
        return text if value.endswith(opening, 0, tag.start()) else opening + text + closing

    if isinstance(value, str):
        return _TAG.sub(filling, value)
    if isinstance(value, dict):
        return {key: _fill(inner, waiting, convention) for key, inner in value.items()}
    if isinstance(value, tuple | list):
        return type(value)(_fill(inner, waiting, convention) for inner in value)
    return value
