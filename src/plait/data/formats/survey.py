"""Questions about a file's rows as a whole, whose answers do not depend on the rows' order."""

import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Self

from plait.core.errors import RowError
from plait.data.files.arrow_rows import ArrowRows, ParquetRows
from plait.data.files.csv_rows import CsvRows
from plait.data.files.rows import Row, Rows, with_plain_keys

_FIRST_ROWS, _SPREAD_ROWS, _MOST_ROWS_TRIED = 24, 40, 1000
_CLEAR_MAJORITY = 0.9


class Unclear(Exception):
    """What a file or a row does not show, as the rest of a sentence that opens with its name."""


@dataclass(frozen=True, eq=False)
class RowSurvey:
    """Answers questions about a file from a sample of its rows, or from every row where that is unclear."""

    rows: Rows
    sampled: tuple[int, ...]
    """The first readable rows, and some from all over where that is cheap."""

    @classmethod
    def of(cls, rows: Rows) -> Self:
        """Raises `Unclear` if it finds no readable row."""
        first = [at for at, _ in islice(_readable(rows, range(len(rows))[:_MOST_ROWS_TRIED]), _FIRST_ROWS)]
        rest = range(_FIRST_ROWS, len(rows.blocks[0]) if rows.blocks else len(rows))
        spread = random.Random(0).sample(rest, min(len(rest), _SPREAD_ROWS))
        survey = cls(rows, tuple(sorted({*first, *spread})))
        if next(survey.sample(), None) is None:
            try:
                rows.row(0)
            except RowError as error:
                raise Unclear(f"has no readable row (row 0: {error})") from None
        return survey

    def sample(self) -> Iterator[Row]:
        return (row for _, row in _readable(self.rows, self.sampled))

    def search(self) -> Iterator[Row]:
        """The sample and then every row, for a search that stops at its first find."""
        return chain(self.sample(), self._every_row())

    def search_for(self, column: str) -> Iterator[Row]:
        """The rows to look for a column in. A table's rows differ only in the keys inside a column."""
        is_table = isinstance(self.rows, CsvRows | ParquetRows | ArrowRows)
        return self.sample() if is_table and "." not in column else self.search()

    def mostly(self, vote: Callable[[Row], bool | None]) -> bool:
        """Whether at least half of the rows say yes. None abstains."""
        for rows in (self.sample(), self._every_row()):
            votes = Counter(each for each in map(vote, rows) if each is not None)
            if votes and max(votes.values()) >= _CLEAR_MAJORITY * votes.total():
                break
        return votes[True] >= max(votes[False], 1)

    def _every_row(self) -> Iterator[Row]:
        return (row for _, row in _readable(self.rows, range(len(self.rows))))


def _readable(rows: Rows, indices: Iterable[int]) -> Iterator[tuple[int, Row]]:
    for index in indices:
        try:
            yield index, with_plain_keys(rows.row(index))
        except RowError:
            continue
