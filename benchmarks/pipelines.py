"""The strategies on two ranks at `pp: 2`, measured on the work of `versus_trainer`.

Each gets its best `microbatch_tokens`, and monolithic also its best `stage_split`. Then they take turns,
together with the two that have no pipeline.
"""

import os
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch.distributed as dist

from benchmarks import workload
from benchmarks.ranks import run_ranks
from plait.recipe import load_recipe
from plait.runtime.events import Stepped
from plait.runtime.trainer import train_rank

SEARCH_STEPS, STEPS, REPEATS, TARGET = 2, 4, 3, 1.2
TOKENS = [f"layout.backbone.pp=2 microbatch_tokens={tokens}" for tokens in (256, 512, 1024)]
CANDIDATES = {
    "monolithic": [f"{keys} schedule.stage_split={split}" for keys in TOKENS for split in ("cost", "even")],
    "optimus": TOKENS,
    "auto": TOKENS,
}


def seconds(folder, keys, steps):
    recipe = {
        "model": {"pretrained": str(folder / "model")},
        "data": {"path": str(folder / "rows.jsonl"), "shuffle": False, "workers": 1},
        "train": {"steps": steps, "global_batch": workload.BATCH, "precision": "fp32"},
        "parallel": {"device_type": "cpu"},
        "output": str(folder / "run"),
    }
    events = []
    train_rank(load_recipe(recipe, [f"parallel.{key}" for key in keys.split()]), events.append, restart=True)
    metrics = [event.metrics for event in events if isinstance(event, Stepped)]
    # The first step's data cannot be prepared ahead.
    total = [sum(step.step_s - step.data_wait_s * (step.step == 1) for step in metrics)]
    dist.broadcast_object_list(total)
    return total[0]


def tried(folder, keys):
    took = seconds(folder, keys, SEARCH_STEPS)
    if dist.get_rank() == 0:
        print(f"{keys}: {took / SEARCH_STEPS:.2f} s a step", file=sys.stderr, flush=True)
    return took


def compare(folder):
    seconds(folder, "", 1)  # Warms the libraries and the allocator up.
    best = [
        min((f"strategy={name} {keys}" for keys in candidates), key=partial(tried, folder))
        for name, candidates in CANDIDATES.items()
    ]
    contenders = [*best, "strategy=orchmllm", "strategy=auto"]
    rounds = [[seconds(folder, keys, STEPS) for keys in contenders] for _ in range(REPEATS)]
    lines = ["| settings | samples/s | times monolithic |", "|---|---|---|"]
    for at, keys in enumerate(contenders):
        least, median, most = sorted(times[0] / times[at] for times in rounds)
        rate = STEPS * workload.BATCH / statistics.median(times[at] for times in rounds)
        lines.append(f"| `{keys}` | {rate:.2f} | {median:.2f} ({least:.2f} to {most:.2f}) |")
    if dist.get_rank() == 0:
        print("\n".join(lines), f"\nThe targets at pp 2: optimus above 1, and auto at least {TARGET}.")


def main():
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        compare(Path(sys.argv[1]))
        dist.destroy_process_group()
        return
    with tempfile.TemporaryDirectory() as scratch:
        workload.save_model(Path(scratch, "model"))
        workload.save_rows(Path(scratch, "rows.jsonl"), STEPS * workload.BATCH, seed=0)
        run_ranks(2, "benchmarks.pipelines", scratch)


if __name__ == "__main__":
    main()
