"""Files that share a name and make one row, such as 0042.jpg, 0042.txt and 0042.json."""

import gzip
import posixpath
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from plait.core.errors import RowError
from plait.core.sample.media_source import Member, Stored
from plait.data import limits
from plait.data.files.json_rows import parse_json
from plait.data.files.rows import OWN_TEXT, Row, as_list, brief, with_plain_keys
from plait.data.files.text_file import decoded, with_plain_line_ends
from plait.data.media.opening import Kind, kind_by_name, kind_of_source, open_media, unreadable

TEXT_SUFFIXES = ("txt", "text", "caption", "transcript", "lab", "cls")
# A file's name in these is text for the model.
_OF_TOOLS = ("tools", "functions", "tool_calls", "function_call", "arguments", "input")


def bundle_row(files: Mapping[str, Path | Member]) -> Row:
    """Takes each file by what follows the shared name: `jpg`, `left.png`, `txt.gz`."""
    row: dict[str, Any] = {}
    texts: dict[str, str] = {}
    media: dict[Kind, dict[str, Stored]] = {}
    for written, file in files.items():
        name = written.lower().removesuffix(".gz")
        stem, _, suffix = name.rpartition(".")
        if suffix == "json":
            value = parse_json(_text(written, file))
            fields = {"messages" if isinstance(value, list) else stem or "text": value}
            row |= with_plain_keys(value) if isinstance(value, dict) else fields
        elif suffix in TEXT_SUFFIXES:
            texts[stem or {"cls": "label", "txt": "text"}.get(suffix, suffix)] = _text(written, file)
        elif kind := kind_of_source(file) or kind_by_name(f".{suffix}"):
            is_gzipped = written.lower().endswith(".gz")
            media.setdefault(kind, {})[name] = (
                _bytes(written, file, limits.MEDIA_BYTES) if is_gzipped else file
            )
        else:
            row[name] = None
    if "text" in texts and media:
        texts[OWN_TEXT] = texts.pop("text")
    row |= texts
    for kind, held in media.items():
        row = _with_files(row, kind, held)
    return row


def _with_files(row: dict[str, Any], kind: str, held: Mapping[str, Stored]) -> dict[str, Any]:
    """The JSON may name the files, which gives their order, or name where they once came from."""
    written = as_list(row.pop(f"{kind}s", None)) or as_list(row.get(kind))
    row.pop(kind, None)
    named = [None if name is None else _held(name, held) for name in written]
    if any(named) and all(file or name is None for file, name in zip(named, written, strict=True)):
        # Under its own key, a file that the JSON does not name cannot be overlooked.
        return row | {f"{kind}s": named} | {name: file for name, file in held.items() if file not in named}
    if (count := len({str(name) for name in written if name is not None})) > len(held):
        raise RowError(f"the row's JSON names {count} {kind} files, and the row holds {len(held)}")
    placed: list[Stored] = []
    row = _resolved(row, kind, held, placed)
    return row | {f"{kind}s": [file for file in held.values() if file not in placed]}


def _resolved(value: Any, kind: str, held: Mapping[str, Stored], placed: list[Stored], depth: int = 0) -> Any:
    """Puts the files in place of their names in content parts."""
    if isinstance(value, list):
        return [_resolved(inner, kind, held, placed, depth + 1) for inner in value]
    if not isinstance(value, dict):
        return value
    names = (kind, f"{kind}_url")
    resolved, keys = {}, (*names, "url", "path", *(["value"] if value.get("type") in names else []))
    for key, inner in value.items():
        if depth > 2 and key in keys and (file := _held(inner, held)):
            placed.append(inner := file)
        resolved[key] = inner if key in _OF_TOOLS else _resolved(inner, kind, held, placed, depth + 1)
    return resolved


def _held(name: object, held: Mapping[str, Stored]) -> Stored | None:
    if not isinstance(name, str):
        return None
    base = posixpath.basename(name).lower()
    return held.get(base) or held.get(base.partition(".")[2])


def _text(name: str, file: Path | Member) -> str:
    text = decoded(_bytes(name, file, limits.ROW_BYTES), f"the row's {brief(name)} file")
    return with_plain_line_ends(text).rstrip("\n")


def _bytes(name: str, file: Path | Member, most: int) -> bytes:
    raw = bytearray()
    try:
        size = file.size if isinstance(file, Member) else file.stat().st_size
        if 0 < size <= most:
            with open_media(file) as stored:
                stream = gzip.GzipFile(fileobj=stored) if name.lower().endswith(".gz") else stored
                while len(raw) <= most and (chunk := stream.read(limits.MIB)):
                    raw += chunk
    except (OSError, EOFError, zlib.error) as error:
        raise RowError(f"the row's {brief(name)} file {unreadable(error)}") from None
    if max(size, len(raw)) > most:
        raise RowError(f"the row's {brief(name)} file is larger than the limit of {limits.in_words(most)}")
    return bytes(raw)
