"""`plait plan`: the best plan for a cluster, and why the others lost."""

import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from plait.core.parts import BACKBONE
from plait.planner.cluster_file import open_cluster
from plait.planner.search.best_first import Trial
from plait.planner.settle import ranked_plans
from plait.recipe import Layout, ParallelSettings, Recipe, ScheduleSettings
from plait.reporting.simulation import caveats_of, show_simulation, summary_of
from plait.reporting.subject import sizes_and_workload
from plait.reporting.text import CAUSES, plain_console

_RUNNERS_UP = 5


def plan(recipe: Recipe, cluster_name: str | os.PathLike[str], kernels: str) -> dict[str, Any]:
    cluster, (sizes, workload) = open_cluster(cluster_name).with_kernels(kernels), sizes_and_workload(recipe)
    best, *others = ranked_plans(recipe, sizes, cluster, workload, steps=recipe.train.steps)
    runners_up = [
        summary_of(each.prediction, cluster) | {"lost": _why_lost(each, best)}
        for each in _distinct(others, best)
    ]
    return {
        **summary_of(best.prediction, cluster),
        **caveats_of(best.prediction, cluster, workload),
        "recipe": recipe_lines(best.prediction.recipe.parallel),
        "runners_up": runners_up,
    }


def show_plan(summary: dict[str, Any]) -> None:
    show_simulation(summary)
    console = plain_console()
    if summary["runners_up"]:
        console.print("\nRunners-up:")
    for each in summary["runners_up"]:
        layouts = {name: Layout(**layout) for name, layout in each["layout"].items()}
        console.print(
            f"  {each['step_s']:.3g} s: {describe(each['strategy'], layouts, each['microbatch_tokens'])}"
        )
        console.print(f"    {each['lost']}")
    console.print(f"\nFor the recipe:\n\n{summary['recipe']}", end="")


def describe(strategy: str, layouts: Mapping[str, Layout], tokens: int | str) -> str:
    def notable(layout: Layout) -> str:
        usual = {None, 1, "none", "optimizer"}
        shown = {
            key: value
            for key, value in asdict(layout).items()
            if value not in usual or (key == "dp" and value)
        }
        return ", ".join(f"{key} {value}" for key, value in shown.items()) or "alike"

    parts = (
        f"{name} ({notable(layouts[name])})" for name in sorted(layouts, key=lambda name: name != BACKBONE)
    )
    return f"{strategy} with {', '.join(parts)}, microbatches of {tokens} tokens"


def recipe_lines(parallel: ParallelSettings) -> str:
    keys = ("device_type", "devices", "strategy", "placement", "microbatch_tokens")
    lines = ["parallel:", *(f"  {key}: {getattr(parallel, key)}" for key in keys)]
    # The plan's memory and microbatches hold for these.
    if parallel.device_type == "cuda" or parallel.compile is True:
        lines.append(f"  compile: {json.dumps(parallel.compile)}")
    if parallel.attention != "auto":
        lines.append(f"  attention: {parallel.attention}")
    lines.append("  layout:")
    for name, layout in parallel.layout.given.items():
        given = (f"{key}: {str(value).lower()}" for key, value in asdict(layout).items() if value is not None)
        lines.append(f"    {name}: {{{', '.join(given)}}}")
    # What the recipe has set of the schedule must outlast the pasting.
    usual = asdict(ScheduleSettings()) | {"cost_model": "quadratic"}
    if kept := {key: value for key, value in asdict(parallel.schedule).items() if value != usual[key]}:
        lines.append(f"  schedule: {json.dumps(kept)}")
    return "\n".join(lines) + "\n"


def _distinct(trials: Sequence[Trial], best: Trial) -> Iterator[Trial]:
    """The quickest of each family, and one that would have won had it fitted."""
    families = {best.choice.family: best}
    for trial in trials:
        families.setdefault(trial.choice.family, trial)
    fitting = [each for each in families.values() if each.fits and each is not best]
    fitting += [each for each in trials if each.fits and each not in fitting]
    tempting = [each for each in trials if not each.fits and each.prediction.step_s < best.prediction.step_s]
    shown = [*tempting[:1], *fitting][:_RUNNERS_UP]
    return iter(sorted(shown, key=lambda each: each.prediction.step_s))


def _why_lost(trial: Trial, winner: Trial) -> str:
    own, best = trial.prediction, winner.prediction
    if not trial.fits:
        return f"It does not fit: its tensors take {own.peak_bytes / 1e9:.1f} GB."
    if math.isclose(own.step_s, best.step_s):
        return "It is as fast."
    if own.step_s < best.step_s:
        counts = f"{trial.choice.techniques} techniques to {winner.choice.techniques}"
        return f"It is only {1 - own.step_s / best.step_s:.1%} quicker, and less plain, with {counts}."
    extra = {CAUSES[each]: own.idle[each] * own.step_s - best.idle[each] * best.step_s for each in own.idle}
    recomputes = any(
        each.recompute not in ("none", best.layouts[name].recompute) for name, each in own.layouts.items()
    )
    extra["recomputing" if recomputes else "computing"] = own.step_s - best.step_s - sum(extra.values())
    cause = max(extra, key=extra.__getitem__)
    return f"It is {own.step_s / best.step_s - 1:.1%} slower, with {extra[cause]:.2g} s more {cause}."
