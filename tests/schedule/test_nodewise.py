"""Node-wise assignment, held against trying every permutation."""

import subprocess
import sys
from itertools import permutations

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from plait.schedule.assign import nodewise
from plait.schedule.assign.nodewise import off_node_volume, permute_batches, place_near

examples = settings(max_examples=120, derandomize=True, deadline=None, database=None)


def ints(values):
    return np.array(values, dtype=np.int64)


@st.composite
def routes(draw, most_ranks=5, most_items=14, most_nodes=3):
    """The arguments of `place_near`, on nodes of unequal size whose ranks are not contiguous."""
    ranks, count = draw(st.integers(1, most_ranks)), draw(st.integers(0, most_items))

    def column(most, size=count):
        return ints(draw(st.lists(st.integers(0, most), min_size=size, max_size=size)))

    node_of = np.unique(column(most_nodes - 1, ranks), return_inverse=True)[1]
    return column(ranks - 1), column(5), column(ranks - 1), column(20), node_of


def every_permutation(rank_of, ranks):
    return [ints(order)[rank_of] for order in permutations(range(ranks))]


def peak(rank_of, destination, volume, node_of):
    return off_node_volume(rank_of, destination, volume, node_of).max()


def batches(rank_of, lengths, ranks):
    return sorted(sorted(lengths[rank_of == rank].tolist()) for rank in range(ranks))


def test_off_node_volume_counts_what_each_rank_receives_from_other_nodes():
    fetched = off_node_volume(ints([0, 1, 2, 2]), ints([2, 0, 0, 2]), ints([1, 2, 4, 8]), ints([0, 0, 1]))
    assert fetched.tolist() == [4, 0, 1]


@examples
@given(routes())
def test_small_cases_reach_the_least_peak_and_then_keep_the_most_rows_in_place(route):
    rank_of, lengths, destination, volume, node_of = route
    others = every_permutation(rank_of, len(node_of))
    least = min(peak(other, destination, volume, node_of) for other in others)
    found = permute_batches(rank_of, destination, volume, node_of)[rank_of]
    assert peak(found, destination, volume, node_of) == least
    same_nodes = [other for other in others if np.array_equal(node_of[other], node_of[found])]
    assert volume[found == destination].sum() == max(
        volume[other == destination].sum() for other in same_nodes
    )
    near = place_near(rank_of, lengths, destination, volume, node_of)
    assert peak(near, destination, volume, node_of) <= least


@examples
@given(routes())
def test_the_linear_assignment_has_the_least_total(route):
    rank_of, _, destination, volume, node_of = route
    assume(volume.any())
    host = nodewise._assign_linearly(nodewise._Traffic(rank_of, destination, volume, node_of))

    def total(host):
        return volume[ints(host)[rank_of] != node_of[destination]].sum()

    assert sorted(host) == sorted(node_of)
    assert total(host) == min(map(total, permutations(node_of)))


def test_the_greedy_matching_of_large_clusters_keeps_nearly_as_many_rows(monkeypatch):
    random = np.random.default_rng(0)
    rank_of, destination = random.integers(500, size=(2, 3000))
    volume, node_of = random.integers(1, 999, size=3000), np.arange(500) // 8

    def kept():
        host = nodewise._assign_linearly(nodewise._Traffic(rank_of, destination, volume, node_of))
        assert sorted(host) == sorted(node_of)
        return volume[host[rank_of] == node_of[destination]].sum()

    most = kept()
    monkeypatch.setattr(nodewise, "EXACT_RANKS", 0)
    assert 0.95 * most < kept() < most


@examples
@given(routes(most_ranks=24, most_items=80, most_nodes=7))
def test_batches_keep_their_lengths_and_the_peak_never_rises(route):
    rank_of, lengths, destination, volume, node_of = route
    ranks, before = len(node_of), peak(rank_of, destination, volume, node_of)
    near = place_near(rank_of, lengths, destination, volume, 100 - 7 * node_of)
    assert batches(near, lengths, ranks) == batches(rank_of, lengths, ranks)
    assert peak(near, destination, volume, node_of) <= before
    order = permute_batches(rank_of, destination, volume, node_of)
    assert sorted(order) == list(range(ranks))
    assert peak(order[rank_of], destination, volume, node_of) <= before


def test_swaps_lower_the_peak_that_the_linear_assignment_leaves(monkeypatch):
    random = np.random.default_rng(0)
    cases = [(*random.integers(64, size=(2, 400)), random.integers(1, 99, size=400)) for _ in range(5)]
    node_of = np.arange(64) // 8

    def peaks():
        return [peak(permute_batches(*case, node_of)[case[0]], *case[1:], node_of) for case in cases]

    swapped = peaks()
    monkeypatch.setattr(nodewise, "SWAPS", 0)
    assert all(np.less(swapped, peaks()))


@pytest.mark.parametrize("ranks", [8, 256])
def test_shuffled_batches_and_scattered_tiles_all_find_their_way_home(ranks):
    random = np.random.default_rng(0)
    pictures, tiles = np.repeat(np.arange(ranks), 2), np.repeat(np.arange(ranks), 6)
    destination = np.concatenate((pictures, tiles))
    lengths = np.concatenate((2000 + np.arange(len(pictures)), np.full_like(tiles, 1024)))
    rank_of = np.concatenate((random.permutation(ranks)[pictures], random.permutation(tiles)))
    near = place_near(rank_of, lengths, destination, lengths // 4, np.arange(ranks) // 8)
    assert np.array_equal(near, destination)


def test_importing_does_not_load_scipy():
    program = "import sys, plait.schedule.assign.nodewise; print('scipy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "False"
