"""Records where each step's time went, and now and then writes a measured and a predicted `trace.json`."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch.distributed as dist
from numpy.typing import NDArray

from plait.core.durable import replace_text
from plait.core.plan import Plan
from plait.core.program import Post, Wait
from plait.core.shapes import BatchShape
from plait.core.step import StepMetrics
from plait.cost.cluster import Cluster
from plait.devices import describe
from plait.distributed.world import World
from plait.planner.trace_file import lane_events, predicted_trace
from plait.recipe import Recipe
from plait.simulator.idle import cause_of
from plait.simulator.play import Span
from plait.training.output.folder import Output

_MOVING = ("transfers", "gradients", "weights")
_COLUMNS = (*_MOVING, "data", "computing", "step")
_STEPS_AVERAGED = 100
# Counted from where this process began: soon, so that a user need not wait, and then seldom.
_EARLY, _EVERY = (3, 30), 500


class TraceRecorder:
    """Writes `trace.json`. Every rank must make one, and add every step to it."""

    def __init__(
        self, recipe: Recipe, plan: Plan, cluster: Cluster, world: World, output: Output, total: int
    ) -> None:
        self.recipe, self.plan, self.cluster, self.world, self.output = recipe, plan, cluster, world, output
        self.total, self.group = total, world.new_host_group()
        self.count = self.traced = 0
        """The steps that this process has run, and how many it had when it last traced one."""
        self.seconds = deque[list[float]](maxlen=_STEPS_AVERAGED)

    def add(self, metrics: StepMetrics, batch: BatchShape, spans: Sequence[Span]) -> None:
        seconds = dict.fromkeys(_COLUMNS, 0.0) | {"data": metrics.data_wait_s, "step": metrics.step_s}
        for span in spans:
            moves = isinstance(span.action, Post | Wait) and span.action.transfer
            seconds[cause_of(moves) if moves else "computing"] += span.end - span.start
        self.count += 1
        if self.count == 2:  # The first step warms up.
            self.seconds.clear()
        self.seconds.append(list(seconds.values()))
        # The last step's batch may be short.
        ending = metrics.step == self.total - 1 or (metrics.step == self.total and self.traced < 2)
        if len(batch) and (ending or self.count in _EARLY or self.count % _EVERY == 0):
            self._write(metrics, batch, spans)
            self.traced = self.count

    def _write(self, metrics: StepMetrics, batch: BatchShape, spans: Sequence[Span]) -> None:
        rank = self.world.rank
        self.world.watchdog.doing("records a trace")
        trace = predicted_trace(batch, self.plan, self.cluster, self.recipe.parallel) if rank == 0 else None
        shown: list[Any] = [trace and trace.facts["ranks"]]
        dist.broadcast_object_list(shown, 0, self.group)
        events = lane_events(rank, "measured", spans) if rank in shown[0] else []
        gathered: Any = [None] * self.world.size if trace else None
        peak = describe(self.world.device).peak_memory()
        dist.gather_object((events, list(self.seconds), peak), gathered, 0, self.group)
        if not trace:
            return
        lanes, seconds, memory = zip(*gathered, strict=True)
        trace.events += [event for lane in lanes for event in lane]
        trace.facts |= {
            "step": metrics.step,
            "measured_s": metrics.step_s,
            "measured_bytes": [memory[each] for each in shown[0]],
            "idle": idle_shares(np.array(seconds), pipelined=self.plan.pipeline is not None),
            "idle_steps": len(self.seconds),
        }
        with self.output.writing():
            replace_text(self.output.trace, trace.dumps(), self.output.scratch)


def idle_shares(seconds: NDArray[np.float64], *, pipelined: bool) -> dict[str, float]:
    """Splits idle time by cause, from (ranks, steps, columns). The shortest wait counts as the link's."""
    of = dict(zip(_COLUMNS, np.moveaxis(seconds, -1, 0), strict=True))
    means = {name: float(each.mean()) for name, each in of.items()}
    moving = {cause: float(of[cause].min(axis=0).mean()) for cause in _MOVING}
    idle = {
        "pipeline" if pipelined else "imbalance": sum(means[cause] - moving[cause] for cause in _MOVING),
        **moving,
        "data": means["data"],
        "between steps": means["step"] - sum(means[name] for name in _COLUMNS[:-1]),
    }
    return {cause: max(0.0, each / means["step"]) for cause, each in idle.items()}
