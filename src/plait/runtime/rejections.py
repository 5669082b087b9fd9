"""Keeps count of rejected rows, and stops a run that has too many."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from plait.core.errors import PlaitError
from plait.data.samples import Rejection

# A share of fewer rows than this says little about the rest.
_LEAST_ROWS = 200


def too_many(rejected: int, share: float, most_share: float) -> bool:
    """Whether so many different rows, which are this share of those drawn, are past the limit."""
    return share > most_share and rejected > most_share * _LEAST_ROWS


class RejectionCount:
    def __init__(self, rows: int, most_share: float, log: Path, name: str = "rows") -> None:
        self.rows, self.most_share, self.log, self.name = rows, most_share, log, name
        self.known: dict[tuple[str, int], Rejection] = {}
        self.accepted = self.rejected = 0

    def resume(self, accepted: int, rejected: int, known: Iterable[Rejection]) -> None:
        self.accepted, self.rejected = accepted, rejected
        self.known = {(each.file, each.row): each for each in known}

    def add(self, rejections: Sequence[Rejection], accepted: int) -> list[Rejection]:
        """Count a step, and give those of its rejections that no earlier epoch has met."""
        self.accepted += accepted
        self.rejected += len(rejections)
        new = {(each.file, each.row): each for each in rejections if (each.file, each.row) not in self.known}
        self.known |= new
        return list(new.values())

    def check(self, *, last_step: bool) -> None:
        read = self.accepted + self.rejected
        if not self.accepted and (read >= self.rows or last_step):
            problem = f"all {len(self.known)} {self.name} read so far were rejected"
        elif too_many(len(self.known), self.rejected / max(1, read), self.most_share):
            problem = f"{self.rejected} of {read} {self.name} were rejected, "
            problem += f"more than data.max_rejected ({self.most_share})"
        else:
            return
        first = next(iter(self.known.values()))
        raise PlaitError(f"{problem}. The first was {first}. See {self.log} for the rest.")
