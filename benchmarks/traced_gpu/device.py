"""Meta tensors as an H100: their description for plait, and weights that are never read."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.overrides import TorchFunctionMode

from benchmarks.traced_gpu import h100
from benchmarks.traced_gpu.inductor import compiling_for_h100
from benchmarks.traced_gpu.ledger import Ledger
from benchmarks.traced_gpu.mode import META
from benchmarks.traced_gpu.streams import Streams
from plait import devices
from plait.loader import host_to_device
from plait.parallel import parallelize


@dataclass(frozen=True)
class TracedH100(devices.Cuda):
    clocks: Streams

    name = h100.NAME
    capability = h100.CAPABILITY
    generator = torch.default_generator

    @property
    def streams(self) -> Streams:
        return self.clocks

    @property
    def ledger(self) -> Ledger:
        return self.clocks.ledger

    def pinned(self, tensor: Tensor) -> Tensor:
        return tensor

    def pinned_bytes(self, count: int) -> Tensor:
        return torch.empty(count, dtype=torch.uint8)

    def synchronize(self) -> None:
        self.ledger.synchronize()

    def mark(self) -> float:
        return self.ledger.device

    def has_reached(self, mark: float) -> bool:
        return mark <= self.ledger.host

    def seconds_between(self, first: float, second: float) -> float:
        return second - first

    def free_memory(self) -> int:
        return h100.FREE_BYTES - self.ledger.held

    def peak_memory(self) -> int:
        return self.ledger.peak


@contextmanager
def traced_h100(ledger: Ledger) -> Iterator[None]:
    streams, resize = Streams(ledger), torch.UntypedStorage.resize_

    def resize_and_count(storage: torch.UntypedStorage, size: int) -> None:
        """As FSDP2 frees its whole weights, which no dispatch mode sees."""
        resize(storage, size)
        if storage.device == META:
            ledger.hold(storage)

    with (
        mock.patch.dict(devices.DESCRIPTIONS, meta=partial(TracedH100, clocks=streams)),
        # FSDP2 looks for the device's module there, and takes weights on meta for ones not yet loaded.
        mock.patch.object(torch, META.type, streams, create=True),
        mock.patch.object(FSDPParamGroup, "_validate_no_meta_params"),
        mock.patch.object(torch.UntypedStorage, "resize_", resize_and_count),
        compiling_for_h100(ledger),
    ):
        host_to_device._streams.cache_clear()
        yield


class _DataOnMeta(TorchFunctionMode):
    """PyTorch lets a parameter's `data` move between a CPU and a GPU, but neither to nor from meta."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func == Tensor.data.__set__ and isinstance(args[0], nn.Parameter):
            weight, data = args
            if not weight.is_meta:
                moved = nn.Parameter(weight.detach().to(META), weight.requires_grad)
                vars(moved).update(vars(weight))
                torch.utils.swap_tensors(weight, moved)
            args = weight, data.to(META)
        return func(*args, **kwargs or {})


@contextmanager
def placing_unread() -> Iterator[None]:
    place = parallelize._Placer.load

    def load(*arguments: Any) -> Any:
        with _DataOnMeta():
            return place(*arguments)

    with (
        mock.patch.object(parallelize._Placer, "load", load),
        mock.patch.object(parallelize, "read_into", lambda target, *_: target),
    ):
        yield
