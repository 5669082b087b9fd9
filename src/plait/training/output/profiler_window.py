"""Runs `torch.profiler` over the steps of `monitor.profile_steps`."""

from collections.abc import Sequence

import torch

from plait.distributed.world import World
from plait.training.output.folder import Output

# Each rank writes a large file.
_MOST_RANKS = 8


class ProfilerWindow:
    def __init__(self, steps: Sequence[int], world: World, output: Output) -> None:
        self.steps = range(min(steps), max(steps) + 1) if steps and world.rank < _MOST_RANKS else range(0)
        self.world, self.output = world, output
        self.profiler: torch.profiler.profile | None = None

    def before(self, step: int) -> None:
        if step not in self.steps:
            self.close()
        elif not self.profiler:
            self.profiler = torch.profiler.profile(record_shapes=True)
            self.profiler.start()

    def close(self) -> None:
        if not self.profiler:
            return
        self.world.watchdog.doing("writes its profile", untimed=True)
        self.profiler.stop()
        with self.output.writing("a profile"):
            (folder := self.output.profiles).mkdir(exist_ok=True)
            self.profiler.export_chrome_trace(str(folder / f"rank-{self.world.rank}.json"))
        self.profiler = None
