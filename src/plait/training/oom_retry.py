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
    """How many times the memory has been lowered."""

    def __str__(self) -> str:
        return f"with a plan for {self.memory / 1e9:.1f} GB" if self.memory else "with the data's own rows"


NO_FALLBACK = MemoryFallback()


class StepTooLarge(RankError):
    """The heaviest step ran out of memory. All ranks must restart, as some may be stuck in a collective."""

    fallback: MemoryFallback | None = None
    """What to try next, if anything is left."""
