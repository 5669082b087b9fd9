"""NeMo's manifests: a transcript or an answer for a recording, or for a segment of one."""

from plait.core.sample.conversation import Conversation
from plait.data.files.rows import Row, first_filled, first_key
from plait.data.formats import alpaca, captions
from plait.data.formats.context import Context

_CLIPS = ("audio_filepath", "audio_file")
_KEPT = (
    *alpaca.QUESTIONS,
    *alpaca.INPUTS,
    *("system", "system_prompt", "image", "images", "audio_start", "audio_end"),
    *("video", "videos", "video_start", "video_end"),
)


def matches(row: Row) -> bool:
    return "audio_filepath" in row and bool(first_key(row, ("answer", *captions.TEXTS)))


def read(row: Row, context: Context) -> Conversation:
    clip = first_filled(row, ("audios", *_CLIPS, "audio"))
    is_one = not isinstance(clip, list)
    plain = {
        "audios": clip,
        # NeMo stops at `duration` with or without an offset.
        "offset": row.get("offset") or (0 if is_one and "audio_start" not in row else None),
        "duration": row.get("duration"),
        "text": first_filled(row, (*alpaca.ANSWERS, *captions.TEXTS)),
    }
    return captions.read({key: row[key] for key in _KEPT if key in row} | plain, context)
