"""What `plait data check` keeps of the rows that it has read."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from plait.core.parts import BACKBONE, PHASE_NAMES
from plait.core.redaction import redact
from plait.data.samples import Rejection, SampleReader
from plait.loader.rejections import cause_of, too_many
from plait.loader.tasks import Measured

_EXAMPLES = 3


class Tally:
    def __init__(self, reader: SampleReader, most_rejected: float) -> None:
        self.dataset, self.most_rejected = reader.dataset, most_rejected
        counts = reader.mix.counts(len(self.dataset))
        self.per_epoch = {
            source.rows: count for source, count in zip(self.dataset.sources, counts, strict=True)
        }
        self.accepted_draws = 0
        self.rejected: Counter[range] = Counter()
        self.causes: Counter[str] = Counter()
        self.examples: dict[str, list[Rejection]] = defaultdict(list)
        self.lengths: dict[str, Counter[int]] = defaultdict(Counter)

    def draws(self, row: int) -> int:
        """How often a row stands in an epoch in which its source is repeated or thinned evenly."""
        rows = self.dataset.source_of(row).rows
        place, count = row - rows.start, self.per_epoch[rows]
        return (place + 1) * count // len(rows) - place * count // len(rows)

    def add(self, row: int, result: Measured) -> None:
        if isinstance(result, Rejection):
            self.rejected[self.dataset.source_of(row).rows] += 1
            self.causes[cause := cause_of(result.reason)] += 1
            if self.causes[cause] <= _EXAMPLES:
                self.examples[cause].append(result)
            return
        self.accepted_draws += self.draws(row)
        for shape in result:
            self.lengths[BACKBONE][shape.tokens] += 1
            for phase, items in shape.items.items():
                if items:
                    self.lengths[phase][sum(tokens for tokens, _ in items)] += 1

    def summary(self) -> dict[str, Any]:
        rows, rejected = len(self.dataset), self.rejected.total()
        share = sum(self.rejected[each] * count / len(each) for each, count in self.per_epoch.items()) / rows
        lacks_source = self.most_rejected < 1 and any(
            self.rejected[each] == len(each) for each in self.per_epoch
        )
        return {
            "rows": rows,
            "accepted": rows - rejected,
            "rejected": rejected,
            "samples": self.lengths[BACKBONE].total(),
            "rejected_share": share,
            "stops_training": rejected == rows
            or lacks_source
            or too_many(rejected, share, self.most_rejected),
            "sources": [
                {
                    "path": redact(str(source.settings.path)),
                    "rows": len(source.rows),
                    "rejected": self.rejected[source.rows],
                    "share": self.per_epoch[source.rows] / rows,
                }
                for source in self.dataset.sources
            ],
            "causes": [
                {"cause": cause, "rows": count, "examples": list(map(asdict, self.examples[cause]))}
                for cause, count in self.causes.most_common()
            ],
            "lengths": {phase: _spread(self.lengths[phase]) for phase in PHASE_NAMES if self.lengths[phase]},
        }


def _spread(counts: Mapping[int, int]) -> dict[str, Any]:
    """Summarizes the number of samples of each length. The histogram's bins double."""
    lengths, samples = np.array(sorted(counts.items())).T
    running, bins = samples.cumsum(), Counter[int]()
    for length, count in counts.items():
        bins[length.bit_length()] += count
    median, high = lengths[np.searchsorted(running, running[-1] * np.array([0.5, 0.99]))].tolist()
    return {
        "samples": int(running[-1]),
        "tokens": int(lengths @ samples),
        "median": median,
        "p99": high,
        "max": int(lengths[-1]),
        "histogram": [
            {"from": 2 ** (bits - 1), "to": 2**bits - 1, "samples": bins[bits]}
            for bits in range(min(bins), max(bins) + 1)
        ],
    }
