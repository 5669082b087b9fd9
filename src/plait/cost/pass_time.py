"""The one price of a pass, for the balancer, the scheduler, the simulator and the planner."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from plait.core.parts import BACKBONE, ENCODERS
from plait.core.phases import Cost, Phase, Stage
from plait.core.plan import Links, Plan
from plait.core.shapes import Load
from plait.cost.collectives import (
    TensorStalls,
    all_gather_seconds,
    count_edge_collectives,
    count_gaps,
    exposed,
    reduce_scatter_seconds,
)


class PassTime(NamedTuple):
    """A pass's seconds on each of its ranks. All but `compute` are stalls for collectives."""

    compute: float
    """Its kernels, or the host's time to launch them if that is longer."""
    tp_blocks: float = 0.0
    tp_edges: float = 0.0
    """The exposed TP collectives inside its blocks, and outside them."""
    fsdp_weights: float = 0.0
    fsdp_gradients: float = 0.0
    """The exposed all-gathers and reduce-scatters of FSDP."""

    @property
    def seconds(self) -> float:
        return sum(self)


@dataclass(frozen=True)
class PassTimer:
    """Times the passes of one phase."""

    name: str
    phase: Phase
    links: Links
    element_bytes: int
    chunks: Callable[[int], int]
    """The number of chunks in which a TP collective of so many tokens moves."""

    @classmethod
    def of(cls, plan: Plan, name: str, links: Links | None = None) -> "PassTimer":
        return cls(name, plan.phases[name], links or plan.links_of(name), plan.element_bytes, plan.chunks)

    def time(self, at: int, load: Load, *, backward: bool, split: bool = False) -> PassTime:
        """A pass through stage `at`. A `split` backward pass leaves out its weight gradients."""
        phase, stage = self.phase, self.phase.stages[at]
        kernels = (stage.backward if backward else stage.forward).of(load)
        chunks = self.chunks(load.tokens)
        whole = max(kernels, stage.launches[backward].of(chunks))
        compute = whole - self.weight_gradients(at, load) if split else whole
        # A frozen encoder's backward pass is only its projector's, which has no collectives.
        if not phase.has_collectives or (backward and self.name in ENCODERS and not self._trains(stage)):
            return PassTime(compute)
        blocks = edges = 0.0
        if phase.tp > 1:
            # While the device waits for the host, collectives cost nothing more.
            blocks = max(0.0, self._tp_stall(stage, load, chunks, backward, split) - (whole - kernels))
            edges = count_edge_collectives(phase, at) * self._tp_collective(load.tokens)
        return PassTime(compute, blocks, edges, *self._fsdp_stalls(stage, compute, backward))

    def weight_gradients(self, at: int, load: Load) -> float:
        return self.phase.stages[at].weight_gradients(self.name).of(load)

    def gap(self, tokens: int) -> float:
        """The length of a gap if matmuls hide all chunks but one: an all-gather, or else an all-reduce."""
        chunk = self._tp_collective(tokens, self.chunks(tokens))
        return chunk if self.phase.sequence_parallel else 2 * chunk

    def per_token(self, *, backward: bool) -> Cost:
        """Items' price through all stages, with a full microbatch's overheads spread over its tokens."""
        cost = self.phase.backward if backward else self.phase.forward
        if cost == Cost():
            return cost
        full, stages = Load(self.phase.microbatch_tokens, 0), range(len(self.phase.stages))
        seconds = cost.of(full)
        if self.name == BACKBONE:
            gaps = sum(count_gaps(self.phase, at, backward=backward) for at in stages)
            seconds += gaps * self.gap(full.tokens)
        chunks = self.chunks(full.tokens)
        seconds = max(seconds, sum(each.launches[backward].of(chunks) for each in self.phase.stages))
        return replace(cost, linear=seconds / full.tokens, fixed=0.0)

    def _trains(self, stage: Stage) -> bool:
        return self.name in stage.trainable

    def _tp_collective(self, tokens: int, chunks: int = 1) -> float:
        return self.links.tp.seconds(tokens * self.phase.width * self.element_bytes / chunks)

    def _tp_stall(self, stage: Stage, load: Load, chunks: int, backward: bool, split: bool) -> float:
        if not load.tokens:
            return 0.0
        gathers = 2 * len(stage.blocks) * chunks * self._tp_collective(load.tokens, chunks)
        matmuls = stage.matmuls.of(load) if self.links.asynchronous else 0.0
        stalls = TensorStalls(gathers, matmuls, chunks, self.phase.sequence_parallel)
        if not backward:
            return stalls.forward
        recomputes = self.phase.recompute == "full"
        return stalls.backward(with_weights=self._trains(stage) and not split, recomputes=recomputes)

    def _fsdp_stalls(self, stage: Stage, compute: float, backward: bool) -> tuple[float, float]:
        """Each block's weights are prefetched while the block before it computes."""
        if not self.phase.sharded or self.name not in stage.sizes:
            return 0.0, 0.0
        size, tp, ring = stage.sizes[self.name], self.phase.tp, self.links.dp
        weights, gradients = (
            all_gather_seconds(size.parameters / tp, self.element_bytes, ring, size.blocks),
            0.0,
        )
        if backward and self._trains(stage):
            gradients = reduce_scatter_seconds(size.trainable_parameters / tp, ring, size.blocks)
        moving = weights + gradients
        stall = exposed(moving, compute if self.links.asynchronous else 0.0, size.blocks)
        return (stall * weights / moving, stall * gradients / moving) if moving else (0.0, 0.0)
