"""What a checkpoint costs a run, in the background and not, and whether memory stays flat over a long run."""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks import workload
from benchmarks.running import Running, alive, prepare
from plait.recipe import dump_recipe

EVERY, SAVES = 16, 5
LONG_STEPS, MARKS = 2000, (250, 500, 1000, 1500, 2000)


def steps_of(output: Path) -> list[dict[str, float]]:
    return [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]


def stall(recipe: Path, ranks: int, background: bool) -> tuple[float, float]:
    """The median seconds that a save adds to the step after it, and to all the steps until the next.

    Every step has the same rows. The last ones before a save, with no writing beside them, are the measure.
    """
    keys = f"parallel.devices={ranks}", f"checkpoint.background={background}", f"checkpoint.every={EVERY}"
    with Running.train(recipe, "--restart", *keys) as run:
        assert run.end(3600) == 0, run.errors
    seconds = [line["step_s"] for line in steps_of(recipe.parent / "run")]
    rounds = [seconds[first : first + EVERY] for first in range(EVERY, len(seconds), EVERY)]
    quiet = [statistics.median(each[EVERY // 2 :]) for each in rounds]
    return (
        statistics.median(each[0] - usual for each, usual in zip(rounds, quiet, strict=True)),
        statistics.median(
            sum(each[: EVERY // 2]) - EVERY // 2 * usual for each, usual in zip(rounds, quiet, strict=True)
        ),
    )


def measure_stalls(folder: Path) -> None:
    workload.save_model(folder / "model")
    workload.save_rows(folder / "rows.jsonl", 2, seed=1)
    recipe = workload.recipe_of(folder, EVERY * (SAVES + 1), 2, "strategy=orchmllm microbatch_tokens=2048")
    (folder / "recipe.yaml").write_text(dump_recipe(recipe))
    print("| ranks | blocking save, s | in the background: stall | share | with the slowing of later steps |")
    print("|---|---|---|---|---|")
    for ranks in (1, 2):
        blocking, _ = stall(folder / "recipe.yaml", ranks, background=False)
        paused, in_all = stall(folder / "recipe.yaml", ranks, background=True)
        print(
            f"| {ranks} | {blocking:.2f} | {paused:.2f} | {paused / blocking:.0%} | {in_all / blocking:.0%} |"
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
    main()
