"""Starting a benchmark's own module as ranks on this machine."""

import os
import subprocess
import sys


def torchrun(count: int) -> list[str]:
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    return [*launcher, f"--nproc-per-node={count}"]


def run_ranks(count: int, module: str, *arguments: object) -> None:
    command = [*torchrun(count), "-m", module, *map(str, arguments)]
    subprocess.run(command, env={"OMP_NUM_THREADS": "1", **os.environ}, check=True)
