"""Chooses how much of a layout this machine can check, and says what it found."""

import os
import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import psutil

from plait.core.errors import PlaitError, ProgramError
from plait.distributed.launchers import find_rank_info
from plait.planner.build import fill_in, make_plan
from plait.planner.cluster_file import open_cluster
from plait.planner.layouts import Layouts, complete_layouts, devices_of, least_devices
from plait.planner.settle import best_effort
from plait.recipe import ParallelSettings, Recipe, check_parts
from plait.reporting.plans import describe
from plait.reporting.subject import sizes_and_workload, sizes_of
from plait.schedule.compiler import compile_rank
from plait.verification.scaling import with_replicas

TOLERANCE = 1e-4
_MOST_RANKS, _RANK_BYTES = 16, 10**9


def verify(recipe: Recipe, cluster: str | os.PathLike[str] | None) -> dict[str, Any]:
    if find_rank_info():
        raise PlaitError("plait verify starts ranks of its own; run it without torchrun or srun")
    sizes = sizes_of(recipe.model)
    check_parts(recipe, sizes)
    parallel = recipe.parallel
    if cluster is not None:
        parallel = best_effort(
            recipe, sizes, open_cluster(cluster), sizes_and_workload(recipe)[1]
        ).recipe.parallel
        # What was decided for the cluster's GPUs need not be compiled for this machine's CPU.
        parallel = replace(parallel, compile=recipe.parallel.compile)
    devices = parallel.devices
    if devices == "auto":
        devices = least_devices(parallel, sizes)
        # Try two replicas where dp is left open.
        if not any(each.dp for each in parallel.layout.given.values()):
            devices *= 2
    parallel = replace(parallel, devices=devices)
    layouts = complete_layouts(parallel, sizes, devices)
    if parallel.settled_strategy.placement == "separate":  # Devices without a part have nothing to check.
        parallel = replace(parallel, devices=(devices := sum(map(devices_of, layouts.values()))))
    room = min(_MOST_RANKS, max(2, psutil.virtual_memory().available // _RANK_BYTES))
    choices = [parallel, with_replicas(parallel, layouts, 2), with_replicas(parallel, layouts, 1)]
    chosen = next((each for each in choices if int(each.devices) <= room), None)
    if chosen and recipe.data.path and not recipe.model.inline:
        verdict = _by_running(replace(recipe, parallel=chosen), layouts, devices)
        if not parallel.layout.backbone:
            verdict["explanation"] += (
                " The recipe leaves its layout open; --cluster checks the plan for yours."
            )
        return verdict
    reason = (
        "The recipe lacks data.path, or gives a part by its dimensions, so"
        if chosen
        else f"Even one replica needs {choices[-1].devices} ranks, and this machine can start {room}, so"
    )
    share = int(choices[1].devices) / devices
    train = replace(
        recipe.train, global_batch=max(1, round(share * recipe.train.global_batch)), precision="auto"
    )
    return _by_the_verifier(replace(recipe, parallel=choices[1], train=train), cluster, devices, reason)


def _by_running(recipe: Recipe, layouts: Layouts, devices: int) -> dict[str, Any]:
    from plait.verification.trial import compare

    with tempfile.TemporaryDirectory(prefix="plait-verify-") as scratch:
        found = compare(recipe, layouts, Path(scratch))
    name = max(found.errors, key=found.errors.__getitem__)
    error, wrong = found.errors[name], sum(each > TOLERANCE for each in found.errors.values())
    scaled = found.parallel.devices != devices
    text = (
        f"Ran a shrunken model on {_ranks(found.parallel, devices)}, with {found.samples} of your samples. "
    )
    text += f"FAILED: {wrong} of" if wrong else "Passed: all of"
    text += f" {len(found.errors)} values, the loss and each gradient, "
    text += "differ from one process's by more than" if wrong else "equal one process's to within"
    text += f" {TOLERANCE:g}. The worst is {name}, by {error:.1e}."
    if found.unchecked:
        text += f" NOT CHECKED: {', '.join(found.unchecked)}, which no row that was tried uses."
    return _verdict(not wrong, "scaled" if scaled else "whole", found.parallel, text) | {
        "error": error,
        "worst": name,
        "unchecked": found.unchecked,
    }


def _by_the_verifier(
    recipe: Recipe, cluster_name: str | os.PathLike[str] | None, devices: int, reason: str
) -> dict[str, Any]:
    sizes, workload = sizes_and_workload(recipe)
    real = open_cluster(cluster_name or "h100:8")
    cluster = real.of(real.gpu, int(recipe.parallel.devices), real.per_node)
    recipe = fill_in(
        replace(recipe, train=replace(recipe.train, precision=real.gpu.precision)), sizes, cluster
    )
    text = (
        f"{reason} no gradient was computed. The verifier alone checked {_ranks(recipe.parallel, devices)}. "
    )
    try:
        plan = make_plan(recipe, sizes, cluster, workload.batches[0])
        compile_rank(workload.batches[0], plan, 0, verify_all=True)
    except ProgramError as error:
        return _verdict(False, "verifier", recipe.parallel, f"{text}FAILED: {error}")
    text += "Passed: every pass gets its inputs, every send meets its receive, and no rank waits for ever."
    return _verdict(True, "verifier", recipe.parallel, text)


def _ranks(parallel: ParallelSettings, devices: int) -> str:
    scaling = f", scaled down in dp alone from {devices:,}" if parallel.devices != devices else ""
    layout = describe(parallel.strategy, parallel.layout.given, parallel.microbatch_tokens)
    return f"{parallel.devices} {'rank' if parallel.devices == 1 else 'ranks'}{scaling} ({layout})"


def _verdict(passed: bool, method: str, parallel: ParallelSettings, explanation: str) -> dict[str, Any]:
    return {
        "passed": passed,
        "method": method,
        "ranks": parallel.devices,
        "strategy": parallel.strategy,
        "layout": {name: asdict(each) for name, each in parallel.layout.given.items()},
        "error": None,
        "worst": None,
        "unchecked": None,
        "explanation": explanation,
    }
