"""The choices that are made once per run, and from which every step is compiled."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from plait.core.parts import BACKBONE, ENCODERS, phase_of
from plait.core.phases import Execution, Phase
from plait.core.program import (
    AllGatherWeights,
    AllReduceEmbedding,
    AllReduceTensorParallel,
    Microbatch,
    ReduceScatterGradients,
    SendRecv,
    Transfer,
)
from plait.core.shapes import BatchShape, Ints, ItemKey
from plait.core.strategy import AssignFunction, OrderFunction, OrderRule

# More chunks hide more of a collective, but small matmuls are slow, and the host must launch each.
_MOST_CHUNKS = 4
LEAST_CHUNK_TOKENS = {"cpu": 128, "cuda": 1024}


@dataclass(frozen=True)
class Ring:
    """A group of ranks as a ring collective sees it. By default it takes no time."""

    size: int = 1
    bandwidth: float = math.inf
    latency: float = 0.0
    """The seconds of all its hops together."""

    def seconds(self, total_bytes: float) -> float:
        """The time to all-gather or reduce-scatter a tensor of this size."""
        return self.latency + total_bytes * (self.size - 1) / self.size / self.bandwidth


@dataclass(frozen=True)
class Links:
    """What connects a rank to its TP group and to its DP group."""

    tp: Ring = Ring()
    dp: Ring = Ring()
    asynchronous: bool = True
    """Whether the device can compute while they move data."""


@dataclass(frozen=True)
class Pipeline:
    depth: int
    """The backbone's pipeline-parallel degree."""
    chunks: int = 1
    """The virtual stages on each device. More than 1 gives interleaved 1F1B."""
    intra: bool = False
    inter: bool = False
    """DistTrain's reorderings: across replicas, and along the pipeline."""
    nested: bool = False
    """Whether each replica of another part lies on the devices of one backbone replica."""
    assign: AssignFunction | None = None
    """The strategy's own function for assigning samples to replicas, if it has one."""
    order: OrderRule | OrderFunction = "1f1b"
    bubbles: Literal["none", "coarse", "fine"] = "none"


@dataclass(frozen=True)
class Plan:
    node_of_rank: tuple[int, ...]
    phases: Mapping[str, Phase]
    nodewise: bool
    local_search: bool
    pipeline: Pipeline | None = None
    """The pipeline, or None if every part covers all the ranks."""
    jointly: bool = False
    """Without a pipeline: whether all phases are balanced together, rather than each on its own."""
    overlap: bool = False
    """Whether tensor-parallel collectives are cut into chunks that overlap their matmuls."""
    links: Mapping[str, Links] = field(default_factory=dict)
    """For each phase, the links of its first rank."""
    element_bytes: int = 2
    moments: int = 2
    """The number of moments that the optimizer keeps for each weight."""
    least_chunk_tokens: int = LEAST_CHUNK_TOKENS["cpu"]
    execution: Execution | None = None
    """How blocks run on a GPU. It is None on a CPU, and where fused kernels are simulated."""

    @property
    def ranks(self) -> int:
        return len(self.node_of_rank)

    @property
    def backbone(self) -> Phase:
        return self.phases[BACKBONE]

    @property
    def overlaps_dp_collectives(self) -> bool:
        """Whether the backbone's all-gather and reduce-scatter overlap the encoders' passes."""
        fills = self.pipeline.bubbles != "none" if self.pipeline else self.jointly
        return fills and bool(self.backbone.trainable)

    def links_of(self, name: str) -> Links:
        return self.links.get(name) or Links()

    def chunks(self, tokens: int) -> int:
        """The number of chunks into which a tensor-parallel collective and its matmul are cut."""
        return overlap_chunks(tokens, self.least_chunk_tokens) if self.overlap else 1

    def held_tokens(self, name: str, batch: BatchShape) -> int:
        """The tokens whose activations a rank can hold in a phase, given this step's longest sample."""
        phase = self.phases[name]
        beyond = max(0, int(batch.tokens.max(initial=0)) - self.backbone.microbatch_tokens)
        # A recomputed pass needs room too.
        least = min(phase.held_tokens, phase.microbatch_tokens)
        return max(least, phase.held_tokens - int(beyond * phase.displaced_tokens))

    def round_robin(self, samples: int) -> Ints:
        """Each sample's backbone replica, before any balancing."""
        return np.arange(samples, dtype=np.int64) % self.backbone.dp

    def gathers_last(self, part: str) -> bool:
        """Whether a step ends with the all-gather of a part's updated weights."""
        return not (self.shards(part) or (part == BACKBONE and self.overlaps_dp_collectives))

    def can_slice(self, phase: str) -> bool:
        """Whether a phase's passes may run in slices. Those with collectives inside may not."""
        fine = self.pipeline is not None and self.pipeline.bubbles == "fine"
        return fine and phase in ENCODERS and not self.phases[phase].has_collectives

    def shards(self, part: str) -> bool:
        return part in self.phases and self.phases[part].sharded

    def passes_gradients(self, batch: BatchShape) -> dict[str, NDArray[np.bool_]]:
        """Whether a gradient must cross the backbone's boundary at each item, or enter it at each sample.

        It must where something before that point is trainable.
        """
        samples = np.full(len(batch), bool(self.backbone.trainable))
        passes = {BACKBONE: samples}
        for encoder in batch.encoders:
            items, trains = batch.items[encoder], bool(self.phases[encoder].trainable)
            passes[encoder] = np.full(len(items), trains)
            samples[items.sample] |= trains
        return passes | {generator: samples[batch.items[generator].sample] for generator in batch.generators}

    def trainable_parts(self, batch: BatchShape, rank: int) -> tuple[str, ...]:
        """A rank's parts that get a gradient. As in one process, the optimizer leaves the rest alone."""
        phases = [self.phases[name] for name in (BACKBONE, *batch.items)] if len(batch) else []
        stages = [phase.stages[at] for phase in phases for at in phase.stages_on(rank)]
        return tuple(dict.fromkeys(part for stage in stages for part in stage.trainable))

    def split_over_nodes(self) -> list[str]:
        """The phases with a TP group that spans several nodes."""
        return [
            name
            for name, phase in self.phases.items()
            if any(
                len({self.node_of_rank[rank] for rank in group}) > 1
                for group in phase.mesh.groups("tp")
                if phase.stages_on(group[0])
            )
        ]

    def process_groups(self) -> set[Sequence[int]]:
        """Every group of ranks that a collective may span, other than the whole world."""
        groups: set[Sequence[int]] = set()
        for phase in self.phases.values():
            for rank in filter(phase.stages_on, phase.mesh.ranks):
                optional = phase.tp_group(rank), phase.kv_group(rank), phase.embedding_group(rank)
                groups.update([phase.dp_group(rank), *(group for group in optional if len(group) > 1)])
        return groups

    def group(self, transfer: Transfer, rank: int) -> Sequence[int]:
        """The ranks that take part in one of this rank's transfers."""
        match transfer:
            case SendRecv():
                return transfer.source, transfer.target
            case ReduceScatterGradients(part) | AllGatherWeights(part):
                return self.phases[phase_of(part)].dp_group(rank)
            case AllReduceTensorParallel(part):
                return self.phases[phase_of(part)].tp_group(rank)
            case AllReduceEmbedding():
                return self.backbone.embedding_group(rank)
        return range(self.ranks)


def overlap_chunks(tokens: int, least: int) -> int:
    """The number of chunks of an overlapped collective, each of at `least` so many tokens."""
    return max(1, min(_MOST_CHUNKS, tokens // least))


def has_backward(plan: Plan, passes: Mapping[str, NDArray[np.bool_]], microbatch: Microbatch) -> bool:
    """Whether a microbatch has a backward pass at its stage. `passes` is from `Plan.passes_gradients`."""
    phase = plan.phases[microbatch.phase]
    if phase.stages[microbatch.stage].trainable:
        return True
    # Ranks that shard weights cannot differ in this.
    members = slice(None) if phase.sharded else list(microbatch.members)
    return microbatch.phase not in ENCODERS and bool(passes[microbatch.phase][members].any())


def exchanged_items(
    plan: Plan, batch: BatchShape, microbatch: Microbatch
) -> tuple[list[ItemKey], list[ItemKey]]:
    """The items whose embeddings a forward pass takes from another phase, and those that it gives."""
    phase, members = microbatch.phase, microbatch.members
    first, last = microbatch.stage == 0, microbatch.stage + 1 == len(plan.phases[phase].stages)
    if phase != BACKBONE:
        own = [(phase, item) for item in members]
        return ([], own if last else []) if phase in ENCODERS else (own if first else [], [])
    taken, given = (
        [(name, item) for name, items in batch.items_of(members, phases).items() for item in items]
        for phases in (batch.encoders if first else [], batch.generators if last else [])
    )
    return taken, given
