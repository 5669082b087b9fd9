"""plait beside transformers' Trainer at its best, on the same ranks, rows and precision.

Trainer's sampler and batch size are searched first, and then whether a loader process helps. The
winner and plait's strategies then take turns. Memory is measured in runs of its own, since sampling it
costs time.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import psutil

from benchmarks import workload

SAMPLERS = ("random", "group_by_length", "batch_rebalance")
TARGET, LORA_TARGET = 1.6, 1.5
# A sampler's search ends at the first batch size that is this much slower than the one before.
CLEARLY_SLOWER = 0.95

Contender = dict[str, str | int]


@dataclass(frozen=True)
class Bench:
    folder: Path
    options: argparse.Namespace

    def speed(self, contender: Contender) -> float:
        """Samples per second."""
        rate = self.options.steps * workload.BATCH / self._run(contender, watch_memory=False)["seconds"]
        print(f"  {name(contender)}: {rate:.2f} samples/s", file=sys.stderr, flush=True)
        return rate

    def memory(self, contender: Contender) -> float:
        """Peak GB: of the first rank's tensors on a GPU, and otherwise of all the run's processes."""
        result = self._run(contender, watch_memory=self.options.device == "cpu")
        return (result["gpu_bytes"] or result["host_bytes"]) / 1e9

    def _run(self, contender: Contender, *, watch_memory: bool) -> dict[str, float]:
        options = self.options
        settings = {
            "steps": options.steps,
            "device": options.device,
            "precision": options.precision,
            "lora": options.lora,
            **contender,
        }
        command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
        command += [f"--nproc-per-node={options.ranks}", "-m", "benchmarks.contenders"]
        threads = max(1, psutil.cpu_count(logical=False) // options.ranks)
        log, peak = self.folder / "log.txt", 0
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
            if process.wait():
                sys.exit(f"{name(contender)} failed:\n{log.read_text()}")
        return {**json.loads((self.folder / "result.json").read_text()), "host_bytes": peak}


def _resident_bytes(root: psutil.Process) -> int:
    """Shared pages count once, where the system can tell."""
    total = 0
    with suppress(psutil.NoSuchProcess):
        for process in (root, *root.children(recursive=True)):
            memory = process.memory_full_info()
            total += getattr(memory, "pss", memory.rss)
    return total


def name(contender: Contender) -> str:
    if "strategy" in contender:
        return f"plait, {contender['strategy']}"
    return "Trainer, {sampler}, batch {batch}, {workers} loader processes".format(**contender)


def best_trainer(bench: Bench) -> Contender:
    share = workload.BATCH // bench.options.ranks
    sizes = [size for size in range(1, share + 1) if share % size == 0]
    # Padding makes large batches slow on a CPU, and launches make small ones slow on a GPU.
    sizes.sort(reverse=bench.options.device == "cuda")
    candidates, speeds = [], []
    for sampler in SAMPLERS:
        for size in sizes:
            candidates.append({"sampler": sampler, "batch": size, "workers": 0})
            speeds.append(bench.speed(candidates[-1]))
            if size != sizes[0] and speeds[-1] < CLEARLY_SLOWER * speeds[-2]:
                break
    best = candidates[speeds.index(max(speeds))]
    with_loader = {**best, "workers": 1 if bench.options.device == "cpu" else 4}
    return with_loader if bench.speed(with_loader) > max(speeds) else best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2, choices=(1, 2, 4, 8))
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--precision", default="fp32", choices=("fp32", "bf16"))
    parser.add_argument("--steps", type=int, default=5, help="timed steps a run (2 or more)")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--lora", action="store_true", help="adapt the backbone's Linears, and freeze all else"
    )
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(Path(scratch), options)
        workload.save_model(bench.folder / "model")
        workload.save_rows(bench.folder / "rows.jsonl", options.steps * workload.BATCH, options.seed)
        contenders = [best_trainer(bench), {"strategy": "monolithic"}, {"strategy": "orchmllm"}]
        rounds = [[bench.speed(contender) for contender in contenders] for _ in range(options.repeats)]
        memories = [bench.memory(contender) for contender in contenders]

    print(f"Measured on {options.ranks} x {options.device} in {options.precision}: median (least to most)\n")
    print("| | samples/s | times Trainer | peak GB |\n|---|---|---|---|")
    for index, contender in enumerate(contenders):
        speeds = [speeds[index] for speeds in rounds]
        ratios = [speeds[index] / speeds[0] for speeds in rounds]
        print(f"| {name(contender)} | {spread(speeds)} | {spread(ratios)} | {memories[index]:.2f} |")
    target = LORA_TARGET if options.lora else TARGET
    met = median(ratios) >= target and memories[-1] <= memories[0]
    print(f"\nThe target, {target} times Trainer in no more memory, is {'met' if met else 'missed'}.")


def spread(values: list[float]) -> str:
    return f"{median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


if __name__ == "__main__":
    main()
