"""The built-in clusters. docs/simulation.md gives each constant's source."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from plait.core.errors import PlaitError

# The share of a data sheet's rate that NCCL reaches, and the seconds of a hop.
_LINK_EFFICIENCY = 0.8
_LATENCY_INSIDE, _LATENCY_BETWEEN = 5e-6, 15e-6
_PER_NODE, _MOST_DEVICES = 8, 2**16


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
    """The seconds in which a block's kernels start and drain."""


@dataclass(frozen=True)
class Gpu:
    flops: float
    """Dense bf16, a second."""
    memory: int
    memory_bandwidth: float
    nvlink: float
    network: float
    """Bytes a second in one direction for each GPU, as is `nvlink`."""
    kernels: Kernels = Kernels()


_AMPERE = Kernels(matmul=0.9, attention=0.55, ramp_rows=64, ramp_side=400, streaming=0.8, launches=5e-5)
_HOPPER = replace(_AMPERE, matmul=0.75, attention=0.35)
GPUS = {
    "a100": Gpu(312e12, 80 * 10**9, 2.039e12, 300e9, 25e9, _AMPERE),
    "a800": Gpu(312e12, 80 * 10**9, 2.039e12, 200e9, 25e9, _AMPERE),
    "h100": Gpu(989e12, 80 * 10**9, 3.35e12, 450e9, 50e9, _HOPPER),
    "h200": Gpu(989e12, 141 * 10**9, 4.8e12, 450e9, 50e9, _HOPPER),
}


@dataclass(frozen=True)
class Cluster:
    gpu: Gpu
    node_of_rank: tuple[int, ...]

    def link(self, source: int, target: int) -> tuple[float, float]:
        """Its bytes a second, and its latency."""
        if self.node_of_rank[source] == self.node_of_rank[target]:
            return self.gpu.nvlink * _LINK_EFFICIENCY, _LATENCY_INSIDE
        return self.gpu.network * _LINK_EFFICIENCY, _LATENCY_BETWEEN

    def ring_seconds(self, size: float, group: Sequence[int]) -> float:
        """To gather or reduce-scatter `size` bytes in all. A node's ranks pool their network cards."""
        if group not in self._rings:
            per_node = Counter(self.node_of_rank[rank] for rank in group)
            pooled = self.gpu.network * min(per_node.values()) if len(per_node) > 1 else math.inf
            latency = (len(per_node) - 1) * _LATENCY_BETWEEN + (len(group) - len(per_node)) * _LATENCY_INSIDE
            self._rings[group] = min(self.gpu.nvlink, pooled) * _LINK_EFFICIENCY, latency
        rate, latency = self._rings[group]
        return latency + size * (len(group) - 1) / len(group) / rate

    @cached_property
    def _rings(self) -> dict[Sequence[int], tuple[float, float]]:
        return {}


def named_cluster(name: str) -> Cluster:
    found = re.fullmatch(r"(\w+):([0-9]{1,9})", name.strip().lower())
    if not found or found[1] not in GPUS or not 1 <= int(found[2]) <= _MOST_DEVICES:
        raise PlaitError(
            f"the cluster {name!r} is unknown; write a GPU ({', '.join(GPUS)}) "
            f"and a number of them up to {_MOST_DEVICES:,}, such as h100:64"
        )
    return Cluster(GPUS[found[1]], tuple(rank // _PER_NODE for rank in range(int(found[2]))))
