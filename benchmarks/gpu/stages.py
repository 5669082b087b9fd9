"""The stages of `make gpu`. They download nothing, and each prints its result.

Each is sized for at most four minutes on an H100, which is an estimate.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING
from xml.etree import ElementTree

from benchmarks.ranks import torchrun
from tests.support.checkout import PYTHONPATH, ROOT

if TYPE_CHECKING:
    from benchmarks.gpu.speed import Comparison

CUDA_TESTS = "tests/training/exactness/test_cuda.py"
_MOST_TEST_WORKERS = 8


class Outcome(StrEnum):
    PASSED = "passed"
    FAILED = "FAILED"
    NOT_RUN = "not run"

    @classmethod
    def of(cls, passed: bool) -> "Outcome":
        return cls.PASSED if passed else cls.FAILED


@dataclass
class Setting:
    results: Path
    scratch: Path
    tiny: bool

    @property
    def flags(self) -> list[str]:
        return ["--tiny"] if self.tiny else []

    @cached_property
    def comparison(self) -> "Comparison":
        """Its stages share one model."""
        from benchmarks.gpu.speed import Comparison

        return Comparison(self.results, self.scratch, tiny=self.tiny)

    def succeeds(self, *command: str) -> bool:
        environment = {**os.environ, "PYTHONPATH": PYTHONPATH, "PYTHONUNBUFFERED": "1"}
        if self.tiny:
            environment["PLAIT_TINY_STAGE"] = "1"
        return subprocess.run(command, cwd=ROOT, env=environment).returncode == 0


def time_plait(stage: str, setting: Setting) -> Outcome:
    return Outcome.of(setting.comparison.time_plait(stage))


def time_trainer(stage: str, setting: Setting) -> Outcome:
    if not setting.comparison.can_run(stage):
        return Outcome.NOT_RUN
    return Outcome.of(setting.comparison.time_trainer(stage))


def run_tests(tests: list[str], setting: Setting) -> Outcome:
    report, workers = setting.scratch / "tests.xml", min(_MOST_TEST_WORKERS, os.cpu_count() // 2)
    options = [f"--junit-xml={report}", f"--basetemp={setting.scratch / 'tests'}", "--tb=short"]
    if workers > 1 and not setting.tiny:
        options += [f"--numprocesses={workers}", "--dist=loadgroup"]
    if not setting.succeeds(sys.executable, "-m", "pytest", *options, *tests):
        return Outcome.FAILED
    if all(case.find("skipped") is not None for case in ElementTree.parse(report).iter("testcase")):
        print("Every test was skipped.")
        return Outcome.FAILED
    return Outcome.PASSED


def run_over_nccl(ranks: int, tests: list[str], setting: Setting) -> Outcome:
    if not setting.succeeds(*torchrun(ranks), "-m", "benchmarks.gpu.nccl", *setting.flags):
        print("The all-reduce failed, so no layout was tried. NCCL_DEBUG=INFO says more.")
        return Outcome.FAILED
    return run_tests(tests, setting)


def time_attention(setting: Setting) -> Outcome:
    return Outcome.of(
        setting.succeeds(sys.executable, "-m", "benchmarks.gpu.attention_kernels", *setting.flags)
    )


def _tests(*names: str) -> list[str]:
    return [f"{CUDA_TESTS}::test_{name}" for name in names]


TESTS = {
    "exact": _tests(
        "equals_one_process",
        "a_profile_measures_the_blocks_and_the_planner_takes_it",
        "a_step_never_waits_for_the_device",
    ),
    "exact-compiled": _tests(
        "compiled_blocks_equal_one_process",
        "a_block_of_a_real_width_is_compiled_once_for_all_lengths",
        "a_compiled_step_never_waits_for_the_device",
    ),
    "exact-attention": ["tests/kernels/test_cuda_attention.py"],
    "nccl-2": _tests("layouts_on_2_ranks_equal_one_process"),
    "nccl-4": _tests("layouts_on_4_ranks_equal_one_process"),
    "nccl-compiled": _tests("compiled_layouts_equal_one_process"),
    "nccl-uneven": _tests("uneven_layouts_equal_one_process"),
}
# The most valuable first.
STAGES: dict[str, Callable[[Setting], Outcome]] = {
    "step": partial(time_plait, "step"),
    "attention": time_attention,
    **{name: partial(run_tests, TESTS[name]) for name in ("exact", "exact-compiled", "exact-attention")},
    **{
        name: partial(run_over_nccl, ranks, TESTS[name])
        for name, ranks in {"nccl-2": 2, "nccl-4": 4, "nccl-compiled": 2, "nccl-uneven": 3}.items()
    },
    **{
        name: partial(time_trainer, name)
        for name in ("trainer-kernels", "trainer-batches", "trainer-compiled", "trainer-compiled-liger")
    },
    "step-eager": partial(time_plait, "step-eager"),
}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("stages", nargs="*", help=f"by default all of: {', '.join(STAGES)}")
    parser.add_argument("--to", type=Path, default=Path("runs/gpu"), help="the folder of the results")
    parser.add_argument("--tiny", action="store_true", help="at a tiny size on the CPU, to check the stages")
    options = parser.parse_args()
    if unknown := [name for name in options.stages if name not in STAGES]:
        parser.error(f"no stage is called {unknown[0]}; choose from {', '.join(STAGES)}")
    # Before the libraries read it.
    os.environ["HF_HUB_OFFLINE"] = "1"
    import torch

    if not (options.tiny or torch.cuda.is_available()):
        parser.error(
            f"torch {torch.__version__} in {sys.executable} finds no GPU, so nothing was run. "
            "PYTHON chooses another Python, and TINY=1 (--tiny) checks the stages themselves on the CPU."
        )
    options.to = options.to / "tiny" if options.tiny else options.to
    try:
        options.to.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot make the folder of the results: {error}")
    return options


def main() -> None:
    options, outcomes, lines = parse_options(), [], []
    sys.stdout.reconfigure(line_buffering=True)
    where = " at a tiny size on the CPU" if options.tiny else ""
    with tempfile.TemporaryDirectory() as scratch:
        setting = Setting(options.to, Path(scratch), options.tiny)
        for name in options.stages or STAGES:
            print(f"# {name}\n")
            began = time.monotonic()
            outcomes.append(STAGES[name](setting))
            lines.append(f"{name}: {outcomes[-1]}{where}, in {time.monotonic() - began:.0f} s")
            print(f"\n{lines[-1]}\n")
    if len(lines) > 1:
        print("# All stages\n", *lines, sep="\n")
    sys.exit(Outcome.FAILED in outcomes or Outcome.PASSED not in outcomes)
