"""Which rank to trace, and how long it waits for the others. One rank cannot tell, so the simulator does."""

from collections import defaultdict

from plait.core.program import Action, AllGatherWeights, AllReduceTensorParallel, ReduceScatterGradients, Wait
from plait.simulator.play import Span, Timeline

_AMONG_EQUALS = (AllGatherWeights, ReduceScatterGradients, AllReduceTensorParallel)
"""The busiest rank is the last to come to these, so they take only their time on the links."""


def busiest_rank(timeline: Timeline) -> int:
    def busy(spans: list[Span]) -> float:
        return sum(
            span.end - span.start - sum(span.stalls.values())
            for span in spans
            if not isinstance(span.action, Wait)
        )

    seconds = dict(zip(timeline.ranks, map(busy, timeline.computing), strict=True))
    return max(seconds, key=lambda rank: round(seconds[rank], 9))


def waits_for_peers(timeline: Timeline, rank: int) -> dict[Action, float]:
    """The least that a wait takes, or what a pass is held up by slower replicas."""
    waits: dict[Action, float] = defaultdict(float)
    for span in timeline.computing[timeline.ranks.index(rank)]:
        if not isinstance(span.action, Wait):
            waits[span.action] += span.stalls.get("imbalance", 0.0)
        elif not isinstance(span.action.transfer, _AMONG_EQUALS):
            waits[span.action] += span.end - span.start
    return waits
