"""Faults that strike a run on two ranks from outside, and the restarts that carry it to its end."""

import json
import os
import random
import shutil
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil

from tests.support.running import Running, saved_steps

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
        # A fork has no start to be struck in, and the commonest fault gets real processes too.
        fresh = moment == "at the start" or name == "SIGKILL of a rank"
        with Running.train(recipe, *keys, *alone, fresh=fresh) as run:
            scene, (fault, phrase) = Scene(run, recipe, output, rng), FAULTS[name]
            await_moment(moment, scene)
            with fault(scene):
                struck = time.monotonic()
                status, seconds = run.end(DEADLINE_S), time.monotonic() - struck
            told = run.errors
        assert status and phrase in told and "Traceback" not in told, (name, moment, status, told)
        assert told.count("plait: ") == bool(phrase), (name, moment, told)
        yield name, seconds
    with Running.train(recipe, *keys, fresh=False) as run:
        assert run.end(600) == 0, run.errors


def outcome(output: Path) -> tuple[list[tuple[object, ...]], bytes]:
    lines = map(json.loads, (output / "metrics.jsonl").read_text().splitlines())
    steps = [(line["step"], line["loss"], line["grad_norm"], line["samples"]) for line in lines]
    return steps, (output / "model" / "model.safetensors").read_bytes()
