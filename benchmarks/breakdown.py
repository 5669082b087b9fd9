"""Where the ranks' time goes on the Trainer benchmark's work, under a recipe that sets no parallelism.

The operators are from PyTorch's profiler. What lies between them is all Python, transformers' and the
profiler's too, so it bounds plait's own. Idle time and `mfu` are from a run without the profiler.
"""

import json
import sys
import tempfile
from collections import Counter
from pathlib import Path
from statistics import fmean

import plait
from benchmarks import workload
from benchmarks.versus_trainer import spread
from plait.recipe import plain_recipe

STEPS, OPERATORS_SHOWN = 8, 12
TIMED = ("cpu_op", "user_annotation")
KINDS = {
    "matrix products": ("aten::mm", "aten::addmm", "aten::bmm", "mkldnn::"),
    "attention": ("aten::_scaled_dot_product",),
    "other operators": ("aten::", "Torch-Compiled", "## Call Compiled"),
    "transfers and waiting": ("plait::Wait", "plait::Post", "c10d::", "gloo:"),
}


def operator_seconds(trace: Path) -> Counter:
    """Each one's own time, on the thread that computes. Attention keeps that of the products inside it."""
    events = [each for each in json.loads(trace.read_text())["traceEvents"] if each.get("cat") in TIMED]
    thread = Counter(each["tid"] for each in events).most_common(1)[0][0]
    seconds, around = Counter(), []
    for event in sorted(
        (each for each in events if each["tid"] == thread), key=lambda e: (e["ts"], -e["dur"])
    ):
        while around and around[-1]["ts"] + around[-1]["dur"] <= event["ts"]:
            around.pop()
        if around and around[-1]["name"].startswith(KINDS["attention"]):
            continue
        seconds[event["name"]] += event["dur"] / 1e6
        if around:
            seconds[around[-1]["name"]] -= event["dur"] / 1e6
        around.append(event)
    return seconds


def run(folder: Path, steps: int, *overrides: str) -> list[dict]:
    recipe = plain_recipe(workload.recipe_of(folder, steps, workload.BATCH))
    metrics = plait.train(recipe, [*overrides, *sys.argv[1:]], restart=True).with_name("metrics.jsonl")
    return [json.loads(line) for line in metrics.read_text().splitlines()]


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        workload.save_model(folder / "model")
        workload.save_rows(folder / "rows.jsonl", STEPS * workload.BATCH, seed=0)
        mfus = [line["mfu"] for line in run(folder, STEPS)[1:]]
        idle = json.loads((folder / "run/trace.json").read_text())["plait"]["idle"]
        # The last step, so that writing the profile is in no step's time. The second leaves a trace.
        profiled = run(folder, 2, "monitor.profile_steps=[2,2]")[-1]["step_s"]
        ranks = [operator_seconds(file) for file in (folder / "run/profiler").iterdir()]
    print(f"\nmfu: {spread(mfus)}\nidle: {sum(idle.values()):.1%}, of which")
    print(", ".join(f"{cause} {share:.1%}" for cause, share in idle.items()))
    shares = Counter({name: fmean(each[name] for each in ranks) / profiled for name in set().union(*ranks)})
    print("\n| work | share of a step |\n|---|---|")
    for kind, prefixes in KINDS.items():
        own = [name for name in shares if name.startswith(prefixes)]
        print(f"| {kind} | {sum(shares[name] for name in own):.1%} |")
        for name in sorted(own, key=shares.get, reverse=True)[:OPERATORS_SHOWN]:
            if shares[name] > 0.002:
                print(f"| ... `{name}` | {shares[name]:.1%} |")
        shares = Counter({name: share for name, share in shares.items() if name not in own})
    print(f"| Python and autograd | {shares.total():.1%} |")


if __name__ == "__main__":
    main()
