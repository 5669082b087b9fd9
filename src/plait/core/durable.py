"""Writing that outlasts a loss of power: what has its final name is whole."""

import os
from pathlib import Path


def sync(path: Path) -> None:
    """A file's bytes, or a folder's names."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def publish(partial: Path, final: Path) -> None:
    """The files in a `partial` folder must have been synced."""
    sync(partial)
    partial.replace(final)
    sync(final.parent)


def replace_text(path: Path, text: str, scratch: Path) -> None:
    (scratch / path.name).write_text(text, encoding="utf-8")
    publish(scratch / path.name, path)
