"""Chunked overlap beside the unchunked path, when the link between tensor-parallel ranks is slow.

Rehearsed on eight ranks, as `narrow.py` describes.
"""

import argparse
import os

from benchmarks.ranks import run_ranks
from benchmarks.rehearsed.narrow import TOKENS, TP, SlowCluster
from benchmarks.rehearsed.rehearse import RANKS, recipe_of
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


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    if "RANK" in os.environ:
        rehearse()
    else:
        run_ranks(RANKS, "benchmarks.rehearsed.overlap")


if __name__ == "__main__":
    main()
