"""The seconds that actions take on a cluster."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from plait.core.parts import BACKBONE, phase_of
from plait.core.plan import Plan
from plait.core.program import (
    AllGatherWeights,
    AllReduceEmbedding,
    AllToAll,
    Backward,
    Computation,
    Forward,
    ReduceScatterGradients,
    SendRecv,
    Slices,
    Transfer,
    Update,
    WeightGradients,
)
from plait.core.shapes import BatchShape
from plait.cost.cluster import Cluster
from plait.cost.collectives import all_gather_seconds, count_gaps, reduce_scatter_seconds
from plait.cost.memory import UPDATE_BYTES
from plait.cost.pass_time import PassTime, PassTimer
from plait.cost.slices import Slicing
from plait.simulator.play import Timing


class ClusterTiming(Timing):
    def __init__(self, batch: BatchShape, plan: Plan, cluster: Cluster) -> None:
        self.batch, self.plan, self.cluster = batch, plan, cluster
        self.hides_transfers = cluster.gpu.hides_transfers
        self._timers: dict[tuple[str, int], PassTimer] = {}

    def computing(self, action: Computation | Update, rank: int) -> float:
        if isinstance(action, Update):
            shards = (
                self._parameters(part, rank) / self.plan.phases[phase_of(part)].dp for part in action.parts
            )
            return UPDATE_BYTES * sum(shards) / self.cluster.gpu.memory_bandwidth
        whole, microbatch = action.whole if isinstance(action, Slices) else action, action.microbatch
        if isinstance(whole, WeightGradients):
            load = self.batch.load(microbatch.phase, microbatch.members)
            return self._timer(microbatch.phase, rank).weight_gradients(microbatch.stage, load)
        seconds = self._time(whole, rank).compute
        if isinstance(action, Slices) or (isinstance(action, Forward | Backward) and action.done):
            slicing = Slicing.of(seconds, microbatch, isinstance(whole, Backward), self.batch, self.plan)
            return slicing.length(
                action.slices if isinstance(action, Slices) else range(action.done, slicing.count)
            )
        return seconds

    def stalls(self, action: Computation, rank: int) -> Mapping[str, float]:
        time = self._time(action, rank)
        stalls = {
            "tensor": time.tp_blocks + time.tp_edges,
            "weights": time.fsdp_weights,
            "gradients": time.fsdp_gradients,
        }
        return {cause: seconds for cause, seconds in stalls.items() if seconds}

    def hidden(self, filler: Slices, host: Computation, rank: int) -> float:
        if not self.hides_transfers:
            return 0.0
        backward, split = isinstance(host, Backward), isinstance(host, Backward) and host.split
        gaps = count_gaps(self.plan.backbone, host.microbatch.stage, backward=backward, split=split)
        return min(self._time(host, rank).tp_blocks * len(filler.gaps) / gaps, self.computing(filler, rank))

    def moving(self, sides: Mapping[int, Transfer], group: Sequence[int]) -> tuple[float, float]:
        ring, transfer = self.cluster.ring, next(iter(sides.values()))
        match transfer:
            case SendRecv(source=source, target=target, phase=phase, members=members, stage=stage):
                link = self.cluster.link(source, target)
                return self._bytes(phase, members, stage) / link.bandwidth, link.latency
            case AllToAll():
                return self._all_to_all(sides), ring(group).latency
            case ReduceScatterGradients(part):
                return reduce_scatter_seconds(self._parameters(part, group[0]), ring(group)), 0.0
            case AllGatherWeights(part):
                parameters = self._parameters(part, group[0])
                return all_gather_seconds(parameters, self.plan.element_bytes, ring(group)), 0.0
            case AllReduceEmbedding():
                backbone = self.plan.backbone
                shard = backbone.stages[0].sizes[BACKBONE].vocabulary / (backbone.tp * backbone.dp)
                return 2 * reduce_scatter_seconds(shard, ring(group)), 0.0
        # A few scalars go up a tree and down again.
        return 2 * (len(group) - 1).bit_length() * self.cluster.link(group[0], group[-1]).latency, 0.0

    def _timer(self, name: str, rank: int) -> PassTimer:
        """Each rank has its own links, since some groups may span more nodes than others."""
        if (name, rank) not in self._timers:
            links = self.cluster.links(self.plan.phases[name].mesh, rank)
            self._timers[name, rank] = PassTimer.of(self.plan, name, links)
        return self._timers[name, rank]

    def _time(self, action: Computation, rank: int) -> PassTime:
        microbatch = action.microbatch
        load = self.batch.load(microbatch.phase, microbatch.members)
        backward, split = isinstance(action, Backward), isinstance(action, Backward) and action.split
        return self._timer(microbatch.phase, rank).time(
            microbatch.stage, load, backward=backward, split=split
        )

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
            tokens, width = self.batch.items[phase].backbone_tokens, float(self.plan.backbone.exchanged_width)
        else:
            tokens = self.batch.tokens_of(phase)
            width = self.plan.phases[phase].width_into(stage) / self.plan.phases[phase].tp
        return sum(map(tokens.item, members)) * width * self.plan.element_bytes

    def _parameters(self, part: str, rank: int) -> float:
        return self.plan.phases[phase_of(part)].parameters_on(rank, trainable=True).get(part, 0)
