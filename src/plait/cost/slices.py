"""An encoder's pass as slices of half a block, which can run in the gaps of a backbone's pass."""

from dataclasses import dataclass

from plait.core.plan import Plan
from plait.core.program import Microbatch
from plait.core.shapes import BatchShape


@dataclass(frozen=True)
class Slicing:
    """Attention and the MLP take turns. The stem's and the head's work is spread over all."""

    count: int
    first: float
    second: float
    """The lengths of the even slices, and of the odd ones."""

    @classmethod
    def of(
        cls, length: float, microbatch: Microbatch, backward: bool, batch: BatchShape, plan: Plan
    ) -> "Slicing":
        """Slices a pass that takes `length` seconds."""
        stage = plan.phases[microbatch.phase].stages[microbatch.stage]
        size, load = stage.sizes[microbatch.phase], batch.load(microbatch.phase, microbatch.members)
        projections = min(1.0, 4 * size.width**2 * size.blocks / size.block_weights) * stage.matmuls.of(load)
        attention = min(1.0, (projections + stage.forward.quadratic * load.squares) / stage.forward.of(load))
        block = length / len(stage.blocks)
        halves = block * attention, block * (1 - attention)
        return cls(stage.slices, *halves[:: -1 if backward else 1])

    def length(self, slices: range) -> float:
        odd = slices.stop // 2 - slices.start // 2
        return (len(slices) - odd) * self.first + odd * self.second

    def fitting(self, room: float) -> int:
        """The number of consecutive slices that fit in `room` seconds, whichever comes first."""
        pairs, rest = divmod(max(room, 0.0), self.first + self.second)
        return min(self.count, 2 * int(pairs) + (rest >= max(self.first, self.second)))
