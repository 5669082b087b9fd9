"""The example of a family from another package, and the mistakes that its conformance test must catch."""

import importlib
import tomllib

import pytest
import torch

from plait.core.errors import PlaitError
from plait.families import check_family
from plait.recipe import load_recipe
from tests.support import reference
from tests.support.cases import assert_equals_one_process
from tests.support.checkout import ROOT
from tests.support.models.families import deepseek_vl, save_family
from tests.support.runs import train_here
from tests.support.tiny import recipe

EXAMPLE = ROOT / "examples" / "family"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("deepseek"), deepseek_vl)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Leaves what pip would."""

    def install(place):
        (info := tmp_path / "site" / "example-0.1.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text("Name: example\nVersion: 0.1\n")
        (info / "entry_points.txt").write_text(f"[plait.families]\ndeepseek_vl = {place}\n")
        for folder in (info.parent, EXAMPLE):
            monkeypatch.syspath_prepend(folder)

    return install


@pytest.fixture
def example(install):
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    install(project["entry-points"]["plait.families"]["deepseek_vl"])
    return importlib.import_module("plait_deepseek_vl")


def test_it_conforms_and_trains(example, model, released, tmp_path):
    check_family(model)
    settings = load_recipe(recipe(released, tmp_path / "run", "seen") | {"model": {"pretrained": str(model)}})
    train_here(settings)
    assert_equals_one_process(settings, reference.train(settings))


def test_it_is_unknown_until_it_is_installed(model):
    with pytest.raises(PlaitError, match="deepseek_vl"):
        check_family(model)


@pytest.mark.parametrize(
    ("place", "message"),
    [("absent:Family", "cannot be imported from absent"), ("json:loads", "not a subclass")],
)
def test_a_bad_entry_point_is_named(install, model, place, message):
    install(place)
    with pytest.raises(PlaitError, match=message):
        check_family(model)


@pytest.mark.parametrize(
    ("before", "message"),
    [
        (lambda hidden: hidden.flip(1), "the logits differ"),
        (lambda hidden: hidden[:, 1:], "other rows than the pieces promise"),
        (torch.Tensor.detach, "should learn, but no part trains it"),
        (lambda hidden: hidden + (hidden - hidden.detach()), "the gradient of model.vision_model"),
    ],
)
def test_a_mistake_is_caught(example, model, monkeypatch, before, message):
    projector = example.PlainProjector
    monkeypatch.setattr(example, "PlainProjector", lambda module: projector(module, before))
    with pytest.raises(AssertionError, match=message):
        check_family(model)
