"""Dumps PyTorch's flight recorder. PyTorch's own watchdog would do so, but here it never times out."""

from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist


class FlightRecord:
    """One rank's last collectives, in the format and under the name that `torchfrtrace` reads."""

    def __init__(self, folder: Path, group: dist.ProcessGroup) -> None:
        self.file, self.is_nccl = folder / f"rank_{group.rank()}", dist.get_backend(group) == "nccl"

    def write(self) -> None:
        library = torch._C._distributed_c10d
        dump = getattr(library, "_dump_nccl_trace" if self.is_nccl else "_dump_fr_trace")
        with suppress(OSError):
            self.file.parent.mkdir(exist_ok=True)
            self.file.write_bytes(dump())

    def discard(self) -> None:
        with suppress(OSError):
            self.file.unlink()
            self.file.parent.rmdir()
