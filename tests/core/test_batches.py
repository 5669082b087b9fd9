import random
from itertools import accumulate, pairwise

import numpy as np
import pytest

from plait.core.sampler.batches import Batches
from plait.core.sampler.mix import Mix
from plait.core.sampler.row_order import WINDOW, Blocks


def epoch(batches, number):
    first = number * batches.steps_per_epoch
    return [
        index for step in range(first, first + batches.steps_per_epoch) for index in batches.indices(step)
    ]


def test_without_shuffling_rows_come_in_file_order_and_the_last_batch_is_short():
    batches = Batches(rows=5, size=2, seed=0, shuffle=False)
    assert [batches.indices(step) for step in range(4)] == [[0, 1], [2, 3], [4], [0, 1]]


@pytest.mark.parametrize(("rows", "size", "steps"), [(1, 4, 1), (8, 4, 2), (9, 4, 3)])
def test_every_epoch_holds_every_row_once(rows, size, steps):
    batches = Batches(rows, size, seed=-3, shuffle=True)
    assert batches.steps_per_epoch == steps
    assert sorted(epoch(batches, 0)) == sorted(epoch(batches, 5)) == list(range(rows))


def test_every_seed_and_epoch_has_an_order_of_its_own():
    orders = {tuple(epoch(Batches(50, 8, seed, True), number)) for seed in range(3) for number in range(3)}
    assert len(orders) == 9


def test_a_batch_does_not_depend_on_earlier_calls():
    forwards = [Batches(10, 4, 1, True).indices(step) for step in range(12)]
    backwards = [Batches(10, 4, 1, True).indices(step) for step in reversed(range(12))]
    assert forwards == backwards[::-1]


def mixed(sizes, weights, size=7, shuffle=True, blocks=()):
    sources = [range(start, stop) for start, stop in pairwise([0, *accumulate(sizes)])]
    return Batches(sum(sizes), size, 5, shuffle, Mix.of(sources, weights), blocks), sources


def test_a_single_source_is_shuffled_as_numpy_permutes_it():
    assert (
        epoch(Batches(50, 8, 3, True), 2)
        == np.random.RandomState(np.random.PCG64([3, 2])).permutation(50).tolist()
    )


@pytest.mark.parametrize("seed", range(20))
def test_sources_keep_their_shares_and_repeat_only_when_they_are_used_up(seed):
    rng = random.Random(seed)
    sizes = [rng.randint(1, 40) for _ in range(rng.randint(2, 6))]
    weights = [rng.choice([0.1, 0.3, 1, 2, 7.5]) for _ in sizes]
    batches, sources = mixed(sizes, weights, rng.randint(1, 20), shuffle=seed % 4 > 0)
    drawn = []
    for step in range(3 * batches.steps_per_epoch):
        drawn += batches.indices(step)
        for rows, weight in zip(sources, weights, strict=True):
            assert abs(sum(row in rows for row in drawn) - len(drawn) * weight / sum(weights)) <= 1.5
    assert len(drawn) == 3 * sum(sizes)
    for rows in sources:
        own = [row for row in drawn if row in rows]
        for lap in (own[start : start + len(rows)] for start in range(0, len(own), len(rows))):
            assert len(set(lap)) == len(lap)
            assert batches.shuffle or lap == list(rows[: len(lap)])


def test_a_mixed_batch_far_into_a_run_needs_no_earlier_one():
    batches, sources = mixed([30, 50], [3, 1], size=8)
    steps = [10**15, 3, 10**15 + 1]
    assert [batches.indices(step) for step in steps] == [
        mixed([30, 50], [3, 1], 8)[0].indices(step) for step in steps
    ]
    assert sum(row in sources[0] for row in batches.indices(10**15)) == 6


def test_sources_do_not_take_turns_in_step_with_the_ranks():
    batches, sources = mixed([64, 64], [1, 1], size=64)
    assert 8 < sum(row in sources[0] for row in batches.indices(0)[::2]) < 24


def test_sources_without_weights_count_by_their_size():
    batches, _ = mixed([5, 30, 12], [None] * 3)
    assert sorted(epoch(batches, 3)) == list(range(47))
    assert mixed([40, 40], [3, None])[0].mix.counts(80) == [60, 20]


def test_typical_rows_follow_the_weights_and_reach_each_sources_ends():
    batches, sources = mixed([10, 990], [3, 1])
    rows = batches.typical(100)
    assert [sum(row in each for row in rows) for each in sources] == [75, 25]
    assert [sum(row in each for row in rows[:8]) for each in sources] == [6, 2]
    assert {0, 9, 10, 999} <= set(rows)


def test_rows_in_blocks_are_shuffled_a_window_at_a_time():
    blocks = [range(start, start + 5) for start in range(3, 203, 5)]
    batches, sources = mixed([3, 200], [None, None], blocks=[Blocks(), Blocks(blocks)])
    first, second = (
        [(row - 3) // 5 for row in epoch(batches, number) if row in sources[1]] for number in (0, 1)
    )
    assert sorted(epoch(batches, 1)) == list(range(203))
    windows = [set(first[start : start + 5 * WINDOW]) for start in range(0, 200, 5 * WINDOW)]
    assert {len(window) for window in windows} == {WINDOW}
    assert len(set(first[:5])) > 1
    assert windows[0] != set(second[: 5 * WINDOW])
    assert len({(row - 3) // 5 for row in batches.typical(100) if row in sources[1]}) == WINDOW


def test_streamed_blocks_are_each_read_forwards_from_a_new_row_every_epoch():
    runs = [range(start, start + 50) for start in range(0, 1000, 50)]
    batches = Batches(1000, 7, 0, True, blocks=[Blocks(runs, streamed=True)])
    firsts = []
    for rows in (epoch(batches, number) for number in (0, 1)):
        assert len({row // 50 for row in rows[:100]}) == WINDOW
        for run in runs:
            own = [row for row in rows if row in run]
            assert own == [*range(own[0], run.stop), *range(run.start, own[0])]
        firsts.append(next(row for row in rows if row in runs[0]))
    assert firsts[0] != firsts[1]


def test_a_batch_of_ten_billion_rows_in_shards_needs_only_its_window():
    runs = [range(start, start + 10**5) for start in range(0, 10**10, 10**5)]
    rows = Batches(10**10, 64, 0, True, blocks=[Blocks(runs)]).indices(10**8)
    assert (len(set(rows)), len({row // 10**5 for row in rows})) == (64, WINDOW)
