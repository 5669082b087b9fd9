"""Whatever the ranks and the schedule, a run gives the unmodified model's loss and gradients."""

from functools import cache

import pytest

from tests.support import reference
from tests.support.cases import CASES, Case, assert_equals_one_process
from tests.support.ranks import run_recipes
from tests.support.tiny import read_lines, save_model

EXTRAS = {
    "bf16": Case("train.precision=bf16 model.freeze=[vision_projector]"),
    "tiny updates in bf16": Case("train.precision=bf16 train.lr=0.001"),
    "dropout": Case("parallel.microbatch_tokens=40", model="dropout"),
    "dropout, recomputed": Case(
        "parallel.microbatch_tokens=40", model="dropout", conditions={"held_tokens": 0}
    ),
}


RANKS = [pytest.param(ranks, marks=[pytest.mark.slow] * (ranks != 2)) for ranks in (1, 2, 3, 4)]


@pytest.fixture(scope="module", params=RANKS, ids="{} ranks".format)
def runs(request, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    save_model(tiny / "dropout", dropout=0.3)
    cases = CASES | EXTRAS
    recipes = {name: case.recipe(tiny, folder / name) for name, case in cases.items()}
    run_recipes(
        request.param,
        [(recipes[name], cases[name].conditions) for name in cases],
        folder,
        fresh=request.param == 3,
    )
    return recipes


@pytest.fixture(scope="module")
def expected(tiny):
    return cache(lambda name: reference.train((CASES | EXTRAS)[name].recipe(tiny, tiny / "unused")))


@pytest.mark.parametrize("name", CASES)
def test_equals_one_process(runs, expected, name):
    assert_equals_one_process(runs[name], expected(name))


def test_the_clipping_case_clips(expected):
    assert expected("clipping")[2][0]["grad_norm"] > 10 * 0.05


def test_bad_rows_are_reported_once_each(runs):
    rejected = read_lines(runs["bad rows"].output / "rejected.jsonl")
    reasons = {line["row"]: line["reason"] for line in rejected}
    assert sorted(line["row"] for line in rejected) == [2, 4, 5]
    assert "cut.png" in reasons[2] and "absent.png" in reasons[4]
    assert {line["file"] for line in rejected} == {str(runs["bad rows"].data.path)}


@pytest.mark.parametrize("name", ["bf16", "tiny updates in bf16"])
def test_bf16_is_close_and_keeps_fp32_weights(runs, expected, name):
    """The second case's updates are far below bf16's resolution, so only fp32 masters can hold them."""
    assert_equals_one_process(runs[name], expected(name))


def test_recomputation_repeats_the_dropout(runs, expected):
    trained = reference.AutoModelForImageTextToText.from_pretrained(runs["dropout"].output / "model")
    after = {name: weight.detach() for name, weight in trained.named_parameters()}
    before, without_dropout, _ = expected("dropout")
    assert reference.worst_error(before, after, runs["dropout, recomputed"].output / "model")[0] < 1e-4
    assert reference.worst_error(before, without_dropout, runs["dropout"].output / "model")[0] > 0.01
