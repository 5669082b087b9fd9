"""The cost models and solvers, held against brute force."""

from importlib import import_module
from itertools import product
from typing import get_args

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from plait.cost.rank_load import CostModel, PhaseCost, phase_cost
from plait.schedule.assign.solvers import balance
from plait.schedule.assign.solvers.greedy import greedy
from plait.schedule.assign.solvers.runs import runs
from plait.schedule.assign.solvers.search import improve
from plait.schedule.assign.solvers.solve import lower_bound

MODELS = get_args(CostModel)
examples = settings(max_examples=150, derandomize=True, deadline=None, database=None)


def ints(values):
    return np.array(values, dtype=np.int64)


@st.composite
def problems(draw, models=MODELS, extra=True, most_items=7, most_ranks=3):
    """A cost, a starting placement and a number of ranks."""
    ranks, count = draw(st.integers(1, most_ranks)), draw(st.integers(0, most_items))

    def column(most):
        return ints(draw(st.lists(st.integers(0, most), min_size=count, max_size=count)))

    extras = column(50) if extra and draw(st.booleans()) else None
    coefficients = draw(st.integers(1, 20)), draw(st.integers(0, 3))
    cost = phase_cost(draw(st.sampled_from(models)), column(30), *coefficients, extras)
    return cost, column(ranks - 1), ranks


def slowest(cost, rank_of, ranks):
    assert rank_of.shape == (len(cost),) and rank_of.dtype == np.int64
    assert ((rank_of >= 0) & (rank_of < ranks)).all()
    return cost.loads(rank_of, ranks).max()


def optimum(cost, ranks):
    held = ints(list(product(range(ranks), repeat=len(cost))))[:, None, :] == np.arange(ranks)[:, None]
    loads = held @ cost.own + held.sum(axis=2) * (held * cost.padded).max(axis=2, initial=0)
    return loads.max(axis=1).min()


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("packed", 10 * (2 + 5)),
        ("quadratic", 10 * (2 + 5) + 3 * (4 + 25)),
        ("padded", 2 * (10 * 5 + 3 * 25)),
        ("convolution", 10 * (2 + 5) + 2 * 3 * 25),
    ],
)
def test_loads_follow_the_formula_and_extra_is_never_padded(model, expected):
    cost = phase_cost(model, ints([2, 5]), 10, 3, extra=ints([100, 1]))
    assert cost.loads(ints([1, 1]), 3).tolist() == [0, expected + 101, 0]


@pytest.mark.parametrize("model", MODELS)
def test_a_batch_beyond_int64_is_rescaled(model):
    items, length, linear, quadratic = 60_000, 8192, 10**12, 10**7
    cost = phase_cost(model, np.full(items, length), linear, quadratic)
    flops = items * (linear * length + (model != "packed") * quadratic * length**2)
    together = np.zeros(items, dtype=np.int64)
    assert flops > 2**63
    assert int(cost.loads(together, 1)[0]) * cost.unit == pytest.approx(flops, rel=1e-9)
    assert np.bincount(balance(cost, together, 6)).tolist() == [10_000] * 6


@examples
@given(problems())
def test_the_bound_is_below_the_optimum(problem):
    cost, _, ranks = problem
    assert lower_bound(cost, ranks) <= optimum(cost, ranks)


def test_the_bound_sees_that_some_rank_takes_one_more():
    assert lower_bound(phase_cost("packed", ints([9, 8, 7, 1]), 1, 0), 2) == 8 + 7


@examples
@given(problems(models=["padded"], extra=False))
def test_runs_is_optimal_for_padded_costs(problem):
    cost, _, ranks = problem
    assert slowest(cost, runs(cost, ranks), ranks) == optimum(cost, ranks)


@examples
@given(problems(models=["packed", "quadratic"]))
def test_lpt_is_within_four_thirds(problem):
    cost, _, ranks = problem
    assert 3 * slowest(cost, greedy(cost, ranks), ranks) <= 4 * optimum(cost, ranks)


@examples
@given(problems(most_items=30, most_ranks=5), st.sampled_from([1, 2, 1000]))
def test_greedy_gives_each_item_to_the_rank_it_leaves_cheapest(problem, least_served):
    cost, _, ranks = problem
    held = [[] for _ in range(ranks)]

    def load(items):
        return cost.own[items].sum() + len(items) * cost.padded[items].max(initial=0)

    for turn, item in enumerate(sorted(range(len(cost)), key=lambda i: (-cost.padded[i], -cost.own[i]))):
        (held[turn] if turn < ranks else min(held, key=lambda items: load([*items, item]))).append(item)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(import_module(greedy.__module__), "LEAST_SERVED", least_served)
        assert cost.loads(greedy(cost, ranks), ranks).tolist() == [load(items) for items in held]


@examples
@given(problems(most_items=10, most_ranks=4))
def test_no_move_or_swap_relieves_a_lone_slowest_rank_after_the_search(problem):
    cost, start, ranks = problem
    found = improve(cost, start, ranks)
    loads = cost.loads(found, ranks)
    assume(np.count_nonzero(loads == loads.max()) == 1)
    for item, rank in product(range(len(cost)), range(ranks)):
        moved = np.where(np.arange(len(cost)) == item, rank, found)
        assert slowest(cost, moved, ranks) >= loads.max()
        for other in np.flatnonzero(found == rank):
            swapped = np.where(np.arange(len(cost)) == other, found[item], moved)
            assert slowest(cost, swapped, ranks) >= loads.max()


@examples
@given(problems(most_items=120, most_ranks=14))
def test_each_stage_is_no_slower_than_the_one_before(problem):
    cost, start, ranks = problem
    untouched = start.copy()
    plain = slowest(cost, balance(cost, start, ranks, local_search=False), ranks)
    assert slowest(cost, balance(cost, start, ranks), ranks) <= plain <= slowest(cost, start, ranks)
    assert plain <= slowest(cost, greedy(cost, ranks), ranks)
    assert slowest(cost, improve(cost, start, ranks), ranks) <= slowest(cost, start, ranks)
    assert np.array_equal(start, untouched)


@examples
@given(problems())
def test_a_start_that_cannot_be_beaten_is_kept(problem):
    cost, start, ranks = problem
    relabelled = ranks - 1 - balance(cost, start, ranks)
    assert np.array_equal(balance(cost, relabelled, ranks), relabelled)


def test_the_search_mends_the_worst_case_of_lpt():
    cost, start = PhaseCost(ints([3, 3, 2, 2, 2]), ints([0] * 5)), ints([0] * 5)
    assert slowest(cost, balance(cost, start, 2, local_search=False), 2) == 7
    assert slowest(cost, balance(cost, start, 2), 2) == 6


@pytest.mark.parametrize("model", MODELS)
def test_small_batches_are_nearly_optimal_on_average(model):
    random = np.random.default_rng(0)
    costs = [phase_cost(model, random.integers(50, 2000, size=9), 4000, 1) for _ in range(20)]
    ratios = [slowest(cost, balance(cost, np.arange(9) % 3, 3), 3) / optimum(cost, 3) for cost in costs]
    assert np.mean(ratios) < 1.01


@pytest.mark.parametrize("model", ["packed", "quadratic"])
@pytest.mark.parametrize("ranks", [8, 64, 2560])
def test_narrow_lengths_end_within_two_percent_of_the_bound(model, ranks):
    """With no short items to fill the gaps, LPT alone is several percent off."""
    lengths = np.random.default_rng(0).integers(800, 1500, size=ranks * 15 // 2)
    cost = phase_cost(model, lengths, 42 * 10**9, 786_432)
    start, bound = np.arange(len(cost)) % ranks, lower_bound(cost, ranks)
    assert slowest(cost, balance(cost, start, ranks), ranks) < 1.02 * bound
    assert slowest(cost, balance(cost, start, ranks, local_search=False), ranks) > 1.02 * bound
