"""The stages of `make gpu` that time plait and Trainer on one device, and the comparison of their results.

Each stage keeps its runs in a file of its own. Only runs on the same device and libraries are compared.
"""

import json
from collections.abc import Mapping
from functools import cached_property, partial
from importlib.metadata import version
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch

from benchmarks import workload
from benchmarks.gpu.kernel_times import kernel_table
from benchmarks.measured.versus_trainer import (
    GPU_SEARCH,
    NO_LIGER,
    TARGETS,
    Bench,
    Contender,
    DoesNotFitError,
    RunFailedError,
    gpu_candidates,
    name,
)
from benchmarks.random_qwen import save_random_qwen

Run = dict[str, Any]
"""Its `contender` and `speed`, and either its other figures or its `fault`."""

STEPS, SEED = 2, 0
# Left to itself, plait would not compile for so few steps.
PLAIT_STAGES = {"step": "compile=true", "step-eager": "compile=false"}
TRAINER_STAGES = {f"trainer-{key}": changes for key, changes in GPU_SEARCH.items()}
_SHOWN_KERNELS = 15
_CRASHED = "failed"

_TINY_WORDS = workload.WORDS[:100]
_TINY_TEXT = {
    "vocab_size": 512,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [2, 3, 3]},
}
_TINY_VISION = {"depth": 2, "embed_dim": 16, "num_heads": 2, "mlp_ratio": 2}
TINY_WORK = workload.Work(
    partial(save_random_qwen, words=_TINY_WORDS, text=_TINY_TEXT, vision=_TINY_VISION),
    partial(workload.save_rows, words=_TINY_WORDS),
    batch=8,
)


class Comparison:
    def __init__(self, results: Path, scratch: Path, *, tiny: bool) -> None:
        self.results = results
        if tiny:
            self.bench, what = Bench(scratch, TINY_WORK, 1, "cpu", "fp32", STEPS), "a tiny model on the CPU"
        else:
            self.bench = Bench(scratch, workload.WORKS["qwen"], 1, "cuda", "bf16", STEPS)
            what = f"a random Qwen2-VL-2B on one {torch.cuda.get_device_name()}"
        self.label = f"{what}, with torch {version('torch')} and transformers {version('transformers')}"

    def time_plait(self, stage: str) -> bool:
        table = self.results / f"{stage}-kernels.md"
        table.unlink(missing_ok=True)
        self._keep(stage, [])
        run = self._run({"keys": PLAIT_STAGES[stage], "profile": True})
        self._keep(stage, [run])
        if "fault" not in run:
            # It has the plan, the attention kernel and any calls that fell back to eager.
            print(self.bench.log.read_text())
            lines = kernel_table(self.bench.folder / "plait" / "profiler" / "rank-0.json", self.bench.device)
            table.write_text("\n".join([f"Measured: {self.label}.", *lines, ""]))
            print(*lines[: 4 + _SHOWN_KERNELS], f"\n{table} has them all.\n", sep="\n")
        print(report(self._kept(), self.label))
        return "fault" not in run

    def can_run(self, stage: str) -> bool:
        if self.bench.has_liger or not all(change.get("liger") for change in TRAINER_STAGES[stage]):
            return True
        print(NO_LIGER)
        return False

    def time_trainer(self, stage: str) -> bool:
        """It goes on from the quickest run that the stages before it have kept."""
        earlier = list(TRAINER_STAGES)[: list(TRAINER_STAGES).index(stage)]
        self._keep(stage, runs := [])
        kept = self._kept()
        tried = [(run["speed"], run["contender"]) for each in earlier for run in kept.get(each, ())]
        if not self.bench.has_liger:
            print(NO_LIGER)
            tried = [(speed, contender) for speed, contender in tried if not contender["liger"]]
        for candidate in gpu_candidates("Trainer", TRAINER_STAGES[stage], tried, self.bench):
            runs.append(self._run(candidate))
            tried.append((runs[-1]["speed"], candidate))
            self._keep(stage, runs)
        print(report(self._kept(), self.label))
        return any(speed for speed, _ in tried) and all(run.get("fault") != _CRASHED for run in runs)

    @cached_property
    def _ready_bench(self) -> Bench:
        self.bench.save_work(SEED)
        return self.bench

    def _run(self, contender: Contender) -> Run:
        """A run that fails does not end its stage, since time on a GPU is scarce."""
        try:
            return {"contender": contender, **self._ready_bench.run(contender)}
        except (DoesNotFitError, RunFailedError) as error:
            print(error)
            fault = "out of memory" if isinstance(error, DoesNotFitError) else _CRASHED
            return {"contender": contender, "speed": 0.0, "fault": fault}

    def _keep(self, stage: str, runs: list[Run]) -> None:
        (self.results / f"{stage}.json").write_text(json.dumps({"label": self.label, "runs": runs}, indent=2))

    def _kept(self) -> dict[str, list[Run]]:
        kept = {}
        for stage in (*TRAINER_STAGES, *PLAIT_STAGES):
            if (file := self.results / f"{stage}.json").exists():
                content = json.loads(file.read_text())
                if content["label"] == self.label:
                    kept[stage] = content["runs"]
                else:
                    print(f"{file} is left out, since it is of {content['label']}.")
        return kept


def report(kept: Mapping[str, list[Run]], label: str) -> str:
    """The table of all stages' runs, and how the compiled step stands against its targets."""
    trainers = [run for stage in TRAINER_STAGES for run in kept.get(stage, ())]
    best = max(map(itemgetter("speed"), trainers), default=0.0)
    lines = [f"Measured, one run of {STEPS} steps each: {label}.", ""]
    lines += ["| | samples/s | times Trainer's best | mfu | peak GB |", "|---|---|---|---|---|"]
    lines += [_row(run, best) for runs in kept.values() for run in runs]
    return "\n".join([*lines, "", *_verdicts(kept, trainers, best)])


def _row(run: Run, best: float) -> str:
    if "fault" in run:
        return f"| {name(run['contender'])} | {run['fault']} | | | |"
    cells = [
        name(run["contender"]),
        f"{run['speed']:#.3g}",
        f"{run['speed'] / best:.2f}" if best else "",
        f"{run['mfu']:.3f}" if "mfu" in run else "",
        f"{run['gpu_bytes'] / 1e9:.1f}" if run["gpu_bytes"] else "",
    ]
    return f"| {' | '.join(cells)} |"


def _verdicts(kept: Mapping[str, list[Run]], trainers: list[Run], best: float) -> list[str]:
    times, mfu = TARGETS["cuda"]
    step = next((run for run in kept.get("step", ()) if "fault" not in run), None)
    if not step:
        return ["The targets need the result of the stage `step`."]
    lines = [f"The target of an mfu of {mfu:.2f} is {'met' if step['mfu'] >= mfu else 'missed'}."]
    lacking = [
        f"the stage `{stage}`"
        for stage in TRAINER_STAGES
        if not kept.get(stage) or any(run.get("fault") == _CRASHED for run in kept[stage])
    ]
    if not any(run["speed"] and run["contender"]["liger"] == "all" for run in trainers):
        lacking.append("a run with Liger")
    if not any(run["speed"] and run["contender"]["compiled"] for run in trainers):
        lacking.append("a compiled run")
    target = f"The target of {times:g} times Trainer's best is"
    if step["speed"] < times * best:
        return [*lines, f"{target} missed."]
    if lacking:
        return [*lines, f"{target} open, since Trainer still lacks {', '.join(lacking)}."]
    return [*lines, f"{target} met."]
