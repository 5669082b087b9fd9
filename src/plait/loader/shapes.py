"""Rows' shapes, from as many workers and ranks at once as there are."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import TypeVar

from plait.core.arithmetic import ceil_div
from plait.core.shape_table import ShapeTable, tabulate
from plait.data.samples import Rejection, SampleReader
from plait.distributed.world import World
from plait.loader import tasks
from plait.loader.tasks import Measured
from plait.loader.workers import Workers

T = TypeVar("T")

_LEAST_ROWS_PER_TASK = 8

Measuring = Callable[[], list[Measured]]
"""Waits for the results, and gives them in the rows' order."""


def begin_measuring(workers: Workers, rows: Sequence[int], *, decoding: bool = False) -> Measuring:
    return begin_reading(workers, partial(tasks.measure, decoding=decoding), rows)


def begin_reading(
    workers: Workers, task: Callable[[SampleReader, Sequence[int]], list[T]], rows: Sequence[int]
) -> Callable[[], list[T]]:
    """Shares the rows out among the workers. The task gives a result for each."""
    by_shard: dict[str | None, list[int]] = defaultdict(list)
    for row in dict.fromkeys(rows):
        by_shard[workers.reader.dataset.object_of(row)].append(row)
    size = max(_LEAST_ROWS_PER_TASK, ceil_div(len(rows), workers.readers_at_work))
    chunks = [own[start : start + size] for own in by_shard.values() for start in range(0, len(own), size)]
    futures = [workers.read(chunk[0], task, chunk) for chunk in chunks]

    def finished() -> list[T]:
        found: dict[int, T] = {}
        for chunk, future in zip(chunks, futures, strict=True):
            found.update(zip(chunk, future.result(), strict=True))
        return [found[row] for row in rows]

    return finished


def begin_shape_table(
    workers: Workers, rows: Sequence[int], world: World
) -> Callable[[], tuple[ShapeTable, list[Rejection]]]:
    """Starts to measure this rank's share of the rows. The returned function all-gathers the shapes."""
    measuring = _begin_share(workers, rows, world)

    def joined() -> tuple[ShapeTable, list[Rejection]]:
        own = measuring()
        accepted = {position: each for position, each in own.items() if isinstance(each, list)}
        table = world.join(tabulate(accepted))
        items = world.join(b"".join(shape.packed_items for each in accepted.values() for shape in each))
        rejections = world.gather_nonempty([each for each in own.values() if isinstance(each, Rejection)])
        return ShapeTable.of(table, rows, items), list(chain.from_iterable(rejections))

    return joined


def measure_together(workers: Workers, rows: Sequence[int], world: World) -> list[Measured]:
    """Measures a few rows on all ranks together, and returns each row's result."""
    return list(
        chain.from_iterable(world.gather_nonempty(list(_begin_share(workers, rows, world)().values())))
    )


def share_of(count: int, world: World) -> slice:
    """This rank's share of `count` things."""
    return slice(count * world.rank // world.size, count * (world.rank + 1) // world.size)


def _begin_share(workers: Workers, rows: Sequence[int], world: World) -> Callable[[], dict[int, Measured]]:
    """Starts to measure this rank's share. The results are keyed by their positions among the `rows`."""
    own = share_of(len(rows), world)
    measuring = begin_measuring(workers, rows[own])

    def finished() -> dict[int, Measured]:
        with world.together():
            return dict(enumerate(measuring(), own.start))

    return finished
