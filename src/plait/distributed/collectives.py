"""Asynchronous collectives, most in place on a buffer with one row per rank. Each returns its waits."""

from collections.abc import Callable, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from plait.devices import describe

Calls = Sequence[Callable[[], object]]
Pending = list[Callable[[], object]]

# Renamed in torch 2.13.
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


def waiting(*works: dist.Work | None) -> Pending:
    return [work.wait for work in works if work is not None]


def wait_for(pending: Calls) -> None:
    for wait in pending:
        wait()


def reduce_scatter(rows: Tensor, group: dist.ProcessGroup) -> Pending:
    """Leaves the sum over ranks of row r on rank r. The other rows are then undefined."""
    if describe(rows.device).is_gpu:
        return start_reduce_scatter(rows, group)
    # On a CPU a transfer needs the very core that it would overlap with, so it is left until the wait.
    # That keeps one order on all ranks, since they also wait in one order.
    return [lambda: wait_for(start_reduce_scatter(rows, group))]


def start_reduce_scatter(rows: Tensor, group: dist.ProcessGroup) -> Pending:
    """Like `reduce_scatter`, but starts at once on a CPU too."""
    if group.size() == 1:
        return []
    rank = group.rank()
    if describe(rows.device).is_gpu:
        return waiting(_reduce_scatter(rows[rank].view(-1), rows.view(-1), group=group, async_op=True))
    # gloo's own reduce-scatter is an all-reduce of a copy, which moves twice the bytes.
    others = [int(peer != rank) for peer in range(group.size())]
    for_peers = torch.cat([rows[:rank], rows[rank + 1 :]])
    from_peers = torch.empty_like(for_peers)
    work = dist.all_to_all_single(from_peers, for_peers, others, others, group=group, async_op=True)

    def add_up() -> None:
        for row in from_peers:
            rows[rank].add_(row)

    return [*waiting(work), add_up]


def all_gather(rows: Tensor, group: dist.ProcessGroup) -> Pending:
    """Gives every rank row r of rank r."""
    if group.size() == 1:
        return []
    if describe(rows.device).is_gpu:
        return waiting(_all_gather(rows.view(-1), rows[group.rank()].view(-1), group=group, async_op=True))
    # gloo's all-gather goes through a temporary; its broadcast works in place.
    return waiting(
        *(dist.broadcast(row, group=group, group_src=at, async_op=True) for at, row in enumerate(rows))
    )


def start_send_recv(
    sent: Mapping[int, Tensor], received: Mapping[int, Tensor], group: dist.ProcessGroup
) -> Pending:
    """Starts batched sends and receives, keyed by peer. Only the peers take part, so this must not be the
    group's first use.

    A true all-to-all would connect every pair of ranks, and make each wait for the slowest.
    """
    operations = [
        dist.P2POp(operation, rows, group=group, group_peer=peer)
        for operation, side in ((dist.irecv, received), (dist.isend, sent))
        for peer, rows in side.items()
    ]
    return waiting(*dist.batch_isend_irecv(operations)) if operations else []
