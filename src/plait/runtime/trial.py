"""Tries a few rows of each source before training, where its faults would show late or not stop the run."""

from collections import defaultdict

from plait.core.errors import PlaitError
from plait.data.samples import Rejection
from plait.runtime.measuring import measure_together
from plait.runtime.rejections import too_many
from plait.runtime.workers import Workers
from plait.runtime.world import World

_ROWS_TRIED, _LEAST_OF_A_SOURCE = 256, 32
_ADVICE = "plait data check lists the causes."


def try_sources(workers: Workers, world: World, most_rejected: float) -> None:
    if len(workers.reader.dataset.sources) > 1:
        _try(workers, world, "data.path", most_rejected)
    if held_out := workers.validating:
        _try(held_out, world, "data.validation", most_rejected)


def _try(workers: Workers, world: World, key: str, most_rejected: float) -> None:
    dataset = workers.reader.dataset
    most = max(_ROWS_TRIED // len(dataset.sources), _LEAST_OF_A_SOURCE)
    tried = [sorted(set(source.blocks.spread(source.rows, most))) for source in dataset.sources]
    rows = [row for own in tried for row in own]
    rejected: dict[range, list[Rejection]] = defaultdict(list)
    for row, result in zip(rows, measure_together(workers, rows, world), strict=True):
        if isinstance(result, Rejection):
            rejected[dataset.source_of(row).rows].append(result)
    count, share = sum(map(len, rejected.values())), 0.0
    for source, own, drawn in zip(
        dataset.sources, tried, workers.reader.mix.counts(len(dataset)), strict=True
    ):
        bad = rejected.get(source.rows, [])
        if len(bad) == len(own) and (most_rejected < 1 or count == len(rows)):
            raise PlaitError(
                f"{key}: every row that was tried of {source.settings.path} is rejected. "
                f"The first was {bad[0]}. {_ADVICE}"
            )
        share += len(bad) / len(own) * drawn / len(dataset)
    if too_many(count, share, most_rejected):
        first = next(iter(rejected.values()))[0]
        raise PlaitError(
            f"{key}: about {share:.0%} of the rows are rejected, more than data.max_rejected "
            f"({most_rejected}). The first was {first}. {_ADVICE}"
        )
