"""Maximum-weight bipartite matching of batches to nodes. Unmatched batches take the slots that are left."""

from typing import NamedTuple

import numpy as np

from plait.core.shapes import Ints

_ANYWHERE = -1


class Edges(NamedTuple):
    batch: Ints
    node: Ints
    weight: Ints


def match_exactly(edges: Edges, slots: Ints) -> Ints:
    """Each batch's node. `slots` counts each node's ranks, which are as many in all as the batches."""
    from scipy.sparse import csr_matrix
    from scipy.sparse.csgraph import min_weight_full_bipartite_matching

    everyone, first_slot = np.arange(slots.sum()), np.cumsum(slots) - slots
    edge, slot = np.nonzero(np.arange(slots.max()) < slots[edges.node, None])
    # Each batch also has a column of its own, meaning "anywhere", so that a full matching exists.
    row = np.concatenate((edges.batch[edge], everyone))
    column = np.concatenate((first_slot[edges.node[edge]] + slot, len(everyone) + everyone))
    lost = edges.weight.max() + 1 - np.concatenate((edges.weight[edge], np.zeros_like(everyone)))
    _, chosen = min_weight_full_bipartite_matching(csr_matrix((lost, (row, column))))
    node_of_column = np.concatenate((_node_of_slot(slots), np.full_like(everyone, _ANYWHERE)))
    return _place_the_rest(node_of_column[chosen], slots)


def match_greedily(edges: Edges, slots: Ints) -> Ints:
    """Takes the heaviest edge first, which gets at least half of the optimum, and usually nearly all."""
    order, host, free = np.argsort(-edges.weight, kind="stable"), [_ANYWHERE] * slots.sum(), slots.tolist()
    for batch, node in zip(edges.batch[order].tolist(), edges.node[order].tolist(), strict=True):
        if host[batch] == _ANYWHERE and free[node]:
            host[batch] = node
            free[node] -= 1
    return _place_the_rest(np.array(host, dtype=np.int64), slots)


def _place_the_rest(host: Ints, slots: Ints) -> Ints:
    unmatched = host == _ANYWHERE
    host[unmatched] = _node_of_slot(slots - np.bincount(host[~unmatched], minlength=len(slots)))
    return host


def _node_of_slot(slots: Ints) -> Ints:
    return np.repeat(np.arange(len(slots)), slots)
