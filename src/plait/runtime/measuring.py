"""Rows' shapes, from as many workers and ranks at once as there are."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import chain

from plait.core.census import Census, tabulate
from plait.data.samples import Rejection
from plait.runtime import tasks
from plait.runtime.tasks import Measured
from plait.runtime.workers import Workers
from plait.runtime.world import World

_LEAST_ROWS_PER_TASK = 8

Measuring = Callable[[], list[Measured]]
"""Waits for the results, and gives them in the rows' order."""


def begin_measuring(workers: Workers, rows: Sequence[int], *, decoding: bool = False) -> Measuring:
    by_shard: dict[str | None, list[int]] = defaultdict(list)
    for row in dict.fromkeys(rows):
        by_shard[workers.reader.dataset.object_of(row)].append(row)
    size = max(_LEAST_ROWS_PER_TASK, -(-len(rows) // workers.readers_at_work))
    chunks = [own[start : start + size] for own in by_shard.values() for start in range(0, len(own), size)]
    futures = [workers.read(chunk[0], tasks.measure, chunk, decoding=decoding) for chunk in chunks]

    def finished() -> list[Measured]:
        found: dict[int, Measured] = {}
        for chunk, future in zip(chunks, futures, strict=True):
            found.update(zip(chunk, future.result(), strict=True))
        return [found[row] for row in rows]

    return finished


def begin_census(
    workers: Workers, rows: Sequence[int], world: World
) -> Callable[[], tuple[Census, list[Rejection]]]:
    """Each rank measures its share, and gets them all."""
    turns = _share(len(rows), world)
    measuring = begin_measuring(workers, rows[turns])

    def joined() -> tuple[Census, list[Rejection]]:
        with world.together():
            own = measuring()
        shapes = {turn: each for turn, each in enumerate(own, turns.start) if isinstance(each, list)}
        table = world.join(tabulate(shapes))
        rejections = world.news([each for each in own if isinstance(each, Rejection)])
        return Census.of(table, rows), list(chain.from_iterable(rejections))

    return joined


def measure_together(workers: Workers, rows: Sequence[int], world: World) -> list[Measured]:
    """The same row by row, for a few."""
    measuring = begin_measuring(workers, rows[_share(len(rows), world)])
    with world.together():
        own = measuring()
    return list(chain.from_iterable(world.news(own)))


def _share(rows: int, world: World) -> slice:
    return slice(rows * world.rank // world.size, rows * (world.rank + 1) // world.size)
