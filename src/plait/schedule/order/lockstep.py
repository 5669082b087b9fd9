"""A step without a pipeline, under tensor parallelism or FSDP: phase after phase, as in OrchMLLM.

Both put collectives inside the passes. So every all-to-all stands at the same place among them
on all ranks, and the replicas of a sharded phase run the same number of passes.
"""

from collections.abc import Sequence
from itertools import count

import numpy as np
from numpy.typing import NDArray

from plait.core.parts import BACKBONE
from plait.core.program import (
    Action,
    AllGatherWeights,
    AllReduceTensorParallel,
    Microbatch,
    Post,
    ReduceScatterGradients,
    Transfer,
    Wait,
)
from plait.schedule.assign.by_phase import Assignment
from plait.schedule.assign.pack import LockstepStep, Queues, lockstep_steps, pack_shares
from plait.schedule.lower.flat import complete, ending
from plait.schedule.lower.routes import exchanges
from plait.schedule.order.passes import PassMaker


class Lockstep:
    def __init__(self, assignment: Assignment) -> None:
        self.assignment, self.batch, self.plan = assignment, assignment.batch, assignment.plan
        generates = np.zeros(len(self.batch), dtype=bool)
        for phase in self.batch.generators:
            generates[self.batch.items[phase].sample] = True
        self._generates, self._dummies = generates, count(1)
        self._shared_steps: dict[tuple[str, bool], Sequence[tuple[LockstepStep, int]]] = {}

    def program(self, rank: int) -> list[Action]:
        batch, plan, passes = self.batch, self.plan, PassMaker(self.batch, self.plan)
        routed = list(exchanges(self.assignment, rank))

        def moving(phases: Sequence[str], gradients: bool) -> list[Transfer]:
            return [each for each in routed if each.phase in phases and each.gradients == gradients]

        def own(phases: Sequence[str], generating: bool = False) -> list[Microbatch]:
            return [each for phase in phases for each in self._microbatches(phase, generating, rank, passes)]

        encoded, generating = passes.hold(own(batch.encoders)), passes.hold(own([BACKBONE], generating=True))
        conditions, returning = moving(batch.generators, False), moving(batch.generators, True)
        # The samples that generate no image hide both of the generator's all-to-alls.
        rest = own([BACKBONE])
        # The backbone's all-gather and reduce-scatter may overlap the encoders' work.
        gather = [AllGatherWeights(BACKBONE)] if plan.overlaps_dp_collectives and len(batch) else []
        early = [BACKBONE] if plan.backbone.trainable and not plan.backbone.sharded and len(batch) else []
        reduction = [ReduceScatterGradients(part) for part in early]
        return [
            *map(Post, gather),
            *encoded,
            *map(Wait, gather),
            *complete(moving(batch.encoders, False)),
            *generating,
            *map(Post, conditions),
            *passes.at_once(rest[: len(rest) // 2]),
            *map(Wait, conditions),
            *passes.at_once(own(batch.generators)),
            *map(Post, returning),
            *passes.at_once(rest[len(rest) // 2 :]),
            *map(Wait, returning),
            *passes.release(generating),
            *complete(moving(batch.encoders, True)),
            *complete([AllReduceTensorParallel(part) for part in early if plan.backbone.tp > 1]),
            *map(Post, reduction),
            *passes.release(encoded),
            *map(Wait, reduction),
            *ending(batch, plan, rank, early),
        ]

    def _microbatches(
        self, name: str, generating: bool, rank: int, passes: PassMaker
    ) -> Sequence[Microbatch]:
        phase = self.plan.phases[name]
        leader = phase.tp_group(rank)[0]
        if not phase.sharded:
            return self._packed(name, generating, [leader])[leader]
        if (name, generating) not in self._shared_steps:
            queues = self._packed(name, generating, phase.dp_group(leader))
            steps = lockstep_steps(name, queues, self._dummies)
            # Not `passes.size`, which would keep a record of every rank's every microbatch.
            tokens = self.batch.tokens_of(name).item
            self._shared_steps[name, generating] = [
                (step, max(sum(map(tokens, each.members)) for each in step.values())) for step in steps
            ]
        # All must keep a step's activations, or none, so each is charged the largest.
        own = {step[leader]: largest for step, largest in self._shared_steps[name, generating]}
        passes.charged |= own
        return list(own)

    def _packed(self, name: str, generating: bool, leaders: Sequence[int]) -> Queues:
        rank_of = self.assignment.rank_of[name]
        wanted: NDArray[np.bool_] | bool = self._generates == generating if name == BACKBONE else True
        members = np.flatnonzero(np.isin(rank_of, leaders) & wanted)
        shares: dict[int, list[int]] = {leader: [] for leader in leaders}
        for member, leader in zip(members.tolist(), rank_of[members].tolist(), strict=True):
            shares[leader].append(member)
        return pack_shares(name, shares, self.batch, self.plan)
