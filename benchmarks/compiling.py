"""The CPU time to compile one rank's step in each setting, under its best plan, beside that step's length."""

import argparse
import time
from pathlib import Path

from benchmarks.settings import SETTINGS, WORKLOADS_HELP, best_plan, workload_of
from plait.schedule.compiler import compile_rank


def compiling_seconds(plan, setting, folder, times):
    batch = workload_of(folder, setting.data, times * setting.batch).batches[0]
    began = time.process_time()
    compile_rank(batch, plan, 0)
    return time.process_time() - began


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
        for strategy in ("optimus", "auto"):
            best = best_plan(setting, folder, f"strategy={strategy}")
            if not best:
                print(f"| {name} | `{strategy}` | does not fit | | | |", flush=True)
                continue
            one, four = (compiling_seconds(best.plan, setting, folder, times) for times in (1, 4))
            figures = f"{one:.2f} | {best.step_s:.2f} | {one / best.step_s:.0%} | {four / one:.1f}"
            print(f"| {name} | `{best.recipe.parallel.strategy}` | {figures} |", flush=True)


if __name__ == "__main__":
    main()
