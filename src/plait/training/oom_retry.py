"""What the launcher needs to start a run again, after its heaviest step has not fitted."""

from dataclasses import dataclass

from plait.core.errors import RankError


@dataclass(frozen=True)
class MemoryFallback:
    memory: int | None = None
    """The most bytes to plan for."""
    to_real_rows: bool = False
    """Whether the largest rows that the limits allow are known not to fit."""
    count: int = 0
    """Of the times that the memory was lowered."""

    def __str__(self) -> str:
        return f"with a plan for {self.memory / 1e9:.1f} GB" if self.memory else "with the data's own rows"


NO_FALLBACK = MemoryFallback()


class StepTooLarge(RankError):
    """Only new ranks can go on, since the others may be inside a collective with the one that failed."""

    fallback: MemoryFallback | None = None
    """What is left to try."""
