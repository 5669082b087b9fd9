"""What a weight and a token take of a rank's memory."""

import math

from plait.core.parts import PartSize
from plait.core.phases import Execution, Recomputation
from plait.cost.block_operators import Block

FP32_BYTES = 4
NUMBER_BYTES = {"fp32": FP32_BYTES, "bf16": 2}
# Scaling, AdamW and the cast read and write the gradient, two moments and the weight about this much.
UPDATE_BYTES = 44
# Each chunk of logits reads the whole vocabulary matrix, so smaller chunks multiply more slowly.
CHUNK_LOGITS = {"cpu": 2**25, "cuda": 2**28}
# What a process takes beside its tensors, and the share of the rest that an allocator can hand out.
PROCESS_BYTES, _UNFRAGMENTED = 2**30, 0.95
# Of a block's activations: the gradients and copies that are alive while its backward pass runs.
_WORKING_SHARE = 0.4
# The products' outputs are about half of what a block leaves behind.
_KEPT_IF_SELECTIVE = 0.5
# A block's two norms each keep their input and their output, which only sequence parallelism divides.
UNSPLIT_WIDTHS = 4
_LAYERS_WITHOUT_BLOCKS = 8


def usable_bytes(memory: int) -> float:
    """For tensors."""
    return _UNFRAGMENTED * (memory - PROCESS_BYTES)


def logits_bytes(logits: float, chunk: int, element_bytes: int) -> float:
    """They are cut into equal chunks. The loss has two at a time, and in bf16 a copy of one."""
    chunks = max(1, math.ceil(logits / chunk))
    return logits / chunks * (FP32_BYTES * min(chunks, 2) + element_bytes * (element_bytes < FP32_BYTES))


def bytes_per_weight(
    element_bytes: int, moments: int, replicas: int, blocks: int, *, learns: float, sharded: bool
) -> float:
    """The share that `learns` has an fp32 gradient, and a shard of the moments and of any master copy."""
    resident = element_bytes + FP32_BYTES * learns
    if not sharded:
        return resident + learns * FP32_BYTES * (moments + (element_bytes < FP32_BYTES)) / replicas
    # Of the rank's blocks, the one that computes is whole, and so is the one that is fetched meanwhile.
    shard = FP32_BYTES * (2 + moments) * learns + element_bytes * (1 - learns)
    return shard / replicas + resident * min(1, 2 / blocks)


def numbers_per_token(
    size: PartSize, tp: int, sequence_parallel: bool, recompute: Recomputation, execution: Execution | None
) -> tuple[float, float]:
    """Those that wait for the backward pass, and those that it needs for one block at a time."""
    inputs = size.blocks * size.width / (tp if sequence_parallel else 1)
    made = size.activation_width / tp + UNSPLIT_WIDTHS * (inputs - size.blocks * size.width / tp)
    selective = made * _KEPT_IF_SELECTIVE
    if execution and size.width:
        block = Block(size, execution.compiled)
        made = size.blocks * block.kept(tp, sequence_parallel)
        selective = size.blocks * block.kept_if_selective(tp, sequence_parallel)
    # A part without blocks recomputes layer by layer, of which the largest leaves about an eighth.
    pieces = size.blocks if size.width else _LAYERS_WITHOUT_BLOCKS
    kept = {"none": made, "selective": selective, "full": inputs or made / pieces}[recompute]
    return kept, (made * (1 + _WORKING_SHARE) - kept) / pieces
