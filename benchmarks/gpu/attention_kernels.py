"""Every attention kernel alone, on the lengths of the 2B benchmark's first step.

The time is of one block's forward and backward passes over the whole step. FLOPs are those executed: the
backward pass has 2.5 times the forward's, causal attention half, and padding does not count.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import torch

import plait
from benchmarks import workload
from benchmarks.traced_gpu.models import MODELS, save_hollow_qwen
from plait.data.shapes_file import read_shapes
from plait.devices import describe
from plait.kernels.attention import table, trial
from plait.kernels.attention.base import Heads
from plait.kernels.attention.per_sample import CpuFlash
from plait.models.registry import open_model
from plait.recipe import plain_recipe
from plait.training.attention_choice import heads_by_phase

PASS_TOKENS = {"vision": 16_384, "backbone": 4096}
TINY_ROWS, TINY_DIVISOR = 4, 64
# For each kernel, so that all fit in four minutes.
TIMEOUT_S = {"cudnn": 80.0}
USUAL_TIMEOUT_S = 40.0


def step_of(rows: int) -> dict[str, tuple[Heads, list[int]]]:
    """Each phase's attention, and the lengths that it is given."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        save_hollow_qwen(folder / "model", MODELS["2b"])
        workload.WORKS["qwen"].save_rows(folder / "rows.jsonl", rows, 0)
        recipe = workload.recipe_of(folder, 1, rows)
        plait.check_data(plain_recipe(recipe), ["data.workers=0"], shapes=folder / "shapes.jsonl")
        shapes, heads = read_shapes(folder / "shapes.jsonl"), heads_by_phase(open_model(recipe.model), ())
    return {
        "vision": (heads["vision"][0], [size for each in shapes for size, _ in each.items.get("vision", ())]),
        "backbone": (heads["backbone"][0], [each.tokens for each in shapes]),
    }


def in_passes(lengths: list[int], budget: int) -> list[list[int]]:
    passes: list[list[int]] = []
    for length in lengths:
        if not passes or sum(passes[-1]) + length > budget:
            passes.append([])
        passes[-1].append(length)
    return passes


def flops_of(case: trial.Case) -> float:
    squares = sum(length**2 for lengths in case.timed for length in lengths)
    return 3.5 * 4 * squares * case.heads.queries * case.heads.width / (1 + case.heads.causal)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a few short samples, on the CPU")
    tiny = parser.parse_args().tiny
    if not tiny and not torch.cuda.is_available():
        parser.error("there is no GPU; --tiny runs on the CPU")
    device, cases = torch.device("cpu" if tiny else "cuda:0"), {}
    print(
        f"Measured on {'a CPU' if tiny else describe(device).name}, in bf16, with torch {torch.__version__}"
    )
    for phase, (heads, lengths) in step_of(TINY_ROWS if tiny else workload.WORKS["qwen"].batch).items():
        lengths = [1 + each // TINY_DIVISOR for each in lengths] if tiny else lengths
        passes = in_passes(lengths, PASS_TOKENS[phase])
        cases[phase] = trial.Case(heads, torch.bfloat16, [max(passes, key=max)], passes)
        print(
            f"{phase}: {len(lengths)} samples, {sum(lengths):,} tokens, longest {max(lengths):,}, "
            f"{len(passes)} passes; {heads.queries} heads of {heads.width}, {heads.keys} for keys"
        )

    print("\n| kernel | phase | error | ms a block | TFLOP/s | |\n|---|---|---|---|---|---|")
    faults = 0
    for kernel in (*table.CONTENDERS, CpuFlash()) if tiny else table.CONTENDERS:
        refusals = {
            phase: kernel.refusal(case.heads.kind(case.dtype), describe(device))
            for phase, case in cases.items()
        }
        taken = {phase: case for phase, case in cases.items() if not refusals[phase]}
        timeout_s = TIMEOUT_S.get(kernel.name, USUAL_TIMEOUT_S)
        found = trial.try_apart(kernel, list(taken.values()), device, timeout_s)
        verdicts = dict(zip(taken, found, strict=True))
        for phase, case in cases.items():
            figures, remark = "| |", refusals[phase]
            if verdict := verdicts.get(phase):
                remark = verdict.fault(case.dtype)
                faults += bool(remark)
                if not verdict.failure:
                    rate = flops_of(case) / verdict.seconds / 1e12
                    figures = f"{verdict.error:.4f} | {verdict.seconds * 1000:.2f} | {rate:.3g}"
            print(f"| {kernel.name} | {phase} | {figures} | {remark or ''} |", flush=True)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
