"""A file of rows, with what its surroundings say about it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from plait.core.redaction import redact
from plait.core.sample.media_source import Url


@dataclass(frozen=True)
class FoundFile:
    path: Path
    home: Path | Url
    """Where its relative media paths start, unless the recipe says."""
    url: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    """The column names that a dataset_info.json gives."""
    listing: Sequence[str] = ()
    """The files below `path`, if that is a folder of media with no table."""

    @property
    def name(self) -> str:
        return redact(self.url) if self.url else str(self.path)
