"""Seeded faults strike runs on two ranks, and each run is started again until it ends.

Every run must end with the unbroken run's weights and losses, and no fault may hang one past its time-out.
The output lies on a small file system of its own where one can be mounted, and a full disk is then real.
Elsewhere it is a limit on the size of a rank's files.
"""

import argparse
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil

from benchmarks.figures import spread
from benchmarks.running import Running, prepare, saved_steps

TIMEOUT_S, FAULTS_PER_RUN = 8, 6
# A data shard is missed within an epoch, and the ranks then need a few steps more.
STEPS_PER_FAULT = 40
# From a fault to the end of the last process. Where no watchdog runs, the launcher waits 1.5 time-outs.
DEADLINE_S = 2 * TIMEOUT_S + 10
SMALL_DISK = 2**26


@dataclass
class Scene:
    run: Running
    recipe: Path
    output: Path
    rng: random.Random

    def victim(self, kind: str) -> psutil.Process:
        rank = self.rng.choice(self.run.ranks)
        return {"launcher": self.run.process, "rank": rank}.get(kind) or rank.children()[-1]


@contextmanager
def signalled(kind: str, number: int, scene: Scene) -> Iterator[None]:
    scene.victim(kind).send_signal(number)
    yield


@contextmanager
def full_disk(scene: Scene) -> Iterator[None]:
    if shutil.disk_usage(scene.output).total > SMALL_DISK:
        scene.victim("rank").rlimit(psutil.RLIMIT_FSIZE, (scene.rng.randrange(2**16),) * 2)
        yield
        return
    ballast, room, over = scene.output.parent / "ballast", scene.rng.randrange(2**18), threading.Event()

    def keep_full() -> None:
        """Filled once, it would get the room for a checkpoint back whenever an old one is pruned."""
        while not over.wait(0.005):
            with suppress(OSError), ballast.open("ab", buffering=0) as file:
                while shutil.disk_usage(scene.output).free > room:
                    file.write(bytes(2**15))

    filler = threading.Thread(target=keep_full)
    filler.start()
    try:
        yield
    finally:
        over.set()
        filler.join()
        ballast.unlink(missing_ok=True)


def spoil(file: Path, truncate: bool, rng: random.Random) -> None:
    if truncate:
        os.truncate(file, rng.randrange(file.stat().st_size))
    else:
        file.unlink()


@contextmanager
def spoiled_checkpoint(truncate: bool, scene: Scene) -> Iterator[None]:
    """Only the newest, after the whole machine has gone down."""
    scene.run.kill()
    yield
    newest = scene.output / "checkpoints" / f"step-{saved_steps(scene.output)[-1]:08}"
    spoil(scene.rng.choice(sorted(newest.iterdir())), truncate, scene.rng)


@contextmanager
def spoiled_data(truncate: bool, scene: Scene) -> Iterator[None]:
    shard = scene.rng.choice(sorted(scene.recipe.parent.glob("shards/*.tar")))
    content = shard.read_bytes()
    spoil(shard, truncate, scene.rng)
    yield
    shard.write_bytes(content)


# Each with what the user must then be told. Leaving a fault's context mends what an operator would.
FAULTS: dict[str, tuple[Callable[[Scene], AbstractContextManager[None]], str]] = {
    "SIGKILL of a rank": (partial(signalled, "rank", signal.SIGKILL), "was killed by signal 9"),
    "SIGKILL of a data worker": (partial(signalled, "worker", signal.SIGKILL), "data"),
    "SIGKILL of the launcher": (partial(signalled, "launcher", signal.SIGKILL), ""),
    "SIGSTOP of a rank": (partial(signalled, "rank", signal.SIGSTOP), "has stalled"),
    "SIGSTOP of a data worker": (partial(signalled, "worker", signal.SIGSTOP), "waits for its data"),
    "SIGTERM": (partial(signalled, "launcher", signal.SIGTERM), ""),
    "a full disk": (full_disk, "cannot write"),
    "a truncated checkpoint shard": (partial(spoiled_checkpoint, True), ""),
    "a missing checkpoint shard": (partial(spoiled_checkpoint, False), ""),
    "a truncated data shard": (partial(spoiled_data, True), ".tar"),
    "a missing data shard": (partial(spoiled_data, False), ".tar"),
}
MOMENTS = ("in a step", "in a save", "at the start")


def is_saving(output: Path) -> bool:
    """Pruning passes through the same folder."""
    begun = [int(path.name.removeprefix("step-")) for path in output.glob(".plait-partial/step-*")]
    return max(begun, default=0) > max(saved_steps(output))


def await_moment(moment: str, scene: Scene) -> None:
    run, output, rng = scene.run, scene.output, scene.rng
    if moment == "at the start":
        assert run.until(lambda: len(run.ranks) == 2), run.errors
        began, delay = time.monotonic(), rng.uniform(0, 8)
        assert run.until(lambda: time.monotonic() > began + delay or "Training" in run.said), run.errors
        return
    assert run.until(lambda: "Training" in run.said), run.errors
    before, saves = max(saved_steps(output), default=0), rng.randint(2, 3)
    assert run.until(lambda: max(saved_steps(output), default=0) >= before + 2 * saves), run.errors
    if moment == "in a save":
        assert run.until(lambda: is_saving(output), pause=0.0005), run.errors
    else:
        time.sleep(rng.uniform(0, 0.1))


def survive(
    recipe: Path, output: Path, faults: Sequence[tuple[str, str]], rng: random.Random
) -> Iterator[tuple[str, float]]:
    """Gives each fault with the seconds from it to the end of the run's last process."""
    keys = f"output={output}", "parallel.devices=2", f"parallel.timeout_s={TIMEOUT_S}"
    for name, moment in faults:
        # Of two workers, one that is stopped while idle may never be missed.
        alone = ["data.workers=1"] * (name == "SIGSTOP of a data worker")
        with Running.train(recipe, *keys, *alone) as run:
            scene, (fault, phrase) = Scene(run, recipe, output, rng), FAULTS[name]
            await_moment(moment, scene)
            with fault(scene):
                struck = time.monotonic()
                status, seconds = run.end(DEADLINE_S), time.monotonic() - struck
            told = run.errors
        assert status and phrase in told and "Traceback" not in told, (name, moment, status, told)
        assert told.count("plait: ") == bool(phrase), (name, moment, told)
        yield name, seconds
    with Running.train(recipe, *keys) as run:
        assert run.end(600) == 0, run.errors


def outcome(output: Path) -> tuple[list[tuple[object, ...]], bytes]:
    lines = map(json.loads, (output / "metrics.jsonl").read_text().splitlines())
    steps = [(line["step"], line["loss"], line["grad_norm"], line["samples"]) for line in lines]
    return steps, (output / "model" / "model.safetensors").read_bytes()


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
