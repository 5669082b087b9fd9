"""Devices and their links, and the built-in clusters. docs/simulation.md gives each constant's source."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

from plait.core.errors import PlaitError
from plait.cost.measured import MeasuredPhase

# The share of a data sheet's rate that NCCL reaches.
_LINK_EFFICIENCY = 0.8
PER_NODE, MOST_DEVICES = 8, 2**16


@dataclass(frozen=True)
class Kernels:
    """How near kernels come to the data sheet. By default only FLOPs take time, and at the peak rate."""

    matmul: float = 1.0
    attention: float = 1.0
    """Shares of the peak rate: of the largest products, and of fused attention."""
    ramp_rows: float = 0.0
    ramp_side: float = 0.0
    """A product takes as long as one with so many more rows, by a matrix with so much longer a side."""
    streaming: float = math.inf
    """The share of the memory's bandwidth that the kernels between the products reach."""
    launches: float = 0.0
    """The seconds in which a product and the kernels around it start and drain."""


@dataclass(frozen=True)
class Link:
    bandwidth: float
    """The bytes a second that collectives reach, in one direction, for each device."""
    latency: float = 0.0
    """The seconds of a hop."""


@dataclass(frozen=True)
class Gpu:
    """Or the cores of a CPU rank."""

    flops: float
    """Dense, a second, in its `precision`."""
    memory: int
    memory_bandwidth: float
    inside: Link
    between: Link
    """Nodes."""
    kernels: Kernels = Kernels()
    kind: Literal["cuda", "cpu"] = "cuda"
    precision: Literal["bf16", "fp32"] = "bf16"
    measured: Mapping[str, MeasuredPhase] = field(default_factory=dict)
    """By fingerprint."""

    @property
    def hides_transfers(self) -> bool:
        """On a CPU a transfer takes the very core that would compute meanwhile."""
        return self.kind == "cuda"


def _board(
    flops: float, gigabytes: int, memory: float, nvlink: float, network: float, kernels: Kernels
) -> Gpu:
    inside, between = Link(nvlink * _LINK_EFFICIENCY, 5e-6), Link(network * _LINK_EFFICIENCY, 15e-6)
    return Gpu(flops, gigabytes * 10**9, memory, inside, between, kernels)


_AMPERE = Kernels(matmul=0.86, attention=0.55, ramp_rows=64, ramp_side=400, streaming=0.8, launches=1.25e-5)
_HOPPER = replace(_AMPERE, matmul=0.7, attention=0.35)
GPUS = {
    "a100": _board(312e12, 80, 2.039e12, 300e9, 25e9, _AMPERE),
    "a800": _board(312e12, 80, 2.039e12, 200e9, 25e9, _AMPERE),
    "h100": _board(989e12, 80, 3.35e12, 450e9, 50e9, _HOPPER),
    "h200": _board(989e12, 141, 4.8e12, 450e9, 50e9, _HOPPER),
}
# PyTorch's CPU attention reaches about a third of the matmul rate on samples of a few hundred tokens.
_CPU_KERNELS = Kernels(matmul=0.62, attention=0.2, ramp_rows=32)
CPU_CORE = Gpu(1e11, 0, 2e10, Link(1.6e9, 1e-4), Link(8e8, 2e-4), _CPU_KERNELS, "cpu", "fp32")


def like(kind: str, flops: float) -> Gpu:
    """The known device that comes nearest, for what has not been measured."""
    known = list(GPUS.values()) if kind == "cuda" else [CPU_CORE]
    return min(known, key=lambda gpu: abs(1 / gpu.flops - 1 / flops))


@dataclass(frozen=True)
class Cluster:
    gpu: Gpu
    node_of_rank: tuple[int, ...]

    @classmethod
    def of(cls, gpu: Gpu, devices: int, per_node: int = PER_NODE) -> "Cluster":
        return cls(gpu, tuple(rank // per_node for rank in range(devices)))

    def __len__(self) -> int:
        return len(self.node_of_rank)

    @cached_property
    def per_node(self) -> int:
        return max(Counter(self.node_of_rank).values())

    def link(self, source: int, target: int) -> Link:
        return self.gpu.inside if self.node_of_rank[source] == self.node_of_rank[target] else self.gpu.between

    def ring_seconds(self, size: float, group: Sequence[int]) -> float:
        """To gather or reduce-scatter `size` bytes in all. A node's ranks pool their network cards."""
        if group not in self._rings:
            inside, between = self.gpu.inside, self.gpu.between
            per_node = Counter(self.node_of_rank[rank] for rank in group)
            pooled = between.bandwidth * min(per_node.values()) if len(per_node) > 1 else math.inf
            latency = (len(per_node) - 1) * between.latency + (len(group) - len(per_node)) * inside.latency
            self._rings[group] = Link(min(inside.bandwidth, pooled), latency)
        ring = self._rings[group]
        return ring.latency + size * (len(group) - 1) / len(group) / ring.bandwidth

    @cached_property
    def _rings(self) -> dict[Sequence[int], Link]:
        return {}


def named_cluster(name: str) -> Cluster:
    found = re.fullmatch(r"(\w+):([0-9]{1,9})", name.strip().lower())
    if not found or found[1] not in GPUS or not 1 <= int(found[2]) <= MOST_DEVICES:
        raise PlaitError(
            f"the cluster {name!r} is unknown; name a cluster file, or write a GPU ({', '.join(GPUS)}) "
            f"and a number of them up to {MOST_DEVICES:,}, such as h100:64"
        )
    return Cluster.of(GPUS[found[1]], int(found[2]))
