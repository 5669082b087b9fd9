"""Assigns samples and items to the data-parallel replicas of a pipeline, and packs them into microbatches."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import count

import numpy as np

from plait.core.parts import BACKBONE
from plait.core.plan import Plan, has_backward
from plait.core.program import Backward, Forward, Microbatch
from plait.core.shapes import BatchShape, Ints
from plait.cost.collectives import backbone_dp_seconds, count_gaps
from plait.cost.pass_time import PassTimer
from plait.schedule.assign.pack import LockstepStep, Queues, lockstep_steps, pack_shares
from plait.schedule.assign.prices import Prices, balance_seconds
from plait.schedule.assign.solvers.lpt import lpt

GlobalMicrobatch = Mapping[str, Sequence[LockstepStep]]
"""One microbatch of each backbone replica, and for each other phase the microbatches of their items."""


def count_replica_groups(plan: Plan) -> int:
    if any(phase.sharded for phase in plan.phases.values()):
        return 1
    return math.gcd(*(phase.dp for phase in plan.phases.values()))


def replica_group_of(plan: Plan, rank: int) -> int:
    """The number of a rank's replica group. A rank that no part uses is in the first."""
    for phase in (plan.backbone, *plan.phases.values()):
        if (replica := phase.replica_of(rank)) is not None:
            return replica * count_replica_groups(plan) // phase.dp
    return 0


def replicas_in_group(plan: Plan, name: str, number: int) -> Sequence[int]:
    """The replicas of a phase that belong to a replica group."""
    assert plan.pipeline
    phase = plan.phases[name]
    if plan.pipeline.nested and name != BACKBONE:
        # They lie on the backbone replica's ranks, at each device that their first stage spans.
        devices = range(plan.pipeline.depth // len(phase.stages))
        ranks = (rank for device in devices for rank in plan.backbone.ranks(device, number))
        return sorted({phase.mesh.coordinate(rank, "dp") for rank in ranks})
    size = phase.dp // count_replica_groups(plan)
    return range(number * size, (number + 1) * size)


def assign_samples(batch: BatchShape, plan: Plan) -> Ints:
    """Each sample's backbone replica: round-robin, or by DistTrain's intra-microbatch reordering."""
    assert plan.pipeline
    if not plan.pipeline.intra:
        return plan.round_robin(len(batch))
    return balance_seconds(Prices.of(batch, plan).of_samples(), plan)


class ReplicaGroup:
    """The replicas of every phase that work on the same samples. Each group is scheduled on its own."""

    def __init__(self, batch: BatchShape, plan: Plan, number: int) -> None:
        assert plan.pipeline
        self.batch, self.plan, self.pipeline, self.number = batch, plan, plan.pipeline, number
        self.passes_gradients = plan.passes_gradients(batch)
        self.phases = {name: plan.phases[name] for name in (*batch.encoders, BACKBONE, *batch.generators)}
        self.replicas = {name: replicas_in_group(plan, name, number) for name in self.phases}
        self._dummies = count(1)
        self._timers = {name: PassTimer.of(plan, name) for name in self.phases}
        self.all_gather_s, self.reduce_scatter_s = backbone_dp_seconds(plan)

    @cached_property
    def devices(self) -> list[range]:
        """The TP groups along the pipeline, where the group has a single backbone replica."""
        return [self.plan.backbone.ranks(device, self.number) for device in range(self.pipeline.depth)]

    def item_passes(self, samples: Sequence[int], phases: Sequence[str]) -> list[Microbatch]:
        """All these samples' items, as one microbatch for each of these phases."""
        return [Microbatch(name, tuple(ids)) for name, ids in self.batch.items_of(samples, phases).items()]

    def has_backward(self, microbatch: Microbatch) -> bool:
        return has_backward(self.plan, self.passes_gradients, microbatch)

    def tokens(self, microbatch: Microbatch) -> int:
        return self.batch.load(microbatch.phase, microbatch.members).tokens

    def weight_work(self, microbatch: Microbatch) -> float:
        """The seconds of the weight gradients that a split backward pass of the backbone defers."""
        load = self.batch.load(BACKBONE, microbatch.members)
        return self._timers[BACKBONE].weight_gradients(microbatch.stage, load)

    def gaps(self, action: Forward | Backward) -> tuple[int, float]:
        """The number of gaps in a backbone's pass, and the length of each."""
        backward, split = isinstance(action, Backward), isinstance(action, Backward) and action.split
        count = count_gaps(self.plan.backbone, action.microbatch.stage, backward=backward, split=split)
        return count, self._timers[BACKBONE].gap(self.tokens(action.microbatch))

    def can_slice(self, microbatch: Microbatch, backward: bool) -> bool:
        """Whether a pass may run in slices. A frozen encoder's backward pass, its projector's, may not."""
        name = microbatch.phase
        return self.plan.can_slice(name) and (not backward or name in self.phases[name].trainable)

    def work(self, microbatch: Microbatch, backward: bool) -> float:
        """A pass's seconds outside its gaps."""
        load = self.batch.load(microbatch.phase, microbatch.members)
        time = self._timers[microbatch.phase].time(microbatch.stage, load, backward=backward)
        return time.compute + time.tp_edges if microbatch.phase == BACKBONE else time.compute

    def total_work(self, microbatch: Microbatch) -> float:
        return self.work(microbatch, False) + self.work(microbatch, True)

    def pack(self, replica_of: Ints) -> Queues:
        shares = {
            replica: np.flatnonzero(replica_of == replica).tolist() for replica in self.replicas[BACKBONE]
        }
        # Sorted by first sample, since packing leaves the microbatches sorted by their longest.
        return {
            replica: sorted(queue, key=lambda microbatch: microbatch.members)
            for replica, queue in pack_shares(BACKBONE, shares, self.batch, self.plan).items()
        }

    def global_microbatches(self, queues: Queues) -> list[GlobalMicrobatch]:
        loads = {name: [0.0] * len(self.replicas[name]) for name in self.batch.items}
        global_microbatches: list[GlobalMicrobatch] = []
        for step in self._steps(BACKBONE, queues):
            samples = [sample for microbatch in step.values() for sample in microbatch.members]
            shared = {name: self._steps(name, self._share(name, samples, loads[name])) for name in loads}
            global_microbatches.append({BACKBONE: [step], **shared})
        return global_microbatches

    def _steps(self, name: str, queues: Queues) -> Sequence[LockstepStep]:
        return lockstep_steps(name, queues, self._dummies if self.phases[name].sharded else None)

    def _share(self, name: str, samples: Sequence[int], loads: list[float]) -> Queues:
        """Divides these samples' items among a phase's replicas: by cost, or whole samples round-robin."""
        table, replicas = self.batch.items[name], self.replicas[name]
        work: dict[tuple[int, ...], float]
        if self.pipeline.intra:
            work = {(at,): self.work(Microbatch(name, (at,)), False) for at in table.of_samples(samples)}
        else:
            work = {tuple(items): 1.0 for sample in samples if (items := table.of_sample(sample))}
        largest_first = sorted(work, key=work.__getitem__, reverse=True)
        shares: dict[int, list[int]] = {replica: [] for replica in replicas}
        for members, at in zip(largest_first, lpt(map(work.__getitem__, largest_first), loads), strict=True):
            shares[replicas[at]] += members
        return pack_shares(name, shares, self.batch, self.plan)
