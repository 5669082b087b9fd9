"""`plait verify` passes what is right, fails what is wrong, and says how much it checked."""

import json

import pytest
import yaml

import plait as api
from plait.verification import verdict
from tests.support import omni as pieces
from tests.support.command import plait
from tests.support.layouts import medium_of
from tests.support.models.families import FAMILIES
from tests.support.ranks import ENVIRONMENT
from tests.support.tiny import read_lines, recipe

SPOILT = """
import os
if "RANK" in os.environ:
    from dataclasses import replace
    from plait.models.tiled import PlainProjector
    stem = PlainProjector.stem
    def wrong(self, inputs):
        hidden = inputs.features
        return stem(self, replace(inputs, features=hidden + 0.01 * (hidden - hidden.detach())))
    PlainProjector.stem = wrong
"""


def images(row):
    return len(row.get("images", ()))


@pytest.mark.slow
def test_long_prompts_are_checked_and_a_part_without_rows_is_named(tiny, tmp_path):
    turns = [{"role": "user", "content": "goat " * 2500}, {"role": "assistant", "content": "kite"}]
    (tmp_path / "rows.jsonl").write_text(json.dumps({"messages": turns}))
    found = api.verify(recipe(tiny, tmp_path), [f"data.path={tmp_path / 'rows.jsonl'}", "parallel.devices=1"])
    assert (found["passed"], found["unchecked"]) == (True, ["vision"])
    assert "NOT CHECKED: vision" in found["explanation"]


def test_a_gradient_that_is_wrong_on_purpose_fails(tiny, tmp_path):
    """The ranks' vision gradients are 1% too large, and their loss is right."""
    (tmp_path / "sitecustomize.py").write_text(SPOILT)
    # The only picture is far behind the first batch.
    rows = read_lines(tiny / "no_image.jsonl")[:1] * 30 + [max(read_lines(tiny / "mixed.jsonl"), key=images)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = recipe(tiny, tmp_path / "run")
    settings["data"] |= {"path": "rows.jsonl", "media_root": str(tiny)}
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(settings))
    path = f"{tmp_path}:{ENVIRONMENT['PYTHONPATH']}"
    result = plait("verify", tmp_path / "recipe.yaml", "parallel.devices=1", "--json", PYTHONPATH=path)
    found = json.loads(result.stdout)
    assert (result.returncode, result.stderr, found["passed"]) == (1, "", False)
    assert found["error"] == pytest.approx(0.01, rel=0.05) and "vision_model" in found["worst"]
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_composed_model_is_scaled_down_in_dp_alone(omni, tmp_path):
    settings = recipe(omni, tmp_path) | {"model": pieces.model(omni)}
    found = api.verify(settings, ["parallel.devices=512", "parallel.layout.backbone.tp=2"])
    assert (found["passed"], found["method"], found["ranks"]) == (True, "scaled", 4), found
    assert found["layout"]["backbone"]["tp"] == 2 and "in dp alone from 512" in found["explanation"]


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_can_be_shrunk(released, tmp_path, name):
    settings = recipe(released, tmp_path, medium_of(name).data, name)
    found = api.verify(settings, ["parallel.devices=1"])
    assert (found["passed"], found["method"]) == (True, "whole"), found


def test_a_replica_too_large_to_start_is_left_to_the_verifier(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(verdict, "_MOST_RANKS", 4)
    keys = ["parallel.devices=800", "parallel.layout.backbone.tp=2", "parallel.layout.backbone.pp=4"]
    found = api.verify(recipe(tiny, tmp_path, model="deep"), [*keys, "train.global_batch=400"])
    assert (found["passed"], found["method"], found["ranks"], found["error"]) == (True, "verifier", 16, None)
    assert "needs 8 ranks" in found["explanation"] and "no gradient was computed" in found["explanation"]


@pytest.mark.slow
def test_a_folder_that_holds_the_validation_file_is_verified(tiny, tmp_path):
    (folder := tmp_path / "set").mkdir()
    for name in ("train", "mine"):
        (folder / f"{name}.jsonl").write_text((tiny / "no_image.jsonl").read_text().replace("goat", name))
    keys = [f"data.path={folder}", f"data.validation={folder / 'mine.jsonl'}", "parallel.devices=1"]
    assert api.verify(recipe(tiny, tmp_path / "run"), keys)["passed"]
