"""The share of a run that rank 0 spends timing actions and writing traces, on the Trainer benchmark's work.

Comparing whole runs could not resolve so small a share.
"""

import json
import os
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path

import plait
from benchmarks import workload
from benchmarks.ranks import run_ranks
from plait.executor.action_timer import ActionTimer
from plait.recipe import plain_recipe
from plait.training.output.trace import TraceRecorder

STEPS = 6


def main() -> None:
    folder, spent = Path(sys.argv[1]), []

    def timed(method):
        def call(*arguments):
            began = time.perf_counter()
            result = method(*arguments)
            spent.append(time.perf_counter() - began)
            return result

        return call

    for owner, name in ((ActionTimer, "mark"), (ActionTimer, "spans"), (TraceRecorder, "add")):
        setattr(owner, name, timed(getattr(owner, name)))
    recipe = plain_recipe(workload.recipe_of(folder, STEPS, workload.BATCH, "strategy=orchmllm"))
    with redirect_stdout(sys.stderr):
        metrics = plait.train(recipe, restart=True).with_name("metrics.jsonl")
    if os.environ["RANK"] == "0":
        seconds = sum(json.loads(line)["step_s"] for line in metrics.read_text().splitlines())
        print(f"Recording took {1000 * sum(spent):.1f} ms of {seconds:.1f} s: {sum(spent) / seconds:.3%}.")


if __name__ == "__main__":
    if "RANK" in os.environ:
        main()
    else:
        with tempfile.TemporaryDirectory() as scratch:
            workload.save_model(Path(scratch, "model"))
            workload.save_rows(Path(scratch, "rows.jsonl"), STEPS * workload.BATCH, seed=0)
            run_ranks(2, "benchmarks.recording", scratch)
