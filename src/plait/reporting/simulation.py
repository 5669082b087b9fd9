"""`plait simulate`: what a recipe would do on a cluster."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rich.table import Table

from plait.core.errors import PlaitError
from plait.core.overwriting import check_replaceable
from plait.cost.cluster import Cluster
from plait.cost.memory import usable_bytes
from plait.planner.cluster_file import open_cluster
from plait.planner.prediction import Prediction, fit_to
from plait.planner.settle import best_effort
from plait.planner.small_batch import small_batch_warning
from plait.planner.trace_file import predicted_trace
from plait.planner.workload import Workload
from plait.recipe import Recipe
from plait.reporting.subject import sizes_and_workload
from plait.reporting.text import plain_console

_CHECKS = {
    "cuda": "traced H100 steps of a 2B and a 7B model, and one measured eager step; no other GPU",
    "megatron": "published runs on A100s and H100s",
    "cpu": "measured eager steps on CPU ranks, with a profile",
}


def simulate(
    recipe: Recipe, cluster_name: str | os.PathLike[str], kernels: str, folder: Path | None
) -> dict[str, Any]:
    if folder is not None:
        check_replaceable(folder / "simulation.json", "a simulation", lambda file: _read(file)["idle"])
        check_replaceable(folder / "timeline.json", "a trace of plait's", lambda file: _read(file)["plait"])
    cluster, (sizes, workload) = open_cluster(cluster_name).with_kernels(kernels), sizes_and_workload(recipe)
    prediction = best_effort(recipe, sizes, cluster, workload, steps=recipe.train.steps)
    summary = summary_of(prediction, cluster) | caveats_of(prediction, cluster, workload)
    if folder is not None:
        used, _ = fit_to(cluster, recipe)
        trace = predicted_trace(workload.batches[0], prediction.plan, used, prediction.recipe.parallel)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "simulation.json").write_text(json.dumps(summary, indent=2) + "\n")
            (folder / "timeline.json").write_text(trace.dumps())
        except OSError as error:
            raise PlaitError(f"cannot write to {folder} ({error}); choose another folder") from error
    return summary


def _read(file: Path) -> Any:
    return json.loads(file.read_bytes())


def show_simulation(summary: dict[str, Any]) -> None:
    console = plain_console()
    table = Table("part", "dp", "tp", "pp", "blocks per stage", "recompute", "sharding")
    for name, layout in summary["layout"].items():
        blocks = " ".join(map(str, summary["blocks"][name]))
        degrees = (str(layout[axis]) for axis in ("dp", "tp", "pp"))
        table.add_row(name, *degrees, blocks, layout["recompute"], layout["sharding"])
    console.print(table)
    console.print(
        f"Simulated under {summary['strategy']}, with microbatches of {summary['microbatch_tokens']} tokens: "
        f"{summary['step_s']:.3g} s a step, mfu {summary['mfu']:.1%}"
    )
    warning = (
        ""
        if summary["fits"]
        else ", which does not fit: raise tp or pp, shard, recompute, or lower parallel.microbatch_tokens"
    )
    console.print(f"Peak memory of tensors {summary['peak_memory_gb']:.1f} GB{warning}")
    console.print("Idle: " + ", ".join(f"{cause} {share:.1%}" for cause, share in summary["idle"].items()))
    console.print(f"Kernels: {_describe_kernels(summary)}. Checked against {summary['checked_against']}.")
    if summary["small_batch"]:
        console.print(summary["small_batch"], style="yellow")


def _describe_kernels(summary: dict[str, Any]) -> str:
    if summary["kernels"] == "megatron":
        return "megatron, which are fused and which plait does not run"
    attention = f", with {summary['attention']} attention" if summary["attention"] else ""
    return f"plait, {'compiled' if summary['compiled'] else 'eager'}{attention}"


def caveats_of(prediction: Prediction, cluster: Cluster, workload: Workload) -> dict[str, Any]:
    """What was priced, and how far to trust it."""
    gpu, execution = cluster.gpu, prediction.plan.execution
    fused = gpu.kind == "cuda" and not execution
    used, _ = fit_to(cluster, prediction.recipe)
    return {
        "kernels": "megatron" if fused else "plait",
        "compiled": None if fused else prediction.recipe.parallel.compile,
        "attention": " and ".join(dict.fromkeys(execution.attention.values())) if execution else None,
        "checked_against": _CHECKS["megatron" if fused else gpu.kind],
        "small_batch": small_batch_warning(workload.batches[0], prediction.plan, used),
    }


def summary_of(prediction: Prediction, cluster: Cluster) -> dict[str, Any]:
    return {
        "strategy": prediction.recipe.parallel.strategy,
        "layout": {name: asdict(layout) for name, layout in prediction.layouts.items()},
        "blocks": {
            name: [len(stage.blocks) for stage in phase.stages]
            for name, phase in prediction.plan.phases.items()
        },
        "microbatch_tokens": prediction.recipe.parallel.microbatch_tokens,
        "step_s": prediction.step_s,
        "mfu": prediction.mfu,
        "peak_memory_gb": prediction.peak_bytes / 1e9,
        "fits": prediction.peak_bytes <= usable_bytes(cluster.gpu.memory),
        "idle": dict(prediction.idle),
    }
