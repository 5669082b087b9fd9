"""A node for each batch, so that the wishes that are met weigh the most. The others take the seats left."""

from typing import NamedTuple

import numpy as np

from plait.core.shapes import Ints

_ANYWHERE = -1


class Wishes(NamedTuple):
    batch: Ints
    node: Ints
    weight: Ints


def match_exactly(wishes: Wishes, seats: Ints) -> Ints:
    """`seats` counts each node's. There are as many in all as batches."""
    from scipy.sparse import csr_matrix
    from scipy.sparse.csgraph import min_weight_full_bipartite_matching

    everyone, first_seat = np.arange(seats.sum()), np.cumsum(seats) - seats
    wish, seat = np.nonzero(np.arange(seats.max()) < seats[wishes.node, None])
    # Each batch also has a column of its own, meaning "anywhere", so that a full matching exists.
    row = np.concatenate((wishes.batch[wish], everyone))
    column = np.concatenate((first_seat[wishes.node[wish]] + seat, len(everyone) + everyone))
    lost = wishes.weight.max() + 1 - np.concatenate((wishes.weight[wish], np.zeros_like(everyone)))
    _, chosen = min_weight_full_bipartite_matching(csr_matrix((lost, (row, column))))
    node_of_column = np.concatenate((_node_of_seat(seats), np.full_like(everyone, _ANYWHERE)))
    return _seat_the_rest(node_of_column[chosen], seats)


def match_greedily(wishes: Wishes, seats: Ints) -> Ints:
    """The weightiest wish first, which meets at least half of the most weight, and usually nearly all."""
    order, host, free = np.argsort(-wishes.weight, kind="stable"), [_ANYWHERE] * seats.sum(), seats.tolist()
    for batch, node in zip(wishes.batch[order].tolist(), wishes.node[order].tolist(), strict=True):
        if host[batch] == _ANYWHERE and free[node]:
            host[batch] = node
            free[node] -= 1
    return _seat_the_rest(np.array(host, dtype=np.int64), seats)


def _seat_the_rest(host: Ints, seats: Ints) -> Ints:
    unseated = host == _ANYWHERE
    host[unseated] = _node_of_seat(seats - np.bincount(host[~unseated], minlength=len(seats)))
    return host


def _node_of_seat(seats: Ints) -> Ints:
    return np.repeat(np.arange(len(seats)), seats)
