"""Recognizes a failed allocation, and names the settings that make room for a part's weights."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from plait.core.errors import RankError
from plait.core.parts import BACKBONE, phase_of


def is_out_of_memory(error: BaseException) -> bool:
    # PyTorch's CPU allocator has no class of its own, and the compiler wraps errors in its own.
    named = "DefaultCPUAllocator" in str(error) or "OutOfMemoryError" in str(error)
    return named or isinstance(error, torch.OutOfMemoryError | MemoryError)


@contextmanager
def making_room(rank: int, what: str, part: str = BACKBONE) -> Iterator[None]:
    """Explains running out of memory while a part's weights or optimizer state are allocated."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise RankError(
            f"rank {rank} ran out of memory for {what}. Set sharding: full, or raise tp or pp, in "
            f"parallel.layout.{phase_of(part)}, use more devices, or add parts to model.freeze."
        ) from error
