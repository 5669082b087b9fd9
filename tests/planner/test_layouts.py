"""Completing layouts, refusing them, and cutting stages."""

from itertools import combinations, pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plait.core.errors import PlaitError
from plait.core.parts import PartSize
from plait.core.shapes import BatchShape, SampleShape
from plait.planner.build import fill_in, make_plan
from plait.planner.cuts import cut_by_cost
from plait.recipe import load_recipe
from tests.support.clusters import cores

SIZES = {
    "vision": PartSize(400, 400, blocks=4, heads=6, num_kv_heads=6),
    "vision_projector": PartSize(0, 0),
    "backbone": PartSize(
        1000, 800, head_weights=200, blocks=8, vocabulary=200, tied=True, heads=8, num_kv_heads=2
    ),
}
TYPICAL = BatchShape.of([SampleShape(9, 10, {"vision": [(10, 1)]})])


def filled(overrides, devices):
    recipe = {
        "model": {"pretrained": "a/b"},
        "data": {"path": "."},
        "output": ".",
        "train": {"precision": "fp32"},
    }
    keys = [key if key.startswith("model.") else f"parallel.{key}" for key in overrides.split()]
    return fill_in(load_recipe(recipe, keys), SIZES, cores(devices))


def stages(overrides, devices):
    plan = make_plan(filled(overrides, devices), SIZES, cores(devices), TYPICAL)
    return {
        name: [(len(each.blocks), phase.ranks(at, 0)[0]) for at, each in enumerate(phase.stages)]
        for name, phase in plan.phases.items()
    }


@settings(derandomize=True)
@given(st.lists(st.integers(0, 20), min_size=1, max_size=9), st.integers(1, 9))
def test_the_cut_is_the_best_of_all(costs, runs):
    runs = min(runs, len(costs))
    cut = cut_by_cost(costs, runs)
    assert (
        [block for run in cut for block in run] == list(range(len(costs))) and all(cut) and len(cut) == runs
    )
    every = (pairwise([0, *stops, len(costs)]) for stops in combinations(range(1, len(costs)), runs - 1))
    assert max(sum(costs[run.start : run.stop]) for run in cut) == min(
        max(sum(costs[start:stop]) for start, stop in ends) for ends in every
    )


def test_stages_are_cut_by_cost_with_the_head_and_what_is_frozen():
    """A block of either part costs 1, the head 2, and a frozen encoder's block a third."""
    assert stages("strategy=monolithic layout.backbone.pp=2", 4) == {
        "vision": [(4, 0)],
        "backbone": [(3, 0), (5, 2)],
    }
    assert stages("strategy=monolithic layout.backbone.pp=2 model.freeze=[vision]", 2)["backbone"] == [
        (4, 0),
        (4, 1),
    ]
    assert stages("strategy=monolithic layout.backbone.pp=2 schedule.stage_split=even", 2)["backbone"] == [
        (4, 0),
        (4, 1),
    ]
    assert [rank for _, rank in stages("strategy=monolithic layout.backbone.pp=5", 5)["vision"]] == [0, 1]
    assert stages("strategy=disttrain layout.backbone.pp=2", 5) == {
        "vision": [(4, 4)],
        "backbone": [(5, 0), (3, 2)],
    }


def test_both_ends_of_a_pipeline_hold_a_tied_matrix():
    halves = [
        SIZES["backbone"].of_blocks(blocks).parameters for blocks in (range(4), range(4, 8), range(2, 4))
    ]
    assert halves == [600, 600, 200] and SIZES["backbone"].of_blocks(range(8)) == SIZES["backbone"]


@pytest.mark.parametrize(
    ("overrides", "strategy"),
    [
        ("layout.backbone.recompute=full", "auto"),
        ("layout.backbone.dp=4 layout.vision.dp=4", "auto"),
        ("layout.backbone.pp=2", "auto"),
        ("layout.backbone.dp=1 layout.backbone.tp=2 layout.backbone.pp=2 layout.vision.dp=4", "auto"),
        ("layout.backbone.pp=4 layout.vision.pp=2", "auto"),
        ("schedule.balance=[vision]", "orchmllm"),
        ("layout.backbone.sharding=full", "orchmllm"),
        ("layout.vision.tp=2", "orchmllm"),
        ("layout.backbone.pp=2 layout.backbone.sharding=full", "monolithic"),
        ("placement=separate", "disttrain"),
        ("layout.backbone.dp=3 layout.vision.dp=1", "disttrain"),
        ("layout.vision.pp=2", "disttrain"),
        ("layout.backbone.pp=2 layout.vision.tp=2", "disttrain"),
    ],
)
def test_auto_takes_the_strategy_that_the_layout_needs(overrides, strategy):
    assert filled(overrides, 4).parallel.strategy == strategy


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            "layout.backbone.pp=3",
            r"cover the 4 devices.*\{dp: 2, pp: 2\}, \{dp: 1, pp: 4\}, \{dp: 4, pp: 1\}",
        ),
        (
            "strategy=orchmllm layout.backbone.dp=3",
            r"do: \{dp: 4, pp: 1\}, \{dp: 2, tp: 2, pp: 1\}, \{dp: 1, tp: 4, pp: 1\}\.",
        ),
        ("layout.backbone.tp=3", r"8 attention heads and 2 key heads.*\{tp: 2, pp: 1\}, \{tp: 4, pp: 1\}"),
        (
            "layout.vision.tp=3",
            r"vision is \{tp: 3, pp: 1\}, but it must cover the 4.*\{dp: 2, tp: 2, pp: 1\}",
        ),
        (
            "layout.backbone.tp=4 layout.backbone.pp=2",
            r"do: \{dp: 1, tp: 4, pp: 1\}, \{dp: 1, tp: 2, pp: 2\}",
        ),
        ("strategy=monolithic layout.vision.tp=2", r"vision\.tp is set, but under monolithic"),
        (
            "layout.backbone.pp=4 layout.backbone.virtual_stages=3",
            r"only 8 blocks.*\{pp: 4, virtual_stages: 2\}",
        ),
        ("strategy=disttrain layout.backbone.pp=4", r"needs 5 devices.*one of \{dp: 1, pp: 3\}"),
        (
            "strategy=disttrain layout.vision.dp=2 layout.vision.tp=2",
            r"each other part \{dp: 1, tp: 1, pp: 1\} and the backbone one of \{dp: 3, pp: 1\}.*=monolithic",
        ),
        ("strategy=monolithic layout.vision.dp=2", "set it to 4"),
        ("strategy=monolithic layout.vision.pp=2", "only the backbone has a layout"),
        ("strategy=orchmllm layout.backbone.pp=2", "orchmllm has no pipeline"),
        ("strategy=orchmllm schedule.reorder=[inter]", "orchmllm has none"),
        ("layout.backbone.virtual_stages=2", "pp is 2 or more"),
        ("strategy=disttrain schedule.balance=[vision]", r"reorder=\[intra\]"),
    ],
)
def test_an_impossible_layout_is_refused_with_what_works(overrides, message):
    with pytest.raises(PlaitError, match=message):
        filled(overrides, 4)


def test_under_monolithic_an_encoder_takes_what_it_can_of_the_backbones_layout():
    keys = (
        "strategy=monolithic layout.backbone.tp=4 layout.backbone.sharding=full layout.vision.recompute=full"
    )
    plan = make_plan(filled(keys, 8), SIZES, cores(8))
    assert [(each.dp, each.tp, each.sharded) for each in plan.phases.values()] == [(4, 2, True), (2, 4, True)]


def test_tensor_groups_on_their_own_devices_do_not_straddle_nodes():
    keys = "strategy=disttrain layout.backbone.dp=7 layout.vision.tp=2"
    assert stages(keys, 16) == {"vision": [(4, 0)], "backbone": [(8, 2)]}
