"""The search beside simulating every plan on up to 16 devices, and its own time and memory on thousands."""

import argparse
import math
import resource
import time
from collections import defaultdict
from itertools import product
from pathlib import Path

from plait.planner.search.best_first import Search
from plait.strategies import find_strategy
from tests.support.exhaustive_search import quickest_of_all
from tests.support.settings import SETTINGS, STRATEGIES, WORKLOADS_HELP, Setting, encoder, llama, on_all_cores

_SMALL, _MEDIUM = llama(8, 2048, 8192, 16, 4), llama(12, 6144, 24576, 48)
CASES = {
    "1B, 4 devices": Setting(_SMALL, encoder(4, 1024, 4096), "a100:4", 32, "documents"),
    "8B, 8 devices": Setting(_MEDIUM, encoder(4, 3072, 12288), "h100:8", 32, "native"),
    "8B, 16 devices": Setting(_MEDIUM, encoder(4, 3072, 12288), "a100:16", 32, "documents"),
}
# Trying a dozen microbatches with each of these cases' layouts would take hours.
GIVEN = dict.fromkeys(list(CASES)[1:], "microbatch_tokens=4096")


def compare_one(name, strategy, folder):
    search = Search(*CASES[name].problem(folder, f"strategy={strategy} {GIVEN.get(name, '')}"))
    trials = search.run()
    seconds = trials[0].prediction.step_s
    return (
        *quickest_of_all(search, [find_strategy(strategy)], seconds if trials[0].fits else math.inf),
        seconds,
        len(trials),
    )


def compare(folder, only):
    print("| case | strategy | plans | the best's s | tried by the search | its plan's s | over the best |")
    print("|---" * 7 + "|")
    cases, so_far = [case for case in product(CASES, STRATEGIES) if only in case[0]], defaultdict(list)
    for (name, strategy), found in zip(cases, on_all_cores(compare_one, cases, folder), strict=True):
        best, count, seconds, tried = found
        so_far[name].append((best, count))
        if strategy == "auto":  # It comes last, and may choose any other's plan.
            best, count = min(so_far[name])[0], sum(count for _, count in so_far[name])
        figures = f"{count} | {best:.4f} | {tried} | {seconds:.4f} | {seconds / best - 1:.1%}"
        print(f"| {name} | `{strategy}` | {figures} |", flush=True)


def time_searches(folder):
    search = Search(*SETTINGS["DistTrain 72B"].problem(folder, "strategy=disttrain"))
    began = time.process_time()
    search.choices(search.room)
    print(f"DistTrain's solver on 1,296 devices: {time.process_time() - began:.2f} s")
    for strategy in STRATEGIES:
        began = time.process_time()
        Search(*SETTINGS["Optimus 197B"].problem(folder, f"strategy={strategy}")).run()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        print(
            f"{strategy} on 3,072: {time.process_time() - began:.1f} s, and at most {peak:.2f} GB", flush=True
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="?", type=Path, help=WORKLOADS_HELP)
    parser.add_argument("--only", default="", help="a part of a case's name, or `times`")
    options = parser.parse_args()
    if options.only in ("", "times"):
        time_searches(options.workloads)
    if options.only != "times":
        compare(options.workloads, options.only)


if __name__ == "__main__":
    main()
