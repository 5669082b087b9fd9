"""The seconds of the collectives of tensor and data parallelism, and how much of them a pass cannot hide."""

from dataclasses import dataclass

from plait.core.parts import BACKBONE
from plait.core.phases import Phase
from plait.core.plan import Plan, Ring
from plait.cost.memory import FP32_BYTES

# The share of a block's matmuls that is row-parallel: the last one of attention and of the MLP.
_ROW_PARALLEL_SHARE = 1 / 3


def all_gather_seconds(parameters: float, element_bytes: int, ring: Ring, pieces: int = 1) -> float:
    """The time to all-gather weights over a DP group. FSDP moves them in `pieces`, one for each block."""
    return pieces * ring.seconds(element_bytes * parameters / pieces)


def reduce_scatter_seconds(parameters: float, ring: Ring, pieces: int = 1) -> float:
    """The time to reduce-scatter gradients, which are in fp32, over a DP group."""
    return pieces * ring.seconds(FP32_BYTES * parameters / pieces)


def backbone_dp_seconds(plan: Plan) -> tuple[float, float]:
    """The seconds of a step's all-gather and reduce-scatter, on the backbone's first rank."""
    backbone = plan.backbone
    if not backbone.trainable:
        return 0.0, 0.0
    parameters = backbone.parameters_on(backbone.ranks(0, 0)[0], trainable=True).get(BACKBONE, 0)
    ring = plan.links_of(BACKBONE).dp
    return all_gather_seconds(parameters, plan.element_bytes, ring), reduce_scatter_seconds(parameters, ring)


def exposed(moving: float, computing: float, chunks: int) -> float:
    """The communication that is not hidden, when one chunk moves while another is computed on."""
    return max(moving, computing) + min(moving, computing) / chunks - computing


@dataclass(frozen=True)
class TensorStalls:
    """In each direction a block has two all-gathers and two reduce-scatters. An all-reduce is one of each."""

    gathers: float
    """The seconds of a pass's all-gathers, which are also those of its reduce-scatters."""
    matmuls: float
    """The seconds of the matmuls that can overlap them."""
    chunks: int
    sequence_parallel: bool

    @property
    def forward(self) -> float:
        row_parallel = self.matmuls * _ROW_PARALLEL_SHARE
        if not self.sequence_parallel:
            return exposed(2 * self.gathers, row_parallel, self.chunks)
        column_parallel = self.matmuls - row_parallel
        return sum(exposed(self.gathers, each, self.chunks) for each in (row_parallel, column_parallel))

    def backward(self, *, with_weights: bool, recomputes: bool) -> float:
        own, row_parallel = self.forward, self.matmuls * _ROW_PARALLEL_SHARE
        if self.sequence_parallel and with_weights:
            # Inputs are gathered again during one matmul, and their gradients scattered during the other.
            beyond = max(0.0, self.gathers - (self.matmuls - row_parallel))
            own = exposed(self.gathers, row_parallel, self.chunks) + 2 * beyond
        return own + self.forward if recomputes else own


def count_gaps(backbone: Phase, stage: int, *, backward: bool, split: bool = False) -> int:
    """A gap is a TP collective in a pass's blocks that none of the pass's own matmuls overlap."""
    if backbone.tp == 1:
        return 0
    with_weights = backward and not split and BACKBONE in backbone.trainable
    per_block = 4 if backbone.sequence_parallel and not with_weights else 2
    return len(backbone.stages[stage].blocks) * per_block


def count_edge_collectives(phase: Phase, stage: int) -> int:
    """A pass's all-gathers and reduce-scatters outside its blocks: for the embedding, and for its output."""
    first, last = stage == 0, stage + 1 == len(phase.stages)
    embeds = first and any(size.vocabulary for size in phase.stages[stage].sizes.values())
    gathers = last if phase.sequence_parallel else not first
    return (2 if embeds else 0) + (1 if gathers else 0)
