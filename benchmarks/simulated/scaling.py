"""One rank's work to prepare a step on 3,072 devices, and on ten times as many with ten times the batch.

Its share of the rows is the same in both, and so are tokenizing and decoding them, which are left out.
The tree's hops and bytes are simulated on the cluster's network. All else is measured CPU time.
"""

import argparse
import gc
import math
import pickle
import time
import timeit
from dataclasses import replace
from pathlib import Path
from statistics import median

from benchmarks.figures import spread
from plait.core.sampler.batches import Batches
from plait.core.shape_table import ShapeTable, tabulate
from plait.cost.cluster import named_cluster
from plait.planner.prediction import predict
from plait.reporting.subject import sizes_of
from plait.schedule.compiler import compile_rank
from tests.support.settings import SETTINGS, WORKLOADS_HELP, shapes_of

DEVICES, GROWTH, MOST_GROWTH, REPEATS = 3072, 10, 12, 3
# Each is a size and then any data, up the tree and down again.
JOINS_PER_STEP = 6
_LARGE = "layout.backbone.tp=8 layout.backbone.pp=8 layout.vision.tp=8 microbatch_tokens=4096"
CASES = [
    ("Optimus 197B", 0.5, f"strategy=optimus {_LARGE}"),
    ("Optimus 197B", 0.5, f"strategy=auto {_LARGE}"),
    ("Everyday 8B, native", 8, "strategy=auto microbatch_tokens=4096"),
    (
        "Everyday 8B, native",
        8,
        "strategy=auto microbatch_tokens=4096 layout.backbone.tp=2 layout.backbone.pp=4",
    ),
    ("OrchMLLM 84B", 24, "strategy=orchmllm layout.backbone.sharding=full layout.backbone.recompute=full"),
]


class Step:
    def __init__(self, setting, keys, devices, folder):
        shapes = shapes_of(folder, setting.data)
        self.cluster = named_cluster(f"h100:{devices}").with_kernels(setting.kernels)
        self.batches = Batches(20 * setting.batch, setting.batch, seed=0, shuffle=True)
        self.rows = self.batches.indices(0)
        measured = [[shapes[row % len(shapes)]] for row in self.rows]
        self.own = dict(enumerate(measured[: -(-len(measured) // devices)]))
        self.table = tabulate(dict(enumerate(measured)))
        recipe, batch = setting.recipe(keys), ShapeTable.of(self.table, self.rows).batch
        self.predicted = predict(recipe, sizes_of(recipe.model), self.cluster, [batch])

    def exchange(self):
        tabulate(self.own)
        batch = ShapeTable.of(self.table, self.batches.indices(0)).batch
        # On its way to the worker that compiles.
        self.task = pickle.loads(pickle.dumps((batch, self.predicted.plan)))

    def compile(self):
        compile_rank(*self.task, 0)

    def on_the_network(self):
        link, hops = self.cluster.gpu.between, math.ceil(math.log2(len(self.cluster)))
        return 4 * JOINS_PER_STEP * hops * link.latency + (1 + hops) * len(self.table) / link.bandwidth

    def seconds(self):
        calls = self.exchange, self.compile
        return [
            *(timeit.timeit(call, gc.enable, time.process_time, 1) for call in calls),
            self.on_the_network(),
        ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="?", type=Path, help=WORKLOADS_HELP)
    folder = parser.parse_args().workloads
    columns = (
        "setting",
        "plan",
        "devices",
        "shapes s",
        "compiling s",
        "network s",
        "in all s",
        "step s",
        "growth",
        "target",
    )
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for name, per_device, keys in CASES:
        steps = [
            Step(replace(SETTINGS[name], batch=int(per_device * devices)), keys, devices, folder)
            for devices in (DEVICES, GROWTH * DEVICES)
        ]
        # A full collection of what the simulation left behind would outweigh a small compilation.
        gc.collect()
        gc.freeze()
        small, large = zip(*([step.seconds() for step in steps] for _ in range(REPEATS)), strict=True)
        growths = [sum(more) / sum(less) for less, more in zip(small, large, strict=True)]
        met = median(growths) <= MOST_GROWTH and median(map(sum, large)) < steps[1].predicted.step_s
        verdicts = " | ", f"{spread(growths)} | {'met' if met else 'missed'}"
        for step, repeats, verdict in zip(steps, (small, large), verdicts, strict=True):
            parallel, layout = step.predicted.recipe.parallel, step.predicted.layouts["backbone"]
            plan = f"`{parallel.strategy}`, `tp: {layout.tp}, pp: {layout.pp}`"
            parts = " | ".join(f"{median(each):.3f}" for each in zip(*repeats, strict=True))
            seconds = f"{parts} | {spread(list(map(sum, repeats)), '.3f')}"
            figures = f"{len(step.cluster):,} | {seconds} | {step.predicted.step_s:.2f} | {verdict}"
            print(f"| {name} | {plan} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
