"""Layouts from the command line: training under one, refusing one, and simulating one."""

import json

import pytest
import transformers
import yaml

import plait as api
from plait.recipe import load_recipe
from tests.support import reference
from tests.support.cases import assert_equals_one_process
from tests.support.command import assert_one_clear_message, plait
from tests.support.tiny import recipe


@pytest.fixture
def file(tiny, tmp_path):
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe(tiny, tmp_path / "run", model="deep_tied")))
    return tmp_path / "recipe.yaml"


@pytest.fixture
def large(tmp_path):
    """A 7B Llama behind a ViT, of which there is nothing but the configs."""
    transformers.LlamaConfig().save_pretrained(tmp_path / "llama")
    transformers.ViTConfig().save_pretrained(tmp_path / "vit")
    rows = [{"text": 900 + row, "supervised": 99, "vision": [[197, 49]] * (row % 5)} for row in range(40)]
    (tmp_path / "shapes.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = {
        "model": {"backbone": "llama", "encoders": {"vision": "vit"}},
        "data": {"shapes": "shapes.jsonl"},
    }
    (tmp_path / "large.yaml").write_text(
        yaml.safe_dump(settings | {"train": {"global_batch": 128}, "output": "run"})
    )
    return tmp_path / "large.yaml"


@pytest.mark.slow
def test_disttrain_starts_the_ranks_that_its_layout_needs_and_records_it(file):
    result = plait("train", file, "parallel.strategy=disttrain", "parallel.layout.backbone.pp=2")
    assert (result.returncode, result.stderr) == (0, "")
    replay = load_recipe(file.parent / "run" / "recipe.yaml")
    layouts = {name: (layout.dp, layout.pp) for name, layout in replay.parallel.layout.given.items()}
    assert (replay.parallel.devices, layouts) == (3, {"vision": (1, 1), "backbone": (1, 2)})
    assert_equals_one_process(replay, reference.train(replay))


def test_an_impossible_layout_is_refused_before_any_rank_starts(file, monkeypatch):
    monkeypatch.setattr("plait.launch.launcher._start", None)
    with pytest.raises(api.PlaitError, match=r"\{dp: 2, pp: 2\}"):
        api.train(file, ["parallel.devices=4", "parallel.layout.backbone.pp=3"])


def test_simulate_needs_only_configs_and_shapes(large, tmp_path):
    keys = ["parallel.layout.backbone.pp=4", "parallel.microbatch_tokens=2048", "parallel.placement=shared"]
    result = plait("simulate", large, *keys, "--cluster", "h100:16", "--json", "--to", tmp_path / "out")
    assert (result.returncode, result.stderr) == (0, "")
    summary = json.loads(result.stdout)
    assert (summary["strategy"], summary["layout"]["backbone"]["dp"], summary["fits"]) == (
        "auto",
        4,
        True,
    )
    assert 0.4 < summary["mfu"] / (1 - sum(summary["idle"].values())) < 0.7
    assert json.loads((tmp_path / "out" / "simulation.json").read_text()) == summary
    events = json.loads((tmp_path / "out" / "timeline.json").read_text())["traceEvents"]
    assert {(event["pid"], event["tid"]) for event in events} == {
        (rank, lane) for rank in range(16) for lane in (0, 1)
    }


def test_simulate_says_when_a_layout_does_not_fit(large):
    result = plait("simulate", large, "--cluster", "a100:1")
    assert result.returncode == 0 and "does not fit" in result.stdout


def test_simulate_measures_rows_where_there_are_no_shapes(file):
    assert api.simulate(file, ["train.precision=auto"], cluster="h200:2")["step_s"] > 0


@pytest.mark.parametrize(
    ("overrides", "cluster", "message"),
    [
        ([], "tpu:8", "such as h100:64"),
        ([], "h100:0", "such as h100:64"),
        (["parallel.devices=9"], "h100:8", "the cluster has 8"),
        (["train.precision=fp32"], "h100:8", "rates are for bf16"),
        (["model.encoders.vision=null"], "h100:8", "has no model.encoders.vision"),
    ],
)
def test_simulate_names_a_mistake(large, overrides, cluster, message):
    with pytest.raises(api.PlaitError, match=message):
        api.simulate(large, overrides, cluster=cluster)


def test_shapes_alone_cannot_be_trained_on(large):
    assert_one_clear_message(plait("train", large, "parallel.devices=1"), "data.path is required")
