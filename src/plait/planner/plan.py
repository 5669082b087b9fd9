"""Fills in what a recipe leaves to `auto`, and makes the run's plan."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from plait.core.parts import BACKBONE, PartSize
from plait.core.phases import CostModel, Phase
from plait.core.plan import Links, Pipeline, Plan
from plait.core.shapes import BatchShape
from plait.cost.cluster import Cluster
from plait.planner.budgets import NUMBER_BYTES, Devices, held_tokens, microbatch_tokens
from plait.planner.layouts import complete_layouts
from plait.planner.stages import Cutter
from plait.recipe import LayoutSettings, Recipe


def fill_in(recipe: Recipe, sizes: Mapping[str, PartSize], devices: Devices) -> Recipe:
    """The recipe that replays this run. Its precision must be settled."""
    parallel = recipe.parallel
    layouts = complete_layouts(parallel, sizes, len(devices))
    # What the strategy presets stays open, so that a replay under another strategy gets that one's.
    models = {name: _cost_model(recipe, name) for name in layouts}
    alike = len(set(models.values())) == 1
    schedule = replace(parallel.schedule, cost_model=models[BACKBONE] if alike else dict(models))
    strategy, tokens = parallel.with_preset().strategy, parallel.microbatch_tokens
    # On shared devices `dp` follows from their number, so left open it lets a replay have another.
    if strategy == "disttrain":
        parallel = replace(parallel, layout=LayoutSettings(**layouts))
    parallel = replace(
        parallel,
        strategy=strategy,
        placement="separate" if strategy == "disttrain" else "shared",
        schedule=schedule,
        devices=len(devices),
        device_type="cuda" if devices.kind == "cuda" else "cpu",
        microbatch_tokens=microbatch_tokens(recipe, sizes, devices, layouts) if tokens == "auto" else tokens,
    )
    return replace(recipe, parallel=parallel)


def make_plan(
    recipe: Recipe, sizes: Mapping[str, PartSize], devices: Devices, typical: BatchShape | None = None
) -> Plan:
    """From a recipe that has been filled in. A pipeline's stages are cut for the `typical` samples."""
    parallel, number_bytes = recipe.parallel.with_preset(), NUMBER_BYTES[recipe.train.precision]
    schedule, tokens = parallel.schedule, parallel.microbatch_tokens
    assert isinstance(tokens, int)
    layouts = complete_layouts(parallel, sizes, len(devices))
    backbone, trainable = layouts[BACKBONE], [part for part in sizes if part not in recipe.model.freeze]
    cutter = Cutter(
        sizes,
        layouts,
        trainable,
        typical if schedule.stage_split == "cost" else None,
        devices.cluster.gpu,
        number_bytes,
    )
    weaving: Any = parallel.strategy if parallel.strategy in ("optimus", "auto") else None
    if weaving:
        stages = cutter.nested(generator_last=weaving == "optimus")
    elif parallel.strategy == "disttrain":
        stages = cutter.separate()
    else:
        stages = cutter.shared()
    phases = {
        name: Phase(
            stages=tuple(stages[name]),
            dp=layout.dp or 1,
            cost_model=_cost_model(recipe, name),
            balanced=weaving == "auto" or name in (schedule.balance or ()),
            microbatch_tokens=tokens,
            held_tokens=max(tokens, held_tokens(recipe, sizes, devices, layouts, name)),
            width=sizes[name].width,
            tp=layout.tp,
            key_heads=sizes[name].key_heads,
            sequence_parallel=bool(layout.sequence_parallel),
            sharded=layout.sharding == "full" and layout.dp != 1,
            recompute=layout.recompute,
            tied=sizes[name].tied and name in trainable,
        )
        for name, layout in layouts.items()
    }
    reorder = schedule.reorder or ()
    pipeline = Pipeline(
        backbone.pp,
        backbone.virtual_stages,
        "intra" in reorder,
        "inter" in reorder,
        weaving,
        schedule.bubbles or "none",
    )
    return Plan(
        devices.node_of_rank,
        phases,
        weaving == "auto" or bool(schedule.nodewise),
        schedule.local_search,
        pipeline if parallel.is_pipelined else None,
        jointly=weaving == "auto",
        overlap=bool(schedule.overlap),
        links=_links(phases[BACKBONE], devices.cluster, number_bytes),
    )


def _links(backbone: Phase, cluster: Cluster, number_bytes: int) -> Links:
    rank = backbone.stages[0].first_rank
    latency, token = (
        cluster.ring_seconds(size, backbone.tensor_group(rank)) for size in (0, backbone.width * number_bytes)
    )
    weights = backbone.parameters_on(rank)[BACKBONE] * bool(backbone.trainable)
    gather, reduce = (
        cluster.ring_seconds(weights * size, backbone.copies(rank))
        for size in (number_bytes, NUMBER_BYTES["fp32"])
    )
    return Links(latency, token - latency, gather, reduce)


def _cost_model(recipe: Recipe, phase: str) -> CostModel:
    name = recipe.parallel.schedule.cost_model_of(phase)
    # No part pads, so a rank's time is its items' matrices plus their attention.
    return "quadratic" if name == "auto" else name
