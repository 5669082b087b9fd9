"""A step in the Trace Event format that Perfetto opens, with what a report needs under the key `plait`."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

from plait.core.garbage_collection import without_gc
from plait.core.plan import Plan
from plait.core.program import Post, Update, Wait
from plait.core.shapes import BatchShape
from plait.cost.cluster import Cluster
from plait.cost.memory import usable_bytes
from plait.planner.prediction import PLAYED_RANKS
from plait.recipe import ParallelSettings
from plait.schedule.assign.loads import round_robin_and_balanced
from plait.schedule.compiler import compile_busiest
from plait.simulator.memory import peak_bytes
from plait.simulator.play import Span, play
from plait.simulator.timing import ClusterTiming

FORMAT_VERSION = 1
LANES = ("predicted", "predicted transfers", "measured")
_LONGEST_ACTION = 160

Json = dict[str, Any]


@dataclass
class Trace:
    """A process for each rank, and a thread for each of its lanes."""

    facts: Json
    events: list[Json] = field(default_factory=list)

    def dumps(self) -> str:
        return json.dumps({"traceEvents": self.events, "plait": self.facts}, separators=(",", ":"))


def lane_events(rank: int, lane: str, spans: Iterable[Span]) -> list[Json]:
    place = {"pid": rank, "tid": LANES.index(lane)}
    events: list[Json] = [
        {"ph": "M", "name": "process_name", **place, "args": {"name": f"rank {rank}"}},
        {"ph": "M", "name": "thread_name", **place, "args": {"name": lane}},
    ]
    for span in spans:
        match action := span.action:
            case Post(transfer):
                name, category = type(transfer).__name__, "transfer"
            case Wait(transfer):
                name, category = f"Wait for {type(transfer).__name__}", "waiting"
            case Update():
                name, category = "Update", "update"
            case _:
                category = action.microbatch.phase
                name = f"{type(action).__name__} {category}"
        times = {"ts": round(1e6 * span.start, 3), "dur": round(1e6 * (span.end - span.start), 3)}
        detail = {"action": str(action)[:_LONGEST_ACTION]}
        events.append({"ph": "X", "name": name, "cat": category, **place, **times, "args": detail})
    return events


@without_gc()
def predicted_trace(batch: BatchShape, plan: Plan, cluster: Cluster, parallel: ParallelSettings) -> Trace:
    """Simulates a step as a trace. In a large cluster it shows the busiest ranks, and all ranks' loads."""
    programs, _ = compile_busiest(batch, plan, PLAYED_RANKS)
    timeline = play(programs, plan, ClusterTiming(batch, plan, cluster))
    round_robin, balanced = round_robin_and_balanced(batch, plan)
    trace = Trace(
        {
            "format_version": FORMAT_VERSION,
            "devices": plan.ranks,
            "unused": sum(
                not any(each.stages_on(rank) for each in plan.phases.values()) for rank in range(plan.ranks)
            ),
            "device": cluster.gpu.kind,
            "calibrated": bool(cluster.gpu.measured),
            "parallel": asdict(parallel.with_preset()),
            "ranks": list(timeline.ranks),
            "predicted_s": timeline.seconds,
            "dealt_s": round_robin.tolist(),
            "balanced_s": balanced.tolist(),
            "predicted_bytes": [
                float(peak_bytes(rank, programs[rank], batch, plan, cluster.gpu.kind))
                for rank in timeline.ranks
            ],
            "usable_bytes": usable_bytes(cluster.gpu.memory),
        }
    )
    for rank, computing, moving in zip(timeline.ranks, timeline.computing, timeline.moving, strict=True):
        trace.events += lane_events(rank, "predicted", computing)
        trace.events += lane_events(rank, "predicted transfers", moving)
    return trace
