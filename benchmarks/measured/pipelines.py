"""The strategies on two ranks at `pp: 2`, measured on the work of `versus_trainer`.

Each gets the `microbatch_tokens` that a profile predicts to be its best, and monolithic runs under both
`stage_split`s. They take turns step by step, since a shared machine's speed drifts within a minute.
"""

import argparse
import os
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch.distributed as dist

from benchmarks import workload
from benchmarks.figures import spread
from benchmarks.ranks import run_ranks
from plait.core.sampler.batches import Batches
from plait.loader.data_loader import DataLoader
from plait.training.loading import load
from plait.training.planning import Planning
from plait.training.setup import set_up

STEPS = 4
CONTENDERS = [
    "strategy=monolithic schedule.stage_split=cost",
    "strategy=monolithic schedule.stage_split=even",
    "strategy=optimus",
    "strategy=auto placement=shared",
]


def recipe_of(folder, keys=""):
    return workload.recipe_of(folder, STEPS, workload.BATCH, keys)


class Contender:
    def __init__(self, recipe, source, workers, world, shapes):
        self.recipe, plan = Planning(recipe, source, world, lambda _: None).plan(shapes, len(shapes))
        self.executor = load(self.recipe, source, plan, world).executor
        batches = Batches(len(shapes), workload.BATCH, 0, shuffle=False)
        feeder = DataLoader(workers, batches, plan, world, STEPS)
        self.steps = [feeder.begin(step)() for step in range(STEPS)]
        self.rates = dict.fromkeys(source.sizes, recipe.train.lr)

    def seconds(self, step):
        dist.barrier()
        began = time.perf_counter()
        self.executor.run(self.steps[step], self.rates, seed="")
        dist.barrier()
        return time.perf_counter() - began


def compare(folder, repeats):
    with set_up(recipe_of(folder), print, None) as (recipe, source, workers, world):
        planning = Planning(recipe, source, world, lambda _: None)
        shapes = planning.sample_shapes(workers)
        planning.profile(shapes, None)
        wanted = (recipe_of(folder, f"layout.backbone.pp=2 {keys}").parallel for keys in CONTENDERS)
        contenders = [
            Contender(replace(recipe, parallel=each), source, workers, world, shapes) for each in wanted
        ]
        rounds = [[0.0] * len(contenders) for _ in range(repeats)]
        for turn in range(repeats * STEPS):
            for at in list(range(len(contenders)))[:: (-1) ** turn]:
                rounds[turn // STEPS][at] += contenders[at].seconds(turn % STEPS)
    if dist.get_rank() == 0:
        baseline = min((0, 1), key=lambda at: sum(times[at] for times in rounds))
        print(
            "| settings | `microbatch_tokens` | samples/s | times the better monolithic |\n"
            + "|---" * 4
            + "|"
        )
        for at, (keys, contender) in enumerate(zip(CONTENDERS, contenders, strict=True)):
            ratios = [times[baseline] / times[at] for times in rounds]
            rates = [STEPS * workload.BATCH / times[at] for times in rounds]
            tokens = contender.recipe.parallel.microbatch_tokens
            print(f"| `{keys}` | {tokens} | {spread(rates)} | {spread(ratios)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        compare(Path(os.environ["PLAIT_CACHE"]), repeats)
        dist.destroy_process_group()
        return
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["PLAIT_CACHE"] = scratch
        workload.save_model(Path(scratch, "model"))
        workload.save_rows(Path(scratch, "rows.jsonl"), STEPS * workload.BATCH, seed=0)
        run_ranks(2, "benchmarks.measured.pipelines", *sys.argv[1:])


if __name__ == "__main__":
    main()
