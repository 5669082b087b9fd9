"""Pre-training text in a `text` column. It has placeholders only where the row lists files for them."""

from plait.core.errors import RowError
from plait.core.sample.conversation import Conversation
from plait.data.fields.placeholders import DraftTurn, place_media, split_at_tags
from plait.data.fields.references import has_media, listed_media, refuse_misnamed_media
from plait.data.fields.unsupported import refuse_row_features
from plait.data.files.rows import Row, first_key, is_filled, kind_of, name_keys
from plait.data.formats.alpaca import ANSWERS, QUESTIONS
from plait.data.formats.context import Context
from plait.data.media.opening import KINDS

TEXTS = ("text", "content")


def matches(row: Row) -> bool:
    text = row.get(first_key(row, TEXTS) or "text")
    # A forum post has a `user`. With any other of these keys, the text is half of an exchange.
    if not isinstance(text, str) or first_key(row, {*QUESTIONS, *ANSWERS, "input", "role"} - {"user"}):
        return False
    tagged = (f"<{kind}>" in text and is_filled(row.get(f"{kind}s") or row.get(kind)) for kind in KINDS)
    return any(tagged) or not has_media(row)


def read(row: Row, context: Context) -> Conversation:
    refuse_row_features(row)
    if not (key := first_key(row, TEXTS)):
        raise RowError(f"the row has no 'text', only the keys {name_keys(row)}")
    if not isinstance(text := row[key], str):
        raise RowError(f"'{key}' is {kind_of(text)}, not a string")
    listed = {kind: listed_media(row, kind, context.media_root) for kind in KINDS}
    pieces = split_at_tags(text, context.media_root, [kind for kind in KINDS if listed[kind]])
    conversation = place_media([DraftTurn("document", pieces)], listed)
    refuse_misnamed_media(row, conversation)
    return conversation
