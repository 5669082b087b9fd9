"""A phase and its pipeline stages: which ranks hold them, and what their passes cost."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from plait.core.mesh import Mesh
from plait.core.parts import BACKBONE, PHASE_NAMES, PartSize
from plait.core.shapes import BatchShape, Load

CostModel = Literal["packed", "quadratic", "padded", "convolution"]
Recomputation = Literal["none", "selective", "full"]
AttentionKernel = Literal["fa3", "cudnn", "triton", "fa2"]


@dataclass(frozen=True)
class Execution:
    """How plait runs blocks on a GPU."""

    compiled: bool
    attention: Mapping[str, AttentionKernel]
    """Each phase's attention kernel."""


@dataclass(frozen=True)
class Launches:
    """The host's seconds to launch a pass, and its further ones for each chunk of the `tp` collectives."""

    once: float = 0.0
    per_chunk: float = 0.0

    def __add__(self, other: "Launches") -> "Launches":
        return Launches(self.once + other.once, self.per_chunk + other.per_chunk)

    def __mul__(self, factor: float) -> "Launches":
        return Launches(self.once * factor, self.per_chunk * factor)

    def of(self, chunks: int) -> float:
        return self.once + self.per_chunk * chunks


@dataclass(frozen=True)
class Cost:
    """Seconds or FLOPs per token, per pair of an item's tokens, per supervised token, and per pass."""

    linear: float = 0.0
    quadratic: float = 0.0
    head: float = 0.0
    fixed: float = 0.0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(
            self.linear + other.linear,
            self.quadratic + other.quadratic,
            self.head + other.head,
            self.fixed + other.fixed,
        )

    def __mul__(self, factor: float) -> "Cost":
        return Cost(self.linear * factor, self.quadratic * factor, self.head * factor, self.fixed * factor)

    def of(self, load: Load) -> float:
        return (
            self.fixed
            + self.linear * load.tokens
            + self.quadratic * load.squares
            + self.head * load.supervised
        )

    def of_each(self, batch: BatchShape, phase: str) -> NDArray[np.float64]:
        """What each of a phase's items adds to a pass."""
        tokens = batch.tokens_of(phase).astype(np.float64)
        head = float(self.head) * batch.supervised if phase == BACKBONE else 0.0
        return tokens * (float(self.linear) + float(self.quadratic) * tokens) + head


@dataclass(frozen=True)
class Stage:
    """Consecutive blocks of a phase. The first stage has the stem, and the last the head and projector."""

    blocks: range
    pp_rank: int
    """Its coordinate along the `pp` axis of its phase's mesh. Interleaved stages share one."""
    position: int
    """Its place along the whole pipeline. The backbone's devices hold those from 0 on, round-robin."""
    trainable: tuple[str, ...]
    """The trainable parts that have weights in this stage."""
    forward: Cost
    backward: Cost
    """The seconds of computation on each of its ranks, including any activation recomputation."""
    matmuls: Cost = Cost()
    """The seconds of its blocks' matmuls in a forward pass."""
    flops: tuple[Cost, Cost] = (Cost(), Cost())
    """The forward and backward FLOPs of all its ranks together, as MFU counts them."""
    sizes: Mapping[str, PartSize] = field(default_factory=dict)
    launches: tuple[Launches, Launches] = (Launches(), Launches())
    """The forward and backward launch overheads. No pass is quicker, however quick its kernels."""

    def weight_gradients(self, part: str) -> Cost:
        """The seconds of the weight gradients of its blocks' matrices."""
        blocks, _ = self.sizes[part].trainable_shares(True) if part in self.sizes else (1, 1)
        return self.matmuls if blocks == 1 else self.matmuls * blocks

    @property
    def slices(self) -> int:
        """An encoder's pass can pause after each block's attention, and after its MLP."""
        return 2 * len(self.blocks)


@dataclass(frozen=True)
class Phase:
    """The backbone, or an encoder or generator together with its projector."""

    stages: tuple[Stage, ...]
    mesh: Mesh
    cost_model: CostModel
    balanced: bool
    microbatch_tokens: int
    held_tokens: int
    """The tokens whose activations a rank can hold at once. Without a pipeline, the rest is recomputed."""
    displaced_tokens: float = 0.0
    """The held tokens lost to each token by which a step's longest sample exceeds a backbone microbatch."""
    joined_tokens: int = 0
    """An encoder's passes that are held for the same backbone microbatch become one, up to this size."""
    width: int = 0
    """The hidden size of the activations between its stages."""
    deepstack: tuple[range, ...] = ()
    """For each deepstack feature, the blocks to which it travels along with the hidden states."""
    num_kv_heads: int = 1
    sequence_parallel: bool = True
    """Whether each rank of a TP group keeps only its own tokens outside attention and the MLP."""
    sharded: bool = False
    """Whether FSDP shards its weights over the replicas. A projector's always stay whole."""
    recompute: Recomputation = "none"
    tied: bool = False
    """Whether its embedding and its head share a trainable matrix."""

    @property
    def dp(self) -> int:
        return self.mesh.dp

    @property
    def tp(self) -> int:
        return self.mesh.tp

    @property
    def trainable(self) -> tuple[str, ...]:
        return self.stages[-1].trainable

    def width_into(self, stage: int) -> int:
        """The elements per token that a stage receives from the one before."""
        return self.width * (1 + sum(self.stages[stage].blocks.start in blocks for blocks in self.deepstack))

    @property
    def exchanged_width(self) -> int:
        """The elements per token that the backbone exchanges with the other phases."""
        return self.width * (1 + len(self.deepstack))

    @property
    def has_collectives(self) -> bool:
        """Whether its passes have collectives inside them."""
        return self.tp > 1 or self.sharded

    @property
    def forward(self) -> Cost:
        return sum((stage.forward for stage in self.stages), Cost())

    @property
    def backward(self) -> Cost:
        return sum((stage.backward for stage in self.stages), Cost())

    def ranks(self, stage: int, replica: int) -> range:
        """The TP group that computes a stage for one replica."""
        return self.tp_group(self.mesh.rank_at(pp=self.stages[stage].pp_rank, dp=replica))

    def stages_on(self, rank: int) -> Sequence[int]:
        return self._stages_by_pp_rank[self.mesh.coordinate(rank, "pp")] if rank in self.mesh.ranks else ()

    @cached_property
    def _stages_by_pp_rank(self) -> list[Sequence[int]]:
        return [
            tuple(at for at, stage in enumerate(self.stages) if stage.pp_rank == pp_rank)
            for pp_rank in range(self.mesh.pp)
        ]

    def parameters_on(self, rank: int, *, trainable: bool = False) -> dict[str, float]:
        """Each part's parameters on a rank. `trainable` counts only those that train if their part does."""
        held: dict[str, float] = {}
        for stage in self.stages_on(rank):
            for part, size in self.stages[stage].sizes.items():
                count = size.trainable_parameters if trainable else size.parameters
                held[part] = held.get(part, 0) + count / (self.tp if part in PHASE_NAMES else 1)
        return held

    def replica_of(self, rank: int) -> int | None:
        """A rank's data-parallel replica, or None if it holds no stage."""
        return self.mesh.coordinate(rank, "dp") if self.stages_on(rank) else None

    def dp_group(self, rank: int) -> range:
        """The ranks that hold the same weights. They reduce gradients, and ZeRO and FSDP shard over them."""
        return self.mesh.group(rank, "dp")

    def tp_group(self, rank: int) -> range:
        """The ranks that split each block's matrices, and compute a microbatch together."""
        return self.mesh.group(rank, "tp")

    def kv_group(self, rank: int) -> range:
        """The ranks of a TP group that replicate the same key and value heads."""
        return self.mesh.subgroup(rank, "tp", max(1, self.tp // self.num_kv_heads))

    def lockstep_group(self, rank: int) -> range:
        """The ranks that start each pass together, because it has collectives among them."""
        return self.mesh.group(rank, "dp", "tp") if self.sharded else self.tp_group(rank)

    def embedding_group(self, rank: int) -> tuple[int, ...]:
        """This rank and its peer at the pipeline's other end, if each holds a copy of a tied embedding."""
        ends = {self.stages[0].pp_rank, self.stages[-1].pp_rank}
        if not self.tied or len(ends) == 1 or rank not in self.mesh.ranks:
            return ()
        pair = tuple(self.mesh.group(rank, "pp")[end] for end in sorted(ends))
        return pair if rank in pair else ()
