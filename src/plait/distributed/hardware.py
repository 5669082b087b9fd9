"""This machine's devices, cores and memory, and their matmul rate."""

import ctypes
import os
import platform
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from plait.core.errors import PlaitError
from plait.cost.cluster import PEAK_FLOPS
from plait.devices import describe

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
# Casts and the fp32 master copy eat a smaller advantage than this.
_BF16_WORTHWHILE = 1.5
# PyTorch reads only the first that is set.
_ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_PCI_DEVICES = Path("/sys/bus/pci/devices")
# For the threads that launch kernels, run the backward pass, feed it and drive NCCL.
_LEAST_NEAR_CORES = 4


def choose_device_type(requested: str) -> str:
    if requested == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    if requested == "cuda" and not torch.cuda.is_available():
        raise PlaitError("parallel.device_type is cuda, but PyTorch sees no GPU; set it to cpu or auto")
    return requested


def expand_segments() -> None:
    """Enables expandable segments, since varying sizes fragment fixed ones. The user's settings are kept."""
    given = [os.environ[name] for name in _ALLOCATOR_VARIABLES if name in os.environ]
    if not any(choice in each for each in given for choice in ("expandable_segments", "cudaMallocAsync")):
        # The variables may have been read already, and this call resets the options that it is not given.
        settings = filter(None, [*(each.strip(", ") for each in given[:1]), "expandable_segments:True"])
        torch._C._accelerator_setAllocatorSettings(",".join(settings))


def bind_to_numa_node(device: torch.device, cores: tuple[int, ...], local_ranks: int) -> None:
    """Binds this thread and its children to the GPU's NUMA node, if enough of the `cores` are there."""
    with suppress(OSError, ValueError):
        listed = (_PCI_DEVICES / describe(device).pci_address / "local_cpulist").read_text()
        ends = [list(map(int, run.split("-"))) for run in listed.split(",")]
        near = [core for core in cores if any(run[0] <= core <= run[-1] for run in ends)]
        if len(near) >= max(_LEAST_NEAR_CORES, local_ranks):
            os.sched_setaffinity(0, near)


def usable_cores() -> tuple[int, ...]:
    if hasattr(os, "sched_getaffinity"):
        return tuple(sorted(os.sched_getaffinity(0)))
    return tuple(range(os.cpu_count() or 1))


def thread_count(cores: tuple[int, ...], local_ranks: int = 1) -> int:
    """The number of threads worth running on each of the ranks that share these cores."""
    # Hyperthreads share their matrix units, so a second thread on a core gains nothing.
    threads_per_core = (psutil.cpu_count() or 1) // (psutil.cpu_count(logical=False) or 1)
    count = len(cores) // max(1, threads_per_core)
    with suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        count = min(count, quota // period)
    return max(1, count // local_ranks)


def bind_to_cores(cores: tuple[int, ...], index: int, local_ranks: int) -> None:
    """Binds this rank to its share of the `cores` that all `local_ranks` may use."""
    start, stop = index * len(cores) // local_ranks, (index + 1) * len(cores) // local_ranks
    torch.set_num_threads(thread_count(cores, local_ranks))
    if len(cores) >= local_ranks and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(cores, key=_first_sibling)[start:stop])


def _first_sibling(core: int) -> int:
    """Sorting by this keeps a core's hyperthreads in one rank's share."""
    with suppress(OSError, ValueError):
        siblings = Path(f"/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list").read_text()
        return int(siblings.replace("-", ",").split(",")[0])
    return core


def reuse_freed_memory() -> None:
    """Stop glibc from unmapping each large tensor, whose successor would fault every page in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, 2**31 - 1)


def host_memory() -> int:
    """The host's memory in bytes, within a container's limit if there is one."""
    total = psutil.virtual_memory().total
    with suppress(OSError, ValueError):
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total


def free_host_memory() -> int:
    """The host's free bytes, within the limit of every enclosing cgroup, such as a Slurm job's."""
    free, root = psutil.virtual_memory().available, Path("/sys/fs/cgroup")
    with suppress(OSError):
        own = root / Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip()
        for group in (each for each in (own, *own.parents) if each.is_relative_to(root)):
            with suppress(OSError, ValueError, KeyError):
                used = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
                free = min(
                    free, int((group / "memory.max").read_text()) - int(used["anon"]) - int(used["shmem"])
                )
    return free


def timed(run: Callable[[], object], device: torch.device) -> float:
    """The seconds that `run` takes until the device has finished."""
    describe(device).synchronize()
    start = time.perf_counter()
    run()
    describe(device).synchronize()
    return time.perf_counter() - start


def matmul_rate(device: torch.device, dtype: torch.dtype, size: int) -> float:
    """The best FLOP/s of a few square matmuls."""
    left = torch.randn(size, size, device=device).to(dtype)
    right, product = left.clone(), torch.empty_like(left)
    return 2 * size**3 / min(timed(lambda: torch.mm(left, right.T, out=product), device) for _ in range(6))


def prefers_bf16(device: torch.device) -> bool:
    if describe(device).is_gpu:
        return describe(device).capability >= (8, 0)
    # Some CPUs run bf16 several times faster than fp32, and others dozens of times slower.
    return matmul_rate(device, torch.bfloat16, 384) > _BF16_WORTHWHILE * matmul_rate(
        device, torch.float32, 384
    )


def listed_rate(device: torch.device) -> float | None:
    """The GPU's peak bf16 FLOP/s from its data sheet, if it is known."""
    name = describe(device).name if describe(device).is_gpu else ""
    return next((rate for model, rate in PEAK_FLOPS.items() if model in name), None)


def peak_rate(device: torch.device, dtype: torch.dtype) -> float:
    """The divisor of `mfu`: the data sheet's figure where it is known, and otherwise a measured one."""
    if not describe(device).is_gpu:
        return matmul_rate(device, dtype, 768)
    return (dtype == torch.bfloat16 and listed_rate(device)) or matmul_rate(device, dtype, 8192)
