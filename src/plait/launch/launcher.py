"""Starts a run's ranks on this machine, or joins those that torchrun or srun started."""

import json
import os
import pickle
import pkgutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from plait.core.overwriting import check_replaceable
from plait.distributed.events import Listener, Warned
from plait.distributed.launchers import find_rank_info
from plait.launch.supervisor import supervise
from plait.planner.cluster_file import read_cluster
from plait.planner.layouts import check_given, complete_layouts
from plait.recipe import Recipe, check_parts
from plait.strategies import find_strategy
from plait.training.oom_retry import NO_FALLBACK, StepTooLarge
from plait.training.output.folder import Output


@dataclass(frozen=True)
class RankJob:
    """The function that each rank runs, and its arguments."""

    function: str
    """It is given by name, so that the supervising process need not import torch."""
    recipe: Recipe
    options: dict[str, object]

    def run(self, listener: Listener, rendezvous: Path | None = None) -> None:
        pkgutil.resolve_name(self.function)(self.recipe, listener, rendezvous=rendezvous, **self.options)


def train(recipe: Recipe, listener: Listener, *, restart: bool, kept: Mapping[str, object] = {}) -> None:
    """Trains. If the heaviest step does not fit, ranks that plait started restart with a lighter plan.

    `kept` has the keys that the recipe inherits from the run in its output folder.
    """
    if kept and not ((rank_info := find_rank_info()) and rank_info.rank):
        listed = ", ".join(
            f"{key}={json.dumps(value, ensure_ascii=False)[:200]}" for key, value in kept.items()
        )
        listener(Warned(f"Keys that were left out keep the run's values: {listed}"))
    if is_launcher := not find_rank_info():
        Output(recipe.output).check_usable(recipe)
    fallback = NO_FALLBACK
    while True:
        options = {"restart": restart, "fallback": fallback}
        try:
            return _run(RankJob("plait.training.main:train_rank", recipe, options), listener)
        except StepTooLarge as failure:
            if not (is_launcher and failure.fallback):
                raise
            fallback = failure.fallback
            listener(Warned(f"Starting again {fallback}, since {failure}"))


def profile(recipe: Recipe, listener: Listener, *, file: Path | None) -> None:
    if file:
        check_replaceable(file, "a profile", lambda old: read_cluster(old).gpu.measured)
    _run(RankJob("plait.training.setup:profile_rank", recipe, {"file": file}), listener)


def _run(job: RankJob, listener: Listener) -> None:
    if find_rank_info():
        job.run(listener)
        return
    count = _count_devices(job.recipe)
    with tempfile.TemporaryDirectory(prefix="plait-", ignore_cleanup_errors=True) as scratch:
        pickled = pickle.dumps((job, os.getpid(), Path(scratch, "rendezvous")))
        supervise(
            [partial(_start, pickled, rank, count) for rank in range(count)],
            listener,
            job.recipe.parallel.timeout_s,
        )


def _count_devices(recipe: Recipe) -> int:
    """Counts the ranks to start, and refuses an impossible layout before any has started."""
    parallel = recipe.parallel
    count = parallel.devices
    if count != "auto" and not (parallel.layout.given or parallel.is_pipelined):
        return count
    import torch

    from plait.distributed import hardware
    from plait.models.registry import open_model
    from plait.training import planning

    sizes = open_model(recipe.model).sizes
    check_parts(recipe, sizes)
    if count == "auto":
        on_gpus = hardware.choose_device_type(parallel.device_type) == "cuda"
        count = torch.cuda.device_count() if on_gpus else planning.count_ranks(recipe, sizes)
    check_given(parallel, sizes)
    if parallel.layout.backbone or find_strategy(parallel.strategy).placement == "separate":
        complete_layouts(parallel, sizes, count)
    return count


def _start(pickled: bytes, rank: int, count: int) -> subprocess.Popen[bytes]:
    """The job goes through a pipe, since its recipe may hold secrets and a file would outlast a kill."""
    environment = {**os.environ, "RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(count)}
    # -P keeps files in the working directory from shadowing modules.
    command = [sys.executable, "-P", "-m", "plait.launch.rank"]
    process = subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert process.stdin
    with suppress(BrokenPipeError), process.stdin:  # The supervisor reports a rank that has died.
        process.stdin.write(pickled)
    return process
