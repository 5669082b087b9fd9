"""Uses each communicator once, so that NCCL takes its memory now and not in the middle of a run.

A first use holds the host until the peers come. So all ranks go through the groups, and then the pairs, in
one order, and finish each before the next: the first that is unfinished always has all its ranks.
"""

import os
from collections.abc import Iterable

import torch
import torch.distributed as dist

from plait.core.arithmetic import ceil_div
from plait.devices import describe
from plait.distributed.collectives import all_gather, start_reduce_scatter, start_send_recv, wait_for

_NCCL_DEFAULTS = {
    # Kernels of different communicators then start in the host's order, which is what the verifier checks.
    "NCCL_LAUNCH_ORDER_IMPLICIT": "1",
    # A send or receive that is posted early spins on an SM for each channel, until its peer comes.
    "NCCL_MAX_P2P_NCHANNELS": "4",
}
# In elements. NCCL chooses an algorithm by size, and connects each when it is first chosen.
_SIZES = {"cpu": [1], "cuda": [1, 2**18, 2**26]}


def set_nccl_defaults() -> None:
    """Sets NCCL's environment variables, unless the user has. NCCL reads each when it first needs it."""
    for name, value in _NCCL_DEFAULTS.items():
        os.environ.setdefault(name, value)


def warm_group(group: dist.ProcessGroup, device: torch.device) -> None:
    if group.size() == 1:
        return
    for elements in _SIZES[describe(device).kind]:
        rows = torch.zeros(group.size(), ceil_div(elements, group.size()), device=device)
        dist.all_reduce(rows, group=group)
        wait_for(start_reduce_scatter(rows, group))
        wait_for(all_gather(rows, group))
    describe(device).synchronize()


def warm_pairs(peers: Iterable[int], group: dist.ProcessGroup, device: torch.device) -> None:
    """An unbatched send has a communicator for its pair of ranks, which connects each direction alone."""
    number = torch.zeros(1, device=device)
    for peer in sorted(peers):
        for move in (dist.send, dist.recv) if group.rank() < peer else (dist.recv, dist.send):
            move(number, peer, group)
        describe(device).synchronize()


def warm_exchanges(reach: int, group: dist.ProcessGroup, device: torch.device) -> None:
    """Warms up batched sends and receives with the ranks that are at most `reach` from this one."""
    rank = group.rank()
    peers = [peer for peer in range(group.size()) if 0 < abs(peer - rank) <= reach]
    sent, received = ({peer: torch.zeros(1, device=device) for peer in peers} for _ in range(2))
    wait_for(start_send_recv(sent, received, group))
    describe(device).synchronize()
