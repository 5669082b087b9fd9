"""An image or a clip with its caption, transcript or label: COCO, WebDataset, imagefolder, audiofolder."""

from plait.core.errors import RowError
from plait.core.sample.conversation import Conversation
from plait.data.fields.content import content_pieces
from plait.data.fields.placeholders import DraftTurn, as_typed, place_media
from plait.data.fields.references import has_media, listed_media, refuse_misnamed_media
from plait.data.fields.row_weights import refuse_unclear_weight
from plait.data.files.rows import OWN_TEXT, Row, first_filled, first_key, is_filled, kind_of, name_keys
from plait.data.formats.alpaca import question_of
from plait.data.formats.context import Context
from plait.data.media.opening import KINDS

TEXTS = ("text", "caption", "transcription", "transcript", "sentence")


def matches(row: Row) -> bool:
    return has_media(row)


def read(row: Row, context: Context) -> Conversation:
    refuse_unclear_weight(row)
    listed = {kind: listed_media(row, kind, context.media_root) for kind in KINDS}
    if not any(listed.values()):
        raise RowError(f"the row has no image or clip, only the keys {name_keys(row)}")
    # Beside a caption, `user` is who took the photo.
    question, caption = question_of({**row, "user": None}), _caption(row)
    # A generated image's prompt is also its caption, and would give the answer away.
    if not question or question == caption:
        question = context.prompt or ""
    drafts = [
        DraftTurn("user", content_pieces(question, context.media_root)),
        DraftTurn("assistant", as_typed(caption)),
    ]
    if system := first_filled(row, ("system", "system_prompt")):
        drafts.insert(0, DraftTurn("system", content_pieces(system, context.media_root)))
    conversation = place_media(drafts, listed)
    refuse_misnamed_media(row, conversation)
    return conversation


def _caption(row: Row) -> str:
    caption = row.get(first_key(row, (OWN_TEXT, *TEXTS)) or "text")
    if isinstance(caption, list) and len(caption) == 1:
        caption = caption[0]
    if not is_filled(caption):
        raise RowError("the row has no caption, transcript or label")
    if isinstance(caption, list):
        raise RowError("the row has several captions; choose one in data.columns, as in `text: caption.0`")
    if not (isinstance(caption, str) or type(caption) is int):
        raise RowError(f"the caption is {kind_of(caption)}, not a string")
    return str(caption)
