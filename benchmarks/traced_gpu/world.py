"""One rank of a node, whose peers are not there. Its collectives only take time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor

from benchmarks.traced_gpu import h100
from benchmarks.traced_gpu.mode import META
from plait.devices import describe
from plait.distributed import hardware
from plait.distributed.watchdog import Watchdog
from plait.distributed.world import World

T = TypeVar("T")
_BACKEND = "traced"


class _Transfer(dist.Work):
    def __init__(self, name: str, moved: int, hops: int) -> None:
        super().__init__()
        self.name, self.streams = name, describe(META).streams
        self.end = self.streams.ledger.post(name, moved, hops, self.streams.current_stream().now)

    def wait(self, timeout: object = None) -> bool:
        """As with NCCL, the stream waits and the host does not."""
        self.streams.current_stream().wait_until(self.end, self.name)
        return True


class _Group(dist.ProcessGroup):
    """Collectives go round a ring."""

    @property
    def group_name(self) -> str:
        return dist.distributed_c10d._world.pg_names[self]

    def getBackendName(self) -> str:
        return _BACKEND

    def _get_backend(self, device: object) -> object:
        """`batch_isend_irecv` then posts its sends and receives one by one."""
        return SimpleNamespace(supports_coalescing=False)

    def allreduce(self, tensors: Sequence[Tensor], options: object = None) -> dist.Work:
        return self._ring("all_reduce", tensors[0], rounds=2)

    def all_gather_single(self, output: Tensor, own: Tensor, options: object = None) -> dist.Work:
        return self._ring("all_gather", output)

    def reduce_scatter_single(self, own: Tensor, whole: Tensor, options: object = None) -> dist.Work:
        return self._ring("reduce_scatter", whole)

    def send(self, tensors: Sequence[Tensor], *_: object) -> dist.Work:
        return _Transfer("send", tensors[0].nbytes, 1)

    def recv(self, tensors: Sequence[Tensor], *_: object) -> dist.Work:
        return _Transfer("recv", tensors[0].nbytes, 1)

    # Their names in torch 2.11.
    _allgather_base, _reduce_scatter_base = all_gather_single, reduce_scatter_single

    def _ring(self, name: str, whole: Tensor, rounds: int = 1) -> dist.Work:
        hops = rounds * (self.size() - 1)
        return _Transfer(name, whole.nbytes * hops // self.size(), hops)


class LoneWorld(World):
    """On the host, the others agree with it and have no news."""

    def gather(self, value: T) -> list[T]:
        return [value] * self.size

    def join(self, own: bytes) -> bytes:
        return own

    def gather_nonempty(self, value: T) -> list[T]:
        return [value] if value else []

    def from_rank0(self, call: Callable[[], T]) -> T:
        return call()


@contextmanager
def lone_rank(rank: int, ranks: int) -> Iterator[World]:
    def make_group(store: Any, rank: int, size: int, timeout: object) -> dist.ProcessGroup:
        return _Group(rank, size)

    dist.Backend.register_backend(_BACKEND, make_group, devices=["cpu", META.type])
    dist.init_process_group(_BACKEND, store=dist.HashStore(), rank=rank, world_size=ranks)
    watchdog = Watchdog(dist.HashStore(), 0, 1, float("inf"), print)
    try:
        everyone, rate = dist.group.WORLD, hardware.listed_rate(META)
        yield LoneWorld(rank, META, (0,) * ranks, h100.FREE_BYTES, everyone, everyone, watchdog, rate)
    finally:
        watchdog.close()
        dist.destroy_process_group()
