"""A Unicode text file, scanned in chunks and read by offset."""

import codecs
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from plait.core.errors import RowError
from plait.core.shapes import Ints
from plait.data import limits
from plait.data.files import Version, is_gzipped, open_bytes

Span = tuple[int, int]

CHUNK_UNITS = 1 << 20

_UNIT_TYPES = {"utf-32-le": "<u4", "utf-32-be": ">u4", "utf-16-le": "<u2", "utf-16-be": ">u2", "utf-8": "u1"}


@dataclass(frozen=True)
class TextFile:
    """Offsets count the encoding's code units, from just after the byte-order mark.

    Every read opens the file anew, so processes never share a file position.
    """

    version: Version
    encoding: str
    mark_bytes: int

    @classmethod
    def detect(cls, path: Path) -> Self:
        with open_bytes(path) as file:
            return cls(Version.of(path), *encoding_of(file.read(4)))

    @property
    def path(self) -> Path:
        return self.version.path

    @property
    def most_row_units(self) -> int:
        return limits.ROW_BYTES // self._unit.itemsize

    @property
    def _unit(self) -> np.dtype[np.unsignedinteger]:
        return np.dtype(_UNIT_TYPES[self.encoding])

    def chunks(self) -> Iterator[bytes]:
        """The file as one byte per code unit: ASCII is kept, and nothing else looks like ASCII."""
        unit = self._unit
        with open_bytes(self.path) as file:
            file.seek(self.mark_bytes)
            while chunk := file.read(CHUNK_UNITS * unit.itemsize):
                if unit.itemsize > 1:
                    units = np.frombuffer(chunk, unit, count=len(chunk) // unit.itemsize)
                    chunk = np.minimum(units, 0xFF).astype(np.uint8).tobytes()
                yield chunk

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

    def head(self, units: int = 1 << 16) -> str:
        return self.read(0, units, errors="replace")

    def row_text(self, start: int, stop: int) -> str:
        """Without its last line end. Raises `RowError`."""
        if stop - start > self.most_row_units:
            raise RowError(f"the row is larger than the limit of {limits.in_words(limits.ROW_BYTES)}")
        try:
            with self.version.reading():
                # Joining files with `cat` leaves byte-order marks at the start of lines.
                return self.read(start, stop).lstrip("\ufeff").rstrip("\r\n")
        except UnicodeDecodeError:
            raise RowError(f"the row is not valid {self.encoding.upper()}; save the file as UTF-8") from None

    def read(self, start: int, stop: int, errors: str = "strict") -> str:
        width = self._unit.itemsize
        with open_bytes(self.path) as file:
            file.seek(self.mark_bytes + start * width)
            return file.read((stop - start) * width).decode(self.encoding, errors)

    def line_and_column(self, offset: int) -> tuple[int, int]:
        """Where an editor shows this offset, both counted from 1."""
        line, column = 1, 1
        decoder = codecs.getincrementaldecoder(self.encoding)("replace")
        remaining = offset * self._unit.itemsize
        with open_bytes(self.path) as file:
            file.seek(self.mark_bytes)
            while chunk := file.read(min(remaining, CHUNK_UNITS)):
                remaining -= len(chunk)
                before, newline, after = decoder.decode(chunk).rpartition("\n")
                if newline:
                    line, column = line + before.count("\n") + 1, 1
                column += len(after)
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


def encoding_of(head: bytes) -> tuple[str, int]:
    """With the length of the byte-order mark."""
    for encoding in _UNIT_TYPES:
        if head.startswith(mark := "\ufeff".encode(encoding)):
            return encoding, len(mark)
    # Without a mark, the zero bytes around an ASCII first character give the encoding away.
    for encoding, unit in _UNIT_TYPES.items():
        if len(head) >= np.dtype(unit).itemsize and 0 < np.frombuffer(head, unit, count=1)[0] < 128:
            return encoding, 0
    return "utf-8", 0


def as_array(spans: Iterable[Span]) -> Ints:
    return np.fromiter(spans, dtype=np.dtype((np.int64, 2)))


def with_plain_line_ends(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
