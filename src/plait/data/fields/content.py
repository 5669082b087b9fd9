"""A turn's content: a string with tags, or a list of text and media parts."""

from collections.abc import Sequence

from plait.core.errors import RowError
from plait.data.fields.placeholders import Piece, Place, split_at_tags
from plait.data.fields.references import MediaRoot, as_qualified, media_source
from plait.data.fields.segments import refuse_unclear_segment, span_of
from plait.data.fields.sizes import is_size_key, sizing_in
from plait.data.files.rows import Row, brief, first_filled, is_filled, kind_of, name_keys, with_plain_keys
from plait.data.media.opening import KINDS, Kind

_TEXT_TYPES = ("text", "input_text", "output_text")
# Each is a part's type, and also a key under which a part may hold its file.
_MEDIA_TYPES: dict[str, Kind] = {
    name: kind for kind in KINDS for name in (kind, f"{kind}_url", f"input_{kind}")
}
_LOCATION_KEYS = ("url", "path")
_VALUE = "value"
"""Where a part of any type holds its text or its file, in LlamaFactory's v1 format."""
_REASONING_TYPES = ("reasoning", "thinking")
CALL_TYPES = ("tool_call", "tool_use")


def content_pieces(content: object, media_root: MediaRoot) -> list[Piece]:
    # Counting answers are often saved unquoted. Only a whole number has just one spelling.
    if isinstance(content, str) or type(content) is int:
        return split_at_tags(str(content), media_root)
    if not isinstance(content, list):
        raise RowError(f"the content is {kind_of(content)}, not a string or a list of parts")
    return [piece for part in content for piece in _part_pieces(part, media_root)]


def split_parts(content: object) -> tuple[object, list[str], list[object]]:
    """Separates content into the rest, its reasoning parts and its tool calls."""
    if not isinstance(content, list):
        return content, [], []
    rest, reasoning, calls = [], [], []
    for part in content:
        fields = with_plain_keys(part) if isinstance(part, dict) else {}
        if (name := str(fields.get("type")).strip().lower()) in _REASONING_TYPES:
            reasoning.append(_text(fields, name, (name, "text", _VALUE)))
        elif name in CALL_TYPES:
            calls.append(first_filled(fields, (_VALUE, name)) or fields)
        else:
            rest.append(part)
    return rest, reasoning, calls


def is_content(result: object) -> bool:
    """Whether a tool's result is content. A tool may give any JSON, which is not to be taken for parts."""
    parts = result if isinstance(result, list) else [None]
    kinds = [part.get("type") if isinstance(part, dict) else None for part in parts]
    return isinstance(result, str) or all(kind in (*_TEXT_TYPES, *_MEDIA_TYPES) for kind in kinds)


def refuse_reordered_parts(contents: Sequence[object]) -> None:
    """TRL's parts may carry an `index` into their column, which we fill in order."""
    parts = [part for content in contents if isinstance(content, list) for part in content]
    objects = [with_plain_keys(part) for part in parts if isinstance(part, dict)]
    numbered = [part for part in objects if part.get("index") is not None]
    for kind in KINDS:
        indices = [part["index"] for part in numbered if _MEDIA_TYPES.get(_part_type(part)) == kind]
        if indices != list(range(len(indices))):
            raise RowError(
                f"the {kind} parts' 'index' values do not run 0, 1, 2...; list the files as they appear"
            )


def _part_pieces(part: object, media_root: MediaRoot) -> list[Piece]:
    if isinstance(part, str):
        return split_at_tags(part, media_root)
    if not isinstance(part, dict):
        raise RowError(f"a content part is {kind_of(part)}, not an object")
    name = _part_type(part := with_plain_keys(part))
    if name in _MEDIA_TYPES:
        return [_place(part, _MEDIA_TYPES[name], media_root)]
    if name not in _TEXT_TYPES:
        raise RowError(
            f"content parts of type {brief(name)} are not supported, only text, images, video and audio"
        )
    _refuse_mixture(part, "text", (*_MEDIA_TYPES, *_LOCATION_KEYS))
    for key in filter(is_size_key, part):
        if is_filled(part[key]):
            raise RowError(f"'{key}' has no effect in a text part; put it in the row, or in a media part")
    return split_at_tags(_text(part, "text", ("text", _VALUE)), media_root)


def _text(part: Row, name: str, keys: Sequence[str]) -> str:
    texts = [part[key] for key in keys if part.get(key) is not None]
    if not isinstance(text := next(filter(is_filled, texts), texts[0] if texts else None), str):
        raise RowError(f"a {name} part's '{name}' is {kind_of(text)}, not a string")
    if any(other not in (text, "") for other in texts):
        raise RowError(f"a {name} part holds two texts, under the keys {name_keys(part)}; keep one")
    return text


def _place(part: Row, kind: Kind, media_root: MediaRoot) -> Place:
    own = [key for key in _MEDIA_TYPES if _MEDIA_TYPES[key] == kind]
    _refuse_mixture(part, kind, ["text", *(key for key in _MEDIA_TYPES if key not in own)])
    reference = first_filled(part, (*own, *_LOCATION_KEYS, _VALUE))
    if reference is None and is_filled(part.get("base64")):
        reference = {"data": part["base64"]}
    elif reference is None and isinstance(part.get("source"), dict):
        reference = part["source"]
    if reference is None:
        if span_of(kind, part):
            raise RowError(f"the {kind} part gives a segment but no file; put the two together")
        if kind == "video":
            refuse_unclear_segment(part)
        return Place(kind, sizing=sizing_in(part, kind))
    return Place(kind, as_qualified(media_source(reference, kind, media_root), kind, part))


def _refuse_mixture(part: Row, kind: str, foreign_keys: Sequence[str]) -> None:
    for key in foreign_keys:
        if is_filled(part.get(key)):
            raise RowError(f"a content part holds both {kind} and '{key}'; make it two parts")


def _part_type(part: Row) -> str:
    if isinstance(name := part.get("type"), str):
        return name.strip().lower()
    # Qwen's examples leave the type out: {"image": ...}, {"text": ...}.
    for key in (*_MEDIA_TYPES, "text"):
        if part.get(key) is not None:
            return key
    raise RowError(f"a content part has no 'type', only the keys {name_keys(part)}")
