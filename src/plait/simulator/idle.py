"""Why ranks were not computing."""

from plait.core.program import Exchange, GatherWeights, Message, Post, ReduceGradients, Transfer, Wait
from plait.simulator.play import Timeline

CAUSES = ("pipeline", "imbalance", "transfers", "tensor", "gradients", "weights")
_CAUSE_WHILE_MOVING: dict[type[Transfer], str] = {
    Message: "transfers",
    Exchange: "transfers",
    GatherWeights: "weights",
}


def idle_shares(timeline: Timeline, pipelined: bool, typical: float = 1.0) -> dict[str, float]:
    """Of all the ranks' time. A wait is for the other ranks until the transfer starts, and then for it.

    The ranks have a `typical` share of the work of those that were played, and wait for them.
    """
    seconds = dict.fromkeys(CAUSES, 0.0)
    for computing, moving in zip(timeline.computing, timeline.moving, strict=True):
        started = {span.action: span.start for span in moving}
        for span in computing:
            for cause, stalled in span.stalls.items():
                seconds[cause] += stalled
            if isinstance(span.action, Wait):
                transfer = span.action.transfer
                start = min(max(started[Post(transfer)], span.start), span.end)
                # Replicas meet to reduce, where the stages of a pipeline meet in all else.
                along_pipeline = pipelined and not isinstance(transfer, ReduceGradients)
                seconds["pipeline" if along_pipeline else "imbalance"] += start - span.start
                seconds[_CAUSE_WHILE_MOVING.get(type(transfer), "gradients")] += span.end - start
        seconds["weights"] += timeline.seconds - (computing[-1].end if computing else 0.0)
    total = timeline.seconds * len(timeline.computing)
    shares = {cause: typical * idle / total if total else 0.0 for cause, idle in seconds.items()}
    return shares | {"imbalance": shares["imbalance"] + 1 - typical}
