"""Atomic writes: a file that has its final name is whole."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def atomic_write(path: Path, partial_name: str) -> Iterator[Path]:
    """Yields a file to write beside `path`. It replaces `path`, unless the block fails or deletes it."""
    partial = path.with_name(partial_name)
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield partial
        if partial.exists():
            partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


def sync(path: Path) -> None:
    """Flushes a file's bytes, or a folder's names, to the disk."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def publish(partial: Path, final: Path) -> None:
    """A rename that outlasts a loss of power. The files in a `partial` folder must have been synced."""
    sync(partial)
    partial.replace(final)
    sync(final.parent)


def replace_text(path: Path, text: str, scratch: Path) -> None:
    (scratch / path.name).write_text(text, encoding="utf-8")
    publish(scratch / path.name, path)
