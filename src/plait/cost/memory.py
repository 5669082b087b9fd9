"""The one model of a rank's memory, for the simulator and the planner: its state, and bytes per token."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from plait.core.arithmetic import ceil_div
from plait.core.mesh import Mesh
from plait.core.parts import ENCODERS, PartSize
from plait.core.phases import Execution, Recomputation
from plait.cost.block_operators import Block

FP32_BYTES = 4
ELEMENT_BYTES = {"fp32": FP32_BYTES, "bf16": 2}
# Bytes per parameter that scaling, AdamW and the cast read and write: gradient, two moments and weight.
UPDATE_BYTES = 44
# Each chunk of logits reads the whole vocabulary matrix, so smaller chunks multiply more slowly.
CHUNK_LOGITS = {"cpu": 2**25, "cuda": 2**28}
# What a process takes beside its tensors, and the share of the rest that an allocator can hand out.
PROCESS_BYTES, _UNFRAGMENTED = 2**30, 0.95
# The gradients and copies that are alive during a block's backward pass, as a share of its activations.
_WORKING_SHARE = 0.4
# The matmuls' outputs are about half of a block's activations.
_KEPT_IF_SELECTIVE = 0.5
# A block's two norms each keep their input and their output, which only sequence parallelism divides.
UNSPLIT_WIDTHS = 4
# A part without blocks recomputes layer by layer, and its largest layer has about an eighth of the whole.
_LAYERS_WITHOUT_BLOCKS = 8


def usable_bytes(memory: int) -> float:
    """The bytes of a device's memory that tensors can have."""
    return _UNFRAGMENTED * (memory - PROCESS_BYTES)


class TokenBytes(NamedTuple):
    kept: float
    """The activations that are saved for the backward pass."""
    working: float
    """What a pass needs besides, for one block at a time."""


@dataclass(frozen=True)
class MemoryModel:
    element_bytes: int
    moments: int
    execution: Execution | None

    def state_bytes(
        self,
        phase: str,
        stages: Sequence[Mapping[str, PartSize]],
        trainable: Collection[str],
        mesh: Mesh,
        *,
        sharded: bool,
    ) -> float:
        """Weights, gradients and optimizer state on a rank, if `mesh` shares these stages out evenly."""
        blocks = ceil_div(sum(sizes[phase].blocks for sizes in stages), mesh.pp)
        master = 1 if self.element_bytes < FP32_BYTES else 0
        total = 0.0
        for part, size in (each for sizes in stages for each in sizes.items()):
            trained = size.trainable_parameters if part in trainable else 0
            whole = self.element_bytes * size.parameters + FP32_BYTES * trained
            if sharded and part == phase:
                frozen = size.parameters - trained
                shards = FP32_BYTES * (2 + self.moments) * trained + self.element_bytes * frozen
                # FSDP holds two blocks whole: the one that computes, and the one that it prefetches.
                own = shards / mesh.dp + whole * min(1, 2 / blocks)
            else:
                own = whole + FP32_BYTES * (self.moments + master) * trained / mesh.dp
            # A projector is whole on each of its ranks.
            total += own / (mesh.tp * mesh.pp) if part == phase else own
        return total

    def token_bytes(
        self,
        phase: str,
        sizes: Mapping[str, PartSize],
        trainable: Collection[str],
        tp: int,
        sequence_parallel: bool,
        recompute: Recomputation,
    ) -> TokenBytes:
        """The activations of one token on one rank, in a stage that holds these parts."""
        size = sizes[phase]
        inputs = size.blocks * size.width / (tp if sequence_parallel else 1)
        made = size.activation_width / tp + UNSPLIT_WIDTHS * (inputs - size.blocks * size.width / tp)
        selective = made * _KEPT_IF_SELECTIVE
        if self.execution and size.width:
            block = Block(size, self.execution.compiled)
            made = size.blocks * block.kept(tp, sequence_parallel)
            selective = size.blocks * block.kept_if_selective(tp, sequence_parallel)
        pieces = size.blocks if size.width else _LAYERS_WITHOUT_BLOCKS
        kept = {"none": made, "selective": selective, "full": inputs or made / pieces}[recompute]
        working = (made * (1 + _WORKING_SHARE) - kept) / pieces
        if phase in ENCODERS and phase not in trainable:
            kept = 0.0
        kept += sum(each.activation_width for part, each in sizes.items() if part != phase)
        return TokenBytes(kept * self.element_bytes, working * self.element_bytes)

    def logits_bytes(self, logits: float, device_type: str) -> float:
        """Logits are cut into equal chunks. The loss holds two at a time, and in bf16 a copy of one."""
        chunks = max(1, math.ceil(logits / CHUNK_LOGITS[device_type]))
        copy = self.element_bytes if self.element_bytes < FP32_BYTES else 0
        return logits / chunks * (FP32_BYTES * min(chunks, 2) + copy)
