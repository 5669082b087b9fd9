"""The example of a strategy from another package, and the errors that one can have."""

import os
import subprocess
import sys
import tomllib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from plait.core.errors import PlaitError
from plait.core.program import Backward, Forward
from plait.core.shapes import BatchShape, SampleShape
from plait.cost.cluster import named_cluster
from plait.planner.settle import ranked_plans
from plait.planner.workload import Workload
from plait.recipe import dump_recipe, load_recipe
from plait.reporting.subject import sizes_of
from plait.schedule.compiler import compile_all
from plait.schedule.verify import verify
from plait.strategies import Strategy, find_strategy
from tests.support import reference
from tests.support.cases import Case, assert_equals_one_process
from tests.support.ranks import ENVIRONMENT

EXAMPLE = Path(__file__).parents[2] / "examples" / "strategy"
RECIPE = {
    "model": {
        "backbone": {"layers": 4, "hidden": 256, "heads": 4},
        "encoders": {"vision": {"layers": 2, "hidden": 128, "heads": 4}},
    },
    "data": {"shapes": "."},
    "output": ".",
}
SHAPES = [SampleShape(text, 10, {"vision": [(16, 4)]}) for text in (60, 90, 70, 80, 65, 95, 85, 75)]
BATCH = BatchShape.of(SHAPES)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Leaves what pip would, and returns the folders that Python must search."""

    def install(place=None):
        project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
        place = place or project["entry-points"]["plait.strategies"]["gpipe"]
        (info := tmp_path / "site" / "example-0.1.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text("Name: example\nVersion: 0.1\n")
        (info / "entry_points.txt").write_text(f"[plait.strategies]\ngpipe = {place}\n")
        for folder in (info.parent, EXAMPLE):
            monkeypatch.syspath_prepend(folder)
        return str(info.parent), str(EXAMPLE)

    yield install
    find_strategy.cache_clear()


def planned(keys):
    recipe = load_recipe(RECIPE, [f"parallel.{key}" for key in f"strategy=gpipe {keys}".split()])
    workload = Workload.of(SHAPES, len(SHAPES), shuffle=False)
    return ranked_plans(recipe, sizes_of(recipe.model), named_cluster("a100:4"), workload)[0].prediction.plan


def test_the_example_is_one_short_file():
    (file,) = EXAMPLE.glob("*.py")
    assert len(file.read_text().splitlines()) < 80


@pytest.mark.parametrize("keys", ["", "layout.backbone.sharding=full", "layout.backbone.virtual_stages=2"])
def test_the_program_has_its_assignment_and_its_order(install, keys):
    install()
    plan = planned(f"layout.backbone.pp=2 microbatch_tokens=100 {keys}")
    program = compile_all(BATCH, plan)
    verify(program, BATCH, plan)
    shares = set()
    for actions in program:
        passes = [each for each in actions if isinstance(each, Forward | Backward)]
        is_backward = [isinstance(each, Backward) for each in passes]
        assert is_backward == sorted(is_backward) and sum(is_backward) >= 4
        microbatches = [each.microbatch for each in passes if each.microbatch.phase == "backbone"]
        shares.add(frozenset(sample for each in microbatches for sample in each.members))
    assert shares == {frozenset({5, 6, 7, 4}), frozenset({1, 3, 2, 0})}


def test_it_trains_exactly(install, tiny, tmp_path):
    path = os.pathsep.join([*install(), ENVIRONMENT["PYTHONPATH"]])
    keys = "strategy=gpipe devices=2 layout.backbone.pp=2 microbatch_tokens=40"
    overrides = " ".join(f"parallel.{key}" for key in keys.split())
    recipe = Case(f"{overrides} data.workers=1").recipe(tiny, tmp_path / "run")
    (file := tmp_path / "recipe.yaml").write_text(dump_recipe(recipe))
    command = [sys.executable, "-m", "plait", "train", file]
    result = subprocess.run(command, env=ENVIRONMENT | {"PYTHONPATH": path}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert load_recipe(recipe.output / "recipe.yaml").parallel.strategy == "gpipe"
    assert_equals_one_process(recipe, reference.train(recipe))


def test_it_is_unknown_until_it_is_installed(install):
    with pytest.raises(PlaitError, match="one of auto, monolithic, disttrain, orchmllm, optimus"):
        planned("")
    install()
    with pytest.raises(PlaitError, match="under gpipe only the backbone has a layout"):
        planned("layout.vision.tp=2")


@pytest.mark.parametrize(
    ("place", "message"),
    [
        ("absent:GPIPE", "cannot be imported from absent"),
        ("json:loads", "is not a plait.strategies.Strategy"),
        ("plait.strategies:OPTIMUS", "with the name gpipe"),
    ],
)
def test_a_bad_entry_point_is_named(install, place, message):
    install(place)
    with pytest.raises(PlaitError, match=message):
        planned("")


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        (("stacked", "round_robin", "1f1b"), "the placement stacked; use chained or"),
        (("chained", "round_robin", "bubble_filling"), "use 1f1b or reordered_1f1b or a function"),
        (("replicated", len, "phase_by_phase"), "use round_robin or per_phase$"),
        (("nested", "joint", "encoder_pipelines"), "use bubble_filling$"),
    ],
)
def test_axes_that_do_not_work_together_are_refused(axes, message):
    with pytest.raises(PlaitError, match=message):
        Strategy("own", *axes)


@pytest.mark.parametrize("replica_of", [np.arange(8), np.zeros(7)])
def test_an_assignment_that_loses_samples_is_refused(install, replica_of):
    install()
    plan = planned("layout.backbone.pp=2 microbatch_tokens=100")
    with pytest.raises(PlaitError, match="each of the 8 samples a replica from 0 to 1"):
        compile_all(BATCH, replace(plan, pipeline=replace(plan.pipeline, assign=lambda *_: replica_of)))
