"""A file that is one JSON object with its rows in a list: COCO's annotations, or `{"data": [...]}`."""

import re
from array import array
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from plait.core.errors import PlaitError, RowError
from plait.core.shapes import Ints
from plait.data.cache import kept_index
from plait.data.discovery.split_names import TRAIN, is_held_out, split_in
from plait.data.files.json_rows import JsonRows, parse_json, parse_object
from plait.data.files.json_scan import Cursor
from plait.data.files.rows import Row, Rows, brief, first_filled, name_keys, plain_key, with_plain_keys
from plait.data.files.text_file import Span, SpannedRows, TextFile
from plait.data.media.opening import KINDS

_LISTS_OF_ROWS = {"annotations", "data", "rows", "records", "examples", "samples", "items", TRAIN, "training"}
_KEYS_OF_ONE_ROW = {"messages", "conversations", "conversation", "texts", "text", "caption", *KINDS}
_QUESTIONS = ("prompt", "question", "instruction")
# Any kind of object may have an id, a name or a URL.
_TELLING = re.compile(r"(?!(.*id|name|url|type|description)\Z)")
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


@dataclass(frozen=True, eq=False)
class ListsOfSplits(JsonRows):
    """Rows in several lists, such as `train` and `test`. `spans` holds also the number of each one's list."""

    names: Sequence[str] = ()

    def row(self, index: int) -> Row:
        return {"split": self.names[self.spans[index, 2]], **super().row(index)}


def scan_table(file: TextFile) -> Rows | None:
    """The rows in a JSON object's lists, or None for any other JSON, which takes reading its first row."""
    if not file.head().lstrip().startswith("{"):
        return None
    scan = cache(lambda: _scan(file))
    spans = kept_index(file.path, "rows of json lists", lambda: scan()[0])
    if spans.ndim == 1:
        return None
    if spans.shape[1] == 3:
        names = kept_index(file.path, "names of json lists", lambda: np.array(scan()[1]))
        return ListsOfSplits(file, spans, names=names.tolist())
    return CocoRows(file, spans) if spans.shape[1] == 4 else JsonRows(file, spans)


def _scan(file: TextFile) -> tuple[Ints, list[str]]:
    """The spans, and the names of the lists that they lie in."""
    cursor, keys = Cursor(file), set()
    lists: dict[str, array[int]] = {}
    fields: defaultdict[str, set[str]] = defaultdict(set)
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
                else:
                    lists.setdefault(key, array("q")).extend(span)
                    fields[key].update(value)
                    if key == "annotations":
                        image_ids.append(_id(file, span, value, "image_id"))
    except PlaitError:
        # A bad first line of JSON lines costs only its row.
        if (lists.keys() & _LISTS_OF_ROWS or any(images)) and not keys & _KEYS_OF_ONE_ROW:
            raise
        lists = {}
    if not lists.keys() & _LISTS_OF_ROWS or keys & _KEYS_OF_ONE_ROW or cursor.peek():
        return np.zeros(0, np.int64), []
    names = _lists_of_rows(fields)
    spans = [np.array(lists[name], np.int64).reshape(-1, 2) for name in names]
    if image_ids and "images" in keys:
        if names[1:]:
            raise PlaitError(f"{file.path} has rows in {name_keys(names)}. Give each list a file of its own.")
        images.pop(None, None)
        return np.column_stack([spans[0], [images.get(name, _NO_IMAGE) for name in image_ids]]), names
    if not names[1:]:
        return spans[0], names
    numbered = np.vstack([np.insert(each, 2, at, axis=1) for at, each in enumerate(spans)])
    is_alone = sum(not is_held_out(name) for name in names) == 1
    return numbered, [TRAIN if is_alone and not is_held_out(name) else name for name in names]


def _lists_of_rows(fields: Mapping[str, set[str]]) -> list[str]:
    """The lists that hold rows, by their objects' keys. `licenses` or `categories` has none of a row's."""
    fields = {name: set(map(plain_key, own)) for name, own in fields.items()}
    known = (fields[name] for name in fields.keys() & _LISTS_OF_ROWS)
    of_rows = set(filter(_TELLING.match, _KEYS_OF_ONE_ROW.union(_QUESTIONS, *known)))
    return [name for name, own in fields.items() if name in _LISTS_OF_ROWS or split_in(name) or own & of_rows]


def _objects(cursor: Cursor) -> Iterator[tuple[Span, Any]]:
    """Takes a value, and gives the objects in it if it is a list."""
    if cursor.peek() == "[":
        yield from ((span, value) for span, value in cursor.take_elements() if isinstance(value, dict))
    else:
        cursor.take_value()


def _id(file: TextFile, span: Span, value: Row, key: str) -> str | None:
    """An id as text, so that 9 and "9" are one image."""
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
