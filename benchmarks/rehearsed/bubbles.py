"""Optimus and auto, rehearsed on eight ranks at `tp: 2, pp: 4`, beside the simulator.

Hidden is the share of the encoder's time on each rank by which the step does not grow over one of text alone.
"""

import argparse
import json
import os
import sys
from pathlib import Path

from benchmarks.ranks import run_ranks
from benchmarks.rehearsed.narrow import PATCHES, SIZES, SlowCluster
from benchmarks.rehearsed.rehearse import RANKS, recipe_of
from plait.distributed.world import join

# Nothing hides the first microbatch's encoding or the last's, so there must be many.
SAMPLES, PICTURES = 24, 2
CHOICES = {
    "`optimus`, no filling": "strategy=optimus schedule.bubbles=none",
    "`optimus`, coarse": "strategy=optimus schedule.bubbles=coarse",
    "`optimus`, fine": "strategy=optimus",
    "`auto`": "schedule.overlap=false",
}


def count_inside(spans):
    collectives = [span for span in spans if span[0] == "collective"]
    slices = [span for span in spans if span[0] == "slice"]
    return sum(
        any(launch <= start and end <= waited for _, launch, waited in collectives)
        for _, start, end in slices
    )


def save_trace(ranks, file):
    events = [
        {
            "ph": "X",
            "name": kind,
            "pid": rank,
            "tid": int(kind == "collective"),
            "ts": 1e6 * start,
            "dur": 1e6 * (end - start),
        }
        for rank, spans in enumerate(ranks)
        for kind, start, end in spans
    ]
    file.write_text(json.dumps({"traceEvents": events}))


def rehearse(world, trace):
    cluster = SlowCluster(PATCHES, moving=0.75)
    # Imports what is lazy.
    cluster.rehearse("schedule.overlap=false layout.backbone.pp=4", 1, world, pictures=1)
    texts = {
        name: cluster.rehearse(
            f"layout.backbone.pp=4 strategy={name} schedule.overlap=false", SAMPLES, world, pictures=0
        )
        for name in ("optimus", "auto")
    }
    encoding = 6 * SAMPLES * PICTURES * PATCHES * SIZES["vision"].block_weights / (cluster.flops * RANKS)
    lines = [
        "| | rehearsed s | simulated s | error | rehearsed idle | simulated idle | hidden | slices in gaps |",
        "|---" * 8 + "|",
    ]
    for name, keys in CHOICES.items():
        both = cluster.rehearse(f"layout.backbone.pp=4 {keys}", SAMPLES, world, pictures=PICTURES)
        text = texts["optimus" if "optimus" in keys else "auto"]
        hidden = 1 - (both.seconds - text.seconds) / encoding
        lines.append(f"| {name} | {both} | {hidden:.0%} | {sum(map(count_inside, both.spans))} |")
    if world.rank == 0:
        print("\n".join(lines))
        if trace:
            save_trace(both.spans, trace)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--trace", type=Path, help="a file for auto's collectives and slices, which Perfetto opens"
    )
    options = parser.parse_args()
    if "RANK" in os.environ:
        with join(recipe_of("device_type=cpu").parallel) as world:
            rehearse(world, options.trace)
    else:
        run_ranks(RANKS, "benchmarks.rehearsed.bubbles", *sys.argv[1:])


if __name__ == "__main__":
    main()
