"""A run as the simulator predicts it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from plait.core.errors import PlaitError
from plait.core.garbage_collection import without_gc
from plait.core.parts import PartSize
from plait.core.plan import Plan
from plait.core.program import RankProgram
from plait.core.shapes import BatchShape
from plait.cost.cluster import Cluster
from plait.cost.flops import step_flops
from plait.planner.build import fill_in, make_plan
from plait.planner.layouts import Layouts, complete_layouts
from plait.recipe import Recipe
from plait.schedule.compiler import compile_busiest
from plait.simulator.idle import CAUSES, idle_shares
from plait.simulator.memory import peak_bytes
from plait.simulator.play import Timeline, play
from plait.simulator.timing import ClusterTiming

PLAYED_RANKS = 64
"""In a larger cluster, only about this many of the busiest ranks are simulated."""


@dataclass(frozen=True)
class Prediction:
    recipe: Recipe
    layouts: Layouts
    plan: Plan
    step_s: float
    mfu: float
    peak_bytes: float
    """The bytes of the fullest rank's tensors in the heaviest step."""
    idle: Mapping[str, float]
    timeline: Timeline
    """The first step's timeline."""
    actions: int
    """How many were played, which is what a prediction costs."""

    @without_gc()
    def with_room_for(self, heavy: BatchShape, cluster: Cluster) -> "Prediction":
        programs, _ = compile_busiest(heavy, self.plan, PLAYED_RANKS, for_memory=True)
        return replace(self, peak_bytes=max(self.peak_bytes, _fullest(programs, heavy, self.plan, cluster)))


def fit_to(cluster: Cluster, recipe: Recipe) -> tuple[Cluster, Recipe]:
    """The devices that the recipe asks for, and the recipe in their precision."""
    count, precision = recipe.parallel.devices, cluster.gpu.precision
    if count != "auto" and count > len(cluster):
        raise PlaitError(f"parallel.devices is {count}, but the cluster has {len(cluster)}; set it to auto")
    if recipe.parallel.device_type == "cuda" != cluster.gpu.kind:
        raise PlaitError("parallel.device_type is cuda, but the cluster is of CPUs; set it to auto")
    if recipe.train.precision not in ("auto", precision):
        raise PlaitError(
            f"train.precision is {recipe.train.precision}, but the cluster's rates are for {precision}; "
            f"set it to {precision} or auto"
        )
    used = cluster if count in ("auto", len(cluster)) else Cluster(cluster.gpu, cluster.node_of_rank[:count])
    return used, replace(recipe, train=replace(recipe.train, precision=precision))


def play_step(
    batch: BatchShape, plan: Plan, cluster: Cluster, ranks: int
) -> tuple[Timeline, float, Mapping[str, float]]:
    """Simulates a step, and returns its timeline, the fullest rank's bytes and the idle shares."""
    programs, busiest = compile_busiest(batch, plan, ranks)
    timeline = play(programs, plan, ClusterTiming(batch, plan, cluster))
    idle = idle_shares(timeline, plan.pipeline is not None, busiest.ranks, busiest.typical)
    return timeline, _fullest(programs, batch, plan, cluster), idle


def _count_actions(timeline: Timeline, plan: Plan) -> int:
    """Ordering a pipeline's passes takes as long as playing them on a few ranks."""
    played = sum(len(spans) for spans in (*timeline.computing, *timeline.moving))
    fillers = sum(len(span.fillers) for spans in timeline.computing for span in spans)
    leaders = (
        spans
        for rank, spans in zip(timeline.ranks, timeline.computing, strict=True)
        if plan.backbone.mesh.coordinate(rank, "tp") == 0
    )
    return played + 3 * fillers + (2 * sum(map(len, leaders)) if plan.pipeline else 0)


def _fullest(programs: Mapping[int, RankProgram], batch: BatchShape, plan: Plan, cluster: Cluster) -> float:
    return max(peak_bytes(rank, actions, batch, plan, cluster.gpu.kind) for rank, actions in programs.items())


@without_gc()
def predict(
    recipe: Recipe,
    sizes: Mapping[str, PartSize],
    cluster: Cluster,
    batches: Sequence[BatchShape],
    ranks: int = PLAYED_RANKS,
) -> Prediction:
    """Simulates a recipe, with the plainest choice for whatever it leaves open."""
    cluster, recipe = fit_to(cluster, recipe)
    recipe = fill_in(recipe, sizes, cluster)
    plan = make_plan(recipe, sizes, cluster, batches[0])
    steps = [play_step(batch, plan, cluster, ranks) for batch in batches]
    seconds = [timeline.seconds for timeline, _, _ in steps]
    flops = sum(step_flops(batch, plan) for batch in batches)
    return Prediction(
        recipe=recipe,
        layouts=complete_layouts(recipe.parallel, sizes, plan.ranks),
        plan=plan,
        step_s=fmean(seconds),
        mfu=flops / (sum(seconds) * plan.ranks * cluster.gpu.flops),
        peak_bytes=max(peak for _, peak, _ in steps),
        idle={cause: fmean([each[cause] for _, _, each in steps], seconds) for cause in CAUSES},
        timeline=steps[0][0],
        actions=sum(_count_actions(timeline, plan) for timeline, _, _ in steps),
    )
