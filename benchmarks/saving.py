"""What a checkpoint costs a run, in the background and not, and whether memory stays flat over a long run."""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil

import plait
from benchmarks import workload
from benchmarks.ranks import torchrun
from plait.recipe import dump_recipe
from tests.support.running import Running, alive, prepare

EVERY, SAVES = 8, 3
LONG_STEPS, MARKS = 2000, (250, 500, 1000, 1500, 2000)


def steps_of(output: Path) -> list[dict[str, float]]:
    return [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]


def train_timing_saves(recipe: str, *keys: str) -> None:
    """As a rank. Notes how long each save holds it, including any wait for the one before."""
    from plait.training.saver import Saver

    save, held = Saver.save, []

    def timed(*arguments: object, **options: object) -> None:
        began = time.perf_counter()
        save(*arguments, **options)
        held.append(time.perf_counter() - began)

    Saver.save = timed
    output = plait.train(recipe, keys, restart=True).parent
    (output / f"held-{os.environ['RANK']}.json").write_text(json.dumps(held[:SAVES]))


def costs(recipe: Path, ranks: int, background: bool) -> tuple[float, float]:
    """The median seconds for which a save holds the slowest rank, and that it adds to the run in all.

    Every step has the same rows. The last ones before a save, with no writing beside them, are the measure.
    """
    command = [*torchrun(ranks), "-m", "benchmarks.saving", recipe]
    with Running([*command, f"checkpoint.background={background}", f"checkpoint.every={EVERY}"]) as run:
        assert run.end(3600) == 0, run.errors
    output = recipe.parent / "run"
    held = [json.loads((output / f"held-{rank}.json").read_text()) for rank in range(ranks)]
    seconds = [line["step_s"] for line in steps_of(output)]
    rounds = [seconds[first : first + EVERY] for first in range(EVERY, len(seconds), EVERY)]
    added = (sum(each[: EVERY // 2]) - EVERY // 2 * statistics.median(each[EVERY // 2 :]) for each in rounds)
    return statistics.median(map(max, zip(*held, strict=True))), statistics.median(added)


def measure_stalls(folder: Path) -> None:
    workload.save_model(folder / "model")
    workload.save_rows(folder / "rows.jsonl", 2, seed=1)
    recipe = workload.recipe_of(folder, EVERY * (SAVES + 1), 2, "strategy=orchmllm microbatch_tokens=2048")
    (folder / "recipe.yaml").write_text(dump_recipe(recipe))
    print("| ranks | a blocking save, s | a background save's stall, s | share | with the slowed steps |")
    print("|---|---|---|---|---|")
    for ranks in (1, 2):
        blocking, _ = costs(folder / "recipe.yaml", ranks, background=False)
        held, in_all = costs(folder / "recipe.yaml", ranks, background=True)
        print(
            f"| {ranks} | {blocking:.2f} | {held:.2f} | {held / blocking:.0%} | {in_all / blocking:.0%} |",
            flush=True,
        )
    size = sum(file.stat().st_size for file in max((folder / "run/checkpoints").iterdir()).iterdir())
    print(f"\nA checkpoint has {size / 1e6:.0f} MB.\n", flush=True)


def measure_memory(folder: Path) -> None:
    """No row comes twice, so shapes keep varying."""
    recipe, peaks = prepare(folder, LONG_STEPS, width=128, rows_per_shard=LONG_STEPS * 4 // 10), {}
    log = folder / "run" / "metrics.jsonl"
    with Running.train(recipe, "parallel.devices=2", "checkpoint.every=50") as run:
        assert run.until(lambda: "Training" in run.said), run.errors
        groups = {
            "ranks": run.ranks,
            "data workers": [child for rank in run.ranks for child in rank.children()],
        }
        groups["launcher"] = [run.process]
        while (step := log.read_bytes().count(b"\n")) < LONG_STEPS - 5 and all(map(alive, groups["ranks"])):
            mark = next(each for each in MARKS if step < each)
            for name, group in groups.items():
                resident = sum(psutil.Process(each.pid).memory_info().rss for each in group)
                peaks[name, mark] = max(peaks.get((name, mark), 0), resident)
            time.sleep(0.2)
        assert run.end() == 0, run.errors
    print(f"| most resident MB up to step | {' | '.join(map(str, MARKS))} |\n|---|{'---|' * len(MARKS)}")
    for name in groups:
        print(f"| {name} | {' | '.join(f'{peaks[name, mark] / 1e6:.0f}' for mark in MARKS)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["stalls", "memory"])
    only = parser.parse_args().only
    for name, measure in (("stalls", measure_stalls), ("memory", measure_memory)):
        if only in (None, name):
            with tempfile.TemporaryDirectory() as scratch:
                measure(Path(scratch))


if __name__ == "__main__":
    if "RANK" in os.environ:
        train_timing_saves(*sys.argv[1:])
    else:
        main()
