"""The keys with which a row takes only a part of a recording. Ignoring them would pair it with other text."""

from contextlib import suppress

from plait.core.errors import RowError
from plait.core.sample.media_source import MediaSource, Segment, Stills, stored
from plait.data.files.rows import Row, brief, is_filled
from plait.data.media.opening import Kind

SPAN_KEYS = [(f"{start}{unit}", f"end{unit}") for start in ("start", "begin") for unit in ("", "_time")]
"""These keys may give a segment, or only tell where a clip was once cut from."""
_UNCLEAR_FOR_VIDEO = (*(key for pair in SPAN_KEYS for key in pair), "start_frame", "end_frame")
_MOST_SECONDS = 1e9


def with_segment(source: MediaSource, kind: Kind, fields: Row) -> MediaSource:
    if not (span := span_of(kind, fields)):
        return source
    if isinstance(source, Stills):
        raise RowError("a list of frames cannot have a segment; list only the frames that are meant")
    return Segment(stored(source), *span)


def span_of(kind: Kind, fields: Row) -> tuple[float, float | None] | None:
    """A segment's start and length in seconds. `duration` alone only describes a clip."""
    if kind == "image":
        return None
    if kind == "audio" and (offset := _seconds(fields, "offset")) is not None:
        span = offset, _seconds(fields, "duration") or None
    else:
        start, end = _seconds(fields, f"{kind}_start") or 0.0, _seconds(fields, f"{kind}_end")
        if end is not None and end <= start:
            raise RowError(f"the segment's '{kind}_end' is not after its '{kind}_start'")
        span = start, None if end is None else end - start
    return span if any(span) else None


def refuse_unclear_segment(fields: Row, *, has_audio: bool = False) -> None:
    """Rejects keys that may give a segment of a video. `offset` is the audio's, where there is some."""
    for key in (*_UNCLEAR_FOR_VIDEO, *(() if has_audio else ("offset",))):
        if is_filled(fields.get(key)) and not span_of("video", fields):
            raise RowError(
                f"'{key}' may give a part of the video; name the part's seconds 'video_start' and "
                "'video_end', or leave the key out. data.columns does either for a column"
            )


def _seconds(fields: Row, key: str) -> float | None:
    if not is_filled(value := fields.get(key)):
        return None
    # A CSV file holds numbers as text.
    with suppress(ValueError, TypeError, OverflowError):
        if not isinstance(value, bool) and 0 <= (seconds := float(fields[key])) < _MOST_SECONDS:
            return seconds
    raise RowError(f"'{key}' is {brief(str(value))}, not a number of seconds")
