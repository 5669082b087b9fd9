"""The CPU time to compile one rank's step in each setting, beside that step's simulated length.

Under the planner's choice, and under both woven strategies in a usual pipeline, with the encoders planned.
"""

import argparse
import gc
import time
import timeit
from pathlib import Path
from statistics import median

from benchmarks.figures import spread
from plait.schedule.compiler import compile_rank
from tests.support.settings import SETTINGS, WORKLOADS_HELP, best_plan, workload_of

_PIPELINE = "microbatch_tokens=4096 layout.backbone.tp={} layout.backbone.pp={}"
LAYOUTS = dict(
    zip(SETTINGS, (_PIPELINE.format(*each) for each in ((8, 9), (8, 8), (8, 8), (2, 4), (2, 4))), strict=True)
)


def compiling_seconds(plan, setting, folder, times):
    batch = workload_of(folder, setting.data, times * setting.batch).batches[0]
    # A full collection of what planning left behind would outweigh a small compilation.
    gc.collect()
    gc.freeze()
    return timeit.repeat(lambda: compile_rank(batch, plan, 0), gc.enable, time.process_time, 3, 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="?", type=Path, help=WORKLOADS_HELP)
    folder = parser.parse_args().workloads
    print(
        "| setting | strategy | compiling s | simulated step s | share | times as long for 4 batches |\n"
        + "|---" * 6
        + "|"
    )
    for name, setting in SETTINGS.items():
        for strategy, keys in {"planned": "", "optimus": LAYOUTS[name], "auto": LAYOUTS[name]}.items():
            if not (best := best_plan(setting, folder, keys and f"strategy={strategy} {keys}")):
                print(f"| {name} | {strategy} | does not fit | | | |", flush=True)
                continue
            one, four = (compiling_seconds(best.plan, setting, folder, times) for times in (1, 4))
            share, growth = median(one) / best.step_s, min(four) / min(one)
            figures = f"{spread(one)} | {best.step_s:.2f} | {share:.0%} | {growth:.1f}"
            print(f"| {name} | {strategy} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
