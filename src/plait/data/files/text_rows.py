"""Plain text as documents: each line, each paragraph, or the whole file."""

from collections.abc import Iterator
from typing import Self

from plait.data.cache import kept_index
from plait.data.files.rows import Row
from plait.data.files.text_file import Span, SpannedRows, TextFile, as_array, with_plain_line_ends


class TextRows(SpannedRows):
    @classmethod
    def scan(cls, file: TextFile, unit: str) -> Self:
        spans = _joined(file, across_blanks=unit == "files") if unit != "lines" else file.filled_lines()
        return cls(file, kept_index(file.path, unit, lambda: as_array(spans)))

    def row(self, index: int) -> Row:
        return {"text": with_plain_line_ends(self.text(index))}


def _joined(file: TextFile, *, across_blanks: bool) -> Iterator[Span]:
    held: Span | None = None
    for start, stop in file.filled_lines():
        if held and (across_blanks or held[1] == start):
            start = held[0]
        elif held:
            yield held
        held = start, stop
    if held:
        yield held
