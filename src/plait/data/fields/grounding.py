"""ms-swift's `objects`, which fill the tags <ref-object> and <bbox> in order."""

from dataclasses import replace
from typing import Any

from plait.core.errors import RowError
from plait.core.sample.boxes import Box, Objects
from plait.core.sample.conversation import Conversation
from plait.data.boxes import BOX_TAG, NAME_TAG, texts_of
from plait.data.fields.placeholders import as_typed
from plait.data.files.json_rows import parse_cell
from plait.data.files.rows import Row, brief, is_filled, kind_of

_SCALES = {"real": None, "norm1": 1, "norm_1": 1, "norm1000": 1000, "norm_1000": 1000}
_MOST_COORDINATE = 1e9


def with_objects(conversation: Conversation, row: Row) -> Conversation:
    """The tags stay, since how they are filled depends on the model."""
    if not is_filled(row.get("objects")):
        return conversation
    texts = [text for turn in conversation.turns for text in texts_of(turn)]
    counts = {tag: sum(text.count(tag) for text in texts) for tag in (NAME_TAG, BOX_TAG)}
    if not any(counts.values()):
        return conversation
    written = _objects(row["objects"])
    objects = Objects(_names(written), _boxes(written, len(conversation.images)))
    for tag, listed in ((NAME_TAG, objects.names), (BOX_TAG, objects.boxes)):
        if counts[tag] not in (0, len(listed)):
            raise RowError(f"the row has {counts[tag]} {tag} tags, and 'objects' fills {len(listed)}")
    return replace(conversation, objects=objects)


def _objects(written: Any) -> Row:
    objects = parse_cell(written)
    if isinstance(objects, list) and objects and all(isinstance(each, dict) for each in objects):
        # The older form has an object for each box.
        kinds = [each.get("bbox_type") for each in objects]
        if kinds.count(kinds[0]) < len(kinds):
            raise RowError("the boxes in 'objects' differ in 'bbox_type'")
        return {
            "ref": [each.get("caption") for each in objects],
            "bbox": [each.get("bbox") for each in objects],
            "image_id": [each.get("image") or 0 for each in objects],
            "bbox_type": kinds[0],
        }
    if not isinstance(objects, dict):
        raise RowError(f"'objects' is {kind_of(objects)}, not an object with 'ref' and 'bbox'")
    return objects


def _names(objects: Row) -> tuple[str, ...]:
    names = objects.get("ref") or []
    if not (isinstance(names, list) and all(isinstance(name, str) and as_typed(name) for name in names)):
        raise RowError("'ref' in 'objects' is not a list of names")
    return tuple(names)


def _boxes(objects: Row, images: int) -> tuple[Box, ...]:
    boxes, kind = objects.get("bbox") or [], str(objects.get("bbox_type") or "real")
    if not (isinstance(boxes, list) and all(map(_is_box, boxes))):
        raise RowError("'bbox' in 'objects' is not a list of boxes, each [x1, y1, x2, y2] or [x, y]")
    if kind not in _SCALES:
        raise RowError(f"'bbox_type' is {brief(kind)}; it must be real, norm1 or norm1000")
    for key in ("bbox_format", "bbox_mode", "format"):
        if not (form := str(objects.get(key) or "xyxy")).lower().startswith(("xyxy", "pascal_voc")):
            raise RowError(f"'{key}' in 'objects' is {brief(form)}; give each box as [x1, y1, x2, y2]")
    owners = objects.get("image_id") or [0] * len(boxes)
    if not (isinstance(owners, list) and len(owners) == len(boxes)) or not all(
        type(owner) in (int, float) and owner in range(images) for owner in owners
    ):
        raise RowError(f"each box needs an 'image_id' among the row's {images} images")
    return tuple(Box(tuple(box), int(owner), _SCALES[kind]) for box, owner in zip(boxes, owners, strict=True))


def _is_box(box: object) -> bool:
    return (
        isinstance(box, list)
        and len(box) in (2, 4)
        and all(type(number) in (int, float) and abs(number) < _MOST_COORDINATE for number in box)
    )
