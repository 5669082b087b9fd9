"""plait beside transformers' Trainer and TRL's SFTTrainer at their best, on the same ranks and rows.

A peer's sampler and batch size are searched first, and then whether a loader process helps. The
winners and plait then take turns. On a CPU memory is measured in runs of its own, since sampling it
costs time.
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from statistics import median

import psutil

from benchmarks import workload
from benchmarks.contenders import run_alone
from benchmarks.figures import spread
from benchmarks.ranks import torchrun

SAMPLERS = ("random", "group_by_length", "batch_rebalance")
# Times Trainer, and `mfu`.
TARGETS = {"cpu": (2.0, 0.8), "cuda": (1.5, 0.5), "lora": (1.5, 0.0)}
# A sampler's search ends at the first batch size that is this much slower than the one before.
CLEARLY_SLOWER = 0.95
# There is time for few. Beside a 2B model's state, 80 GB hold the activations of about 4,500 tokens.
GPU_CANDIDATES = [
    {"sampler": "batch_rebalance", "batch": 2},
    {"sampler": "batch_rebalance", "batch": 4},
    {"sampler": "group_by_length", "batch": 1},
    {"sampler": "batch_rebalance", "batch": 8, "recompute": True},
]

Contender = dict[str, str | int]


class DoesNotFitError(MemoryError):
    """The search passes over such a run. Anywhere else its figures would be wrong."""


@dataclass(frozen=True)
class Bench:
    folder: Path
    options: argparse.Namespace

    def run(self, contender: Contender) -> dict[str, float]:
        """With its `speed`, in samples per second."""
        result = self._run(contender, watch_memory=False)
        speed = self.options.steps * self.batch / result["seconds"]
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

    @property
    def batch(self) -> int:
        return workload.WORKS[self.options.model].batch

    def _run(self, contender: Contender, *, watch_memory: bool) -> dict[str, float]:
        options = self.options
        settings = {key: getattr(options, key) for key in ("steps", "device", "precision", "lora")}
        settings |= {"global_batch": self.batch, **contender}
        log = self.folder / "log.txt"
        if options.ranks == 1 and not watch_memory:
            status, peak = self._run_alone(settings, log), 0
        else:
            status, peak = self._run_as_ranks(settings, log, watch_memory)
        # A host that runs out of memory kills, and a GPU raises.
        if status and any(sign in log.read_text() for sign in ("Signal 9 (SIGKILL)", "OutOfMemoryError")):
            raise DoesNotFitError(f"{name(contender)}: out of memory")
        if status:
            sys.exit(f"{name(contender)} failed:\n{log.read_text()}")
        return {**json.loads((self.folder / "result.json").read_text()), "host_bytes": peak}

    def _run_alone(self, settings: dict, log: Path) -> int:
        """Forked from a process that has done the imports, so that no run repeats them."""
        # With flash-attn installed, the imports ask for a GPU, after which no fork could use one.
        os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["benchmarks.contenders", "benchmarks.peers", "transformers.trainer"])
        process = context.Process(target=run_alone, args=(self.folder, settings, log))
        process.start()
        process.join()
        return process.exitcode

    def _run_as_ranks(self, settings: dict, log: Path, watch_memory: bool) -> tuple[int, int]:
        """The exit status, and the peak of the memory."""
        command = [*torchrun(self.options.ranks), "-m", "benchmarks.contenders"]
        threads, peak = max(1, psutil.cpu_count(logical=False) // self.options.ranks), 0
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
        return words + ", recomputing" * ("recompute" in contender)
    return f"plait, {contender['keys'] or 'nothing set'}"


def searched(peer: str, bench: Bench) -> list[Contender]:
    """The configurations that were tried, the quickest first."""
    tried: list[tuple[float, Contender]] = []

    def speed_of(candidate: Contender) -> float:
        tried.append((bench.speed_if_it_fits(candidate), candidate))
        return tried[-1][0]

    if bench.options.device == "cuda":
        for attention in ("flash", "cuDNN"):
            speed_of({"peer": peer, "workers": 8, "attention": attention, **GPU_CANDIDATES[0]})
        attention = max(tried, key=itemgetter(0))[1]["attention"]
        for each in GPU_CANDIDATES[1:]:
            speed_of({"peer": peer, "workers": 8, "attention": attention, **each})
    else:
        share = bench.batch // bench.options.ranks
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
    parser.add_argument("--model", default="small", choices=workload.WORKS, help="qwen needs torchvision")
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
        bench, work = Bench(Path(scratch), options), workload.WORKS[options.model]
        work.save_model(bench.folder / "model")
        work.save_rows(bench.folder / "rows.jsonl", options.steps * work.batch, options.seed)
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


if __name__ == "__main__":
    main()
