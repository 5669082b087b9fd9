"""A run's metrics in TensorBoard and in Weights & Biases."""

import os
import sys
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Protocol
from uuid import uuid4

from plait.core.errors import PlaitError
from plait.core.redaction import redact
from plait.distributed.events import Started
from plait.recipe import Recipe, redacted_recipe


class Tracker(Protocol):
    def __init__(self, started: Started) -> None: ...

    def log(self, step: int, values: Mapping[str, float]) -> None: ...

    def close(self, *, failed: bool) -> None: ...


class TensorBoard:
    def __init__(self, started: Started) -> None:
        from torch.utils.tensorboard.writer import SummaryWriter

        # It hides what an earlier attempt logged from this step on.
        first = (started.resumed_after or 0) + 1
        self.writer = SummaryWriter(
            str(started.recipe.output / "tensorboard"), purge_step=first, flush_secs=10
        )

    def log(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self.writer.add_scalar(name, value, step)

    def close(self, *, failed: bool) -> None:
        self.writer.close()


class WeightsAndBiases:
    def __init__(self, started: Started) -> None:
        import wandb

        output = started.recipe.output
        if not (kept := output / ".plait-wandb-id").exists() or started.resumed_after is None:
            kept.write_text(uuid4().hex)
        # It records the command line, where an override may hold a URL.
        typed, sys.argv = sys.argv, [redact(each) for each in sys.argv]
        try:
            self.run = wandb.init(
                project=os.environ.get("WANDB_PROJECT", "plait"),
                name=os.environ.get("WANDB_NAME", output.name),
                id=kept.read_text(),
                resume="allow",
                dir=output,
                config=redacted_recipe(started.recipe),
                settings=wandb.Settings(console="off"),
            )
        finally:
            sys.argv = typed
        # Its own count of steps may never go back, as a resumed run's does.
        self.run.define_metric("*", step_metric="step")

    def log(self, step: int, values: Mapping[str, float]) -> None:
        self.run.log({"step": step, **values})

    def close(self, *, failed: bool) -> None:
        self.run.finish(exit_code=int(failed))


TRACKERS: dict[str, type[Tracker]] = {"tensorboard": TensorBoard, "wandb": WeightsAndBiases}


def require_trackers(recipe: Recipe) -> None:
    """Checks that the trackers are installed. A log folder may bear a package's name, but has no origin."""
    for name in recipe.monitor.trackers:
        if not getattr(find_spec(name), "origin", None):
            raise PlaitError(f"monitor.trackers has {name}, which is not installed: pip install {name}")
