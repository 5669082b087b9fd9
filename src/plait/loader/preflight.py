"""Tries a few rows of each source before training, where its faults would show late or not stop the run."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from random import Random

from plait.core.errors import PlaitError
from plait.data.dataset import DataSource
from plait.data.samples import Rejection
from plait.distributed.world import World
from plait.loader.rejections import is_beyond_chance, main_cause, percent, too_many
from plait.loader.shapes import measure_together
from plait.loader.workers import Workers

_ROWS_TRIED, _LEAST_OF_A_SOURCE = 256, 32
# Where a sample of so few rows is past the limit, they are all tried.
_MOST_TRIED_WHOLE = 4096
_ADVICE = "plait data check lists the causes."


class TooManyRejected(PlaitError):
    rejections: Sequence[Rejection] = ()


def try_sources(workers: Workers, world: World, most_rejected: float) -> None:
    sources = workers.reader.dataset.sources
    # Trying a lone source of many shards would fetch some that its first steps do not need.
    if sources[1:] or not sources[0].blocks.need_windows:
        _try(workers, world, "data.path", most_rejected)
    if held_out := workers.validating:
        _try(held_out, world, "data.validation", most_rejected)


def _try(workers: Workers, world: World, key: str, most_rejected: float, *, whole: bool = False) -> None:
    dataset = workers.reader.dataset
    most = len(dataset) if whole else max(_ROWS_TRIED // len(dataset.sources), _LEAST_OF_A_SOURCE)
    tried = [_tried(source, most) for source in dataset.sources]
    rows = [row for own in tried for row in own]
    rejected: dict[range, list[Rejection]] = defaultdict(list)
    for row, result in zip(rows, measure_together(workers, rows, world), strict=True):
        if isinstance(result, Rejection):
            rejected[dataset.source_of(row).rows].append(result)

    def failure(message: str) -> TooManyRejected:
        error = TooManyRejected(message)
        error.rejections = list(chain(*rejected.values()))
        return error

    count, share, heaviest = sum(map(len, rejected.values())), 0.0, 0.0
    for source, own, drawn in zip(
        dataset.sources, tried, workers.reader.mix.counts(len(dataset)), strict=True
    ):
        bad, weight = rejected.get(source.rows, []), drawn / len(dataset) / len(own)
        if len(bad) == len(own) and (most_rejected < 1 or count == len(rows)):
            raise failure(
                f"{key}: every row that was tried of {source.settings.path} is rejected "
                f"(all {len(own)} rows). {main_cause(bad)} {_ADVICE}"
            )
        share += len(bad) * weight
        if len(own) < len(source.rows):
            heaviest = max(heaviest, weight)
    if not too_many(count, round(share, 12), most_rejected):
        return
    is_small = len(dataset) <= _MOST_TRIED_WHOLE and not any(
        each.blocks.need_windows for each in dataset.sources
    )
    if heaviest and is_small:
        _try(workers, world, key, most_rejected, whole=True)
        return
    # The sample is worth no more rows than if each stood for as much as the heaviest does.
    if not heaviest or is_beyond_chance(share, round(1 / heaviest), most_rejected):
        raise failure(
            f"{key}: {'about ' if heaviest else ''}{percent(share)} of the rows are rejected, more than "
            f"data.max_rejected ({most_rejected}). {main_cause(chain(*rejected.values()))} {_ADVICE}"
        )


def _tried(source: DataSource, most: int) -> list[int]:
    """Chooses rows at random, since a fixed stride could coincide with a pattern in the data."""
    if source.blocks.need_windows:
        return sorted(set(source.blocks.spread(source.rows, most)))
    return sorted(Random(0).sample(source.rows, min(most, len(source.rows))))
