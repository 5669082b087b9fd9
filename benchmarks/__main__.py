"""Runs the benchmarks of docs/design/benchmarks.md in turn, and keeps each one's figures in a file."""

import argparse
import shlex
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.figures import hardware, merged


class Benchmark(NamedTuple):
    label: str
    command: str
    """A module and its arguments."""
    runs: int = 1
    """One where it repeats by itself, or gives the same every time."""
    needs_inputs: bool = False


BENCHMARKS = {
    "trainer": Benchmark("measured", "versus_trainer --peers Trainer TRL --plait strategy=monolithic ''"),
    "smolvlm": Benchmark("measured", "versus_trainer --model smolvlm --steps 3"),
    "lora": Benchmark("measured", "versus_trainer --lora"),
    "traced": Benchmark("traced and simulated", "traced_gpu.targets"),
    "breakdown": Benchmark("measured", "breakdown", 3),
    "scaling": Benchmark("measured and simulated", "scaling {workloads}"),
    "balance": Benchmark("measured and simulated", "balance {shapes}", 3),
    "own_loop": Benchmark("measured", "own_loop {workloads}"),
    "recording": Benchmark("measured", "recording", 3),
    "ablation": Benchmark("measured", "ablation"),
    "exactness": Benchmark("measured", "exactness tables"),
    "real_weights": Benchmark("measured", "exactness real_weights", needs_inputs=True),
    "digits": Benchmark("measured", "examples digits {inputs}/data", needs_inputs=True),
    "whisper_padding": Benchmark(
        "measured",
        "whisper_padding {inputs}/data/fsdd/fsdd-600.tar "
        "{inputs}/data/formats/llama-factory/mllm_demo_data/3.flac",
        needs_inputs=True,
    ),
    "demo": Benchmark("measured", "examples demo", 3),
    "rehearse": Benchmark("rehearsed and simulated", "rehearse", 3),
    "overlap": Benchmark("rehearsed and simulated", "overlap", 3),
    "slow_link": Benchmark("measured", "overlap --rate 1gbit"),
    "pipelines": Benchmark("measured", "pipelines"),
    "bubbles": Benchmark("rehearsed and simulated", "bubbles", 3),
    "strategies": Benchmark("simulated", "strategies {workloads}"),
    "compiling": Benchmark("measured and simulated", "compiling {workloads}"),
    "published": Benchmark("simulated", "published {inputs}/published/given.json", needs_inputs=True),
    "predictions": Benchmark("measured and simulated", "predictions", 3),
    "optimality": Benchmark("simulated", "optimality {workloads} --only devices"),
    "searching": Benchmark("measured", "optimality {workloads} --only times", 3),
    "comparison": Benchmark("simulated", "comparison {workloads} --chart {to}/comparison.svg"),
    "paper_ablations": Benchmark("simulated", "paper_ablations {workloads}"),
    "startup": Benchmark("measured", "startup"),
    "many_shards": Benchmark("measured", "many_shards"),
    "preprocessing": Benchmark("measured", "preprocessing", 3),
    "faults": Benchmark("measured", "faults"),
    "saving": Benchmark("measured", "saving", 3),
    "nodes": Benchmark("measured", "nodes", 3),
    "memory": Benchmark("measured", "memory", 3),
}


def arguments_of(benchmark: Benchmark, inputs: Path | None, to: Path) -> list[str]:
    lists = {
        "{workloads}": [inputs / "workloads"] if inputs else [],
        "{shapes}": sorted(inputs.glob("workloads/*.jsonl.gz")) if inputs else [],
    }
    return [
        str(each)
        for word in shlex.split(f"benchmarks.{benchmark.command}")
        for each in (lists[word] if word in lists else [word.format(inputs=inputs, to=to)])
    ]


def run(name: str, inputs: Path | None, to: Path) -> bool:
    benchmark, began, outputs = BENCHMARKS[name], time.monotonic(), []
    if benchmark.needs_inputs and not inputs:
        print(f"# {name}\n\nSkipped, since it needs --inputs.\n", flush=True)
        return True
    with (to / f"{name}.log").open("w") as log:
        for _ in range(benchmark.runs):
            command = [sys.executable, "-m", *arguments_of(benchmark, inputs, to)]
            ended = subprocess.run(command, stdout=subprocess.PIPE, stderr=log, text=True)
            print(ended.stdout, file=log, flush=True)
            if ended.returncode:
                print(f"# {name}\n\nFailed. {log.name} says why.\n", flush=True)
                return False
            outputs.append(ended.stdout.strip())
    how = f"{benchmark.label.capitalize()} on {hardware()}, in {(time.monotonic() - began) / 60:.0f} min."
    how += f" The median (least to most) of {benchmark.runs} runs." * (benchmark.runs > 1)
    report = f"# {name}\n\n{how}\n\n{merged(outputs)}\n"
    (to / f"{name}.md").write_text(report)
    print(report, flush=True)
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"by default all of: {', '.join(BENCHMARKS)}")
    parser.add_argument("--inputs", type=Path, help="a folder with workloads/, published/ and data/")
    parser.add_argument("--to", type=Path, default=Path("runs/bench"))
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in BENCHMARKS]:
        parser.error(f"no benchmark is called {unknown[0]}; choose from {', '.join(BENCHMARKS)}")
    if options.inputs and not (options.inputs / "workloads").is_dir():
        parser.error(f"--inputs: {options.inputs} has no folder workloads")
    options.to.mkdir(parents=True, exist_ok=True)
    if failed := [name for name in options.names or BENCHMARKS if not run(name, options.inputs, options.to)]:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
