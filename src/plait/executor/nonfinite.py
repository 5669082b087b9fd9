"""Finds the rows behind a loss that is not finite. Nothing is read from the device until there is one."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor


@dataclass
class LossTrail:
    """A few numbers from each pass that ends in a loss."""

    entries: list[tuple[Sequence[int], Sequence[int], Tensor, Tensor]] = field(default_factory=list)

    def add(self, samples: Sequence[int], counts: Sequence[int], numbers: Tensor, loss: Tensor) -> None:
        """Records a pass's values. `counts` says how many of the `numbers` come from each sample."""
        self.entries.append((samples, counts, numbers, loss))

    def suspects(self) -> set[int]:
        """Packed samples do not see each other, so a bad number stays with its own."""
        found: set[int] = set()
        for samples, counts, numbers, loss in self.entries:
            if not loss.isfinite():
                runs = zip(samples, numbers.split(list(counts)), strict=True)
                found.update([sample for sample, run in runs if not run.isfinite().all()] or samples)
        return found
