"""Why ranks were not computing."""

from collections.abc import Mapping

from plait.core.program import (
    AllGatherWeights,
    AllToAll,
    Post,
    ReduceScatterGradients,
    SendRecv,
    Transfer,
    Wait,
)
from plait.simulator.play import Timeline

CAUSES = ("pipeline", "imbalance", "transfers", "tensor", "gradients", "weights")
_CAUSE_WHILE_MOVING: dict[type[Transfer], str] = {
    SendRecv: "transfers",
    AllToAll: "transfers",
    AllGatherWeights: "weights",
}


def cause_of(transfer: Transfer) -> str:
    """The cause to which waiting for this transfer is attributed."""
    return _CAUSE_WHILE_MOVING.get(type(transfer), "gradients")


def idle_shares(
    timeline: Timeline, pipelined: bool, counts: Mapping[int, int], typical: float
) -> dict[str, float]:
    """Of all the ranks' time. A wait is for the other ranks until the transfer starts, and then for it.

    Each played rank `counts` for several. All have a `typical` share of those ones' work, and wait for them.
    """
    seconds, length = dict.fromkeys(CAUSES, 0.0), timeline.seconds
    for rank, computing, moving in zip(timeline.ranks, timeline.computing, timeline.moving, strict=True):
        own = dict.fromkeys(CAUSES, 0.0)
        started = {span.action: span.start for span in moving}
        for span in computing:
            for cause, stalled in span.stalls.items():
                own[cause] += stalled
            if isinstance(span.action, Wait):
                transfer = span.action.transfer
                start = min(max(started[Post(transfer)], span.start), span.end)
                # Replicas meet to reduce, where the stages of a pipeline meet in all else.
                along_pipeline = pipelined and not isinstance(transfer, ReduceScatterGradients)
                own["pipeline" if along_pipeline else "imbalance"] += start - span.start
                own[cause_of(transfer)] += span.end - start
        own["weights"] += length - (computing[-1].end if computing else 0.0)
        seconds = {cause: seconds[cause] + counts[rank] * own[cause] for cause in CAUSES}
    total = length * sum(counts.values())
    shares = {cause: typical * idle / total if total else 0.0 for cause, idle in seconds.items()}
    return shares | {"imbalance": shares["imbalance"] + 1 - typical}
