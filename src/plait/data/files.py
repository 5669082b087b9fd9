"""A data file's bytes by offset, whether or not it is gzipped."""

import io
import zlib
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO, Self

from plait.core.errors import PlaitError, RowError

GZIP = b"\x1f\x8b"
_GZIP_WINDOW = 16 + zlib.MAX_WBITS
_CHUNK_BYTES = 1 << 16
# A mark takes about 40 kB.
_MARKS_PER_FILE = 256
_FILES_WITH_MARKS = 16


@dataclass(frozen=True)
class Version:
    """A file as it was when its rows were found."""

    path: Path
    size: int

    @classmethod
    def of(cls, path: Path) -> Self:
        return cls(path, path.stat().st_size)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """A file that is gone or changed stops the run, which would otherwise go on without its rows."""
        try:
            change = self.path.stat().st_size != self.size and "has changed since it was opened"
        except OSError as error:
            change = f"can no longer be read ({error.strerror})"
        if change:
            raise PlaitError(f"{self.path} {change}. Put it back as it was, and run the command again.")
        try:
            yield
        except OSError as error:
            raise RowError(f"the data file cannot be read: {error.strerror or error}") from None


def is_gzipped(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(GZIP)) == GZIP


def open_bytes(path: Path) -> BinaryIO:
    file = path.open("rb")
    if not file.peek(len(GZIP)).startswith(GZIP):
        return file
    status = path.stat()
    marks = _marks(path, status.st_size, status.st_mtime_ns)
    return io.BufferedReader(_Inflated(file, marks, max(_CHUNK_BYTES, status.st_size // _MARKS_PER_FILE)))


@dataclass(frozen=True)
class _Mark:
    """The inflater's state at a place in the file, from which it can go on."""

    inflated: int
    deflated: int
    state: Any


@lru_cache(_FILES_WITH_MARKS)
def _marks(path: Path, size: int, modified: int) -> list[_Mark]:
    return [_Mark(0, 0, zlib.decompressobj(_GZIP_WINDOW))]


class _Inflated(io.RawIOBase):
    """gzip can only be read forwards. This leaves marks as it goes, so a seek inflates 1/256 of the file."""

    def __init__(self, file: BinaryIO, marks: list[_Mark], spacing: int) -> None:
        self._file, self._marks, self._spacing = file, marks, spacing
        self._wanted = 0
        self._resume(marks[0])

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END:
            raise io.UnsupportedOperation("a gzipped file's length is unknown")
        self._wanted = offset + self._wanted * (whence == io.SEEK_CUR)
        return self._wanted

    def readinto(self, buffer: Any) -> int:
        mark = self._marks[bisect_right(self._marks, self._wanted, key=lambda mark: mark.inflated) - 1]
        if not mark.inflated <= self._at <= self._wanted:
            self._resume(mark)
        while self._at < self._wanted:
            if not self._inflate(min(self._wanted - self._at, 16 * _CHUNK_BYTES)):
                return 0
        chunk = self._inflate(len(buffer)) if len(buffer) else b""
        buffer[: len(chunk)] = chunk
        self._wanted = self._at
        return len(chunk)

    def close(self) -> None:
        self._file.close()
        super().close()

    def _resume(self, mark: _Mark) -> None:
        self._file.seek(mark.deflated)
        self._at, self._state, self._pending = mark.inflated, mark.state.copy(), b""

    def _inflate(self, most: int) -> bytes:
        while True:
            self._pending = self._pending or self._read_deflated()
            if self._state.eof:
                # Joined files, and those of bgzip, are several streams. Zeros may pad the last.
                while self._pending and not (rest := self._pending.lstrip(b"\0")):
                    self._pending = self._read_deflated()
                if not self._pending:
                    return b""
                self._state, self._pending = zlib.decompressobj(_GZIP_WINDOW), rest
            starved = not self._pending
            try:
                chunk = self._state.decompress(self._pending, most)
            except zlib.error:
                raise OSError("its gzip stream is damaged") from None
            self._pending = self._state.unused_data if self._state.eof else self._state.unconsumed_tail
            self._at += len(chunk)
            if chunk:
                return chunk
            if starved and not self._state.eof:
                raise OSError("its gzip stream is truncated")

    def _read_deflated(self) -> bytes:
        if (at := self._file.tell()) >= self._marks[-1].deflated + self._spacing:
            self._marks.append(_Mark(self._at, at, self._state.copy()))
        return self._file.read(_CHUNK_BYTES)
