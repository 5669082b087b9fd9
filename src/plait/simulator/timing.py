"""The seconds that actions take on a cluster."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from plait.core.parts import BACKBONE, ENCODERS, phase_of
from plait.core.phases import Phase
from plait.core.plan import Plan
from plait.core.program import (
    AllGatherWeights,
    AllReduceEmbedding,
    AllToAll,
    Backward,
    Computation,
    Forward,
    Microbatch,
    ReduceScatterGradients,
    SendRecv,
    Slices,
    Transfer,
    Update,
    WeightGradients,
)
from plait.core.shapes import BatchShape
from plait.cost.cluster import Cluster
from plait.cost.collectives import TensorStalls, exposed
from plait.cost.memory import FP32_BYTES, UPDATE_BYTES
from plait.cost.pass_time import pass_seconds
from plait.cost.slices import Slicing, count_edge_rings, count_gaps
from plait.simulator.play import Timing


class ClusterTiming(Timing):
    def __init__(self, batch: BatchShape, plan: Plan, cluster: Cluster) -> None:
        self.batch, self.plan, self.cluster, self.element_bytes = batch, plan, cluster, plan.element_bytes
        self.hides_transfers = cluster.gpu.hides_transfers

    def computing(self, action: Computation | Update, rank: int) -> float:
        if isinstance(action, Update):
            shards = (
                self._parameters(part, rank) / self.plan.phases[phase_of(part)].dp for part in action.parts
            )
            return UPDATE_BYTES * sum(shards) / self.cluster.gpu.memory_bandwidth
        whole, microbatch = action.whole if isinstance(action, Slices) else action, action.microbatch
        if isinstance(whole, WeightGradients):
            return self._weight_gradients(microbatch)
        backward = isinstance(whole, Backward)
        stage = self.plan.phases[microbatch.phase].stages[microbatch.stage]
        load = self.batch.load(microbatch.phase, microbatch.members)
        seconds = pass_seconds(self.plan, stage, load, backward=backward)
        if isinstance(action, Slices) or (isinstance(action, Forward | Backward) and action.done):
            slicing = Slicing.of(seconds, microbatch, backward, self.batch, self.plan)
            return slicing.length(
                action.slices if isinstance(action, Slices) else range(action.done, slicing.count)
            )
        return (
            seconds - self._weight_gradients(microbatch)
            if isinstance(whole, Backward) and whole.split
            else seconds
        )

    def hidden(self, filler: Slices, host: Computation, rank: int) -> float:
        backward, split = isinstance(host, Backward), isinstance(host, Backward) and host.split
        gaps = count_gaps(self.plan.backbone, host.microbatch.stage, backward=backward, split=split)
        room = self._tensor_stall(host, self.plan.backbone, rank) * len(filler.gaps) / gaps
        return min(room, self.computing(filler, rank)) * self.cluster.gpu.hides_transfers

    def _weight_gradients(self, microbatch: Microbatch) -> float:
        stage = self.plan.phases[microbatch.phase].stages[microbatch.stage]
        return stage.weight_gradients(microbatch.phase).of(
            self.batch.load(microbatch.phase, microbatch.members)
        )

    def _products(self, microbatch: Microbatch) -> float:
        stage = self.plan.phases[microbatch.phase].stages[microbatch.stage]
        return stage.matmuls.of(self.batch.load(microbatch.phase, microbatch.members))

    def stalls(self, action: Computation, rank: int) -> Mapping[str, float]:
        name = action.microbatch.phase
        phase = self.plan.phases[name]
        learns = name in phase.stages[action.microbatch.stage].trainable
        if isinstance(action, Backward) and name in ENCODERS and not learns:
            return {}
        stalls = {}
        if phase.tp > 1:
            stalls["tensor"] = self._tensor_stall(action, phase, rank) + self._edges(
                action.microbatch, phase, rank
            )
        if phase.sharded:
            size = phase.stages[action.microbatch.stage].sizes[name]
            widths = {
                "weights": self.element_bytes * size.parameters,
                "gradients": FP32_BYTES
                * size.trainable_parameters
                * (learns and isinstance(action, Backward)),
            }
            moving = {
                cause: size.blocks
                * self.cluster.ring_seconds(width / (size.blocks * phase.tp), phase.dp_group(rank))
                for cause, width in widths.items()
                if width
            }
            # Each block's weights come while the one before computes.
            beside = self.computing(action, rank) * self.cluster.gpu.hides_transfers
            stall = exposed(sum(moving.values()), beside, size.blocks)
            stalls |= {cause: stall * seconds / sum(moving.values()) for cause, seconds in moving.items()}
        return stalls

    def _edges(self, microbatch: Microbatch, phase: Phase, rank: int) -> float:
        if not (count := count_edge_rings(phase, microbatch.stage)):
            return 0.0
        tokens = self.batch.load(microbatch.phase, microbatch.members).tokens
        return count * self.cluster.ring_seconds(
            tokens * phase.width * self.element_bytes, phase.tp_group(rank)
        )

    def _tensor_stall(self, action: Computation, phase: Phase, rank: int) -> float:
        microbatch = action.microbatch
        size = phase.stages[microbatch.stage].sizes[microbatch.phase]
        tokens = self.batch.load(microbatch.phase, microbatch.members).tokens
        chunks = self.plan.chunks(tokens)
        ring = self.cluster.ring_seconds(
            tokens * phase.width * self.element_bytes / chunks, phase.tp_group(rank)
        )
        stalls = TensorStalls(
            2 * size.blocks * chunks * ring * bool(tokens),
            self._products(microbatch) * self.cluster.gpu.hides_transfers,
            chunks,
            phase.sequence_parallel,
        )
        if not isinstance(action, Backward):
            return max(0.0, stalls.forward - self._awaiting_launches(microbatch, backward=False))
        with_weights = microbatch.phase in phase.trainable and not action.split
        stall = stalls.backward(with_weights=with_weights, recomputes=phase.recompute == "full")
        return max(0.0, stall - self._awaiting_launches(microbatch, backward=True))

    def _awaiting_launches(self, microbatch: Microbatch, *, backward: bool) -> float:
        """The seconds of a pass in which the device waits for the host anyway."""
        if not self.plan.execution:
            return 0.0
        stage = self.plan.phases[microbatch.phase].stages[microbatch.stage]
        load = self.batch.load(microbatch.phase, microbatch.members)
        kernels = (stage.backward if backward else stage.forward).of(load)
        return pass_seconds(self.plan, stage, load, backward=backward) - kernels

    def moving(self, sides: Mapping[int, Transfer], group: Sequence[int]) -> tuple[float, float]:
        ring, transfer = self.cluster.ring_seconds, next(iter(sides.values()))
        match transfer:
            case SendRecv():
                link = self.cluster.link(transfer.source, transfer.target)
                return self._bytes(
                    transfer.phase, transfer.members, transfer.stage
                ) / link.bandwidth, link.latency
            case AllToAll():
                return self._all_to_all(sides), ring(0, group)
            case ReduceScatterGradients(part):
                return ring(FP32_BYTES * self._parameters(part, group[0]), group), 0.0
            case AllGatherWeights(part):
                return ring(self.element_bytes * self._parameters(part, group[0]), group), 0.0
            case AllReduceEmbedding():
                backbone = self.plan.backbone
                size = backbone.stages[0].sizes[BACKBONE].vocabulary / (backbone.tp * backbone.dp)
                return 2 * ring(FP32_BYTES * size, group), 0.0
        # A few numbers go up a tree and down again.
        return 2 * (len(group) - 1).bit_length() * self.cluster.link(group[0], group[-1]).latency, 0.0

    def _all_to_all(self, sides: Mapping[int, Transfer]) -> float:
        """The busiest rank's time on its slower kind of link, in or out."""
        busy: dict[tuple[int, int, float], float] = defaultdict(float)
        for rank, side in sides.items():
            assert isinstance(side, AllToAll)
            for outward, route in enumerate((side.receives, side.sends)):
                for peer, items in route:
                    rate = self.cluster.link(rank, peer).bandwidth
                    busy[rank, outward, rate] += self._bytes(side.phase, items, None) / rate
        return max(busy.values(), default=0.0)

    def _bytes(self, phase: str, members: Sequence[int], stage: int | None) -> float:
        if stage is None:
            rows, width = self.batch.items[phase].backbone_tokens, float(self.plan.backbone.exchanged_width)
        else:
            rows = self.batch.tokens_of(phase)
            width = self.plan.phases[phase].width_into(stage) / self.plan.phases[phase].tp
        return sum(map(rows.item, members)) * width * self.element_bytes

    def _parameters(self, part: str, rank: int) -> float:
        return self.plan.phases[phase_of(part)].parameters_on(rank, trainable=True).get(part, 0)
