"""Keeps count of rejected rows, and says when a run has lost too many."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from plait.data.samples import Rejection

# In a tiny set one bad row is a large share, so it may lose as many as a set of this size.
_LEAST_ROWS = 100
# The recent rows are counted in buckets, of which a checkpoint holds a few.
_RECENT_ROWS, _ROWS_PER_BUCKET = 1000, 100
# How seldom a sample of data that are within the limit may seem to be past it.
_FALSE_ALARM = 1e-6
# What differs between the reasons of one cause: quoted text, and numbers that stand alone.
_QUOTED = re.compile(r"""(?<!\w)(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")""")
_NUMBER = re.compile(r"(?<![\w.-])\d+(?:[.,x]\d+)*\b")


def cause_of(reason: str) -> str:
    return _NUMBER.sub("N", _QUOTED.sub("…", reason))


def main_cause(rejections: Iterable[Rejection]) -> str:
    """A sentence with the commonest cause's first row."""
    counts, firsts = Counter[str](), dict[str, Rejection]()
    for each in rejections:
        counts[cause := cause_of(each.reason)] += 1
        firsts.setdefault(cause, each)
    ((cause, count),) = counts.most_common(1)
    return f"The main cause ({count:,} of {counts.total():,}) is as in {firsts[cause]}."


def percent(share: float) -> str:
    return f"{100 * share:.3g}%"


def too_many(rejected: int, share: float, most_share: float) -> bool:
    """Whether so many different rows, which are this share of those drawn, are past the limit."""
    return share > most_share and (rejected > most_share * _LEAST_ROWS or share > 0.5)


def is_beyond_chance(share: float, drawn: int, most_share: float) -> bool:
    """Whether a sample shows that the data are past the limit, by the Chernoff bound."""
    if share <= most_share or not most_share:
        return share > most_share
    divergence = share * math.log(share / most_share)
    if share < 1:
        divergence += (1 - share) * math.log((1 - share) / (1 - most_share))
    return drawn * divergence > -math.log(_FALSE_ALARM)


def as_named_now(listed: Iterable[Rejection], files: Iterable[str]) -> Iterator[Rejection]:
    """The data may have moved since these were listed. Each gets the file whose path ends most alike."""
    by_ending = {ending: file for file in files for ending in _endings(file)}
    for each in listed:
        found = filter(None, map(by_ending.get, _endings(each.file)))
        yield replace(each, file=next(found, each.file))


def _endings(path: str) -> list[str]:
    """The longest first."""
    parts = path.split("/")
    return ["/".join(parts[at:]) for at in range(len(parts))]


class RejectionCount:
    def __init__(self, rows: int, most_share: float, log: Path, name: str = "rows") -> None:
        self.rows, self.most_share, self.log, self.name = rows, most_share, log, name
        self.known: dict[tuple[str, int], Rejection] = {}
        self.accepted = self.rejected = 0
        self.recent: list[tuple[int, int]] = []
        """Each bucket's rows drawn and rows rejected, the newest last."""

    def resume(
        self, accepted: int, rejected: int, recent: Iterable[tuple[int, int]], known: Iterable[Rejection]
    ) -> None:
        self.accepted, self.rejected, self.recent = accepted, rejected, list(recent)
        self.known = {(each.file, each.row): each for each in known}

    def add(self, rejections: Sequence[Rejection], accepted: int) -> list[Rejection]:
        """Count a step, and give those of its rejections that no earlier epoch has met."""
        self.accepted += accepted
        self.rejected += len(rejections)
        is_open = self.recent and self.recent[-1][0] < _ROWS_PER_BUCKET
        drawn, rejected = self.recent.pop() if is_open else (0, 0)
        self.recent.append((drawn + accepted + len(rejections), rejected + len(rejections)))
        while sum(drawn for drawn, _ in self.recent[1:]) >= _RECENT_ROWS:
            del self.recent[0]
        new = {(each.file, each.row): each for each in rejections if (each.file, each.row) not in self.known}
        self.known |= new
        return list(new.values())

    def excess(self, *, last_step: bool) -> str | None:
        """Why the run must stop. Whole epochs and whole runs are judged exactly, and less as a sample."""
        read, most = self.accepted + self.rejected, self.most_share
        is_exact = last_step or read % self.rows == 0
        if is_exact and not self.accepted:
            return f"all {len(self.known):,} {self.name} read so far were rejected. {self._causes()}"
        recent_drawn, recent_rejected = map(sum, zip(*self.recent, strict=True))
        for drawn, rejected, which, is_whole in (
            (read, self.rejected, "", is_exact),
            (recent_drawn, recent_rejected, "the last ", False),
        ):
            share = rejected / drawn
            if too_many(len(self.known), share, most) and (is_whole or is_beyond_chance(share, drawn, most)):
                return (
                    f"{rejected:,} of {which}{drawn:,} {self.name} were rejected ({percent(share)}), "
                    f"more than data.max_rejected ({most}). {self._causes(rejected)} "
                    "Fix the cause, or raise data.max_rejected to go on without them. "
                    "Those of earlier steps count even once fixed, unless you --restart."
                )
        return None

    def summary(self) -> str | None:
        """Describes the rejected rows, or returns None if there are none."""
        if not self.rejected:
            return None
        read = self.accepted + self.rejected
        share = percent(self.rejected / read)
        return f"Rejected {share} of the {self.name} drawn ({self.rejected:,} of {read:,}). {self._causes()}"

    def _causes(self, newest: int = 0) -> str:
        known = list(self.known.values())[-newest:]
        return f"{main_cause(known) if known else ''} They are listed in {self.log}.".lstrip()
