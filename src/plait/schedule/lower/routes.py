"""All-to-all routes: one hop between the ranks that compute an item and those that hold its sample."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import groupby

import numpy as np

from plait.core.parts import ENCODERS
from plait.core.program import AllToAll, Route
from plait.core.shapes import Ints
from plait.schedule.assign.by_phase import Assignment


def enters_backbone(phase: str, gradients: bool) -> bool:
    return (phase in ENCODERS) != gradients


def exchanges(assignment: Assignment, rank: int) -> Iterator[AllToAll]:
    """A rank's side of each all-to-all in which anything moves, in the order of the step."""
    for phase, gradients, items, sources, targets in _hops(assignment):
        sends, receives = sources == rank, targets == rank
        yield AllToAll(
            phase, gradients, _route(targets[sends], items[sends]), _route(sources[receives], items[receives])
        )


@lru_cache(maxsize=1)
def _hops(assignment: Assignment) -> list[tuple[str, bool, Ints, Ints, Ints]]:
    """For each all-to-all, the item, source and target of all that moves. All ranks share it."""
    hops = []
    batch, plan = assignment.batch, assignment.plan
    passes = plan.passes_gradients(batch)
    forward = [(phase, False) for phase in (*batch.encoders, *batch.generators)]
    backward = [(phase, True) for phase in (*batch.generators, *batch.encoders)]
    for phase, gradients in forward + backward:
        sides = [
            (assignment.home(phase), plan.backbone.mesh),
            (assignment.rank_of[phase], plan.phases[phase].mesh),
        ]
        (source, senders), (target, receivers) = sides[:: -1 if enters_backbone(phase, gradients) else 1]
        # For each item, a column for each rank that needs it. All ranks of a TP group hold the whole item.
        replicas = receivers.coordinate(target, "dp")
        targets = receivers.rank_at(dp=replicas[:, None], tp=np.arange(receivers.tp))
        sources = senders.sender(source[:, None], targets)
        moving = sources != targets
        if gradients:
            moving &= passes[phase][:, None]
        if moving.any():
            hops.append((phase, gradients, np.nonzero(moving)[0], sources[moving], targets[moving]))
    return hops


def _route(peers: Ints, items: Ints) -> Route:
    pairs = sorted(zip(peers.tolist(), items.tolist(), strict=True))
    return tuple(
        (peer, tuple(item for _, item in group)) for peer, group in groupby(pairs, key=lambda pair: pair[0])
    )
