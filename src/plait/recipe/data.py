"""The keys that say where the rows are, and how they are read."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from plait.core.errors import PlaitError
from plait.recipe.constraints import Count, CountOrZero, Location, Positive, Share

Format = Literal[
    "auto",
    "messages",
    "pairs",
    "alpaca",
    "nemo",
    "captions",
    "obelics",
    "mmc4",
    "text",
    "paragraphs",
    "files",
]


@dataclass(frozen=True)
class SourceSettings:
    """One data set of a mixture. A recipe may write it as its `path` alone."""

    path: Location
    """A file, a folder or a pattern as a `Path`. A URL or a hub name as text."""
    weight: Positive | None = None
    """Its share of the samples, relative to the other sources. None is by size."""
    media_root: Location | None = None
    format: Format = "auto"
    columns: dict[str, str | None] = field(default_factory=dict)
    """The file's name for each column that plait knows by another. None leaves a column out."""
    prompt: str | None = None
    """The question that a caption, a transcript or a label answers."""
    subset: str | None = None
    split: str | None = None
    """The split of a folder, hub data set or `split` column. None is `train`, or a validation split."""
    supervise: Literal["auto", "answers", "last", "all"] = "auto"
    images: Literal["auto", "input", "target", "both"] = "auto"


Sources = Location | SourceSettings | tuple[Location | SourceSettings, ...]


@dataclass(frozen=True)
class ImageSettings:
    """What is done to every image before the model's own processing."""

    max_pixels: Count | None = None
    """A larger image is scaled down to this many pixels."""
    decode: Literal["full", "reduced"] = "full"
    """`full`, or [`reduced`](scaling-data.md#reduced-decoding), which is quicker and gives slightly
    different pixels.
    """


@dataclass(frozen=True)
class VideoSettings:
    """Which frames of a video the model is shown."""

    fps: Positive | None = None
    """[The frames](media.md#video) that are shown of each second. `null` is the video processor's own rate,
    or 2 if it has none.
    """
    max_frames: Count | None = None
    """The most frames of each video. `null` is 64, or the video processor's own if that is lower. A row that
    would exceed `data.max_length` gets fewer.
    """
    max_pixels: Count | None = None
    """A larger frame is scaled down to this many pixels."""


@dataclass(frozen=True)
class DataSettings:
    """`media_root`, `format`, `columns` and `prompt` serve each source that does not give its own."""

    path: Sources | None = None
    """[A file, a folder, a pattern, a URL or a hub name](data.md), a [source](#sources), or a list of those.
    Training requires it.
    """
    shapes: Path | None = None
    """A [shapes file](simulation.md#shapes-files), which is planned from in place of the rows, less its
    samples over `data.max_length`.
    """
    media_root: Location | None = None
    """[Where relative media paths start](data.md#where-media-are). `null` is beside the data."""
    format: Format = "auto"
    """[The data set's format](rows.md), or `paragraphs` or `files` for plain text."""
    columns: dict[str, str | None] = field(default_factory=dict)
    """[The file's own names](rows.md#other-columns) for its columns."""
    prompt: str | None = None
    """The question for rows that have none, such as captions."""
    validation: Sources | None = None
    """The data for [`val_loss`](mixing.md#validation), written like `data.path`."""
    max_length: Count = 8192
    """The most backbone tokens in a sample, its images' included."""
    overlong: Literal["reject", "truncate", "split"] = "reject"
    """`reject`, `truncate` or `split`: what becomes of [a longer row](mixing.md#long-rows)."""
    image: ImageSettings = field(default_factory=ImageSettings)
    video: VideoSettings = field(default_factory=VideoSettings)
    max_rejected: Share = 0.05
    """The share of rows that [may be rejected](mixing.md#too-many-rejected-rows) before the run stops."""
    allow_changes: bool = False
    """Whether a run goes on when [its media or text have changed](checkpoints.md#data-that-change)."""
    shuffle: bool = True
    """`false` keeps the files' order."""
    workers: CountOrZero = 2
    """Preprocessing processes per rank. `0` starts none. Beside a cluster there is at most one, which
    compiles.
    """
    scheduler: str | None = None
    """The address of [a Dask scheduler](scaling-data.md#a-dask-cluster), whose workers then preprocess."""
    cache_gb: Positive = 64.0
    """What each machine keeps of the shards in [object storage](scaling-data.md#object-storage)."""

    @property
    def sources(self) -> Sequence[SourceSettings]:
        if not self.path:
            raise PlaitError("data.path is required: data.shapes serves only to simulate. Add it, as a path.")
        return self._as_sources(self.path)

    @property
    def validation_sources(self) -> Sequence[SourceSettings]:
        """The sources of `validation`, which may be none."""
        return self._as_sources(self.validation or ())

    def _as_sources(self, given: Sources) -> list[SourceSettings]:
        listed = given if isinstance(given, tuple) else (given,)
        sources = [each if isinstance(each, SourceSettings) else SourceSettings(each) for each in listed]
        return [
            replace(
                source,
                media_root=source.media_root or self.media_root,
                format=self.format if source.format == "auto" else source.format,
                columns=source.columns or self.columns,
                prompt=source.prompt or self.prompt,
            )
            for source in sources
        ]
