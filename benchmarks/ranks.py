"""Starting a benchmark's own module as ranks on this machine."""

import os
import subprocess
import sys
from collections.abc import Sequence


def torchrun(count: int) -> list[str]:
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    return [*launcher, f"--nproc-per-node={count}"]


def run_ranks(
    count: int, module: str, *arguments: object, inside: Sequence[str] = (), has_figures: bool = True
) -> None:
    """`inside` is a command that runs the one that follows it. Only figures go to the standard output."""
    subprocess.run(
        [*inside, *torchrun(count), "-m", module, *map(str, arguments)],
        env={"OMP_NUM_THREADS": "1", **os.environ},
        stdout=None if has_figures else sys.stderr,
        check=True,
    )
