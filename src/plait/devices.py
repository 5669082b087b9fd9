"""All that plait does differently on a CPU and on a GPU, as one description of each kind of device."""

import ctypes
import gc
import platform
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import psutil
import torch
from torch import Tensor


@dataclass(frozen=True)
class Description:
    """Of a CPU, unless a subclass says otherwise."""

    device: torch.device
    kind: ClassVar[Literal["cpu", "cuda"]] = "cpu"
    """The key of every table of settings by device."""
    is_gpu: ClassVar[bool] = False
    """Whether it has memory of its own, and runs its kernels and collectives behind the host."""

    @property
    def name(self) -> str:
        return socket.gethostname()

    @property
    def capability(self) -> tuple[int, int]:
        """CUDA's compute capability."""
        return 0, 0

    @property
    def pci_address(self) -> str:
        return ""

    @property
    def generator(self) -> torch.Generator:
        return torch.default_generator

    @property
    def streams(self) -> Any:
        """The module with its `Stream`, `stream` and `current_stream`."""
        return torch.get_device_module(self.device)

    def add_matmul(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        """total += left @ right, where the factors are of a narrower type."""
        total.add_(left @ right)

    def pinned(self, tensor: Tensor) -> Tensor:
        """A host tensor, where the device can copy it without holding the host."""
        return tensor

    def pinned_bytes(self, count: int) -> Tensor:
        """Such memory, not yet filled."""
        return torch.empty(count, dtype=torch.uint8)

    def synchronize(self) -> None:
        return None

    def mark(self) -> Any:
        """The moment at which the device will have done all that it has been given so far."""
        return time.perf_counter()

    def has_reached(self, mark: Any) -> bool:
        return True

    def seconds_between(self, first: Any, second: Any) -> float:
        return second - first

    def free_memory(self) -> int:
        return psutil.virtual_memory().available

    def peak_memory(self) -> int:
        return psutil.Process().memory_info().rss

    def forget_peak(self) -> None:
        return None

    def release_memory(self) -> None:
        gc.collect()
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)


class Cuda(Description):
    kind = "cuda"
    is_gpu = True

    @property
    def name(self) -> str:
        return torch.cuda.get_device_name(self.device)

    @property
    def capability(self) -> tuple[int, int]:
        return torch.cuda.get_device_capability(self.device)

    @property
    def pci_address(self) -> str:
        found: Any = torch.cuda.get_device_properties(self.device)
        return f"{found.pci_domain_id:04x}:{found.pci_bus_id:02x}:{found.pci_device_id:02x}.0"

    @property
    def generator(self) -> torch.Generator:
        return torch.cuda.default_generators[self.device.index]

    def add_matmul(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        torch.addmm(total, left, right, total.dtype, out=total)

    def pinned(self, tensor: Tensor) -> Tensor:
        # A new thread starts on GPU 0.
        with torch.cuda.device(self.device):
            return tensor.pin_memory()

    def pinned_bytes(self, count: int) -> Tensor:
        with torch.cuda.device(self.device):
            return torch.empty(count, dtype=torch.uint8, pin_memory=True)

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)

    def mark(self) -> Any:
        return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))

    def has_reached(self, mark: Any) -> bool:
        return mark.query()

    def seconds_between(self, first: Any, second: Any) -> float:
        return first.elapsed_time(second) / 1000

    def free_memory(self) -> int:
        return torch.cuda.mem_get_info(self.device)[0]

    def peak_memory(self) -> int:
        return torch.cuda.max_memory_allocated(self.device)

    def forget_peak(self) -> None:
        torch.cuda.reset_peak_memory_stats(self.device)

    def release_memory(self) -> None:
        gc.collect()
        torch.cuda.empty_cache()


DESCRIPTIONS: dict[str, Callable[[torch.device], Description]] = {"cuda": Cuda}
"""The description of each device type. Any other is taken for a CPU. The traced GPU adds `meta`."""


def describe(device: torch.device) -> Description:
    return DESCRIPTIONS.get(device.type, Description)(device)
