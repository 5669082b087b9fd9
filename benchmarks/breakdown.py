"""Where the ranks' time goes on the Trainer benchmark's work, under a recipe that sets no parallelism.

Idle time and `mfu` are from a run without a profiler. The rest is from PyTorch's, which here also follows
Python's calls and so slows them: their shares are upper bounds. Arguments are overrides of the recipe.
"""

import json
import os
import sys
import tempfile
from collections import Counter
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from statistics import fmean
from unittest import mock

import torch

import plait
from benchmarks import workload
from benchmarks.ranks import run_ranks
from plait.recipe import plain_recipe

STEPS = 8
TIMED = ("cpu_op", "user_annotation", "python_function")
ATTENTION = "aten::_scaled_dot_product"
# By how a name begins. The first that matches counts.
KINDS = {
    "matrix products": ("aten::mm", "aten::addmm", "aten::bmm", "mkldnn::"),
    "attention": (ATTENTION,),
    "other operators": ("aten::", "Torch-Compiled", "## Call Compiled"),
    "transfers and waiting": ("<built-in method wait", "c10d::", "gloo:"),
    "plait's Python": ("plait",),
    "other Python, and autograd": ("",),
}


def own_seconds(trace: Path) -> Counter:
    """Of each call within the actions, on the thread that computes. Attention keeps its products'."""
    events = [each for each in json.loads(trace.read_text())["traceEvents"] if each.get("cat") in TIMED]
    actions = [each for each in events if each["name"].startswith("plait::")]
    start, end = min(each["ts"] for each in actions), max(each["ts"] + each["dur"] for each in actions)
    events = [each for each in events if each["tid"] == actions[0]["tid"] and start <= each["ts"] < end]
    seconds, around = Counter(), []
    for event in sorted(events, key=lambda each: (each["ts"], -each["dur"])):
        while around and around[-1]["ts"] + around[-1]["dur"] <= event["ts"]:
            around.pop()
        if around and around[-1]["name"].startswith(ATTENTION):
            continue
        seconds[event["name"]] += event["dur"] / 1e6
        if around:
            seconds[around[-1]["name"]] -= event["dur"] / 1e6
        around.append(event)
    return seconds


def kind_of(name: str) -> str:
    # A Python function is named by its file, with as much of the path as Python's own do not explain.
    name = "plait" if "plait/" in name and "site-packages" not in name else name
    return next(kind for kind, beginnings in KINDS.items() if name.startswith(beginnings))


def train(folder: Path, steps: int, *overrides: str) -> list[dict]:
    recipe = plain_recipe(workload.recipe_of(folder, steps, workload.BATCH))
    with redirect_stdout(sys.stderr):
        metrics = plait.train(recipe, overrides, restart=True).with_name("metrics.jsonl")
    return [json.loads(line) for line in metrics.read_text().splitlines()]


def main() -> None:
    if "RANK" in os.environ:
        # The last step, so that writing the profile is in no step's time.
        with mock.patch("torch.profiler.profile", partial(torch.profiler.profile, with_stack=True)):
            train(Path(sys.argv[1]), 2, "monitor.profile_steps=[2,2]", *sys.argv[2:])
        return
    with tempfile.TemporaryDirectory() as scratch:
        folder, os.environ["PLAIT_CACHE"] = Path(scratch), scratch
        workload.save_model(folder / "model")
        workload.save_rows(folder / "rows.jsonl", STEPS * workload.BATCH, seed=0)
        steps = train(folder, STEPS, "parallel.devices=2", *sys.argv[1:])[1:]
        idle = json.loads((folder / "run/trace.json").read_text())["plait"]["idle"]
        run_ranks(2, "benchmarks.breakdown", folder, *sys.argv[1:])
        seconds = sum(map(own_seconds, (folder / "run/profiler").iterdir()), Counter())
    mfu = fmean([line["mfu"] for line in steps], [line["step_s"] for line in steps])
    causes = ", ".join(f"{cause} {share:.1%}" for cause, share in idle.items())
    print(f"mfu: {mfu:.2f}\nidle: {sum(idle.values()):.1%}, of which {causes}")
    print("\n| work | share of a step |\n|---|---|")
    for kind in KINDS:
        own = sum(each for name, each in seconds.items() if kind_of(name) == kind)
        print(f"| {kind} | {own / seconds.total():.1%} |")
    for name, each in seconds.most_common(40):
        print(f"{each / seconds.total():6.1%} {name}", file=sys.stderr)


if __name__ == "__main__":
    main()
