"""Node-wise assignment (OrchMLLM): hand balanced batches to the ranks nearest their outputs' consumers.

A batch is what one rank holds after balancing, and is named by that rank. Permuting batches keeps the
balance, and can keep traffic off the slow links between nodes. scipy is imported where it is used, because
loading it takes longer than planning a step.
"""

from functools import cache
from itertools import combinations
from math import comb

import numpy as np

from plait.core.shapes import Ints
from plait.schedule.assign.locality import localize
from plait.schedule.assign.matching import Edges, match_exactly, match_greedily

# Up to this many partitions of the batches among the nodes, all are tried.
EXACT_PARTITIONS = 5040
# The linear assignment considers, for each batch, the nodes that it sends most to.
NODES_PER_BATCH = 4
# Its time grows with the square of the ranks, so beyond this many it is greedy.
EXACT_RANKS = 1024
SWAPS = 128


def place_near(rank_of: Ints, lengths: Ints, destination: Ints, volume: Ints, node_of: Ints) -> Ints:
    """Ranks with the loads of `rank_of`, in some order, and no larger a peak of off-node volume.

    Item i sends `volume[i]` tokens to rank `destination[i]`; rank r is on node `node_of[r]`. Items of equal
    length must cost the same.
    """
    ranks = len(node_of)
    if ranks == 1 or not len(rank_of):
        return rank_of
    node_of = np.unique(node_of, return_inverse=True)[1]

    def distance(placement: Ints) -> tuple[int, int, int]:
        fetched = off_node_volume(placement, destination, volume, node_of)
        return int(fetched.max()), int(fetched.sum()), int(volume[placement != destination].sum())

    def permuted(placement: Ints) -> Ints:
        return permute_batches(placement, destination, volume, node_of)[placement]

    # A length that most ranks hold can be swapped to anywhere, so it has no say in where batches go.
    kinds, counts = np.unique(lengths, return_counts=True)
    kind = kinds.searchsorted(lengths)  # Quicker than `return_inverse`, which sorts indices.
    scarce = counts[kind] <= ranks
    near = permute_batches(rank_of[scarce], destination[scarce], volume[scarce], node_of)[rank_of]
    near = permuted(localize(near, kind, destination, volume, node_of))
    # `localize` is greedy, and can lose to permuting alone.
    if _few_partitions(node_of) or distance(near) > distance(rank_of):
        return min(near, permuted(rank_of), rank_of, key=distance)
    return near


def off_node_volume(rank_of: Ints, destination: Ints, volume: Ints, node_of: Ints) -> Ints:
    """The tokens that each rank receives from other nodes."""
    fetched = np.zeros(len(node_of), dtype=np.int64)
    np.add.at(fetched, destination, volume * (node_of[rank_of] != node_of[destination]))
    return fetched


def permute_batches(rank_of: Ints, destination: Ints, volume: Ints, node_of: Ints) -> Ints:
    """Each batch's new rank. Nodes must be numbered from 0 without gaps."""
    if not volume.any():
        return np.arange(len(node_of))
    traffic = _Traffic(rank_of, destination, volume, node_of)
    if not node_of.any():
        host = node_of
    elif _few_partitions(node_of):
        host = _try_every_partition(traffic)
    else:
        assigned = _swap_down(traffic, _assign_linearly(traffic))
        host = min(node_of, assigned, key=traffic.peak_and_total)
        if host is node_of:
            host = _swap_down(traffic, node_of)
    return _place_within_nodes(traffic, host)


class _Traffic:
    """The sparse matrix of tokens that each rank needs from each batch. A `host` gives each batch's node."""

    def __init__(self, rank_of: Ints, destination: Ints, volume: Ints, node_of: Ints) -> None:
        self.node_of = node_of
        self.ranks = len(node_of)
        self._codes, self.tokens = _sum_by(destination * self.ranks + rank_of, volume)
        self.destination, self.batch = np.divmod(self._codes, self.ranks)

    def between(self, destination: Ints, batch: Ints) -> Ints:
        codes = destination * self.ranks + batch
        found = np.minimum(self._codes.searchsorted(codes), len(self._codes) - 1)
        return np.where(self._codes[found] == codes, self.tokens[found], 0)

    def sources(self, destination: int) -> Ints:
        return self.batch[slice(*self.destination.searchsorted([destination, destination + 1]))]

    def fetched(self, host: Ints) -> Ints:
        fetched = np.zeros(self.ranks, dtype=np.int64)
        np.add.at(
            fetched, self.destination, self.tokens * (host[self.batch] != self.node_of[self.destination])
        )
        return fetched

    def peak_and_total(self, host: Ints) -> tuple[int, int]:
        fetched = self.fetched(host)
        return int(fetched.max()), int(fetched.sum())


def _sum_by(codes: Ints, values: Ints) -> tuple[Ints, Ints]:
    order = codes.argsort(kind="stable")
    codes = codes[order]
    first = np.flatnonzero(np.concatenate(([True], codes[1:] != codes[:-1])))
    return codes[first], np.add.reduceat(values[order], first)


def _members(node_of: Ints) -> Ints:
    """A row of ranks for each node. Small nodes repeat their last rank."""
    sizes = np.bincount(node_of)[:, None]
    first = np.cumsum(sizes)[:, None] - sizes
    return node_of.argsort(kind="stable")[first + np.minimum(np.arange(sizes.max()), sizes - 1)]


def _few_partitions(node_of: Ints) -> bool:
    partitions, batches = 1, 0
    for size in np.bincount(node_of).tolist():
        batches += size
        partitions *= comb(batches, size)
        if partitions > EXACT_PARTITIONS:
            return False
    return True


@cache
def _partitions(sizes: tuple[int, ...]) -> Ints:
    """Every host array that gives node n `sizes[n]` batches."""
    hosts = [[0] * sum(sizes)]
    for node, size in enumerate(sizes[1:], start=1):
        hosts = [
            [node if batch in chosen else held for batch, held in enumerate(host)]
            for host in hosts
            for chosen in combinations([batch for batch, held in enumerate(host) if held == 0], size)
        ]
    return np.array(hosts, dtype=np.int64)


def _try_every_partition(traffic: _Traffic) -> Ints:
    node_of, everyone = traffic.node_of, np.arange(traffic.ranks)
    hosts = np.vstack((node_of, _partitions(tuple(np.bincount(node_of).tolist()))))
    tokens = traffic.between(everyone[:, None], everyone)
    fetched = np.hstack([(hosts != node) @ tokens[node_of == node].T for node in range(node_of.max() + 1)])
    return hosts[np.lexsort((fetched.sum(axis=1), fetched.max(axis=1)))[0]]


def _assign_linearly(traffic: _Traffic) -> Ints:
    """The hosts that keep the most tokens on their node, in total."""
    ranks, node_of = traffic.ranks, traffic.node_of
    codes, kept = _sum_by(traffic.batch * ranks + node_of[traffic.destination], traffic.tokens)
    batch, node = np.divmod(codes, ranks)
    leading = np.lexsort((-kept, batch))[np.arange(len(batch)) - batch.searchsorted(batch) < NODES_PER_BATCH]
    match = match_exactly if ranks <= EXACT_RANKS else match_greedily
    return match(Edges(batch[leading], node[leading], kept[leading]), np.bincount(node_of))


def _swap_down(traffic: _Traffic, host: Ints) -> Ints:
    """Swap batches between nodes while that relieves the rank that fetches most."""
    host, fetched, members = host.copy(), traffic.fetched(host), _members(traffic.node_of)
    for _ in range(SWAPS):
        worst = int(fetched.argmax())
        node, sources = traffic.node_of[worst], traffic.sources(worst)
        incoming, outgoing = sources[host[sources] != node], np.flatnonzero(host == node)
        if not len(incoming):
            break
        # Axes: the batch that comes to this node, the batch that leaves it, a rank of either node.
        comes, leaves = incoming[:, None, None], outgoing[None, :, None]
        here, there = members[node], members[host[incoming]][:, None, :]
        after_here = fetched[here] - traffic.between(here, comes) + traffic.between(here, leaves)
        after_there = fetched[there] + traffic.between(there, comes) - traffic.between(there, leaves)
        peaks = np.maximum(after_here, after_there).max(axis=2)
        come, leave = np.unravel_index(peaks.argmin(), peaks.shape)
        if peaks[come, leave] >= fetched[worst]:
            break
        fetched[here], fetched[there[come, 0]] = after_here[come, leave], after_there[come, leave]
        host[outgoing[leave]], host[incoming[come]] = host[incoming[come]], node
    return host


def _place_within_nodes(traffic: _Traffic, host: Ints) -> Ints:
    """Give each node's batches to its ranks so that the most tokens stay on their rank."""
    from scipy.optimize import linear_sum_assignment

    batches, members = _members(host), _members(traffic.node_of)
    staying = traffic.between(members[:, None, :], batches[:, :, None])
    rank_of_batch = np.empty_like(host)
    for node, size in enumerate(np.bincount(host).tolist()):
        _, slot = linear_sum_assignment(staying[node, :size, :size], maximize=True)
        rank_of_batch[batches[node, :size]] = members[node, slot]
    return rank_of_batch
