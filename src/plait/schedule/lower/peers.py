"""The pairs of ranks that may have a send/recv under a plan, whatever the batch."""

from collections.abc import Iterator
from itertools import chain, pairwise, product

from plait.core.parts import BACKBONE, ENCODERS
from plait.core.plan import Plan
from plait.schedule.assign.pipeline import replica_group_of, replicas_in_group


def message_peers(plan: Plan, rank: int) -> list[int]:
    """The ranks that this one may send to or receive from, in ascending order."""
    pairs = _pairs(plan, replica_group_of(plan, rank)) if plan.pipeline else ()
    return sorted({peer for pair in pairs if rank in pair for peer in pair} - {rank})


def _pairs(plan: Plan, number: int) -> Iterator[tuple[int, int]]:
    def groups(name: str, stage: int) -> list[range]:
        return [plan.phases[name].ranks(stage, replica) for replica in replicas_in_group(plan, name, number)]

    for name, phase in plan.phases.items():
        for stages in pairwise(range(len(phase.stages))):
            for one, other in zip(*(groups(name, stage) for stage in stages), strict=True):
                yield from zip(one, other, strict=True)
        if name == BACKBONE:
            continue
        earlier, later = (name, BACKBONE) if name in ENCODERS else (BACKBONE, name)
        # An item may be computed by any of the group's replicas.
        ends = (earlier, groups(earlier, -1)), (later, groups(later, 0))
        for (sending, sources), (_, targets) in (ends, ends[::-1]):
            mesh = plan.phases[sending].mesh
            for source, target in product(sources, chain.from_iterable(targets)):
                if target not in source:
                    yield mesh.sender(source[0], target), target
