"""A run as the simulator predicts it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from plait.core.errors import PlaitError
from plait.core.parts import PartSize
from plait.core.plan import Plan
from plait.core.shapes import BatchShape
from plait.cost.cluster import Cluster
from plait.cost.flops import step_flops
from plait.planner.budgets import NUMBER_BYTES, PROCESS_BYTES, Devices
from plait.planner.layouts import Layouts, complete_layouts
from plait.planner.plan import fill_in, make_plan
from plait.recipe import Recipe
from plait.schedule.compiler import compile_ranks
from plait.schedule.pipeline.rounds import team_of
from plait.simulator.idle import CAUSES, idle_shares
from plait.simulator.memory import peak_bytes
from plait.simulator.play import Timeline, play
from plait.simulator.timing import ClusterTiming


@dataclass(frozen=True)
class Prediction:
    recipe: Recipe
    layouts: Layouts
    plan: Plan
    step_s: float
    mfu: float
    peak_bytes: float
    """Of the fullest rank in the heaviest step."""
    idle: Mapping[str, float]
    timeline: Timeline
    """Of the first step."""


def plan_on(
    cluster: Cluster, recipe: Recipe, sizes: Mapping[str, PartSize], typical: BatchShape
) -> tuple[Recipe, Plan]:
    """With the recipe filled in."""
    count = len(cluster.node_of_rank) if recipe.parallel.devices == "auto" else recipe.parallel.devices
    if count > len(cluster.node_of_rank):
        raise PlaitError(
            f"parallel.devices is {count}, but the cluster has {len(cluster.node_of_rank)}; set it to auto"
        )
    if recipe.train.precision == "fp32":
        raise PlaitError(
            "train.precision is fp32, but the clusters' rates are for bf16; set it to bf16 or auto"
        )
    devices = Devices("cuda", cluster.gpu.memory, cluster.node_of_rank[:count], cluster.gpu)
    recipe = fill_in(replace(recipe, train=replace(recipe.train, precision="bf16")), sizes, devices)
    return recipe, make_plan(recipe, sizes, devices, typical)


def _standing_for_all(plan: Plan, teams: int | None) -> Sequence[int]:
    """So many of a pipeline's teams. Where all parts split alike, a tensor group's ranks do the same."""
    if teams is None or plan.pipeline is None or (plan.jointly and plan.pipeline.depth == 1):
        return range(plan.ranks)
    alike = all(phase.tp == plan.backbone.tp for phase in plan.phases.values())
    return [
        rank for rank in range(0, plan.ranks, plan.backbone.tp if alike else 1) if team_of(plan, rank) < teams
    ]


def play_step(
    batch: BatchShape, plan: Plan, cluster: Cluster, teams: int | None = None
) -> tuple[Timeline, float]:
    """With the fullest rank's bytes. Of a pipeline, only so many `teams` are played, which is quicker."""
    programs, number_bytes = compile_ranks(batch, plan, _standing_for_all(plan, teams)), NUMBER_BYTES["bf16"]
    peak = max(peak_bytes(rank, actions, batch, plan, number_bytes) for rank, actions in programs.items())
    return play(programs, plan, ClusterTiming(batch, plan, cluster, number_bytes)), peak + PROCESS_BYTES


def predict(
    recipe: Recipe,
    sizes: Mapping[str, PartSize],
    cluster: Cluster,
    batches: Sequence[BatchShape],
    teams: int | None = None,
) -> Prediction:
    recipe, plan = plan_on(cluster, recipe, sizes, batches[0])
    timelines, peaks = zip(*(play_step(batch, plan, cluster, teams) for batch in batches), strict=True)
    seconds = [timeline.seconds for timeline in timelines]
    shares = [idle_shares(timeline, plan.pipeline is not None) for timeline in timelines]
    return Prediction(
        recipe=recipe,
        layouts=complete_layouts(recipe.parallel, sizes, plan.ranks),
        plan=plan,
        step_s=fmean(seconds),
        mfu=sum(step_flops(batch, plan) for batch in batches)
        / (sum(seconds) * plan.ranks * cluster.gpu.flops),
        peak_bytes=max(peaks),
        idle={cause: fmean([each[cause] for each in shares], seconds) for cause in CAUSES},
        timeline=timelines[0],
    )
