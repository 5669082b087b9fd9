"""Chunked overlap beside the unchunked path, when the link between a tensor group's ranks is slow.

Rehearsed on eight ranks, as `narrow.py` describes. With `--rate`, measured: a real model on two ranks, in a
network namespace of their own whose loopback is limited to that rate.
"""

import argparse
import json
import os
import statistics
import tempfile
from pathlib import Path

from benchmarks import workload
from benchmarks.figures import spread
from benchmarks.narrow import TOKENS, TP, SlowCluster
from benchmarks.ranks import run_ranks
from benchmarks.rehearse import RANKS, recipe_of
from plait.core.plan import LEAST_CHUNK_TOKENS, overlap_chunks
from plait.distributed.world import join

SAMPLES = 8


def rehearse():
    cluster, keys = (
        SlowCluster(TOKENS / overlap_chunks(TOKENS, LEAST_CHUNK_TOKENS["cpu"]) / TP, moving=0.5),
        "strategy=monolithic layout.backbone.pp=2",
    )
    with join(recipe_of("device_type=cpu").parallel) as world:
        runs = {
            on: cluster.rehearse(f"{keys} schedule.overlap={on}", SAMPLES, world, pictures=0)
            for on in (False, True)
        }
    if world.rank == 0:
        print("| overlap | rehearsed s | simulated s | error | rehearsed idle | simulated idle | speed-up |")
        print("|---" * 7 + "|")
        for on, run in runs.items():
            print(f"| {on} | {run} | {runs[False].seconds / run.seconds:.2f} |")


def measure(rate, repeats=3):
    limit = 'ip link set lo up && tc qdisc add dev lo root tbf rate "$0" burst 128k latency 1s && exec "$@"'
    seconds = {False: [], True: []}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        workload.save_model(folder / "model")
        workload.save_rows(folder / "rows.jsonl", workload.BATCH, seed=0)
        recipe = {
            "model": {"pretrained": "model"},
            "data": {"path": "rows.jsonl"},
            "train": {"steps": 3, "global_batch": workload.BATCH, "precision": "fp32"},
            "parallel": {"device_type": "cpu", "strategy": "monolithic", "layout": {"backbone": {"tp": 2}}},
            "output": "run",
        }
        (folder / "recipe.json").write_text(json.dumps(recipe))
        for overlap in [False, True] * repeats:
            command = ["train", folder / "recipe.json", f"parallel.schedule.overlap={overlap}", "--restart"]
            inside = ["unshare", "--net", "--map-root-user", "sh", "-c", limit, rate]
            run_ranks(2, "plait", *command, inside=inside, has_figures=False)
            lines = (folder / "run" / "metrics.jsonl").read_text().splitlines()[1:]
            seconds[overlap].append(statistics.fmean(json.loads(line)["step_s"] for line in lines))
    ratios = [plain / chunked for plain, chunked in zip(*seconds.values(), strict=True)]
    plain, chunked = map(statistics.median, seconds.values())
    print(f"Measured at {rate}: {plain:.2f} s a step, and {chunked:.2f} s with overlap: ", end="")
    print(f"{spread(ratios)} times as fast")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate", help="such as 1gbit; needs unshare, ip and tc")
    options = parser.parse_args()
    if "RANK" in os.environ:
        rehearse()
    elif options.rate:
        measure(options.rate)
    else:
        run_ranks(RANKS, "benchmarks.overlap")


if __name__ == "__main__":
    main()
