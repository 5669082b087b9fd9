"""A Unicode text file, scanned in chunks and read by offset."""

import codecs
import io
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Self

import numpy as np

from plait.core.errors import RowError
from plait.core.shapes import Ints
from plait.data import limits
from plait.data.files.raw import Version, is_gzipped, open_bytes, open_stream

Span = tuple[int, int]

CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class TextFile:
    """Offsets count its bytes in UTF-8. Every read opens it anew, so processes never share a position."""

    version: Version
    encoding: str

    @classmethod
    def detect(cls, path: Path) -> Self:
        with open_stream(path) as stream:
            return cls(Version.of(path), json.detect_encoding(stream.read(4)))

    @property
    def path(self) -> Path:
        return self.version.path

    def open(self, offset: int = 0) -> BinaryIO:
        """The text in UTF-8, without its byte-order mark."""
        file = open_bytes(self.path, self.encoding)
        file.seek(offset + (len(codecs.BOM_UTF8) if self.encoding == "utf-8-sig" else 0))
        return file

    def chunks(self) -> Iterator[bytes]:
        with self.open() as file:
            yield from iter(lambda: file.read(CHUNK_BYTES), b"")

    def pieces(self) -> Iterator[bytes]:
        """The chunks, cut after each line's end. A long line comes in several pieces."""
        held = b""
        for chunk in self.chunks():
            pieces = (held + chunk).splitlines(keepends=True)
            # The next chunk may open with this one's line feed.
            held = pieces.pop() if chunk.endswith(b"\r") else b""
            yield from pieces
        if held:
            yield held

    def filled_lines(self) -> Iterator[Span]:
        start = stop = 0
        blank = True
        for piece in self.pieces():
            stop += len(piece)
            blank = blank and piece.isspace()
            if piece.endswith((b"\n", b"\r")):
                if not blank:
                    yield start, stop
                start, blank = stop, True
        if not blank:
            yield start, stop

    def head(self, characters: int = 1 << 16) -> str:
        with open_stream(self.path) as stream:
            return io.TextIOWrapper(stream, self.encoding, "replace", newline="").read(characters)

    def row_text(self, start: int, stop: int) -> str:
        """A row's text without its last line end. Raises `RowError`."""
        if stop - start > limits.ROW_BYTES:
            raise RowError(f"the row is larger than the limit of {limits.in_words(limits.ROW_BYTES)}")
        with self.version.reading():
            raw = self.read(start, stop)
        # Joining files with `cat` leaves byte-order marks at the start of lines.
        return decoded(raw, "the row", "utf-8").lstrip("\ufeff").rstrip("\r\n")

    def read(self, start: int, stop: int) -> bytes:
        with self.open(start) as file:
            return file.read(stop - start)

    def line_and_column(self, offset: int) -> tuple[int, int]:
        """Where an editor shows this offset, both counted from 1."""
        line, column = 1, 1
        for start in range(0, offset, CHUNK_BYTES):
            chunk = self.read(start, min(start + CHUNK_BYTES, offset))
            if breaks := chunk.count(b"\n"):
                line, column = line + breaks, 1
            column += len(chunk.rpartition(b"\n")[2].decode(errors="ignore"))
        return line, column


@dataclass(frozen=True, eq=False)
class SpannedRows:
    """Rows that each lie between two offsets of a text file."""

    file: TextFile
    spans: Ints

    @property
    def blocks(self) -> Sequence[range]:
        return [range(len(self))] if is_gzipped(self.file.path) else []

    def __len__(self) -> int:
        return len(self.spans)

    def text(self, index: int) -> str:
        return self.file.row_text(*self.spans[index, :2].tolist())


def decoded(raw: bytes, name: str, encoding: str | None = None) -> str:
    """Decodes text, by default in the encoding that its first bytes show. Raises `RowError`."""
    try:
        return raw.decode(encoding or json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        raise RowError(f"{name} is not valid {error.encoding.upper()}; save the file as UTF-8") from None


def as_array(spans: Iterable[Span]) -> Ints:
    return np.fromiter(spans, dtype=np.dtype((np.int64, 2)))


def with_plain_line_ends(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
