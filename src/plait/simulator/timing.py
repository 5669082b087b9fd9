"""The seconds that actions take on a cluster."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from plait.core.parts import BACKBONE, ENCODERS, phase_of
from plait.core.phases import Phase
from plait.core.plan import Plan, overlap_chunks
from plait.core.program import (
    Backward,
    Computation,
    Exchange,
    Forward,
    GatherWeights,
    Message,
    Microbatch,
    ReduceGradients,
    Slices,
    SumTied,
    Transfer,
    Update,
    WeightGradients,
)
from plait.core.shapes import BatchShape
from plait.cost.cluster import Cluster
from plait.cost.slices import Slicing, count_gaps
from plait.simulator.play import Timing

_FP32_BYTES = 4
# Scaling, AdamW and the cast read and write the gradient, two moments and the weight about this much.
_UPDATE_BYTES = 44
# Of a block's matrices, the share that ends its attention and its MLP.
_NARROWING_SHARE = 1 / 3


class ClusterTiming(Timing):
    def __init__(self, batch: BatchShape, plan: Plan, cluster: Cluster, number_bytes: int) -> None:
        self.batch, self.plan, self.cluster, self.number_bytes = batch, plan, cluster, number_bytes

    def computing(self, action: Computation | Update, rank: int) -> float:
        if isinstance(action, Update):
            shards = (
                self._parameters(part, rank) / self.plan.phases[phase_of(part)].dp for part in action.parts
            )
            return _UPDATE_BYTES * sum(shards) / self.cluster.gpu.memory_bandwidth
        whole, microbatch = action.whole if isinstance(action, Slices) else action, action.microbatch
        if isinstance(whole, WeightGradients):
            return self._products(microbatch)
        backward = isinstance(whole, Backward)
        stage = self.plan.phases[microbatch.phase].stages[microbatch.stage]
        seconds = (stage.backward if backward else stage.forward).of(
            self.batch.load(microbatch.phase, microbatch.members)
        )
        if isinstance(action, Slices) or (isinstance(action, Forward | Backward) and action.done):
            slicing = Slicing.of(seconds, microbatch, backward, self.batch, self.plan)
            return slicing.length(
                action.slices if isinstance(action, Slices) else range(action.done, slicing.count)
            )
        return (
            seconds - self._products(microbatch) if isinstance(whole, Backward) and whole.split else seconds
        )

    def hidden(self, filler: Slices, host: Computation, rank: int) -> float:
        backward, split = isinstance(host, Backward), isinstance(host, Backward) and host.split
        gaps = count_gaps(self.plan.backbone, host.microbatch.stage, backward=backward, split=split)
        room = self._tensor_stall(host, self.plan.backbone, rank) * len(filler.gaps) / gaps
        return min(room, self.computing(filler, rank))

    def _products(self, microbatch: Microbatch) -> float:
        stage = self.plan.phases[microbatch.phase].stages[microbatch.stage]
        return stage.products.of(self.batch.load(microbatch.phase, microbatch.members))

    def stalls(self, action: Computation, rank: int) -> Mapping[str, float]:
        name = action.microbatch.phase
        phase = self.plan.phases[name]
        learns = name in phase.stages[action.microbatch.stage].trainable
        if isinstance(action, Backward) and name in ENCODERS and not learns:
            return {}
        stalls = {"tensor": self._tensor_stall(action, phase, rank)} if phase.tp > 1 else {}
        if phase.sharded:
            size = phase.stages[action.microbatch.stage].sizes[name]
            widths = {
                "weights": self.number_bytes,
                "gradients": _FP32_BYTES * (learns and isinstance(action, Backward)),
            }
            moving = {
                cause: size.blocks
                * self.cluster.ring_seconds(
                    width * size.parameters / (size.blocks * phase.tp), phase.copies(rank)
                )
                for cause, width in widths.items()
                if width
            }
            # Each block's weights come while the one before computes.
            exposed = _exposed(sum(moving.values()), self.computing(action, rank), size.blocks)
            stalls |= {cause: exposed * seconds / sum(moving.values()) for cause, seconds in moving.items()}
        return stalls

    def _tensor_stall(self, action: Computation, phase: Phase, rank: int) -> float:
        microbatch = action.microbatch
        size = phase.stages[microbatch.stage].sizes[microbatch.phase]
        tokens = self.batch.load(microbatch.phase, microbatch.members).tokens
        chunks = overlap_chunks(tokens) if self.plan.overlap else 1
        ring = self.cluster.ring_seconds(
            tokens * phase.width * self.number_bytes / chunks, phase.tensor_group(rank)
        )
        products = self._products(microbatch)
        # In each direction a block gathers its rows twice and scatters them twice. A sum is one of each.
        twice, narrowing = 2 * size.blocks * chunks * ring * bool(tokens), products * _NARROWING_SHARE
        if phase.sequence_parallel:
            forward = _exposed(twice, narrowing, chunks) + _exposed(twice, products - narrowing, chunks)
        else:
            forward = _exposed(2 * twice, narrowing, chunks)
        if not isinstance(action, Backward):
            return forward
        backward = forward
        if phase.sequence_parallel and microbatch.phase in phase.trainable and not action.split:
            # Inputs are gathered again beside one product, and their gradients scattered beside the other.
            backward = _exposed(twice, narrowing, chunks) + 2 * max(0.0, twice - (products - narrowing))
        return backward + forward * (phase.recompute == "full")

    def moving(self, sides: Sequence[Transfer], group: Sequence[int]) -> tuple[float, float]:
        ring, transfer = self.cluster.ring_seconds, sides[0]
        match transfer:
            case Message():
                rate, latency = self.cluster.link(transfer.source, transfer.target)
                return self._bytes(transfer.phase, transfer.members, transfer.stage) / rate, latency
            case Exchange():
                return self._all_to_all(sides, group), ring(0, group)
            case ReduceGradients(part):
                return ring(_FP32_BYTES * self._parameters(part, group[0]), group), 0.0
            case GatherWeights(part):
                return ring(self.number_bytes * self._parameters(part, group[0]), group), 0.0
            case SumTied():
                backbone = self.plan.backbone
                size = backbone.stages[0].sizes[BACKBONE].vocabulary / (
                    backbone.tp * (backbone.dp if backbone.sharded else 1)
                )
                return 2 * ring(_FP32_BYTES * size, group), 0.0
        # A few numbers go up a tree and down again.
        return 2 * (len(group) - 1).bit_length() * self.cluster.link(group[0], group[-1])[1], 0.0

    def _all_to_all(self, sides: Sequence[Transfer], group: Sequence[int]) -> float:
        """The busiest rank's time on its slower kind of link, in or out."""
        busy: dict[tuple[int, bool, float], float] = defaultdict(float)
        for source, side in zip(group, sides, strict=True):
            assert isinstance(side, Exchange)
            for target, items in side.sends:
                rate, _ = self.cluster.link(source, target)
                for end in ((source, True, rate), (target, False, rate)):
                    busy[end] += self._bytes(side.phase, items, None) / rate
        return max(busy.values(), default=0.0)

    def _bytes(self, phase: str, members: Sequence[int], stage: int | None) -> float:
        if stage is None:
            rows, width = self.batch.items[phase].backbone_tokens, float(self.plan.backbone.width)
        else:
            rows, width = (
                self.batch.tokens_of(phase),
                self.plan.phases[phase].width / self.plan.phases[phase].tp,
            )
        return int(rows[list(members)].sum()) * width * self.number_bytes

    def _parameters(self, part: str, rank: int) -> float:
        return self.plan.phases[phase_of(part)].parameters_on(rank).get(part, 0)


def _exposed(moving: float, computing: float, chunks: int) -> float:
    """How much longer than the computing both take, when one chunk moves while another is computed on."""
    return max(moving, computing) + min(moving, computing) / chunks - computing
