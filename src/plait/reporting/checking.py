"""`plait data check`: every row, read and decoded as training would."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any
from uuid import uuid4

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from plait.core.arithmetic import ceil_div
from plait.core.errors import RankError
from plait.core.shapes import BatchShape
from plait.data.dataset import open_datasets
from plait.data.shapes_file import writing_shapes
from plait.distributed import hardware
from plait.loader.shapes import Measuring, begin_measuring
from plait.loader.tasks import Measured
from plait.loader.workers import Workers
from plait.models.registry import open_model
from plait.recipe import Recipe
from plait.reporting.imbalance import expected_imbalance
from plait.reporting.tally import Tally
from plait.reporting.text import plain_console
from plait.training.setup import start_workers

_MOST_ROWS_PER_TASK, _TASKS_PER_WORKER = 64, 4
_STEPS_FOR_IMBALANCE = 20


def check(recipe: Recipe, shapes_file: Path | None) -> dict[str, Any]:
    data, train = recipe.data, recipe.train
    # No rank needs the cores here.
    count = data.workers and max(data.workers, hardware.thread_count(hardware.usable_cores()))
    with ExitStack() as stack:
        workers = start_workers(open_datasets(data), open_model(recipe.model), data, count)
        stack.callback(workers.close)
        if data.scheduler:
            workers.move_to_cluster(data.scheduler, uuid4().hex)
        write = stack.enter_context(writing_shapes(shapes_file)) if shapes_file else None
        bar = stack.enter_context(_progress())

        batches = workers.reader.batches(train.global_batch, train.seed, shuffle=data.shuffle)
        whole = max(1, batches.rows // batches.size)
        steps = [batches.indices(step) for step in range(min(whole, _STEPS_FOR_IMBALANCE))]
        kept: dict[int, Measured] = {row: [] for rows in steps for row in rows}
        tally = Tally(workers.reader, data.max_rejected)
        for row, result in _measured(workers, partial(bar.advance, bar.add_task("rows", total=batches.rows))):
            tally.add(row, result)
            if row in kept:
                kept[row] = result
            if write and isinstance(result, list):
                for shape in result * tally.draws(row):
                    write(shape)

        validation = None
        if held_out := workers.validating:
            other = Tally(held_out.reader, data.max_rejected)
            task = bar.add_task("validation rows", total=len(held_out.reader.dataset))
            for row, result in _measured(held_out, partial(bar.advance, task)):
                other.add(row, result)
            validation = other.summary()

    accepted = {row: result for row, result in kept.items() if isinstance(result, list)}
    first = [BatchShape.of([shape for row in rows for shape in accepted.get(row, ())]) for rows in steps]
    return tally.summary() | {
        "imbalance": expected_imbalance(first, recipe.parallel.devices),
        "validation": validation,
        "files": asdict(workers.reader.dataset.account),
        "shapes": str(shapes_file) if shapes_file and tally.accepted_draws else None,
    }


def _measured(workers: Workers, advance: Callable[[int], None]) -> Iterator[tuple[int, Measured]]:
    """Measures rows in file order, with few tasks under way, so that memory does not grow with the rows."""
    rows, most = range(len(workers.reader.dataset)), _TASKS_PER_WORKER * workers.readers_at_work
    size = min(_MOST_ROWS_PER_TASK, ceil_div(len(rows), most))
    under_way: deque[tuple[range, Measuring]] = deque()
    try:
        for start in rows[::size]:
            chunk = rows[start : start + size]
            under_way.append((chunk, begin_measuring(workers, chunk, decoding=True)))
            while len(under_way) > (most if chunk.stop < len(rows) else 0):
                done, finished = under_way.popleft()
                yield from zip(done, finished(), strict=True)
                advance(len(done))
    except BrokenProcessPool as error:
        raise RankError(
            "a data worker died. If memory ran out, set data.workers=0 to use one process."
        ) from error


def _progress() -> Progress:
    """A progress bar on standard error, which leaves standard output to the report."""
    console = plain_console(stderr=True)
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    return Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
