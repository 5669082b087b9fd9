"""`make bench`: runs the benchmarks of docs/design/benchmarks.md, and saves each one's tables in a file."""

import argparse
import shlex
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.figures import hardware


class Benchmark(NamedTuple):
    label: str
    commands: list[str]
    """Each is a module of `benchmarks`, followed by its arguments."""
    needs_inputs: bool = False


# These are short runs. The docs give the longer commands behind their figures.
BENCHMARKS = {
    "trainer": Benchmark(
        "measured", ["measured.versus_trainer --steps 3 --repeats 1 --plait strategy=monolithic ''"]
    ),
    "pipelines": Benchmark(
        "measured and simulated", ["measured.pipelines --repeats 1", "measured.predictions"]
    ),
    "traced": Benchmark("traced and simulated", ["traced_gpu.targets"]),
    "rehearsal": Benchmark("rehearsed and simulated", ["rehearsed.rehearse", "rehearsed.overlap"]),
    "comparison": Benchmark("simulated", ["simulated.comparison {workloads} --chart {to}/comparison.svg"]),
    "published": Benchmark(
        "simulated", ["simulated.published {inputs}/published/given.json"], needs_inputs=True
    ),
    "scaling": Benchmark(
        "measured and simulated",
        [
            "simulated.scaling {workloads}",
            "simulated.balance {shapes}",
            "simulated.optimality {workloads} --only '4 devices'",
        ],
    ),
}


def arguments_of(command: str, inputs: Path | None, to: Path) -> list[str]:
    lists = {
        "{workloads}": [inputs / "workloads"] if inputs else [],
        "{shapes}": sorted(inputs.glob("workloads/*.jsonl.gz")) if inputs else [],
    }
    return [
        str(each)
        for word in shlex.split(f"benchmarks.{command}")
        for each in (lists[word] if word in lists else [word.format(inputs=inputs, to=to)])
    ]


def run(name: str, inputs: Path | None, to: Path) -> bool:
    benchmark, began, outputs = BENCHMARKS[name], time.monotonic(), []
    if benchmark.needs_inputs and not inputs:
        print(f"# {name}\n\nSkipped, since it needs --inputs.\n", flush=True)
        return True
    with (to / f"{name}.log").open("w") as log:
        for command in benchmark.commands:
            arguments = [sys.executable, "-m", *arguments_of(command, inputs, to)]
            ended = subprocess.run(arguments, stdout=subprocess.PIPE, stderr=log, text=True)
            print(ended.stdout, file=log, flush=True)
            if ended.returncode:
                print(f"# {name}\n\nFailed. {log.name} says why.\n", flush=True)
                return False
            outputs.append(ended.stdout.strip())
    how = f"{benchmark.label.capitalize()} on {hardware()}, in {(time.monotonic() - began) / 60:.0f} min."
    report = "\n\n".join([f"# {name}", how, *outputs]) + "\n"
    (to / f"{name}.md").write_text(report)
    print(report, flush=True)
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"by default all of: {', '.join(BENCHMARKS)}")
    parser.add_argument("--inputs", type=Path, help="a folder with workloads/ and published/")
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
