"""The keys that plait 0.1.0 read. It ignored any other, so this list is complete and never grows."""

from typing import Any

from plait.data.files.rows import Row, is_filled, records, unpacked, with_plain_keys

_KINDS = ("image", "video", "audio")
LISTS = ("texts", "conversations", "messages", "conversation")
QUESTIONS = ("prompt", "instruction", "query", "question", "problem", "user", "human")
ANSWERS = ("response", "output", "completion", "answer", "solution", "assistant")
MEDIA = (*_KINDS, "images", "videos", "audios", "__files__", "audio_filepath", "audio_file")
_SPANS = ("offset", "duration", "audio_start", "audio_end", "video_start", "video_end")
OF_ROWS = frozenset(
    (
        *(*LISTS, *QUESTIONS, *ANSWERS, *MEDIA, *_SPANS),
        *("input", "context", "history", "system", "system_prompt", "tools", "functions", "objects"),
        *("__text__", "text", "content", "caption", "transcription", "transcript", "sentence"),
        *("text_list", "image_info"),
    )
)
_OF_REFERENCES = frozenset(("path", "url", "bytes", "data", "array", "sampling_rate", *_SPANS))
_OF_PARTS = _OF_REFERENCES | {
    *("type", "text", "index", "base64", "source"),
    *(name for kind in _KINDS for name in (kind, f"{kind}_url", f"input_{kind}")),
}
_OF_PAIRS = frozenset(("system", "input", "gpt", *QUESTIONS, *ANSWERS))
# Rendering the chat shows whether a name or an id matters.
_OF_TURNS = frozenset(
    ("role", "from", "content", "value", "tool_calls", "function_call", "name", "tool_call_id")
)
_OF_CALLS = frozenset(("function", "name", "arguments", "id", "type"))
_ROLES_WITH_JSON = (
    *("function_call", "tool_call"),
    *("tool", "tool_response", "function", "function_response", "observation", "ipython"),
)


class AsRead:
    """A row without the keys that 0.1.0 ignored, or without `only` that one of them."""

    def __init__(self, row: Row, only: str | None = None) -> None:
        self._only = only
        self.ignored: dict[str, None] = {}
        """The keys that were left out and are not empty."""
        self.row = self._kept(row, OF_ROWS)
        for key, value in self.row.items():
            if key in MEDIA:
                self.row[key] = self._within(unpacked(value), _OF_REFERENCES)
            elif (key in LISTS and isinstance(value := records(value), list)) or (
                key in (*QUESTIONS, *ANSWERS, "system", "system_prompt") and isinstance(value, list)
            ):
                self.row[key] = list(map(self._entry, value))

    def _entry(self, entry: Any) -> Any:
        """Filters a turn, a pair of turns or a content part."""
        if not isinstance(entry, dict):
            return entry
        fields = with_plain_keys(entry)
        if not (role := fields.get("role") or fields.get("from")):
            return self._within(entry, _OF_PARTS | _OF_PAIRS)
        turn = self._kept(fields, _OF_TURNS)
        for key, value in turn.items():
            if key in ("tool_calls", "function_call"):
                turn[key] = self._within(unpacked(value), _OF_CALLS)
            elif str(role).strip().lower() not in _ROLES_WITH_JSON or _is_content(value):
                turn[key] = self._within(value, _OF_PARTS)
        return turn

    def _within(self, value: Any, known: frozenset[str]) -> Any:
        if isinstance(value, list) and value and not isinstance(value[0], int | float):
            return [self._within(each, known) for each in value]
        if not isinstance(value, dict):
            return value
        fields = self._kept(with_plain_keys(value), known)
        return {
            key: each if key == "arguments" else self._within(each, known) for key, each in fields.items()
        }

    def _kept(self, fields: Row, known: frozenset[str]) -> dict[str, Any]:
        left_out = [key for key in fields if key not in known and self._only in (None, key)]
        self.ignored |= dict.fromkeys(key for key in left_out if is_filled(fields[key]))
        return {key: value for key, value in fields.items() if key not in left_out}


def _is_content(result: object) -> bool:
    """A tool may give any other JSON, which was written out whole."""
    kinds = ("text", "image_url", "video_url", *_KINDS)
    return isinstance(result, list) and all(
        isinstance(each, dict) and each.get("type") in kinds for each in result
    )
