"""Where the bytes of an image, an audio clip or a video are."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Url:
    address: str


@dataclass(frozen=True)
class Member:
    """A file inside a tar archive. Offsets in a gzipped one count inflated bytes."""

    archive: Path
    name: str
    offset: int
    size: int


Stored = Path | bytes | Url | Member


@dataclass(frozen=True)
class Segment:
    """Part of a recording, in seconds."""

    whole: Stored
    start: float
    seconds: float | None
    """None is to its end."""


@dataclass(frozen=True)
class Capped:
    """An image that is scaled down if it has more pixels than this."""

    whole: Stored
    max_pixels: int


@dataclass(frozen=True)
class Stills:
    """A video that is given as an image for each frame."""

    images: tuple[Stored, ...]
    rate: float | None = None
    """Frames a second. None takes them to have been sampled at `data.video.fps`."""


MediaSource = Stored | Segment | Capped | Stills


def stored(source: MediaSource) -> Stored:
    """Its file, or the first of them."""
    if isinstance(source, Stills):
        return source.images[0]
    return source.whole if isinstance(source, Segment | Capped) else source
