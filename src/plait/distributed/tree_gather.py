"""An all-gather of bytes of any lengths: gathered up a binomial tree, and then broadcast.

gloo's all-gather goes round a ring, which takes a hop for every rank, and needs equal sizes.
"""

import io
import pickle
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor


def all_gather_bytes(own: bytes, group: dist.ProcessGroup) -> bytes:
    """Concatenates all ranks' bytes in rank order."""
    rank, reach, held = group.rank(), 1, torch.from_numpy(np.frombuffer(own, np.uint8).copy())
    while reach < group.size() and not rank & reach:
        if rank + reach < group.size():
            held = torch.cat([held, _receive(rank + reach, group)])
        reach *= 2
    size = torch.tensor(len(held))
    if rank:
        for message in filter(Tensor.numel, (size, held)):
            group.send([message], rank - reach, 0).wait()
    dist.broadcast(size, group=group, group_src=0)
    joined = held.new_empty(int(size)) if rank else held
    if len(joined):
        dist.broadcast(joined, group=group, group_src=0)
    return joined.numpy().tobytes()


def gather_nonempty(value: object, group: dist.ProcessGroup) -> list[Any]:
    """All-gathers the ranks' values, leaving out those that are empty."""
    joined = all_gather_bytes(pickle.dumps(value) if value else b"", group)
    stream, values = io.BytesIO(joined), []
    while stream.tell() < len(joined):
        values.append(pickle.load(stream))
    return values


def _receive(peer: int, group: dist.ProcessGroup) -> Tensor:
    size = torch.tensor(0)
    group.recv([size], peer, 0).wait()
    data = torch.empty(int(size), dtype=torch.uint8)
    if len(data):
        group.recv([data], peer, 0).wait()
    return data
