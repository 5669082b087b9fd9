"""Decides from the ranks' last heartbeats whether a run has stalled, and which ranks hold it up."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

_MOST_LINES, _MOST_NAMED = 8, 8


class Status(NamedTuple):
    beat: int = 0
    doing: str = "had not begun"
    peers: Sequence[int] | None = ()
    """The ranks that it waits for. None means all the others."""
    still_s: float = 0.0
    untimed: bool = False
    """Whether its activity has no time limit, as a download has none."""


def verdict(statuses: Mapping[int, Status], silent: Collection[int], timeout: float) -> str | None:
    if not silent and any(each.untimed or each.still_s < timeout for each in statuses.values()):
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
    named = ", ".join(map(str, awaited[:_MOST_NAMED])) + (" and others" if len(awaited) > _MOST_NAMED else "")
    whom = f"{'ranks' if len(awaited) > 1 else 'rank'} {named}" if awaited else "the other ranks"
    return f"rank {rank} {status.doing}, held up by {whom}"


def stall_message(lines: Sequence[str], ranks: int, timeout: float) -> str:
    more = [f"and {ranks - len(lines)} more ranks"] if ranks > len(lines) else []
    return "\n  ".join([f"the run has stalled for {timeout:g} s (parallel.timeout_s):", *lines, *more])


def _waits_for_none(status: Status) -> bool:
    return status.peers is not None and not status.peers
