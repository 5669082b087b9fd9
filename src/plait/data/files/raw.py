"""A data file's bytes by offset. One that is gzipped, or in UTF-16 or UTF-32, is read through a copy."""

import codecs
import gzip
import os
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Self

from plait.core.errors import PlaitError, RowError
from plait.core.sampler.row_order import WINDOW
from plait.data.cache import derived_path, lock_on, sweep, writing

_GZIP = b"\x1f\x8b"
# The copies that a shuffle is reading. To evict them would be to unpack a file for every row.
_COPIES_SPARED = 3 * WINDOW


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
            # A decoder's error has no number. The system's is no fault of the row.
            if error.errno is None:
                raise RowError(f"the data file cannot be read: {error}") from None
            raise PlaitError(
                f"{self.path} can no longer be read ({error.strerror}). Fix that, and run the command again."
            ) from None


def is_gzipped(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_GZIP)) == _GZIP


@contextmanager
def open_stream(path: Path) -> Iterator[Any]:
    """The content, to be read forwards, for which no copy is needed."""
    try:
        with gzip.open(path) if is_gzipped(path) else path.open("rb") as stream:
            yield stream
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        problem = "truncated" if isinstance(error, EOFError) else "damaged"
        raise OSError(f"its gzip stream is {problem}") from None


def open_bytes(path: Path, encoding: str = "utf-8") -> BinaryIO:
    """The content, to be read at any offset. Text in another encoding is given in UTF-8."""
    is_transcoded = not encoding.startswith("utf-8")
    plain = path.open("rb")
    if not (is_transcoded or plain.peek(len(_GZIP)).startswith(_GZIP)):
        return plain
    plain.close()
    copy = derived_path("unpacked", path, is_transcoded)
    with suppress(OSError):
        os.utime(copy)
        return copy.open("rb")
    try:
        with open_stream(path) as stream, lock_on(copy):
            if not copy.exists():
                # The copies may take as much of their disk as is left free.
                room = shutil.disk_usage(copy.parent).free
                sweep(copy, path.stat().st_size, room, _COPIES_SPARED)
                with writing(copy) as file:
                    # A lone surrogate is carried over, so that it costs only its row.
                    text = codecs.EncodedFile(stream, "utf-8", encoding, "surrogatepass")
                    shutil.copyfileobj(text if is_transcoded else stream, file)
            return copy.open("rb")
    except UnicodeError:
        raise OSError(f"it is not valid {encoding.upper()}; save it as UTF-8") from None
    except OSError as error:
        if error.errno is None:
            raise
        raise PlaitError(
            f"{path} cannot be unpacked into {copy.parent}: {error.strerror}. "
            "Set PLAIT_CACHE to a folder with room that you may write to."
        ) from None
