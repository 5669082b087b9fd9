"""A step's shapes as a table of integers, so that a rank reads the others' without a loop over samples.

A sample is a line, and its items follow it. The tables of consecutive rows are joined end to end.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from plait.core.parts import BACKBONE, PHASE_NAMES
from plait.core.shapes import BatchShape, Ints, ItemTable, SampleShape

_CODES = {phase: code for code, phase in enumerate(sorted(PHASE_NAMES))}
# The code of a line with the size of its sample's packed items, and whether the sample has a video file.
_DETAILS = -1
_DTYPE, _COLUMNS = np.dtype("<i4"), 4


def tabulate(shapes: Mapping[int, Sequence[SampleShape]]) -> bytes:
    """The table of some data rows' samples, which are given by each row's position in the step."""
    lines = []
    for position, samples in shapes.items():
        for sample in samples:
            lines.append((position, _CODES[BACKBONE], sample.tokens, sample.supervised))
            lines += [
                (position, _CODES[phase], *item) for phase, items in sample.items.items() for item in items
            ]
            if sample.items:
                lines.append((position, _DETAILS, len(sample.packed_items), sample.has_video_file))
    return np.array(lines, _DTYPE).tobytes()


@dataclass(frozen=True, eq=False)
class ShapeTable:
    batch: BatchShape
    rows: Ints
    """The data row that each sample comes from."""
    places: Ints
    """Each sample's index among the samples of its row."""
    has_video_file: bool
    packed_items: bytes
    offsets: Ints
    """Where each sample's packed items start, and where the last one's end."""

    @classmethod
    def of(cls, table: bytes, rows: Sequence[int], packed_items: bytes = b"") -> Self:
        positions, codes, tokens, others = np.frombuffer(table, _DTYPE).reshape(-1, _COLUMNS).T
        sample_of_line = np.cumsum(codes == _CODES[BACKBONE]) - 1

        def columns(phase: str, *wanted: np.ndarray) -> list[Ints]:
            lines = np.flatnonzero(codes == _CODES[phase])
            return [column[lines].astype(np.int64) for column in wanted]

        items = {
            phase: ItemTable(*columns(phase, sample_of_line, tokens, others))
            for phase in _CODES
            if phase != BACKBONE
        }
        sample_positions, lengths, supervised = columns(BACKBONE, positions, tokens, others)
        batch = BatchShape(lengths, supervised, {phase: each for phase, each in items.items() if len(each)})
        details, sizes = codes == _DETAILS, np.zeros(len(batch) + 1, np.int64)
        sizes[sample_of_line[details] + 1] = tokens[details]
        own_rows, places = np.array(rows, np.int64)[sample_positions], _count_earlier(sample_positions)
        return cls(batch, own_rows, places, bool(others[details].any()), packed_items, sizes.cumsum())

    def without(self, rows: Collection[int]) -> BatchShape:
        if not rows:
            return self.batch
        kept, items = ~np.isin(self.rows, list(rows)), {}
        renumbered = np.cumsum(kept) - 1
        for phase, each in self.batch.items.items():
            if (stays := kept[each.sample]).any():
                items[phase] = ItemTable(
                    renumbered[each.sample[stays]], each.tokens[stays], each.backbone_tokens[stays]
                )
        return BatchShape(self.batch.tokens[kept], self.batch.supervised[kept], items)

    def shape_of(self, sample: int) -> SampleShape:
        items = {
            phase: [(each.tokens.item(at), each.backbone_tokens.item(at)) for at in own]
            for phase, each in self.batch.items.items()
            if (own := each.of_sample(sample))
        }
        text = self.batch.tokens.item(sample) - sum(tokens for own in items.values() for _, tokens in own)
        packed = self.packed_items[self.offsets[sample] : self.offsets[sample + 1]]
        supervised, continues = self.batch.supervised.item(sample), bool(self.places[sample])
        return SampleShape(text, supervised, items, continues, packed_items=packed)

    def number_items(self, phase: str) -> tuple[Ints, Ints]:
        """Each item's data row, and its index among the step's items from that row."""
        rows = self.rows[self.batch.items[phase].sample]
        return rows, _count_earlier(rows)


def _count_earlier(values: Ints) -> Ints:
    """For each value, how many before it are equal to it."""
    order, counts = np.argsort(values, kind="stable"), np.empty_like(values)
    counts[order] = np.arange(len(values)) - np.searchsorted(values[order], values[order])
    return counts
