"""What a weight and a token take of a rank's memory."""

from plait.core.parts import PartSize
from plait.core.phases import Recomputation

# The products' outputs are about half of what a block leaves behind.
_KEPT_IF_SELECTIVE = 0.5
# A block's two norms each keep their input and their output, which only sequence parallelism divides.
UNSPLIT_WIDTHS = 4


def bytes_per_weight(number_bytes: int, replicas: int, blocks: int, *, learns: bool, sharded: bool) -> float:
    """One that learns has an fp32 gradient, and a shard of two moments and of any master copy."""
    resident = number_bytes + 4 * learns
    if not sharded:
        return resident + learns * (8 if number_bytes == 4 else 12) / replicas
    # Of the rank's blocks, the one that computes is whole, and so is the one that is fetched meanwhile.
    return (16 if learns else number_bytes) / replicas + resident * min(1, 2 / blocks)


def numbers_per_token(
    size: PartSize, tp: int, sequence_parallel: bool, recompute: Recomputation
) -> tuple[float, float]:
    """Those that wait for the backward pass, and those that it rebuilds for one block at a time."""
    inputs = size.blocks * size.width / (tp if sequence_parallel else 1)
    made = size.activation_width / tp + UNSPLIT_WIDTHS * (inputs - size.blocks * size.width / tp)
    kept = {"none": made, "selective": made * _KEPT_IF_SELECTIVE, "full": inputs or made}[recompute]
    return kept, (made - kept) / size.blocks
