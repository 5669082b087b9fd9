"""Says from the ranks' last words whether a run has stalled, and who holds it up."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

_MOST_LINES, _MOST_NAMED = 8, 8


class Status(NamedTuple):
    beat: int = 0
    doing: str = "had not begun"
    peers: Sequence[int] | None = ()
    """Whom it waits for. None is all the others."""
    still_s: float = 0.0
    patient: bool = False
    """Whether it does what may rightly take long, such as a download."""


def verdict(statuses: Mapping[int, Status], silent: Collection[int], timeout: float) -> str | None:
    if not silent and any(each.patient or each.still_s < timeout for each in statuses.values()):
        return None
    culprits = set(silent) or {rank for rank, each in statuses.items() if _waits_for_none(each)}
    lines = [f"rank {rank} does not answer. When last heard: it {statuses[rank].doing}" for rank in silent]
    others = sorted(statuses.keys() - set(silent), key=lambda rank: (rank not in culprits, rank))
    lines += [describe(rank, statuses[rank], culprits) for rank in others[:_MOST_LINES]]
    return stall_message(lines[:_MOST_LINES], len(statuses), timeout)


def describe(rank: int, status: Status, culprits: Collection[int] = ()) -> str:
    if _waits_for_none(status):
        return f"rank {rank} {status.doing}"
    awaited = [peer for peer in sorted(culprits) if status.peers is None or peer in status.peers]
    awaited = awaited or list(status.peers or ())
    named = ", ".join(map(str, awaited[:_MOST_NAMED])) + " and others" * (len(awaited) > _MOST_NAMED)
    whom = f"rank{'s' * (len(awaited) > 1)} {named}" if awaited else "the other ranks"
    return f"rank {rank} {status.doing}, held up by {whom}"


def stall_message(lines: Sequence[str], ranks: int, timeout: float) -> str:
    more = [f"and {ranks - len(lines)} more ranks"] * (ranks > len(lines))
    return "\n  ".join([f"the run has stalled for {timeout:g} s (parallel.timeout_s):", *lines, *more])


def _waits_for_none(status: Status) -> bool:
    return status.peers is not None and not status.peers
