"""Where the bytes of an image or an audio clip are."""

from pathlib import Path

MediaSource = Path | bytes
