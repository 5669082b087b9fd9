"""What a layout needs to know beyond the row."""

from dataclasses import dataclass

from plait.data.fields.references import MediaRoot


@dataclass(frozen=True)
class Context:
    media_root: MediaRoot
    prompt: str | None = None
    """For rows that hold an answer but no question."""
