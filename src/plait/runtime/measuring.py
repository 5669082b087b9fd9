"""Rows' shapes, from as many workers and ranks at once as there are."""

from collections import defaultdict
from collections.abc import Callable, Sequence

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


def begin_together(workers: Workers, rows: Sequence[int], world: World) -> Measuring:
    """Each rank measures its share, and gets them all."""
    own = begin_measuring(workers, rows[world.rank :: world.size])

    def gathered() -> list[Measured]:
        with world.together():
            share = own()
        shares = world.gather(share)
        return [shares[at % world.size][at // world.size] for at in range(len(rows))]

    return gathered


def measure_together(workers: Workers, rows: Sequence[int], world: World) -> list[Measured]:
    return begin_together(workers, rows, world)()
