"""Multimodal C4: sentences, and images that are each matched to one. An image precedes its sentence."""

import os.path
from contextlib import suppress
from pathlib import Path

from plait.core.errors import RowError
from plait.core.sample.conversation import Conversation
from plait.core.sample.media_source import MediaSource
from plait.data.fields.placeholders import Piece, Place, as_document, as_typed
from plait.data.fields.references import MediaRoot, media_source
from plait.data.files.rows import Row, first_filled, name_keys, records, unpacked
from plait.data.formats.context import Context


def matches(row: Row) -> bool:
    return "text_list" in row and "image_info" in row


def read(row: Row, context: Context) -> Conversation:
    sentences, images = unpacked(row.get("text_list")), records(row.get("image_info") or [])
    if not (isinstance(sentences, list) and all(isinstance(sentence, str) for sentence in sentences)):
        raise RowError("'text_list' is not a list of strings")
    if not (isinstance(images, list) and all(isinstance(image, dict) for image in images)):
        raise RowError("'image_info' is not a list of objects")
    before: list[list[Piece]] = [[] for _ in sentences]
    for image in images:
        if type(at := image.get("matched_text_index")) is not int or not 0 <= at < len(sentences):
            raise RowError(f"an image's 'matched_text_index' is not one of the {len(sentences)} sentences")
        before[at].append(Place("image", _source(image, context.media_root)))
    pieces = [piece for at, sentence in enumerate(sentences) for piece in (*before[at], *as_typed(sentence))]
    return as_document(pieces, between_texts=" ")


def _source(image: Row, media_root: MediaRoot) -> MediaSource:
    """A downloaded copy is preferred to the URL."""
    if encoded := image.get("image_base64"):
        return media_source({"bytes": encoded}, "image", media_root)
    with suppress(RowError):
        copy = media_source(image.get("image_name"), "image", media_root)
        if not isinstance(copy, Path) or os.path.lexists(copy):
            return copy
    if (reference := first_filled(image, ("raw_url", "image_name"))) is None:
        raise RowError(f"an image has no 'image_name' or 'raw_url', only the keys {name_keys(image)}")
    return media_source(reference, "image", media_root)
