"""What a data set format needs to know beyond the row."""

from dataclasses import dataclass

from plait.data.fields.references import MediaRoot


@dataclass(frozen=True)
class Context:
    media_root: MediaRoot
    prompt: str | None = None
    """The prompt for rows that hold an answer but no question."""
