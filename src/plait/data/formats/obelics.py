"""OBELICS: two lists of one length, of which each place holds a text or an image."""

from plait.core.errors import RowError
from plait.core.sample.conversation import Conversation
from plait.data.fields.placeholders import Piece, Place, as_document, as_typed
from plait.data.fields.references import media_source
from plait.data.files.rows import Row, is_filled, kind_of, unpacked
from plait.data.formats.context import Context


def matches(row: Row) -> bool:
    texts = unpacked(row.get("texts"))
    is_parallel = isinstance(texts, list) and all(isinstance(text, str | None) for text in texts)
    return is_parallel and bool(texts) and "images" in row


def read(row: Row, context: Context) -> Conversation:
    texts, images = unpacked(row.get("texts")), unpacked(row.get("images"))
    if not (isinstance(texts, list) and isinstance(images, list)):
        raise RowError(f"'texts' and 'images' must be lists, and are {kind_of(texts)} and {kind_of(images)}")
    if images and len(texts) != len(images):
        raise RowError(f"'texts' has {len(texts)} places and 'images' {len(images)}; they must be parallel")
    pieces: list[Piece] = []
    for at, (text, image) in enumerate(zip(texts, images or [None] * len(texts), strict=True)):
        if is_filled(text) and is_filled(image):
            raise RowError(f"place {at} has both a text and an image, so their order is unknown")
        if is_filled(image):
            pieces.append(Place("image", media_source(image, "image", context.media_root)))
        elif isinstance(text, str | None):
            pieces += as_typed(text or "")
        else:
            raise RowError(f"place {at} of 'texts' is {kind_of(text)}, not a string")
    return as_document(pieces, between_texts="\n\n")
