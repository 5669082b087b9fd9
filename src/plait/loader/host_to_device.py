"""Lays a pass's inputs in one pinned buffer, and copies that to the device while the pass before computes."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from plait.core.arithmetic import ceil_div
from plait.core.program import Forward, Microbatch, RankProgram, Recompute, Slices
from plait.devices import describe
from plait.loader.collate import Arrays
from plait.models.inputs import Inputs

# In bytes, as the device's allocator would align each tensor.
_ALIGNMENT = 512


def as_meta(arrays: Arrays) -> Inputs:
    """Keeps only the shapes, which are all that a later pipeline stage needs of the media."""
    return arrays.map(
        np.ndarray, lambda array: torch.empty(array.shape, dtype=_dtype_of(array.dtype), device="meta")
    )


def pin(arrays: Arrays, device: torch.device) -> Inputs:
    """Turns the arrays into tensors on the host. For a GPU they share one pinned buffer."""
    sizes: list[int] = []
    arrays.map(np.ndarray, lambda array: sizes.append(ceil_div(array.nbytes, _ALIGNMENT) * _ALIGNMENT))
    if not (describe(device).is_gpu and sizes):
        return arrays.map(np.ndarray, torch.from_numpy)
    buffer, starts = describe(device).pinned_bytes(sum(sizes)), accumulate(sizes, initial=0)

    def placed(array: np.ndarray) -> Tensor:
        start = next(starts) // array.itemsize
        tensor = _tensor_on(buffer.untyped_storage(), _dtype_of(array.dtype), start, array.shape)
        np.copyto(tensor.numpy(), array)  # Without the GIL, and on this thread alone.
        return tensor

    return arrays.map(np.ndarray, placed)


class InputPrefetcher:
    """Memory is taken and freed on the computing stream, so the allocator need not know of the other."""

    def __init__(
        self, inputs: Mapping[Microbatch, Inputs], actions: RankProgram, device: torch.device
    ) -> None:
        self.inputs, self.device = inputs, device
        self.upcoming = deque(each for each in _beginning(actions) if each.members)
        self.copied: dict[Microbatch, Inputs] = {}

    def take(self, microbatch: Microbatch) -> Inputs:
        if not describe(self.device).is_gpu:
            return self.inputs[microbatch]
        # Not always the first: slices in a pass's gaps are listed before it, and begin after it.
        self.upcoming.remove(microbatch)
        self._start(microbatch)
        streams, side = _streams(self.device)
        streams.current_stream().wait_stream(side)
        taken = self.copied.pop(microbatch)
        if self.upcoming:
            self._start(self.upcoming[0])
        return taken

    def _start(self, microbatch: Microbatch) -> None:
        if microbatch in self.copied:
            return
        copies: dict[UntypedStorage, Tensor] = {}

        def make_room(source: Tensor) -> Tensor:
            if source.is_meta:
                return source
            if (storage := source.untyped_storage()) not in copies:
                copies[storage] = torch.empty(storage.nbytes(), dtype=torch.uint8, device=self.device)
            place = int(source.storage_offset()), source.shape, source.stride()
            return _tensor_on(copies[storage].untyped_storage(), source.dtype, *place)

        self.copied[microbatch] = self.inputs[microbatch].map(Tensor, make_room)
        streams, side = _streams(self.device)
        # Work that is still queued may use the memory that was just handed out again.
        side.wait_stream(streams.current_stream())
        with streams.stream(side):
            for storage, target in copies.items():
                target.copy_(_tensor_on(storage, torch.uint8, 0, target.shape), non_blocking=True)


def _tensor_on(
    storage: UntypedStorage, dtype: torch.dtype, start: int, shape: Sequence[int], strides: Sequence[int] = ()
) -> Tensor:
    """Not a view, on whose base a compiled block would guard."""
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, start, shape, strides)


@cache
def _dtype_of(dtype: np.dtype[Any]) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype


def _beginning(actions: RankProgram) -> Iterator[Microbatch]:
    for action in actions:
        match action:
            case Forward(microbatch, done=0) | Recompute(microbatch):
                yield microbatch
            case Slices(Forward(microbatch), slices) if not slices.start:
                yield microbatch


@cache
def _streams(device: torch.device) -> tuple[Any, Any]:
    """The device's module, and the stream that copies."""
    streams = describe(device).streams
    return streams, streams.Stream(device)
