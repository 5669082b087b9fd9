"""plait beside transformers' Trainer and TRL's SFTTrainer at their best, on the same ranks and rows.

A peer's sampler and batch size are searched first. So is, on a CPU, whether a loader process helps, and
on a GPU its attention kernel, Liger and `torch_compile`. The winners and plait then take turns. On a CPU
memory is measured in runs of its own, since sampling it costs time.
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from operator import itemgetter
from pathlib import Path
from statistics import median

import psutil

from benchmarks import workload
from benchmarks.figures import spread
from benchmarks.measured.contenders import run_alone
from benchmarks.ranks import torchrun

SAMPLERS = ("random", "group_by_length", "batch_rebalance")
# Times Trainer, and `mfu`.
TARGETS = {"cpu": (2.0, 0.8), "cuda": (2.0, 0.4), "lora": (1.5, 0.0)}
# A sampler's search ends at the first batch size that is this much slower than the one before.
CLEARLY_SLOWER = 0.95

Contender = dict[str, str | int | None]
Tried = list[tuple[float, Contender]]

# On a GPU there is time for few runs. Each makes one of these changes to the quickest configuration so far.
GPU_SEARCH: dict[str, list[Contender]] = {
    "kernels": [{"attention": "cuDNN"}, {"attention": "flash"}, {"liger": None}],
    "batches": [
        {"sampler": "batch_rebalance", "batch": 4, "recompute": False},
        {"sampler": "group_by_length", "batch": 1, "recompute": False},
        {"sampler": "batch_rebalance", "batch": 8, "recompute": True},
    ],
    "compiled": [{"compiled": True, "liger": None}],
    # Liger's other kernels would stand in the way of the compiler's fusions.
    "compiled-liger": [{"compiled": True, "liger": "loss"}],
}
NO_LIGER = "Liger is missing, so Trainer is not at its best. It needs a GPU and `pip install liger-kernel`."


class RunFailedError(RuntimeError):
    """Its message has the run's log."""


class DoesNotFitError(MemoryError):
    """The search passes over such a run. Anywhere else its figures would be wrong."""


@dataclass(frozen=True)
class Bench:
    folder: Path
    work: workload.Work
    ranks: int
    device: str
    precision: str
    steps: int
    lora: bool = False

    def save_work(self, seed: int) -> None:
        self.work.save_model(self.folder / "model")
        self.work.save_rows(self.folder / "rows.jsonl", self.steps * self.work.batch, seed)

    @property
    def log(self) -> Path:
        """Of the latest run."""
        return self.folder / "log.txt"

    @property
    def has_liger(self) -> bool:
        return self.device == "cuda" and find_spec("liger_kernel") is not None

    def run(self, contender: Contender) -> dict[str, float]:
        """With its `speed`, in samples per second."""
        result = self._run(contender, watch_memory=False)
        speed = self.steps * self.work.batch / result["seconds"]
        print(f"  {name(contender)}: {speed:#.3g} samples/s", file=sys.stderr, flush=True)
        return {**result, "speed": speed}

    def speed_if_it_fits(self, contender: Contender) -> float:
        try:
            return self.run(contender)["speed"]
        except DoesNotFitError as error:
            print(f"  {error}", file=sys.stderr, flush=True)
            return 0.0

    def host_bytes(self, contender: Contender) -> float:
        """The peak of all the run's processes."""
        return self._run(contender, watch_memory=True)["host_bytes"]

    def _run(self, contender: Contender, *, watch_memory: bool) -> dict[str, float]:
        settings = {key: getattr(self, key) for key in ("steps", "device", "precision", "lora")}
        settings |= {"global_batch": self.work.batch, **contender}
        log = self.log
        if self.ranks == 1 and not watch_memory:
            status, peak = self._run_alone(settings, log), 0
        else:
            status, peak = self._run_as_ranks(settings, log, watch_memory)
        # A host that runs out of memory kills, and a GPU raises.
        if status and any(sign in log.read_text() for sign in ("Signal 9 (SIGKILL)", "OutOfMemoryError")):
            raise DoesNotFitError(f"{name(contender)}: out of memory")
        if status:
            raise RunFailedError(f"{name(contender)} failed:\n{log.read_text()}")
        return {**json.loads((self.folder / "result.json").read_text()), "host_bytes": peak}

    def _run_alone(self, settings: dict, log: Path) -> int:
        """Forked from a process that has done the imports, so that no run repeats them."""
        # With flash-attn installed, the imports ask for a GPU, after which no fork could use one.
        os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(
            ["benchmarks.measured.contenders", "benchmarks.measured.peers", "transformers.trainer"]
        )
        process = context.Process(target=run_alone, args=(self.folder, settings, log))
        process.start()
        process.join()
        return process.exitcode

    def _run_as_ranks(self, settings: dict, log: Path, watch_memory: bool) -> tuple[int, int]:
        """The exit status, and the peak of the memory."""
        command = [*torchrun(self.ranks), "-m", "benchmarks.measured.contenders"]
        threads, peak = max(1, psutil.cpu_count(logical=False) // self.ranks), 0
        with log.open("w") as output:
            process = psutil.Popen(
                [*command, str(self.folder), json.dumps(settings)],
                env={**os.environ, "OMP_NUM_THREADS": str(threads)},
                stdout=output,
                stderr=subprocess.STDOUT,
            )
            while watch_memory and process.poll() is None:
                peak = max(peak, _resident_bytes(process))
                time.sleep(0.05)
            return process.wait(), peak


def _resident_bytes(root: psutil.Process) -> int:
    """Shared pages count once, where the system can tell."""
    total = 0
    with suppress(psutil.NoSuchProcess):
        for process in (root, *root.children(recursive=True)):
            memory = process.memory_full_info()
            total += getattr(memory, "pss", memory.rss)
    return total


def name(contender: Contender) -> str:
    if "peer" in contender:
        words = "{peer}, {sampler}, batch {batch}, {workers} loader processes".format(**contender)
        words += f", {contender['attention']} attention" if "attention" in contender else ""
        words += {"all": ", Liger", "loss": ", Liger's loss", None: ""}[contender.get("liger")]
        words += ", compiled" if contender.get("compiled") else ""
        return words + (", recomputing" if contender.get("recompute") else "")
    return f"plait, {contender['keys'] or 'nothing set'}"


def gpu_candidates(peer: str, changes: list[Contender], tried: Tried, bench: Bench) -> Iterator[Contender]:
    """The caller adds each one to `tried` before it asks for the next."""
    first = {
        "peer": peer,
        # Beside a 2B model's state, 80 GB hold the activations of about 4,500 tokens.
        "sampler": "batch_rebalance",
        "batch": 2,
        "recompute": False,
        "workers": min(8, psutil.cpu_count()),
        "attention": "cuDNN",
        "liger": "all" if bench.has_liger else None,
        "compiled": False,
        "steady": True,
    }
    for change in changes:
        _, best = max(tried, key=itemgetter(0), default=(0.0, first))
        candidate = best | change
        is_new = all(candidate != other for _, other in tried)
        if is_new and (bench.has_liger or not candidate["liger"]):
            yield candidate


def searched(peer: str, bench: Bench) -> list[Contender]:
    """The configurations that were tried, the quickest first."""
    tried: Tried = []

    def speed_of(candidate: Contender) -> float:
        tried.append((bench.speed_if_it_fits(candidate), candidate))
        return tried[-1][0]

    if bench.device == "cuda":
        for changes in GPU_SEARCH.values():
            for candidate in gpu_candidates(peer, changes, tried, bench):
                speed_of(candidate)
    else:
        share = bench.work.batch // bench.ranks
        for sampler in SAMPLERS:
            for size in (size for size in range(1, share + 1) if share % size == 0):
                speed = speed_of({"peer": peer, "sampler": sampler, "batch": size, "workers": 0})
                if size > 1 and speed < CLEARLY_SLOWER * tried[-2][0]:
                    break
        speed_of({**max(tried, key=itemgetter(0))[1], "workers": 1})
    return [candidate for _, candidate in sorted(tried, key=itemgetter(0), reverse=True)]


def at_their_best(peers: list[str], bench: Bench) -> list[Contender]:
    """One is a subclass of the other, with the same samplers, so only the first is searched in full."""
    leading = searched(peers[0], bench)[:2]
    others = ([{**each, "peer": peer} for each in leading] for peer in peers[1:])
    return [leading[0], *(max(own, key=bench.speed_if_it_fits) for own in others)]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="small", choices=workload.WORKS)
    parser.add_argument("--peers", nargs="+", default=["Trainer"], choices=("Trainer", "TRL"))
    parser.add_argument(
        "--plait", nargs="+", default=[""], metavar="KEYS", help="for each run, overrides under `parallel`"
    )
    parser.add_argument("--ranks", type=int, default=2, choices=(1, 2, 4, 8))
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--precision", default="fp32", choices=("fp32", "bf16"))
    parser.add_argument("--steps", type=int, default=5, help="timed steps a run (2 or more)")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--lora", action="store_true", help="adapt the backbone's Linears, and freeze all else"
    )
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    with tempfile.TemporaryDirectory() as scratch:
        settings = {key: getattr(options, key) for key in ("ranks", "device", "precision", "steps", "lora")}
        bench = Bench(Path(scratch), workload.WORKS[options.model], **settings)
        bench.save_work(options.seed)
        contenders = at_their_best(options.peers, bench)
        contenders += [{"keys": keys} for keys in options.plait]
        rounds = [[bench.run(contender) for contender in contenders] for _ in range(options.repeats)]
        peaks = [
            [(results[index]["gpu_bytes"] or bench.host_bytes(contender)) / 1e9 for results in rounds]
            for index, contender in enumerate(contenders)
        ]

    print(f"Measured on {options.ranks} x {options.device} in {options.precision}: median (least to most)\n")
    print(f"| | samples/s | times {options.peers[0]} | mfu | peak GB |\n|---|---|---|---|---|")
    for index, contender in enumerate(contenders):
        speeds = [results[index]["speed"] for results in rounds]
        ratios = [results[index]["speed"] / results[0]["speed"] for results in rounds]
        mfus = [results[index]["mfu"] for results in rounds if "mfu" in results[index]]
        figures = spread(speeds, "#.3g"), spread(ratios), spread(mfus) if mfus else "", spread(peaks[index])
        print(f"| {name(contender)} | {' | '.join(figures)} |")
    times, mfu = TARGETS["lora" if options.lora else options.device]
    met = median(ratios) >= times and median(mfus) >= mfu and median(peaks[-1]) <= median(peaks[0])
    aim = f"{times} times the first in no more memory" + f", at an mfu of {mfu}" * bool(mfu)
    print(f"\nThe last row's target, {aim}, is {'met' if met else 'missed'}.")
    if bench.device == "cuda" and not bench.has_liger:
        print(NO_LIGER)


if __name__ == "__main__":
    main()
