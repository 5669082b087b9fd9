"""What plait 0.1.0 stored opens, whole. Its files are never made anew."""

import json
import shutil

import pytest
import torch

import plait
from plait.checkpoint.manifest import read_manifest
from plait.core.errors import PlaitError
from plait.data.shapes_file import read_shapes
from plait.distributed.events import Started
from plait.recipe import load_recipe
from plait.training.resume.stored_run import load_resuming
from tests.support.checkout import ROOT
from tests.support.runs import assert_close_history, history, train_here
from tests.support.tiny import read_lines

FIXTURES = ROOT / "tests" / "fixtures"
EXPECTED = json.loads((FIXTURES / "release-0.1.0" / "expected.json").read_text())


@pytest.fixture
def home(tmp_path):
    """With the filled-in recipes' paths mended, as after a move."""
    home = shutil.copytree(FIXTURES, tmp_path / "moved") / "release-0.1.0"
    for recipe in home.glob("*/recipe.yaml"):
        recipe.write_text(recipe.read_text().replace("/elsewhere", str(home.parent)))
    return home


@pytest.mark.parametrize("recipe", ["{}.yaml", "{}/recipe.yaml"])
@pytest.mark.parametrize("name", ["lora", "composed"])
def test_a_run_resumes_to_the_same_losses(home, name, recipe):
    events = train_here(load_recipe(home / recipe.format(name)))
    assert [event.resumed_after for event in events if isinstance(event, Started)] == [2]
    assert_close_history(history(home / name), EXPECTED[name])
    old = read_manifest(*(FIXTURES / "release-0.1.0" / name).glob("checkpoints/step-*2"))
    new = read_manifest(max((home / name).glob("checkpoints/*")))
    assert (old.format, new.format) == (1, 2) and new.run.model_files


def test_a_run_whose_data_are_now_refused_resumes_by_the_steps_that_the_errors_name(home):
    rows = home.parent / "format-1" / "rows.jsonl"
    manifest = next(home.glob("lora/checkpoints/*2/checkpoint.json"))
    stored = json.loads(manifest.read_text())
    stored["run"]["recipe"]["data"]["validation"] = str(rows)
    stored["run"]["recipe"]["train"]["validate_every"] = 2
    manifest.write_text(json.dumps(stored))
    rows.write_text("".join(json.dumps(row | {"split": "test"}) + "\n" for row in read_lines(rows)))
    keys = []
    for remedy in ("data.validation=null", "data.path.split=all"):
        with pytest.raises(PlaitError, match=remedy):
            train_here(load_resuming(home / "lora.yaml", keys)[0])
        keys.append(remedy)
    train_here(load_resuming(home / "lora.yaml", keys)[0])
    assert_close_history(history(home / "lora"), EXPECTED["lora"])


def test_a_filled_in_recipe_replays_its_run(home):
    train_here(load_recipe(home / "lora" / "recipe.yaml", [f"output={home / 'again'}"]))
    assert_close_history(history(home / "again"), EXPECTED["lora"])


@torch.no_grad()
def test_a_composed_model_gives_the_same_losses(home):
    model, rows = plait.load(home / "composed-model"), read_lines(home / "rows.jsonl")[:4]
    losses = [model(**model.prepare(row, media_root=home)).loss.item() for row in rows]
    assert losses == pytest.approx(EXPECTED["losses"], rel=1e-5)


def test_a_profile_and_a_shapes_file_predict_the_same_step(home):
    shapes = home / "shapes.jsonl"
    assert len(read_shapes(shapes)) == len(read_lines(home / "rows.jsonl"))
    found = plait.simulate(
        home / "composed" / "recipe.yaml", [f"data.shapes={shapes}"], cluster=home / "cluster.json"
    )
    assert found["step_s"] == pytest.approx(EXPECTED["simulated_step_s"], rel=0.02)


def test_a_trace_is_shown(home):
    events = json.loads((home / "composed" / "trace.json").read_text())["traceEvents"]
    page = plait.report(home / "composed").read_text("utf-8")
    actions = [event["args"]["action"] for event in events if event.get("cat") == "backbone"]
    assert actions and all(action in page for action in actions)
