"""Fills in what a recipe leaves to `auto`, and makes the run's plan."""

from collections.abc import Mapping
from dataclasses import replace

from plait.core.parts import BACKBONE, PartSize
from plait.core.phases import CostModel, Phase
from plait.core.plan import Pipeline, Plan
from plait.core.shapes import BatchShape
from plait.cost.cluster import Cluster
from plait.planner.budgets import Budgets, moments
from plait.planner.layouts import as_settings, complete_layouts
from plait.planner.stages import Partitioner
from plait.recipe import Recipe


def fill_in(recipe: Recipe, sizes: Mapping[str, PartSize], cluster: Cluster) -> Recipe:
    """The recipe that replays this run, with the plainest choice for what is open. Needs a precision."""
    parallel = recipe.parallel
    layouts = complete_layouts(parallel, sizes, len(cluster))
    # What the strategy presets stays open, so that a replay under another strategy gets that one's.
    models = {name: _cost_model(recipe, name) for name in layouts}
    alike = len(set(models.values())) == 1
    schedule = replace(parallel.schedule, cost_model=models[BACKBONE] if alike else dict(models))
    strategy, tokens = parallel.settled_strategy, parallel.microbatch_tokens
    if tokens == "auto":
        tokens = Budgets(recipe, sizes, cluster.gpu).microbatch_tokens(layouts)
    parallel = replace(
        parallel,
        strategy=strategy.name,
        placement=strategy.device_sharing,
        layout=as_settings(layouts, strategy),
        schedule=schedule,
        devices=len(cluster),
        device_type=cluster.gpu.kind,
        microbatch_tokens=tokens,
        compile=parallel.compiles(cluster.gpu.kind),
    )
    return replace(recipe, parallel=parallel)


def make_plan(
    recipe: Recipe, sizes: Mapping[str, PartSize], cluster: Cluster, typical: BatchShape | None = None
) -> Plan:
    """Builds the plan of a filled-in recipe. Pipeline stages are cut for the `typical` samples."""
    parallel, budgets = recipe.parallel.with_preset(), Budgets(recipe, sizes, cluster.gpu)
    schedule, tokens, element_bytes = parallel.schedule, parallel.microbatch_tokens, budgets.element_bytes
    assert isinstance(tokens, int)
    layouts = complete_layouts(parallel, sizes, len(cluster))
    backbone, trainable = layouts[BACKBONE], [part for part in sizes if part not in recipe.model.frozen]
    cut_for = typical if schedule.stage_split == "cost" else None
    partitioner = Partitioner(
        sizes, layouts, trainable, cut_for, cluster.gpu, element_bytes, budgets.execution
    )
    # A longer sample goes alone, but seldom in every stage at once.
    beyond = max(0, int(typical.tokens.max(initial=0)) - tokens) if typical else 0
    longest = tokens + beyond // min(backbone.pp, 2)
    strategy = parallel.settled_strategy
    jointly = strategy.assignment == "joint"
    if strategy.placement == "nested":
        stages = partitioner.nested(generator_last=strategy.order == "encoder_pipelines")
    elif strategy.placement == "separate":
        stages = partitioner.separate()
    else:
        stages = partitioner.shared()
    meshes = partitioner.meshes(separate=strategy.placement == "separate")
    held = {name: budgets.held(name, layouts, tokens, longest) for name in layouts}
    phases = {
        name: Phase(
            stages=tuple(stages[name]),
            mesh=meshes[name],
            cost_model=_cost_model(recipe, name),
            balanced=jointly or name in (schedule.balance or ()),
            microbatch_tokens=tokens,
            held_tokens=max(tokens, held[name].tokens),
            displaced_tokens=held[name].displaced,
            joined_tokens=budgets.joined_tokens(tokens),
            width=sizes[name].width,
            deepstack=sizes[name].deepstack,
            num_kv_heads=sizes[name].num_kv_heads,
            sequence_parallel=bool(layout.sequence_parallel),
            sharded=layout.sharding == "full" and layout.dp != 1,
            recompute=layout.recompute or "none",
            tied=sizes[name].tied
            and name in trainable
            and (not sizes[name].adapted or recipe.model.trains_new_tokens),
        )
        for name, layout in layouts.items()
    }
    reorder = schedule.reorder or ()
    pipeline = Pipeline(
        backbone.pp,
        backbone.virtual_stages,
        intra="intra" in reorder,
        inter="inter" in reorder,
        nested=strategy.placement == "nested",
        assign=strategy.assignment if callable(strategy.assignment) else None,
        order=strategy.order,
        bubbles=schedule.bubbles or "none",
    )
    return Plan(
        cluster.node_of_rank,
        phases,
        jointly or bool(schedule.nodewise),
        schedule.local_search,
        pipeline if parallel.is_pipelined else None,
        jointly=jointly,
        overlap=bool(schedule.overlap),
        links={name: cluster.links(phase.mesh, phase.ranks(0, 0)[0]) for name, phase in phases.items()},
        element_bytes=element_bytes,
        moments=moments(recipe),
        least_chunk_tokens=cluster.gpu.least_chunk_tokens,
        execution=budgets.execution,
    )


def _cost_model(recipe: Recipe, phase: str) -> CostModel:
    name = recipe.parallel.schedule.cost_model_of(phase)
    # No part pads, so a rank's time is its items' matrices plus their attention.
    return "quadratic" if name == "auto" else name
