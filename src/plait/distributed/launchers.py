"""Reads the environment that torchrun and Slurm's srun give to a process."""

import os
import re
import socket
from dataclasses import dataclass

import psutil

# Below the ports that the kernel hands out.
_SLURM_PORTS = range(20_000, 32_000)


@dataclass(frozen=True)
class RankInfo:
    """A process's place among the ranks. `rank` is the launcher's number, which the rendezvous may change."""

    rank: int
    ranks: int
    local_rank: int
    single_node: bool
    address: tuple[str, int] | None = None
    """The rendezvous address, if no launcher has arranged one."""


def own_rank_info() -> RankInfo:
    """The rank info of a process that plait has started."""
    rank = int(os.environ["RANK"])
    return RankInfo(rank, int(os.environ["WORLD_SIZE"]), rank, single_node=True)


def find_rank_info() -> RankInfo | None:
    environment = os.environ
    if all(name in environment for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR")):
        ranks, local_rank = int(environment["WORLD_SIZE"]), int(environment.get("LOCAL_RANK", 0))
        single_node = int(environment.get("LOCAL_WORLD_SIZE", 1)) == ranks
        return RankInfo(int(environment["RANK"]), ranks, local_rank, single_node)
    # A batch script has no step, and a shell from `srun --pty` has no peers that would join it.
    ranks = int(environment.get("SLURM_STEP_NUM_TASKS", 1))
    if ranks == 1 or "SLURM_PTY_PORT" in environment:
        return None
    single_node = environment["SLURM_STEP_NUM_NODES"] == "1"
    host = environment.get("MASTER_ADDR") or first_host(environment["SLURM_STEP_NODELIST"])
    step = 31 * int(environment["SLURM_JOB_ID"]) + int(environment["SLURM_STEP_ID"])
    port = int(environment.get("MASTER_PORT") or _SLURM_PORTS[step % len(_SLURM_PORTS)])
    rank, local_rank = int(environment["SLURM_PROCID"]), int(environment["SLURM_LOCALID"])
    return RankInfo(rank, ranks, local_rank, single_node, ("127.0.0.1" if single_node else host, port))


def first_host(hosts: str) -> str:
    """The first host of a Slurm node list such as `gpu[07-09,12],spare`."""
    return re.sub(r"\[([0-9]+)[^\]]*\]", r"\1", hosts).partition(",")[0]


def node_name() -> str:
    """A launcher's number for the node tells apart containers that share a host name."""
    number = os.environ.get("GROUP_RANK") or os.environ.get("SLURM_NODEID", "")
    return f"{socket.gethostname()} {number}"


def attempts() -> dict[str, str]:
    """Maps each launcher that may restart this command by itself to an id of this attempt."""
    found = {}
    if "TORCHELASTIC_RUN_ID" in os.environ:
        # Its own count of restarts leaves out those for which a node joined.
        agent = next(filter(_is_outside_torchrun, psutil.Process().parents()), psutil.Process(os.getppid()))
        found[f"torchrun {socket.gethostname()} {agent.pid} {agent.create_time():.0f}"] = str(os.getpid())
    if job := os.environ.get("SLURM_JOB_ID"):
        found[f"slurm {job}"] = os.environ.get("SLURM_RESTART_COUNT", "0")
    return found


def _is_outside_torchrun(process: psutil.Process) -> bool:
    """A wrapper script between torchrun and the rank is new in each attempt."""
    try:
        return "TORCHELASTIC_RUN_ID" not in process.environ()
    except psutil.Error:
        return True
