"""Seeded faults strike runs on two ranks, and each run is started again until it ends.

Every run must end with the unbroken run's weights and losses, and no fault may hang one past its time-out.
The output lies on a small file system of its own where one can be mounted, and a full disk is then real.
Elsewhere it is a limit on the size of a rank's files.
"""

import argparse
import random
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from benchmarks.figures import spread
from tests.support.faults import (
    FAULTS,
    FAULTS_PER_RUN,
    MOMENTS,
    SMALL_DISK,
    STEPS_PER_FAULT,
    TIMEOUT_S,
    outcome,
    survive,
)
from tests.support.running import prepare


def draw(count: int, rng: random.Random) -> list[tuple[str, str]]:
    names = [list(FAULTS)[at % len(FAULTS)] for at in range(count)]
    rng.shuffle(names)
    early = ("SIGKILL of a rank", "SIGKILL of the launcher", "SIGSTOP of a rank", "SIGTERM")
    return [(name, rng.choice(MOMENTS if name in early else MOMENTS[:2])) for name in names]


def measure(count: int, seed: int, folder: Path, disk: Path) -> None:
    rng, recipe = random.Random(seed), prepare(folder, FAULTS_PER_RUN * STEPS_PER_FAULT)
    list(survive(recipe, folder / "unbroken", [], rng))
    faults, seconds, equal = draw(count, rng), defaultdict(list), []
    for first in range(0, count, FAULTS_PER_RUN):
        for name, took in survive(recipe, disk / "run", faults[first:][:FAULTS_PER_RUN], rng):
            seconds[name].append(took)
        equal.append(outcome(disk / "run") == outcome(folder / "unbroken"))
        shutil.rmtree(disk / "run")
    print("| fault | times | until all had ended, s |\n|---|---|---|")
    for name in filter(seconds.__contains__, FAULTS):
        print(f"| {name} | {len(seconds[name])} | {spread(seconds[name], '.1f')} |")
    moments = ", ".join(f"{sum(at == moment for _, at in faults)} {moment}" for moment in MOMENTS)
    kind = "a file system of its own" if disk != folder else "a limit on file sizes"
    print(f"\n{count} faults ({moments}), with a time-out of {TIMEOUT_S} s. The full disk was {kind}.")
    print(f"{sum(equal)} of {len(equal)} runs ended with the unbroken run's weights and losses, bit for bit.")
    sys.exit(not all(equal))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=55)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--disk", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        mounted = [
            "unshare",
            "-rm",
            "sh",
            "-c",
            f'mount -t tmpfs -o size={SMALL_DISK} disk "$0" && exec "$@"',
            scratch,
        ]
        if (
            not options.disk
            and shutil.which("unshare")
            and subprocess.run([*mounted, "true"]).returncode == 0
        ):
            again = [sys.executable, "-m", "benchmarks.faults", *sys.argv[1:], "--disk", scratch]
            sys.exit(subprocess.run([*mounted, *again]).returncode)
        measure(options.faults, options.seed, Path(scratch), options.disk or Path(scratch))


if __name__ == "__main__":
    main()
