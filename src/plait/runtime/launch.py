"""Starts a run's ranks on this machine, or joins those that torchrun started."""

import os
import pickle
import pkgutil
import queue
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from plait.core.errors import PlaitError, RankError
from plait.planner.layouts import check_given, complete_layouts
from plait.recipe import Recipe, check_parts
from plait.runtime.events import Event, Listener
from plait.runtime.output import Output

# An event, a rank's error, or the number of a rank that has ended.
Message = Event | PlaitError | RankError | int


@dataclass(frozen=True)
class Job:
    """What each rank runs."""

    function: str
    """By its name, so that a process that only watches its ranks does not pay for torch."""
    recipe: Recipe
    options: dict[str, object]

    def run(self, listener: Listener, rendezvous: Path | None = None) -> None:
        pkgutil.resolve_name(self.function)(self.recipe, listener, rendezvous=rendezvous, **self.options)


def started_by_launcher() -> bool:
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"))


def train(recipe: Recipe, listener: Listener, *, restart: bool) -> None:
    if not started_by_launcher():
        Output(recipe.output).check_free(recipe.model.origins, restart)
    _run(Job("plait.runtime.trainer:train_rank", recipe, {"restart": restart}), listener)


def profile(recipe: Recipe, listener: Listener, *, file: Path | None) -> None:
    _run(Job("plait.runtime.setting_up:profile_rank", recipe, {"file": file}), listener)


def _run(job: Job, listener: Listener) -> None:
    if started_by_launcher():
        job.run(listener)
        return
    count = _count_devices(job.recipe)
    with tempfile.TemporaryDirectory(prefix="plait-", ignore_cleanup_errors=True) as scratch:
        file = Path(scratch, "job")
        file.write_bytes(pickle.dumps((job, os.getpid())))
        ranks: list[subprocess.Popen[bytes]] = []
        try:
            ranks.extend(_start(file, rank, count) for rank in range(count))
            _watch(ranks, listener)
        finally:
            for process in ranks:
                process.kill()
            for process in ranks:
                process.wait()


def _count_devices(recipe: Recipe) -> int:
    """Also refuses an impossible layout, before any rank has started."""
    parallel = recipe.parallel
    count = parallel.devices
    if count != "auto" and not (parallel.layout.given or parallel.is_pipelined):
        return count
    import torch

    from plait.models.sources import open_model
    from plait.runtime import hardware, planning

    sizes = open_model(recipe.model).sizes
    check_parts(recipe, sizes)
    if count == "auto":
        on_gpus = hardware.choose_device_type(parallel.device_type) == "cuda"
        count = torch.cuda.device_count() if on_gpus else planning.count_ranks(recipe, sizes)
    check_given(parallel, sizes)
    if parallel.layout.backbone or parallel.strategy == "disttrain":
        complete_layouts(parallel, sizes, count)
    return count


def _start(job: Path, rank: int, count: int) -> subprocess.Popen[bytes]:
    environment = {**os.environ, "RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(count)}
    # All ranks are on this machine, so nothing need listen beyond it.
    for _, interface in socket.if_nameindex():
        if interface in ("lo", "lo0"):
            environment = {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface, **environment}
    # -P keeps files in the working directory from shadowing modules.
    command = [sys.executable, "-P", "-m", "plait.runtime.rank", str(job)]
    return subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)


def _watch(ranks: list[subprocess.Popen[bytes]], listener: Listener) -> None:
    """Relay events until all ranks end. The first failure is raised; those that it causes are not."""
    messages: queue.SimpleQueue[Message] = queue.SimpleQueue()
    for rank, process in enumerate(ranks):
        threading.Thread(target=_relay, args=(rank, process, messages), daemon=True).start()
    running = len(ranks)
    while running:
        message = messages.get()
        if isinstance(message, int):
            running -= 1
            _check_not_killed(ranks)
            if status := ranks[message].wait():
                raise RankError(f"rank {message} exited with status {status}")
        elif isinstance(message, Exception):
            # A killed rank says nothing, while its peers report the connection that it dropped.
            _check_not_killed(ranks)
            raise message
        else:
            listener(message)


def _check_not_killed(ranks: list[subprocess.Popen[bytes]]) -> None:
    for rank, process in enumerate(ranks):
        with suppress(subprocess.TimeoutExpired):
            if (status := process.wait(timeout=0.05)) < 0:
                raise RankError(
                    f"rank {rank} was killed by signal {-status}. If memory ran out, "
                    "lower parallel.microbatch_tokens or, on a CPU, parallel.devices."
                )


def _relay(rank: int, process: subprocess.Popen[bytes], messages: queue.SimpleQueue[Message]) -> None:
    assert process.stdout is not None
    with process.stdout, suppress(EOFError, pickle.UnpicklingError):
        while True:
            messages.put(pickle.load(process.stdout))
    messages.put(rank)
