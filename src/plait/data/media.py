"""What images and audio clips share: how they are opened, and how a rejection names them."""

import io
import stat
from typing import BinaryIO, Literal

from plait.core.media_source import MediaSource
from plait.data.rows import brief

Kind = Literal["image", "audio"]
KINDS: tuple[Kind, ...] = ("image", "audio")

MEDIA_ROOT_ADVICE = "; set data.media_root to the folder that the rows' paths start at"
MISSING = f"does not exist{MEDIA_ROOT_ADVICE}"


def describe(kind: Kind, source: MediaSource) -> str:
    if isinstance(source, bytes):
        return f"the inline {kind} of {len(source)} bytes"
    return f"the {kind} {brief(str(source), 400)}"


def open_media(source: MediaSource) -> BinaryIO:
    if isinstance(source, bytes):
        if not source:
            raise OSError("it is empty")
        return io.BytesIO(source)
    # Opening a FIFO would block for ever, so look first.
    status = source.stat()
    if stat.S_ISDIR(status.st_mode):
        raise OSError("it is a folder")
    if not stat.S_ISREG(status.st_mode):
        raise OSError("it is not a regular file")
    if not status.st_size:
        raise OSError("the file is empty")
    return source.open("rb")


def unreadable(error: Exception) -> str:
    return f"cannot be read: {getattr(error, 'strerror', None) or str(error) or type(error).__name__}"
