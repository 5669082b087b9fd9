"""Re-dealing items of equal length."""

from collections import Counter

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from plait.schedule.assign.locality import localize

examples = settings(max_examples=200, derandomize=True, deadline=None, database=None)


def ints(values):
    return np.array(values, dtype=np.int64)


def tally(lengths, places):
    return Counter(zip(lengths.tolist(), places.tolist(), strict=True))


@st.composite
def routes(draw):
    ranks, count = draw(st.integers(1, 6)), draw(st.integers(0, 24))

    def column(most, size=count):
        return ints(draw(st.lists(st.integers(0, most), min_size=size, max_size=size)))

    return column(ranks - 1), column(3), column(ranks - 1), column(9), column(min(2, ranks - 1), ranks)


@examples
@given(routes())
def test_every_rank_keeps_its_count_of_each_length(route):
    rank_of, lengths, *_ = route
    assert tally(lengths, localize(*route)) == tally(lengths, rank_of)


@examples
@given(routes())
def test_as_many_items_as_there_is_room_for_reach_their_rank_and_their_node(route):
    rank_of, lengths, destination, _, node_of = route
    dealt = localize(*route)
    for place in np.arange(len(node_of)), node_of:
        room = tally(lengths, place[rank_of]) & tally(lengths, place[destination])
        assert np.count_nonzero(place[dealt] == place[destination]) == room.total()


def test_tiles_that_must_travel_stay_in_runs():
    scattered, tiles = np.arange(12) % 3, np.full(12, 1024)
    dealt = localize(scattered, tiles, np.full(12, 1), tiles // 4, node_of=ints([0, 1, 2]))
    assert dealt.tolist() == [1] * 4 + [0] * 4 + [2] * 4


def test_a_nodes_spare_room_goes_to_the_rank_that_would_fetch_most():
    rank_of, destination, ones = ints([2, 2, 3, 3, 3, 3]), ints([0, 0, 1, 1, 1, 1]), ints([1] * 6)
    dealt = localize(rank_of, ones, destination, ones, node_of=ints([0, 0, 0, 1]))
    assert np.bincount(destination[dealt == 3]).tolist() == [2, 2]
