"""The ranks of a run: joining them, and agreeing with them."""

import math
import os
import socket
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from plait.core.errors import PlaitError
from plait.cost.cluster import Cluster, like
from plait.recipe import ParallelSettings
from plait.runtime import hardware

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    rank: int
    device: torch.device
    node_of_rank: tuple[int, ...]
    memory: int
    """Bytes that the rank with the least can use."""
    tensors: dist.ProcessGroup
    """The executor's communicator."""
    host: dist.ProcessGroup
    """A CPU group for shapes and decisions. While steps run, only the feeder's thread uses it."""

    listed_rate: float | None
    """Of the first rank's device, where it is known."""
    subgroups: dict[tuple[int, ...], dist.ProcessGroup] = field(default_factory=dict)
    formed: set[tuple[int, ...]] = field(default_factory=set)
    """Also those that this rank is not in."""

    @property
    def cluster(self) -> Cluster:
        """With typical rates."""
        gpu = like(self.device.type, self.listed_rate or math.inf)
        return Cluster(replace(gpu, memory=self.memory), self.node_of_rank)

    def form_groups(self, groups: Iterable[Sequence[int]]) -> None:
        """Every rank must call this with the same groups, whether or not it is in them."""
        for ranks in sorted({tuple(group) for group in groups if 0 < len(group) < self.size} - self.formed):
            self.formed.add(ranks)
            group = dist.new_group(list(ranks), backend=dist.get_backend(self.tensors))
            if self.rank in ranks:
                self.subgroups[ranks] = group

    def group(self, ranks: Sequence[int]) -> dist.ProcessGroup:
        return self.tensors if len(ranks) == self.size else self.subgroups[tuple(ranks)]

    @property
    def size(self) -> int:
        return len(self.node_of_rank)

    def gather(self, value: T) -> list[T]:
        return _gather(value, self.host)

    @contextmanager
    def together(self) -> Iterator[None]:
        """If any rank meets a user's mistake in this block, all raise it, so that none is left waiting."""
        with _together(self.host):
            yield


@contextmanager
def join(settings: ParallelSettings, rendezvous: Path | None = None) -> Iterator[World]:
    """Join an existing process group, or else the ranks that meet in this file or at torchrun's address."""
    owned = not dist.is_initialized()
    if owned:
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        store = dist.FileStore(str(rendezvous), size) if rendezvous else None  # type: ignore[attr-defined]
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    cores, threads = hardware.usable_cores(), torch.get_num_threads()
    host = dist.new_group(backend="gloo")
    with _together(host):
        device = _claim_device(settings)
    # torchrun's node number tells apart containers that share a host name.
    places = _gather(((socket.gethostname(), os.environ.get("GROUP_RANK")), cores), host)
    rank = dist.get_rank()
    node_ids = {node: index for index, node in enumerate(dict.fromkeys(node for node, _ in places))}
    nodes = tuple(node_ids[node] for node, _ in places)
    sharers = [peer for peer, place in enumerate(places) if place == places[rank]]
    if device.type == "cuda":
        memory = torch.cuda.mem_get_info(device)[0]
        # cuDNN would otherwise round fp32 convolutions to TF32.
        torch.backends.cudnn.allow_tf32 = False
        torch.set_num_threads(hardware.thread_count(cores, len(sharers)))
    else:
        memory = hardware.host_memory() // nodes.count(nodes[rank])
        hardware.take_cores(cores, sharers.index(rank), len(sharers))
        # Gathering and freeing whole blocks would fragment the heap until sharding saved nothing.
        if all(layout.sharding != "full" for layout in settings.layout.given.values()):
            hardware.reuse_freed_memory()
    tensors = dist.new_group(backend="nccl" if device.type == "cuda" and len(nodes) > 1 else "gloo")
    world = World(
        rank,
        device,
        nodes,
        min(_gather(memory, host)),
        tensors,
        host,
        _gather(hardware.listed_rate(device), host)[0],
    )
    try:
        yield world
    finally:
        hardware.take_cores(cores, 0, 1)
        torch.set_num_threads(threads)
    # After a failure the groups are left alone: tearing them down would wait for peers that may be stuck.
    for group in [None] if owned else [*world.subgroups.values(), tensors, host]:
        dist.destroy_process_group(group)


def _claim_device(settings: ParallelSettings) -> torch.device:
    if settings.devices not in ("auto", dist.get_world_size()):
        raise PlaitError(
            f"parallel.devices is {settings.devices}, but {dist.get_world_size()} ranks were started; "
            "make them agree, or set parallel.devices=auto"
        )
    if hardware.choose_device_type(settings.device_type) == "cpu":
        return torch.device("cpu")
    if dist.get_world_size() > 1 and not dist.is_nccl_available():
        raise PlaitError("several GPUs need NCCL, which this PyTorch lacks; set parallel.devices=1")
    index = int(os.environ.get("LOCAL_RANK", 0))
    if index >= torch.cuda.device_count():
        raise PlaitError(
            f"more ranks were started than this machine's {torch.cuda.device_count()} GPUs; "
            "lower parallel.devices, or set parallel.device_type=cpu"
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _gather(value: T, group: dist.ProcessGroup) -> list[T]:
    values: list[Any] = [None] * group.size()
    dist.all_gather_object(values, value, group=group)
    return values


@contextmanager
def _together(group: dist.ProcessGroup) -> Iterator[None]:
    mistake = None
    try:
        yield
    except PlaitError as error:
        mistake = error
    if messages := [message for message in _gather(mistake and str(mistake), group) if message]:
        raise PlaitError(messages[0]) from mistake
