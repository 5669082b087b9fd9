"""Compares today's readers with the token counts that plait 0.1.0 logged for a run's steps."""

from collections.abc import Sequence
from pathlib import PurePosixPath

from plait.core.sampler.batches import Batches
from plait.core.shapes import BatchShape
from plait.distributed.world import World
from plait.loader.shapes import measure_together
from plait.loader.tasks import Measured
from plait.loader.workers import Workers
from plait.training.output.folder import Output, read_lines

_MOST_ROWS = 4096
_COUNTS = ("samples", "backbone_tokens", "supervised_tokens")


def step_change(output: Output, done: int, workers: Workers, batches: Batches, world: World) -> str | None:
    """Measures the last steps again, up to an epoch of them. Every rank must call this."""
    first = done - min(done, batches.steps_per_epoch, max(1, _MOST_ROWS // batches.size))

    def read_logs() -> tuple[dict[int, list[object]], set[tuple[str, object]]]:
        lines = (line for line in read_lines(output.metrics) if first < line.get("step", 0) <= done)
        rejected = {(_name(line.get("file", "")), line.get("row")) for line in read_lines(output.rejected)}
        return {line["step"]: [line.get(key) for key in _COUNTS] for line in lines}, rejected

    logged, rejected = world.from_rank0(read_logs)
    for step, before in logged.items():
        rows = batches.indices(step - 1)
        measured = measure_together(workers, rows, world)
        places = map(workers.reader.dataset.locate, rows)
        # A row on record may have failed only in decoding, or only in another epoch.
        clean = [
            each
            for each, (file, row) in zip(measured, places, strict=True)
            if (_name(file), row) not in rejected
        ]
        if before not in (now := _counts(clean), _counts(measured)):
            key, was, count = next(
                each for each in zip(_COUNTS, before, now, strict=True) if each[1] != each[2]
            )
            return f"its rows now train differently: step {step} had {was} {key}, and would now have {count}"
    return None


def _counts(measured: Sequence[Measured]) -> list[int]:
    batch = BatchShape.of([shape for each in measured if isinstance(each, list) for shape in each])
    return [len(batch), int(batch.tokens.sum()), int(batch.supervised.sum())]


def _name(file: str) -> str:
    """A file's name without its folder, since the data may have moved."""
    return PurePosixPath(file.partition("?")[0]).name
