"""Adds the transfers and the update to one rank's ordered computations.

Every rank posts, and waits for, the same transfers in the same order, whether or not it has work of its
own. Within that order each is posted as soon as its payload exists, and waited for only when it is needed.
"""

from collections.abc import Collection, Iterator, Sequence
from itertools import accumulate

from plait.core.parts import BACKBONE, phase_of
from plait.core.plan import Plan
from plait.core.program import (
    Action,
    AllGatherWeights,
    AllReduceEmbedding,
    AllReduceTensorParallel,
    AllReduceTotals,
    AllToAll,
    Backward,
    Computation,
    Post,
    Recompute,
    ReduceScatterGradients,
    Route,
    Transfer,
    Update,
    Wait,
)
from plait.core.shapes import BatchShape
from plait.schedule.assign.by_phase import Assignment
from plait.schedule.lower.routes import enters_backbone, exchanges

# A transfer, with the numbers of computations that must come before its post, and may come before its wait.
Window = tuple[Transfer, int, int]


def lower(computations: Sequence[Computation], assignment: Assignment, rank: int) -> list[Action]:
    batch, plan = assignment.batch, assignment.plan
    if not len(batch):
        return []
    places = _Places(computations, batch)
    windows = [places.of_gather()] if plan.overlaps_dp_collectives else []
    windows += [places.of_exchange(exchange) for exchange in exchanges(assignment, rank)]
    # In the order in which their gradients are complete, so that each overlaps the backward passes left.
    for phase in (*batch.generators, BACKBONE, *batch.encoders):
        windows += [places.of_reduction(part, phase) for part in plan.phases[phase].trainable]
    return [*_interleave(computations, windows), *_update(plan.trainable_parts(batch, rank), plan)]


def ending(batch: BatchShape, plan: Plan, rank: int, reduced: Collection[str] = ()) -> list[Action]:
    """What follows a rank's last backward pass. The gradients of the `reduced` parts are summed already."""
    if not len(batch):
        return []
    trainable = plan.trainable_parts(batch, rank)
    parts = [part for part in trainable if part not in reduced]
    return [
        *complete([AllReduceTensorParallel(part) for part in parts if plan.phases[phase_of(part)].tp > 1]),
        # Sharded weights' gradients are reduced inside each backward pass.
        *complete([ReduceScatterGradients(part) for part in parts if not plan.shards(part)]),
        # Last, since a sum of two is the same at both ends, and NCCL's sums over replicas need not be.
        *complete([AllReduceEmbedding()] if plan.backbone.embedding_group(rank) else []),
        *_update(trainable, plan),
    ]


def _update(parts: tuple[str, ...], plan: Plan) -> list[Action]:
    gathers = [AllGatherWeights(part) for part in parts if plan.gathers_last(part)]
    return [*complete([AllReduceTotals(parts)]), Update(parts), *complete(gathers)]


def complete(transfers: Sequence[Transfer]) -> list[Action]:
    return [*map(Post, transfers), *map(Wait, transfers)]


def _interleave(computations: Sequence[Computation], windows: Sequence[Window]) -> list[Action]:
    gaps: list[list[Action]] = [[] for _ in range(len(computations) + 1)]
    transfers = [transfer for transfer, _, _ in windows]
    posts = accumulate((ready for _, ready, _ in windows), max)
    waits = reversed(list(accumulate((needed for _, _, needed in reversed(windows)), min)))
    for kind, places in ((Post, posts), (Wait, waits)):
        for transfer, at in zip(transfers, places, strict=True):
            gaps[at].append(kind(transfer))
    for gap, computation in zip(gaps, computations, strict=False):
        gap.append(computation)
    return [action for gap in gaps for action in gap]


class _Places:
    """Where among a rank's computations each member's forward and backward passes stand."""

    def __init__(self, computations: Sequence[Computation], batch: BatchShape) -> None:
        self.batch, self.end = batch, len(computations)
        self.at = {
            (isinstance(action, Backward), action.microbatch.phase, member): at
            for at, action in enumerate(computations)
            if not isinstance(action, Recompute)
            for member in action.microbatch.members
        }

    def of_gather(self) -> Window:
        passes = (at for (_, phase, _), at in self.at.items() if phase == BACKBONE)
        return AllGatherWeights(BACKBONE), 0, min(passes, default=self.end)

    def of_exchange(self, exchange: AllToAll) -> Window:
        phase, backward = exchange.phase, exchange.gradients
        sample_of = self.batch.items[phase].sample

        def places(route: Route, in_backbone: bool) -> Iterator[int]:
            for _, items in route:
                for item in items:
                    member = (BACKBONE, int(sample_of[item])) if in_backbone else (phase, item)
                    yield self.at[backward, *member]

        inbound = enters_backbone(phase, backward)
        ready = max(places(exchange.sends, in_backbone=not inbound), default=-1) + 1
        return exchange, ready, min(places(exchange.receives, in_backbone=inbound), default=self.end)

    def of_reduction(self, part: str, phase: str) -> Window:
        backwards = (at for (backward, name, _), at in self.at.items() if backward and name == phase)
        return ReduceScatterGradients(part), max(backwards, default=-1) + 1, self.end
