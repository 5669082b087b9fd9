"""Runs and models from before `train_new`, `pad` and `min_patches` go on in the way that they began."""

import json
import shutil

import pytest
import yaml

import plait
from plait.core.errors import PlaitError
from plait.distributed.events import Finished, Warned
from plait.models.registry import open_model
from plait.recipe import ModelSettings
from tests.support.cases import EPOCH, ComposedCase
from tests.support.runs import assert_same_run, train_here, weights

CASE = ComposedCase(f"{EPOCH} train.lr=0.5 model.lora.rank=2", "epoch", {"vision": "siglip2"})
EARLIER = ("model.train_new=[]", "model.encoders.audio.pad=false", "model.encoders.vision.min_patches=1")


def without_the_keys(value):
    if not isinstance(value, dict):
        return value
    keys = ("train_new", "pad", "min_patches", "model_files")
    return {key: without_the_keys(inner) for key, inner in value.items() if key not in keys}


def make_earlier(run):
    (run / ".plait-finished.json").unlink(missing_ok=True)
    for file in (*run.glob("checkpoints/*/checkpoint.json"), *run.glob("model/config.json")):
        content = json.loads(file.read_text())
        if content.pop("crc32", None) is not None:
            content["format"] = 1
        file.write_text(json.dumps(without_the_keys(content)))
    header, _, text = (run / "recipe.yaml").read_text().partition("\n")
    (run / "recipe.yaml").write_text(f"{header}\n{yaml.safe_dump(without_the_keys(yaml.safe_load(text)))}")


@pytest.fixture(scope="module")
def finished(omni, tmp_path_factory):
    train_here(recipe := CASE.recipe(omni, tmp_path_factory.mktemp("earlier"), *EARLIER))
    make_earlier(recipe.output)
    return recipe.output


def test_a_run_resumes_as_it_began_and_says_what_stays_random(omni, finished, tmp_path):
    train_here(CASE.recipe(omni, tmp_path, *EARLIER), last=2)
    make_earlier(tmp_path)
    with pytest.raises(PlaitError, match=r"audio\.pad was false and is now true"):
        train_here(CASE.recipe(omni, tmp_path, "model.encoders.audio.pad=true"))
    train_here(CASE.recipe(omni, tmp_path), last=4)
    events = train_here(CASE.recipe(omni, tmp_path))
    assert_same_run(tmp_path, finished)
    assert sum(isinstance(each, Warned) and "random" in each.text for each in events) == 4


def test_a_finished_run_is_the_same_run_until_it_is_restarted(omni, finished, tmp_path):
    run = shutil.copytree(finished, tmp_path / "run")
    assert train_here(CASE.recipe(omni, run)) == [Finished(run)]
    assert weights(plait.export(run)) == weights(finished / "model")
    train_here(CASE.recipe(omni, run), restart=True)
    assert plait.load(run).encoders["audio"].settings["pad"] is True


def test_a_saved_model_keeps_its_ways_in_a_later_stage(finished):
    settings = ModelSettings(str(finished / "model"))
    source = open_model(settings)
    assert source.encoders["audio"].measure(3200) == [(10, 3)]
    assert source.encoders["vision"].measure((8, 8)) == [(4, 1)]
    assert source.resolved(settings).encoders.audio.pad is False
