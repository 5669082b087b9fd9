"""Devices and their links, and the built-in clusters. docs/design/simulation.md gives the sources."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Literal, NamedTuple, get_args

from plait.core.errors import PlaitError
from plait.core.mesh import Mesh
from plait.core.phases import AttentionKernel
from plait.core.plan import LEAST_CHUNK_TOKENS, Links, Ring
from plait.cost.measured import MeasuredPhase

# The share of a data sheet's rate that NCCL reaches.
_LINK_EFFICIENCY = 0.8
PER_NODE, MOST_DEVICES = 8, 2**16
_LEAST_FUSED_CHUNK_TOKENS = 128
PEAK_FLOPS = {
    "H100 PCIe": 756e12,
    "H100 NVL": 835e12,
    "H100": 989e12,
    "H200": 989e12,
    "A100": 312e12,
    "A800": 312e12,
}
"""Dense bf16 FLOP/s from NVIDIA's data sheets. The first key that is part of a device's name counts."""
KernelProfile = Literal["plait", "megatron"]


@dataclass(frozen=True)
class Kernels:
    """How near kernels come to the data sheet. By default only FLOPs take time, and at the peak rate."""

    matmul: float = 1.0
    attention: float = 1.0
    """Shares of the peak rate: of the largest matmuls, and of fused attention."""
    ramp_rows: float = 0.0
    ramp_side: float = 0.0
    """A matmul takes as long as one with so many more rows, by a matrix with so much longer a side."""
    streaming: float = math.inf
    """The share of the memory's bandwidth that the kernels between the matmuls reach."""
    launches: float = 0.0
    """The seconds in which a matmul and the kernels around it start and drain."""


class AttentionRates(NamedTuple):
    """Shares of the peak rate, in the FLOPs that a kernel executes."""

    forward: float
    backward: float
    ramp_tokens: float
    """Each token takes as long as if it attended to this many more tokens."""
    head_multiple: int = 32
    """It pads each head to a multiple of this width."""


class Host(NamedTuple):
    """The host's seconds to launch each kind of work."""

    kernel: float
    graph: float
    """The seconds to enter a compiled block."""
    collective: float
    sharded_block: float
    """FSDP2's hooks, copies and collective, for a block's all-gather or its reduce-scatter."""


@dataclass(frozen=True, kw_only=True)
class OwnKernels(Kernels):
    """The rates of the kernels that plait itself runs on a GPU."""

    kernel_seconds: float
    """The seconds in which any kernel starts and drains."""
    attention_rates: Mapping[AttentionKernel, AttentionRates]
    host: Host
    fused: Kernels
    """Megatron-class kernels on the same GPU."""


@dataclass(frozen=True)
class Link:
    bandwidth: float
    """The bytes a second that collectives reach, in one direction, for each device."""
    latency: float = 0.0
    """The seconds of a hop."""


@dataclass(frozen=True)
class Gpu:
    """The rates and the memory of one GPU, or of a CPU rank's cores."""

    flops: float
    """Its peak dense FLOP/s in its `precision`."""
    memory: int
    memory_bandwidth: float
    inside: Link
    between: Link
    """The link between nodes."""
    kernels: Kernels = Kernels()
    kind: Literal["cuda", "cpu"] = "cuda"
    precision: Literal["bf16", "fp32"] = "bf16"
    measured: Mapping[str, MeasuredPhase] = field(default_factory=dict)
    """The measured costs of eager blocks, by each phase's fingerprint."""
    measured_attention: Mapping[str, AttentionKernel] = field(default_factory=dict)
    """The attention kernel with which each phase was measured. The default is FlashAttention-2."""
    chosen_attention: Mapping[str, AttentionKernel] = field(default_factory=dict)
    """The attention kernel that a run has chosen for each phase on this device."""

    @property
    def least_chunk_tokens(self) -> int:
        fused = self.kind == "cuda" and not isinstance(self.kernels, OwnKernels)
        return _LEAST_FUSED_CHUNK_TOKENS if fused else LEAST_CHUNK_TOKENS[self.kind]

    def with_kernels(self, profile: str) -> "Gpu":
        """Fused kernels also take the place of any blocks that were measured."""
        if profile not in get_args(KernelProfile):
            raise PlaitError(f"the kernels {profile!r} are unknown; name plait or megatron")
        if profile == "plait":
            return self
        if not isinstance(self.kernels, OwnKernels):
            raise PlaitError("the megatron kernels are a GPU's, but the cluster is of CPUs; leave them out")
        return replace(self, kernels=self.kernels.fused, measured={}, measured_attention={})

    @property
    def hides_transfers(self) -> bool:
        """On a CPU a transfer takes the very core that would compute meanwhile."""
        return self.kind == "cuda"


def _board(
    flops: float, gigabytes: int, memory: float, nvlink: float, network: float, kernels: Kernels
) -> Gpu:
    inside, between = Link(nvlink * _LINK_EFFICIENCY, 5e-6), Link(network * _LINK_EFFICIENCY, 15e-6)
    return Gpu(flops, gigabytes * 10**9, memory, inside, between, kernels)


def _own(fused: Kernels, matmul: float, fa2: AttentionRates, fa3: AttentionRates) -> OwnKernels:
    # A run takes cuDNN or Triton only where they beat FlashAttention-2, so its rate is their least.
    unpadded = fa2._replace(head_multiple=16)
    return OwnKernels(
        **asdict(fused) | {"matmul": matmul, "streaming": 0.9},
        kernel_seconds=2e-6,
        attention_rates={"fa2": fa2, "fa3": fa3, "cudnn": unpadded, "triton": unpadded},
        host=Host(kernel=12e-6, graph=100e-6, collective=40e-6, sharded_block=300e-6),
        fused=fused,
    )


_FUSED = Kernels(matmul=0.86, attention=0.55, ramp_rows=64, ramp_side=400, streaming=0.8, launches=1.25e-5)
_AMPERE = _own(_FUSED, 0.86, *[AttentionRates(0.62, 0.55, 200)] * 2)
_HOPPER = _own(
    replace(_FUSED, matmul=0.7, attention=0.35),
    0.8,
    AttentionRates(0.36, 0.31, 200),
    AttentionRates(0.6, 0.53, 350),
)
GPUS = {
    "a100": _board(PEAK_FLOPS["A100"], 80, 2.039e12, 300e9, 25e9, _AMPERE),
    "a800": _board(PEAK_FLOPS["A800"], 80, 2.039e12, 200e9, 25e9, _AMPERE),
    "h100": _board(PEAK_FLOPS["H100"], 80, 3.35e12, 450e9, 50e9, _HOPPER),
    "h200": _board(PEAK_FLOPS["H200"], 141, 4.8e12, 450e9, 50e9, _HOPPER),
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

    def with_kernels(self, profile: str) -> "Cluster":
        return replace(self, gpu=self.gpu.with_kernels(profile))

    def __len__(self) -> int:
        return len(self.node_of_rank)

    @cached_property
    def per_node(self) -> int:
        return max(Counter(self.node_of_rank).values())

    def link(self, source: int, target: int) -> Link:
        return self.gpu.inside if self.node_of_rank[source] == self.node_of_rank[target] else self.gpu.between

    def ring(self, group: Sequence[int]) -> Ring:
        """Between nodes, the group's ranks on a node pool their network cards."""
        if group not in self._rings:
            inside, between = self.gpu.inside, self.gpu.between
            per_node = Counter(self.node_of_rank[rank] for rank in group)
            pooled = between.bandwidth * min(per_node.values()) if len(per_node) > 1 else math.inf
            latency = (len(per_node) - 1) * between.latency + (len(group) - len(per_node)) * inside.latency
            self._rings[group] = Ring(len(group), min(inside.bandwidth, pooled), latency)
        return self._rings[group]

    def links(self, mesh: Mesh, rank: int) -> Links:
        tp, dp = self.ring(mesh.group(rank, "tp")), self.ring(mesh.group(rank, "dp"))
        return Links(tp, dp, self.gpu.hides_transfers)

    @cached_property
    def _rings(self) -> dict[Sequence[int], Ring]:
        return {}


def named_cluster(name: str) -> Cluster:
    found = re.fullmatch(r"(\w+):([0-9]{1,9})", name.strip().lower())
    if not found or found[1] not in GPUS or not 1 <= int(found[2]) <= MOST_DEVICES:
        raise PlaitError(
            f"the cluster {name!r} is unknown; name a cluster file, or write a GPU ({', '.join(GPUS)}) "
            f"and a number of them up to {MOST_DEVICES:,}, such as h100:64"
        )
    return Cluster.of(GPUS[found[1]], int(found[2]))
