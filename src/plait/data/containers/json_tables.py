"""A file that is one JSON object with its rows in a list: COCO's annotations, or `{"data": [...]}`."""

from array import array
from collections.abc import Iterator
from typing import Any

import numpy as np

from plait.core.errors import PlaitError, RowError
from plait.core.shapes import Ints
from plait.data.cache import kept_index
from plait.data.containers.json_rows import JsonRows, parse_json, parse_object
from plait.data.containers.json_scan import Cursor
from plait.data.containers.text_file import Span, SpannedRows, TextFile
from plait.data.media import KINDS
from plait.data.rows import Row, Rows, brief, first_filled, name_keys, with_plain_keys

_LISTS_OF_ROWS = ("annotations", "data", "rows", "records", "examples", "samples", "items", "train")
_HELD_OUT_LISTS = ("validation", "valid", "val", "dev", "test", "eval")
_KEYS_OF_ONE_ROW = {"messages", "conversations", "conversation", "texts", "text", "caption", *KINDS}
_NO_IMAGE, _SEVERAL_IMAGES = (-1, -1), (-2, -2)


class CocoRows(SpannedRows):
    """A row for each annotation. `spans` holds its start and stop, and then those of its image's entry."""

    def row(self, index: int) -> Row:
        annotation = with_plain_keys(parse_object(self.text(index)))
        span = tuple(self.spans[index, 2:].tolist())
        if span in (_NO_IMAGE, _SEVERAL_IMAGES):
            count = "no entry" if span == _NO_IMAGE else "several entries"
            raise RowError(f"'image_id' {brief(str(annotation.get('image_id')))} has {count} in 'images'")
        image = with_plain_keys(parse_object(self.file.row_text(*span)))
        if (name := first_filled(image, ("file_name", "filename", "file_path", "coco_url", "url"))) is None:
            raise RowError(f"the entry in 'images' has no 'file_name', only the keys {name_keys(image)}")
        return {**({"split": image["split"]} if "split" in image else {}), **annotation, "image": name}


class ListsOfSplits(JsonRows):
    """Rows in lists such as `train` and `test`. `spans` holds also each one's list, with 0 for training."""

    def row(self, index: int) -> Row:
        return {"split": ("train", *_HELD_OUT_LISTS)[self.spans[index, 2]], **super().row(index)}


def scan_table(file: TextFile) -> Rows | None:
    """None for any other JSON, which takes reading its first row."""
    if not file.head().lstrip().startswith("{"):
        return None
    spans = kept_index(file.path, "json lists", lambda: _scan(file))
    if spans.ndim == 1:
        return None
    if spans.shape[1] == 3:
        return ListsOfSplits(file, spans)
    return CocoRows(file, spans) if spans.shape[1] == 4 else JsonRows(file, spans)


def _scan(file: TextFile) -> Ints:
    cursor, keys = Cursor(file), set()
    lists: dict[str, array[int]] = {}
    held_out: list[tuple[int, int, int]] = []
    images: dict[str | None, Span] = {}
    image_ids: list[str | None] = []
    try:
        for key in map(str.lower, cursor.take_keys()):
            keys.add(key)
            for span, value in _objects(cursor):
                if key == "images":
                    name = _id(file, span, value, "id")
                    same = name not in images or _are_alike(file, images[name], span)
                    images[name] = span if same else _SEVERAL_IMAGES
                elif key in _HELD_OUT_LISTS:
                    held_out.append((*span, 1 + _HELD_OUT_LISTS.index(key)))
                elif key in _LISTS_OF_ROWS:
                    lists.setdefault(key, array("q")).extend(span)
                    if key == "annotations":
                        image_ids.append(_id(file, span, value, "image_id"))
    except PlaitError:
        # A bad first line of JSON lines costs only its row.
        if (lists or any(images)) and not keys & _KEYS_OF_ONE_ROW:
            raise
        lists = {}
    if len(lists) != 1 or keys & _KEYS_OF_ONE_ROW or cursor.peek():
        return np.zeros(0, np.int64)
    spans = np.array(lists.popitem()[1], np.int64).reshape(-1, 2)
    if not (image_ids and "images" in keys):
        return np.vstack([np.pad(spans, ((0, 0), (0, 1))), held_out]) if held_out else spans
    images.pop(None, None)
    return np.column_stack([spans, [images.get(name, _NO_IMAGE) for name in image_ids]])


def _objects(cursor: Cursor) -> Iterator[tuple[Span, Any]]:
    """Takes a value, and gives the objects in it if it is a list."""
    if cursor.peek() == "[":
        yield from ((span, value) for span, value in cursor.take_elements() if isinstance(value, dict))
    else:
        cursor.take_value()


def _id(file: TextFile, span: Span, value: Row, key: str) -> str | None:
    """As text, so that 9 and "9" are one image."""
    name = value[key] if key in value else with_plain_keys(value).get(key)
    if not isinstance(name, str):
        return None
    if name.isascii():
        return name.removesuffix(".0")
    try:
        return with_plain_keys(parse_json(file.row_text(*span)))[key]
    except (RowError, KeyError):
        return None


def _are_alike(file: TextFile, earlier: Span, span: Span) -> bool:
    return earlier != _SEVERAL_IMAGES and file.read(*earlier) == file.read(*span)
