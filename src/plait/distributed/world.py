"""A rank's process groups, and the collectives by which the ranks agree."""

import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from plait.core.errors import PlaitError
from plait.core.plan import Plan
from plait.cost.cluster import Cluster, like
from plait.devices import describe
from plait.distributed import hardware, warmup
from plait.distributed.events import Listener, Stalled
from plait.distributed.failures import reporting_once
from plait.distributed.launchers import find_rank_info, node_name, own_rank_info
from plait.distributed.rendezvous import rendezvous_ranks
from plait.distributed.tree_gather import all_gather_bytes, gather_nonempty
from plait.distributed.watchdog import Watchdog
from plait.recipe import ParallelSettings
from plait.schedule.lower.peers import message_peers

T = TypeVar("T")

# Ranks arrive as far apart as their imports and their scans of the data take.
_LEAST_RENDEZVOUS_S = 120.0
_LEFT_TO_THE_WATCHDOG = timedelta(days=20)


@dataclass(frozen=True)
class World:
    rank: int
    device: torch.device
    node_of_rank: tuple[int, ...]
    memory: int
    """The least bytes that any rank can use, once the world communicator has taken its share."""
    tensors: dist.ProcessGroup
    """The executor's communicator."""
    host: dist.ProcessGroup
    """A gloo group for shapes and decisions. While steps run, only the data loader's thread uses it."""
    watchdog: Watchdog
    listed_rate: float | None
    """The data sheet's peak FLOP/s for rank 0's device, if it is known."""
    subgroups: dict[tuple[int, ...], dist.ProcessGroup] = field(default_factory=dict)
    formed: set[tuple[int, ...]] = field(default_factory=set)
    """The ranks of every subgroup, including those that this rank is not in."""
    host_groups: list[dist.ProcessGroup] = field(default_factory=list)

    @property
    def cluster(self) -> Cluster:
        """These devices as a cluster with typical rates."""
        gpu = like(describe(self.device).kind, self.listed_rate or math.inf)
        return Cluster(replace(gpu, memory=self.memory), self.node_of_rank)

    def form_groups(self, groups: Iterable[Sequence[int]]) -> None:
        """Makes subgroups. Every rank must call this with the same groups, whether or not it is in them."""
        for ranks in sorted({tuple(group) for group in groups if 0 < len(group) < self.size} - self.formed):
            self.formed.add(ranks)
            with self.watchdog.timed("forms its groups"):
                group = _new_group(dist.get_backend(self.tensors), ranks)
            if self.rank in ranks:
                self.subgroups[ranks] = group

    def connect(self, plan: Plan) -> None:
        """Forms and warms all that the plan's transfers may use. Every rank must call this."""
        self.form_groups(plan.process_groups())
        with self.watchdog.timed("connects to the other ranks"):
            for ranks in sorted(self.subgroups.keys() & set(map(tuple, plan.process_groups()))):
                warmup.warm_group(self.subgroups[ranks], self.device)
            warmup.warm_pairs(message_peers(plan, self.rank), self.tensors, self.device)
            if len(plan.phases) > 1 and (not plan.pipeline or plan.pipeline.depth == 1):
                # Its node's ranks, and some of another's. All that come over the network share their buffers.
                warmup.warm_exchanges(max(Counter(self.node_of_rank).values()), self.tensors, self.device)

    def memory_left(self) -> int:
        """The current value of `memory`. Every rank must call this."""
        return min(self.gather(_free_memory(self.device))) if describe(self.device).is_gpu else self.memory

    def group(self, ranks: Sequence[int]) -> dist.ProcessGroup:
        return self.tensors if len(ranks) == self.size else self.subgroups[tuple(ranks)]

    @property
    def size(self) -> int:
        return len(self.node_of_rank)

    @property
    def node(self) -> int:
        return self.node_of_rank[self.rank]

    def new_host_group(self) -> dist.ProcessGroup:
        """Makes a gloo group for another thread. Every rank must call this."""
        self.host_groups.append(_new_group("gloo"))
        return self.host_groups[-1]

    def gather(self, value: T) -> list[T]:
        with self.watchdog.gathering():
            return gather_over(value, self.host)

    def join(self, own: bytes) -> bytes:
        """All-gathers bytes. Unlike `gather`, this and `gather_nonempty` are cheap enough for every step."""
        with self.watchdog.gathering():
            return all_gather_bytes(own, self.host)

    def gather_nonempty(self, value: T) -> list[T]:
        """All-gathers the ranks' values, leaving out those that are empty."""
        with self.watchdog.gathering():
            return gather_nonempty(value, self.host)

    @contextmanager
    def together(self) -> Iterator[None]:
        """If any rank raises `PlaitError` in this block, all raise it, so that none is left waiting."""
        with _together(self.gather_nonempty):
            yield

    def from_rank0(self, call: Callable[[], T]) -> T:
        """Calls on rank 0 only, and broadcasts the result or the `PlaitError`."""
        with self.together():
            values: list[Any] = [call() if self.rank == 0 else None]
        with self.watchdog.gathering():
            dist.broadcast_object_list(values, 0, self.host)
        return values[0]


@contextmanager
def join(
    settings: ParallelSettings, rendezvous: Path | None = None, listener: Listener = print
) -> Iterator[World]:
    """Joins an existing process group, or else makes one through this rendezvous file or the launcher."""
    rank_info = own_rank_info() if rendezvous else find_rank_info()
    if owned := not dist.is_initialized():
        assert rank_info
        seconds = max(settings.timeout_s, _LEAST_RENDEZVOUS_S)
        store, rank = rendezvous_ranks(rank_info, rendezvous, seconds)
        dist.init_process_group(
            "gloo", store=store, rank=rank, world_size=rank_info.ranks, timeout=timedelta(seconds=seconds)
        )
    cores, threads = hardware.usable_cores(), torch.get_num_threads()
    host, local_rank = _new_group("gloo"), rank_info.local_rank if rank_info else 0
    # A connection of its own, since the main thread may block the other.
    statuses = dist.PrefixStore("watchdog", host.get_group_store().clone())
    watchdog = Watchdog(
        statuses, host.rank(), host.size(), settings.timeout_s, lambda text: listener(Stalled(text))
    )
    try:
        with reporting_once(host.rank(), watchdog.claim_failure):
            world = _make_world(settings, local_rank, cores, host, watchdog)
            yield world
            # After a failure the groups are left alone: tearing them down would wait for stuck peers.
            watchdog.doing("leaves the other ranks")
            own = [*world.subgroups.values(), *world.host_groups, world.tensors, host]
            for group in [None] if owned else own:
                dist.destroy_process_group(group)
    finally:
        watchdog.close()
        hardware.bind_to_cores(cores, 0, 1)
        torch.set_num_threads(threads)


def _make_world(
    settings: ParallelSettings,
    local_rank: int,
    cores: tuple[int, ...],
    host: dist.ProcessGroup,
    watchdog: Watchdog,
) -> World:
    """Takes this rank's device, and its share of the cores and the memory."""
    rank = host.rank()
    with _together(partial(gather_nonempty, group=host)):
        device = _claim_device(settings, local_rank)
    places = gather_over((node_name(), cores), host)
    node_ids = {node: index for index, node in enumerate(dict.fromkeys(node for node, _ in places))}
    nodes = tuple(node_ids[node] for node, _ in places)
    local = [peer for peer, place in enumerate(places) if place == places[rank]]
    if describe(device).is_gpu:
        warmup.set_nccl_defaults()
        hardware.bind_to_numa_node(device, cores, len(local))
        # cuDNN would otherwise round fp32 convolutions to TF32.
        torch.backends.cudnn.allow_tf32 = False
        torch.set_num_threads(hardware.thread_count(cores, len(local)))
    else:
        hardware.bind_to_cores(cores, local.index(rank), len(local))
        # Gathering and freeing whole blocks would fragment the heap until sharding saved nothing.
        if all(layout.sharding != "full" for layout in settings.layout.given.values()):
            hardware.reuse_freed_memory()
    tensors = _new_group("nccl" if describe(device).is_gpu and len(nodes) > 1 else "gloo")
    with watchdog.timed("connects to the other ranks"):
        warmup.warm_group(tensors, device)
    memory = (
        _free_memory(device)
        if describe(device).is_gpu
        else hardware.host_memory() // nodes.count(nodes[rank])
    )
    least, listed = min(gather_over(memory, host)), gather_over(hardware.listed_rate(device), host)[0]
    return World(rank, device, nodes, least, tensors, host, watchdog, listed)


def _free_memory(device: torch.device) -> int:
    describe(device).release_memory()
    return describe(device).free_memory()


def _new_group(backend: str, ranks: Sequence[int] | None = None) -> dist.ProcessGroup:
    return cast(dist.ProcessGroup, dist.new_group(ranks and list(ranks), _LEFT_TO_THE_WATCHDOG, backend))


def _claim_device(settings: ParallelSettings, index: int) -> torch.device:
    if settings.devices not in ("auto", dist.get_world_size()):
        raise PlaitError(
            f"parallel.devices is {settings.devices}, but {dist.get_world_size()} ranks were started; "
            "make them agree, or set parallel.devices=auto"
        )
    if hardware.choose_device_type(settings.device_type) == "cpu":
        return torch.device("cpu")
    if dist.get_world_size() > 1 and not dist.is_nccl_available():
        raise PlaitError("several GPUs need NCCL, which this PyTorch lacks; set parallel.devices=1")
    # With --gpus-per-task, Slurm shows each task its own GPU alone.
    if torch.cuda.device_count() == 1 and "SLURM_GPUS_PER_TASK" in os.environ:
        index = 0
    if index >= torch.cuda.device_count():
        raise PlaitError(
            f"more ranks were started than this machine's {torch.cuda.device_count()} GPUs; "
            "lower parallel.devices, or set parallel.device_type=cpu"
        )
    torch.cuda.set_device(index)
    hardware.expand_segments()
    return torch.device("cuda", index)


def gather_over(value: T, group: dist.ProcessGroup) -> list[T]:
    values: list[Any] = [None] * group.size()
    dist.all_gather_object(values, value, group=group)
    return values


@contextmanager
def _together(gather: Callable[[Any], list[Any]]) -> Iterator[None]:
    failure = None
    try:
        yield
    except PlaitError as error:
        failure = error
    if messages := gather(failure and str(failure)):
        raise PlaitError(messages[0]) from failure
