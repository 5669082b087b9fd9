"""Where the bytes of an image, an audio clip or a video are."""

from dataclasses import dataclass
from pathlib import Path

from plait.core.sample.sizing import UNSIZED, Sizing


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
    """Frames a second. None leaves it to the row's `fps`, or else to `data.video.fps`."""


@dataclass(frozen=True)
class Sized:
    """An image or a video for which its row has settings."""

    whole: Stored | Segment | Capped | Stills
    sizing: Sizing


MediaSource = Stored | Segment | Capped | Stills | Sized


def unsized(source: MediaSource) -> Stored | Segment | Capped | Stills:
    return source.whole if isinstance(source, Sized) else source


def sizing_of(source: MediaSource) -> Sizing:
    return source.sizing if isinstance(source, Sized) else UNSIZED


def sized(source: MediaSource, sizing: Sizing) -> MediaSource:
    """The settings that it has already outrank these."""
    return source if sizing == UNSIZED else Sized(unsized(source), sizing_of(source).over(sizing))


def stored(source: MediaSource) -> Stored:
    """Its file, or the first of them."""
    if isinstance(source := unsized(source), Stills):
        return source.images[0]
    return source.whole if isinstance(source, Segment | Capped) else source
