"""A run that plait 0.1.0 began goes on only if the rows that it has yet to read train as they did there."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice

from plait.checkpoint.reading import Checkpoint
from plait.core.errors import PlaitError
from plait.core.sampler.batches import Batches
from plait.data.samples import SampleReader
from plait.distributed.world import World
from plait.loader.data_watch import ALLOWING
from plait.loader.workers import Workers
from plait.training.output.folder import Output
from plait.training.resume.data_fingerprint import row_counts
from plait.training.resume.earlier_rows import row_change
from plait.training.resume.earlier_steps import step_change

_ROWS_PER_TASK, _TASKS_PER_ROUND = 128, 16
_MOST_ROWS_UNANNOUNCED = 10_000


def check_earlier_rows(
    checkpoint: Checkpoint,
    workers: Workers,
    batches: Batches,
    steps: int,
    world: World,
    warn: Callable[[str], None],
) -> int | None:
    """Returns the run's new `same_rows_until`. Every rank must call this, and they share the rows."""
    run = checkpoint.manifest.run
    if run.same_rows_until is None or run.data.rows != row_counts(workers):
        return run.same_rows_until
    ahead = range(max(checkpoint.manifest.progress.step, run.same_rows_until), steps)
    if (count := min(len(ahead) * batches.size, batches.rows)) > _MOST_ROWS_UNANNOUNCED:
        warn(f"This run began under plait 0.1.0. Checking once that its next {count:,} rows train alike.")
    # Fingerprinted rows come first, or a change in one would be blamed on its file.
    fingerprinted = [row for row, _ in run.data.texts][world.rank :: world.size]
    tasks = filter(None, chain([fingerprinted], _share(batches, ahead, world.rank, world.size)))
    world.watchdog.doing("checks the rows of an earlier run", untimed=True)
    while True:
        with world.together():
            reading = [workers.read(rows[0], _first_change, rows) for rows in islice(tasks, _TASKS_PER_ROUND)]
            if change := next(filter(None, (each.result() for each in reading)), None):
                raise _refusal(checkpoint, change)
        if not world.gather_nonempty(len(reading)):
            return max(steps, run.same_rows_until)


def check_earlier_steps(
    checkpoint: Checkpoint, output: Output, workers: Workers, batches: Batches, world: World
) -> None:
    """Refuses to resume if the last steps' token counts have changed. Every rank must call this."""
    if change := step_change(output, checkpoint.manifest.progress.step, workers, batches, world):
        raise _refusal(checkpoint, change)


def _refusal(checkpoint: Checkpoint, change: str) -> PlaitError:
    return PlaitError(
        f"cannot resume from {checkpoint.folder}: plait 0.1.0 began this run, and {change}. "
        f"{ways_to_continue(checkpoint)} {ALLOWING}"
    )


def ways_to_continue(checkpoint: Checkpoint) -> str:
    return (
        f"To go on from its weights, run `plait export {checkpoint.folder} --to FOLDER`, and train with "
        "model.pretrained=FOLDER, in place of any pieces, and another output. "
        "To go on with the earlier tokens, finish the run with plait 0.1.0."
    )


def _share(batches: Batches, steps: range, rank: int, ranks: int) -> Iterator[Sequence[int]]:
    """One rank's part of the rows that these steps read, in an order that keeps to few shards at a time."""

    def own(whole: range) -> range:
        return whole[len(whole) * rank // ranks : len(whole) * (rank + 1) // ranks]

    if len(steps) >= batches.steps_per_epoch:
        rows = iter(own(range(batches.rows)))
    else:
        rows = chain.from_iterable(map(batches.indices, own(steps)))
    while chunk := list(islice(rows, _ROWS_PER_TASK)):
        yield chunk


def _first_change(reader: SampleReader, rows: Sequence[int]) -> str | None:
    for row in rows:
        if change := row_change(reader, row):
            file, number = reader.dataset.locate(row)
            return f"{file}, row {number} now trains differently: {change}"
    return None
