"""NeMo's manifests: a transcript or an answer for a recording, or for a segment of one."""

from plait.core.conversation import Conversation
from plait.data.layouts import captions
from plait.data.layouts.context import Context
from plait.data.rows import Row, first_filled

_CLIPS = ("audio_filepath", "audio_file")


def matches(row: Row) -> bool:
    return "audio_filepath" in row and any(key in row for key in ("text", "answer"))


def read(row: Row, context: Context) -> Conversation:
    clip = first_filled(row, ("audios", *_CLIPS, "audio"))
    is_one = not isinstance(clip, list)
    plain = {
        "audios": clip,
        # NeMo stops at `duration` with or without an offset.
        "offset": row.get("offset") or (0 if is_one else None),
        "duration": row.get("duration"),
        "prompt": first_filled(row, ("prompt", "context", "question")),
        "text": first_filled(row, ("answer", "text")),
    }
    kept = {key: row[key] for key in ("system", "image", "images", "video", "videos") if key in row}
    return captions.read(kept | plain, context)
