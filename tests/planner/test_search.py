"""The search: what it finds, what it keeps to, and what it says when nothing fits."""

import re
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from scipy.optimize import minimize

from plait.core.errors import PlaitError
from plait.core.shapes import SampleShape
from plait.cost.memory import usable_bytes
from plait.planner.prediction import predict
from plait.planner.search.best_first import EFFORT, Search
from plait.planner.search.disttrain import shares
from plait.planner.settle import best_effort, is_settled, ranked_plans
from plait.planner.workload import Workload
from plait.schedule.compiler import compile_all
from plait.schedule.verify import verify
from tests.support.exhaustive_search import quickest_of_all
from tests.support.settings import STRATEGIES, Setting, encoder, llama

SMALL = Setting(llama(3, 4096, 14336, 32), encoder(2, 2048, 8192), "a100:2", 12, "native")
LARGE = Setting(llama(8, 8192, 28672, 64), encoder(4, 2048, 8192), "h100:8", 16, "native")
LITTLE = EFFORT / 20


@pytest.mark.parametrize("rounds", [2, 5, 60])
@pytest.mark.parametrize("others", [[3.0], [0.01], [4.0, 0.05, 12.0]])
def test_the_closed_form_solves_disttrains_convex_problem(others, rounds):
    work = np.array([10.0, *others])

    def objective(weights):
        stages = work / (np.exp(weights) / np.exp(weights).sum())
        return stages[1:].sum() + (rounds - 1) * stages.max()

    own = objective(np.log(shares(10.0, others, np.array([float(rounds)]))[:, 0]))
    found = minimize(
        objective, np.log(work), method="Nelder-Mead", options={"xatol": 1e-9, "fatol": 1e-9}
    ).fun
    assert own <= found * (1 + 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_search_is_within_two_percent_of_trying_every_plan(strategy):
    search = Search(*replace(SMALL, batch=8).problem(None, f"strategy={strategy}"))
    assert search.run()[0].prediction.step_s <= 1.02 * quickest_of_all(search)[0]


@cache
def planned_under(strategy):
    problem = replace(LARGE, draws=True, data="paint").problem(None, f"strategy={strategy}")
    return ranked_plans(*problem, LITTLE)[0].prediction, problem


def test_auto_is_about_as_quick_as_any_strategy_and_the_others_keep_their_names():
    best = {strategy: planned_under(strategy)[0] for strategy in STRATEGIES}
    auto = best.pop("auto")
    assert [each.recipe.parallel.strategy for each in best.values()] == list(best)
    # A plainer plan is preferred within this margin.
    assert auto.step_s <= 1.05 * min(each.step_s for each in best.values())


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_plan_fits_verifies_and_replays(strategy):
    best, (_, sizes, cluster, workload) = planned_under(strategy)
    assert best.peak_bytes <= usable_bytes(cluster.gpu.memory)
    verify(compile_all(workload.heavy, best.plan), workload.heavy, best.plan)
    assert is_settled(best.recipe.parallel, sizes)
    again = best_effort(best.recipe, sizes, cluster, workload)
    assert (again.recipe, again.step_s, again.peak_bytes) == (best.recipe, best.step_s, best.peak_bytes)


def test_what_is_given_is_kept_and_a_given_layout_has_no_other_degrees():
    keys = "layout.backbone.pp=4 layout.vision.recompute=full microbatch_tokens=777 placement=shared"
    for trial in Search(*LARGE.problem(None, keys)).run(LITTLE):
        backbone, vision = (trial.prediction.layouts[name] for name in ("backbone", "vision"))
        assert (backbone.dp, backbone.tp, backbone.pp, backbone.virtual_stages) == (2, 1, 4, 1)
        assert (vision.tp, vision.pp, vision.recompute, trial.choice.tokens) == (1, 1, "full", 777)


def test_a_plan_has_room_for_a_sample_that_no_timed_batch_holds():
    recipe, sizes, cluster, _ = LARGE.problem(None)
    shapes = [SampleShape(500, 100, {"vision": [(256, 64)]})] * 2000
    usual, rare = (
        Workload.of([*shapes, *more], 16, shuffle=False) for more in ([], [SampleShape(150_000, 9)])
    )
    assert max(batch.tokens.max() for batch in rare.batches) < rare.heavy.tokens.max() == 150_000

    def peak_in_the_heavy_batch(workload):
        chosen = ranked_plans(recipe, sizes, cluster, workload, LITTLE)[0].prediction.recipe
        return predict(chosen, sizes, cluster, [rare.heavy]).peak_bytes

    assert peak_in_the_heavy_batch(rare) <= usable_bytes(cluster.gpu.memory) < peak_in_the_heavy_batch(usual)


def test_a_heavy_batch_is_found_in_a_file_that_is_sorted_by_kind():
    shapes = [SampleShape(50, 5)] * 400 + [SampleShape(50, 5, {"audio": [(300, 9)] * 3})] * 8
    workload = Workload.of(shapes, 8, shuffle=False)
    assert not workload.batches[0].items and len(workload.heavy.items["audio"]) == 24


def test_when_nothing_fits_it_names_the_cause_and_the_fewest_devices():
    def planned(devices):
        setting = replace(LARGE, backbone=llama(24, 8192, 28672, 64), cluster=f"h100:{devices}")
        return ranked_plans(*setting.problem(None), LITTLE)

    with pytest.raises(PlaitError, match=r"no plan fits 1 device .* the backbone's weights") as refusal:
        planned(1)
    fewest = int(re.search(r"would do are (\d+)", str(refusal.value))[1])
    assert planned(fewest)[0].fits
    with pytest.raises(PlaitError, match=f"would do are {fewest}"):
        planned(fewest - 1)


def test_a_model_far_too_large_is_refused_without_a_simulation(monkeypatch):
    def setting(devices):
        return replace(LARGE, backbone=llama(128, 20480, 81920, 160), cluster=f"h100:{devices}").problem(None)

    monkeypatch.setattr(Search, "simulate", None)
    with pytest.raises(PlaitError, match=r"no plan fits 8 devices .* By estimate") as refusal:
        ranked_plans(*setting(8))
    assert Search(*setting(int(re.search(r"(\d+) devices would do", str(refusal.value))[1]))).seems_to_fit()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("strategy=monolithic layout.backbone.pp=3", "must cover the 8 devices"),
        ("layout.vision.pp=8", "has only 4 blocks"),
        ("strategy=monolithic layout.backbone.tp=2 layout.vision.dp=3", "follows the backbone"),
    ],
)
def test_an_impossible_layout_is_refused_as_such(keys, message):
    with pytest.raises(PlaitError, match=message):
        ranked_plans(*LARGE.problem(None, keys))


@pytest.mark.parametrize("keys", ["layout.vision.pp=2", "strategy=optimus layout.vision.pp=2"])
def test_an_encoders_layout_is_kept_and_leaves_the_backbones_open(keys):
    trials = Search(*replace(LARGE, audio=encoder(4, 1024, 4096), data="omni").problem(None, keys)).run(
        LITTLE
    )
    assert {
        (each.prediction.layouts["vision"].tp, each.prediction.layouts["vision"].pp) for each in trials
    } == {(1, 2)}
    assert any(each.choice.strategy.name != "disttrain" for each in trials)


@pytest.mark.parametrize(("data", "keys"), [("native", "layout.vision.dp=6"), ("text 500 50", "devices=2")])
def test_disttrain_leaves_devices_for_a_given_part_and_for_an_idle_one(data, keys):
    setting = replace(SMALL, cluster="a100:8", data=data)
    assert ranked_plans(*setting.problem(None, f"strategy=disttrain {keys}"), LITTLE)[0].fits


def test_fewer_devices_are_suggested_where_they_divide_better():
    setting = replace(LARGE, backbone=llama(4, 12288, 49152, 96, 96), cluster="h100:5")
    with pytest.raises(PlaitError, match=r"set parallel.devices=[34]"):
        ranked_plans(*setting.problem(None, "strategy=optimus"), LITTLE)


@pytest.mark.parametrize(
    "keys",
    [
        "strategy=monolithic layout.backbone.tp=2 layout.backbone.pp=2",
        "strategy=disttrain layout.backbone.tp=4 layout.backbone.dp=12 layout.vision.dp=12",
        "strategy=orchmllm layout.backbone.sharding=full",
        "strategy=auto layout.backbone.pp=2",
        "strategy=auto",
    ],
)
def test_the_busiest_ranks_stand_for_all(keys):
    recipe, sizes, cluster, workload = replace(SMALL, cluster="a100:64", batch=512).problem(None, keys)
    few, all_ = (predict(recipe, sizes, cluster, workload.batches[:1], ranks) for ranks in (16, 64))
    assert len(few.timeline.ranks) <= 16 and few.step_s == pytest.approx(all_.step_s, rel=0.06)
    assert sum(few.idle.values()) == pytest.approx(sum(all_.idle.values()), abs=0.06)


def test_where_nothing_fits_no_dear_plan_is_simulated(monkeypatch):
    search = Search(*replace(LARGE, batch=4096).problem(None, "strategy=optimus"))
    efforts = []
    monkeypatch.setattr("plait.planner.search.best_first._MOST_EFFORT_OF_ONE", 0)
    monkeypatch.setattr(search, "simulate", lambda choice: efforts.append(search._least_effort(choice)))
    assert not search.run()
    listed = list(map(search._least_effort, search.seen))
    assert max(efforts) <= 2 * min(listed) < max(listed)
