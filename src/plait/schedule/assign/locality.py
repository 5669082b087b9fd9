"""Swaps items of equal length so that they are encoded where their output is needed.

Such items cost the same, so a balancer places them arbitrarily. Left so, an image's tiles would be sent
further than they need to, and every rank that holds one tile would decode the whole image.
"""

import numpy as np
from numpy.typing import NDArray

from plait.core.shapes import Ints


def localize(rank_of: Ints, lengths: Ints, destination: Ints, volume: Ints, node_of: Ints) -> Ints:
    """New ranks that keep every rank's count of each length.

    As many items as possible go to their destination, then to its node; the rest fill the remaining
    places in runs of consecutive ids. Node ids must be below the number of ranks.
    """
    ranks = len(node_of)
    result = np.empty_like(rank_of)
    # A place is room for one item of one length on one rank. Its code sorts by length, then rank.
    places = np.sort(lengths * ranks + rank_of)
    wanted = lengths * ranks + destination
    items = wanted.argsort(kind="stable")
    served, used = _match(wanted[items], places)
    result[items[served]] = places[used] % ranks
    items, places = np.sort(items[~served]), places[~used]

    # A node's spare places go first to the ranks that would otherwise fetch most from other nodes.
    wanted = lengths[items] * ranks + node_of[destination[items]]
    offered = places - places % ranks + node_of[places % ranks]
    by_need = np.lexsort((-_still_to_fetch(destination[items], volume[items]), wanted))
    by_node = offered.argsort(kind="stable")
    items, wanted, places = items[by_need], wanted[by_need], places[by_node]
    served, used = _match(wanted, offered[by_node])
    near = items[served]
    result[near[np.lexsort((near, wanted[served]))]] = places[used] % ranks

    far = items[~served]
    result[far[np.lexsort((far, lengths[far]))]] = np.sort(places[~used]) % ranks
    return result


def _match(wanted: Ints, offered: Ints) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Pair equal codes of two sorted arrays, earliest first. Returns which of each found a partner."""
    partner = offered.searchsorted(wanted) + np.arange(len(wanted)) - wanted.searchsorted(wanted)
    served = np.append(offered, -1)[np.minimum(partner, len(offered))] == wanted
    used = np.zeros(len(offered), dtype=np.bool_)
    used[partner[served]] = True
    return served, used


def _still_to_fetch(destination: Ints, volume: Ints) -> Ints:
    """For each item, its volume plus that of the later items with the same destination."""
    order = destination.argsort(kind="stable")
    grouped, through = destination[order], np.cumsum(volume[order])
    remaining = np.empty_like(volume)
    remaining[order] = through[grouped.searchsorted(grouped, side="right") - 1] - through + volume[order]
    return remaining
