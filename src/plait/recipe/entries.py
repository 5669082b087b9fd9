"""YAML and Python values as a tree whose every node remembers where it was written."""

from __future__ import annotations

import codecs
import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from plait.core.errors import PlaitError

# PyYAML follows YAML 1.1, where 2e-5 is text, 010 is eight and 1:30 is ninety.
_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_INTEGER = re.compile(rf"[-+]?{_DIGITS}\Z")
_NUMBER = re.compile(rf"[-+]?(?:{_DIGITS}(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?\Z")
_TAG = "tag:yaml.org,2002:"


@dataclass(frozen=True)
class Entry:
    value: Any
    """A scalar, a list of entries, or a dict from names to entries."""
    origin: str
    """The file and line, or the override, for messages."""
    base: Path
    """Where a relative path in it starts."""
    text: str | None = None
    """A scalar as it was typed, so that a folder named 007 or no keeps its name."""

    def error(self, message: str) -> PlaitError:
        return PlaitError(f"{self.origin}: {message}")

    def plain(self) -> Any:
        if isinstance(self.value, dict):
            return {name: entry.plain() for name, entry in self.value.items()}
        if isinstance(self.value, list):
            return [entry.plain() for entry in self.value]
        return self.value


def from_python(value: Any, origin: str) -> Entry:
    if isinstance(value, Mapping):
        value = {str(name): from_python(inner, origin) for name, inner in value.items()}
    elif isinstance(value, list | tuple):
        value = [from_python(inner, origin) for inner in value]
    elif isinstance(value, os.PathLike):
        value = os.fspath(value)
    return Entry(value, origin, Path.cwd(), value if isinstance(value, str) else None)


def from_file(path: Path, kind: str = "recipe") -> Entry:
    text, base = _read_text(path, kind), path.absolute().parent
    with suppress(ValueError):
        json.loads(text)
        text = text.replace("\t", " ")  # JSON may be indented with tabs, which YAML forbids.
    try:
        node = yaml.compose(text, yaml.SafeLoader)
        root = _from_node(node, f"{path}, line {{line}}", base) if node else Entry(None, "", base)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        start = f" from line {error.context_mark.line + 1}" if error.context_mark else ""
        context = f" ({error.context}{start})" if error.context else ""
        raise PlaitError(f"{path}{line}: not valid YAML: {error.problem}{context}. {_advise(text)}") from None
    except yaml.YAMLError:
        raise PlaitError(f"{path}: holds control characters. Save the {kind} as UTF-8 text.") from None
    except RecursionError:
        raise PlaitError(f"{path}: a value contains itself. Remove the alias that does so.") from None
    return replace(root, origin=str(path))


def from_argument(text: str, origin: str) -> Entry:
    """A value from the command line. What is not YAML, such as `*.json` or a template, is text."""
    as_typed = Entry(text, origin, Path.cwd(), text)
    try:
        node = yaml.compose(text, yaml.SafeLoader)
        if node is None:
            return as_typed if text.strip() else Entry(None, origin, as_typed.base)
        entry = _from_node(node, origin, as_typed.base)
    except (yaml.YAMLError, RecursionError):
        return as_typed
    if text.lstrip().startswith(("[", "{", "'", '"')):
        return entry
    is_bare_scalar = isinstance(node, yaml.ScalarNode) and node.value == text.strip()
    return entry if is_bare_scalar else as_typed


def to_yaml(values: Mapping[str, Any]) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


class _Dumper(yaml.SafeDumper):
    """Quotes text that would be read back as a number."""


_Dumper.add_implicit_resolver(f"{_TAG}float", _NUMBER, list("-+.0123456789"))


def _advise(bad_yaml: str) -> str:
    before, found, _ = bad_yaml.partition("\N{NO-BREAK SPACE}")
    if found:
        line = before.count("\n") + 1
        return f"Line {line} holds a no-break space, as text copied from a web page may. Type a plain one."
    return "Indent with spaces, close every bracket, and quote text that holds any of : { [ * %."


def _read_text(path: Path, kind: str) -> str:
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise PlaitError(
            f"{path}: cannot read the {kind}: {error.strerror}. Give the path of a YAML or JSON file."
        ) from None
    # Without a byte order mark, the zero half of an ASCII character tells UTF-16.
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    else:
        encoding = {0: "utf-16-be", 1: "utf-16-le"}.get(raw.find(0, 0, 2), "utf-8-sig")
    try:
        return raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise PlaitError(f"{path}, line {line}: not UTF-8 or UTF-16. Save the {kind} as UTF-8.") from None


def _from_node(node: yaml.Node, origin: str, base: Path, key: str = "") -> Entry:
    here = _locate(node, origin)
    if isinstance(node, yaml.ScalarNode):
        # JSON escapes an emoji as two halves, which PyYAML leaves apart.
        text = node.value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        value = text if node.style else _scalar(text, node.tag)
        return Entry(value, here, base, None if value is None else text)
    if isinstance(node, yaml.SequenceNode):
        return Entry([_from_node(inner, origin, base, key) for inner in node.value], here, base)
    entries: dict[str, Entry] = {}
    for name, inner in node.value:
        if not isinstance(name, yaml.ScalarNode):
            raise yaml.MarkedYAMLError(problem="a key must be a name", problem_mark=name.start_mark)
        dotted = f"{key}.{name.value}".lstrip(".")
        entry = replace(_from_node(inner, origin, base, dotted), origin=_locate(name, origin))
        if name.value in entries:
            raise entry.error(f"{dotted} is given twice. Keep one.")
        entries[name.value] = entry
    return Entry(entries, here, base)


def _locate(node: yaml.Node, origin: str) -> str:
    return re.sub(r"\{line\}\Z", str(node.start_mark.line + 1), origin)


def _scalar(text: str, tag: str) -> Any:
    if _INTEGER.match(text):
        return int(text)
    if _NUMBER.match(text):
        return float(text)
    is_nan_or_infinity = tag == f"{_TAG}float" and text[-1:].isalpha()
    if is_nan_or_infinity or tag in (f"{_TAG}null", f"{_TAG}bool"):
        return yaml.safe_load(text)
    return text
