"""What 12-megapixel JPEGs cost: a core's time, the trainer's wait, and a Dask scheduler's load. Linux only.

Pictures are cut as SmolVLM-256M cuts them, into twelve tiles of 512 pixels and an overview.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import psutil
from PIL import Image
from transformers import AutoProcessor

from benchmarks import workload
from plait.data.dataset import open_datasets
from plait.loader import tasks
from plait.models.registry import open_model
from plait.recipe import load_recipe
from plait.training.setup import start_workers
from tests.support.data.servers import DaskCluster
from tests.support.models.random_smolvlm import save_random_model
from tests.support.running import WHOLE
from tests.support.tiny import read_lines

PHOTOS, BATCH, STEPS, WARM_STEPS = 8, 2, 12, 2
TEXT = " ".join(workload.WORDS[:40])


def save_work(folder):
    block = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 2}
    save_random_model(
        folder / "model",
        words=workload.WORDS[:500],
        text={**block, "num_key_value_heads": 2},
        vision={**block, "image_size": 512, "patch_size": 16},
        merge=4,
        image_processor={"size": {"longest_edge": 2048}},
    )
    rng = np.random.default_rng(0)
    for number in range(PHOTOS):
        # Shapes and grain, which make a file about as large as a phone's.
        shapes = Image.fromarray(rng.integers(256, size=(60, 80, 3), dtype=np.uint8)).resize((4000, 3000))
        pixels = np.asarray(shapes) + 5 * rng.standard_normal((3000, 4000, 1), np.float32)
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"{number}.jpg", quality=90)
    rows = ({"image": f"{number % PHOTOS}.jpg", "caption": TEXT} for number in range(20_000))
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    whole = dict.fromkeys(("vision", "backbone"), WHOLE)
    recipe = {
        "model": {"pretrained": "model"},
        "data": {"path": "rows.jsonl"},
        "train": {"steps": STEPS, "global_batch": BATCH, "precision": "fp32"},
        "parallel": {"device_type": "cpu", "devices": 1, "strategy": "orchmllm", "layout": whole},
        "output": "run",
    }
    (folder / "recipe.json").write_text(json.dumps(recipe))


def workers_of(folder, *overrides):
    recipe = load_recipe(folder / "recipe.json", overrides)
    return start_workers(open_datasets(recipe.data), open_model(recipe.model), recipe.data, 0)


def prepare(reader, row):
    """As training does: the shape first, and later the tokens again, with the pixels."""
    ((shape,),) = tasks.measure(reader, [row])
    items = {("vision", place): place for place in range(len(shape.items["vision"]))}
    return np.stack(list(tasks.decode(reader, row, {0: tasks.Wanted(0, shape, items)})[1].values()))


def rates(folder):
    processor = AutoProcessor.from_pretrained(folder / "model")
    ways = {
        "the model's processor": lambda row: processor(
            images=[Image.open(folder / f"{row}.jpg")], text=f"<image>{TEXT}", return_tensors="pt"
        ),
        **{
            f"`{way}`": partial(prepare, workers_of(folder, f"data.image.decode={way}").reader)
            for way in ("full", "reduced")
        },
    }

    def rate(way):
        began = time.process_time()
        for row in range(PHOTOS):
            way(row)
        return PHOTOS / (time.process_time() - began)

    found = list(map(rate, ways.values()))
    print("| preprocessing | samples/s on a core | times the processor |\n|---|---|---|")
    for name, own in zip(ways, found, strict=True):
        print(f"| {name} | {own:.1f} | {own / found[0]:.2f} |")
    difference = np.abs(ways["`full`"](0).astype(int) - ways["`reduced`"](0)).mean()
    size = (folder / "0.jpg").stat().st_size / 1e6
    print(f"\nA file has {size:.1f} MB. Reduced pixels differ by {difference:.1f} of 255 on average.\n")


def waits(folder, dask, core):
    ways = {
        "in the trainer, between steps": ["data.workers=0", "parallel.schedule.lookahead=0"],
        "a local worker on the trainer's core": ["data.workers=1"],
        "a Dask worker on another core": [f"data.scheduler={dask.address}"],
    }
    print("| decoding | step s | data wait ms | share |\n|---|---|---|---|")
    for name, overrides in ways.items():
        subprocess.run(
            [sys.executable, "-m", "plait", "train", folder / "recipe.json", "--restart", *overrides],
            check=True,
            stdout=subprocess.DEVNULL,
            preexec_fn=lambda: os.sched_setaffinity(0, {core}),
        )
        steps = read_lines(folder / "run" / "metrics.jsonl")[WARM_STEPS:]
        step, wait = (np.mean([each[key] for each in steps]) for key in ("step_s", "data_wait_s"))
        print(f"| {name} | {step:.2f} | {1000 * wait:.1f} | {wait / step:.2%} |", flush=True)


def scheduler_load(folder, dask):
    workers, scheduler = workers_of(folder), psutil.Process(dask.scheduler.pid)
    before = dask.tasks_run()
    workers.move_to_cluster(dask.address, "load")
    print("\n| rows measured in 10 s, a call each | the scheduler's share of a core |\n|---|---|")
    for pause in (0.5, 0):
        began, used, count = time.monotonic(), sum(scheduler.cpu_times()[:2]), 0
        while time.monotonic() - began < 10:
            workers.read(count, tasks.measure, [count]).result()
            count += 1
            time.sleep(pause)
        print(f"| {count:,} | {(sum(scheduler.cpu_times()[:2]) - used) / 10:.1%} |")
    workers.close()
    print(f"\nThe scheduler ran {dask.tasks_run() - before} task in all.")


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    trainers_core, *others = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, others)
    with tempfile.TemporaryDirectory() as scratch, DaskCluster(scratch) as dask:
        folder, os.environ["PLAIT_CACHE"] = Path(scratch), scratch
        dask.add_worker()
        save_work(folder)
        rates(folder)
        waits(folder, dask, trainers_core)
        scheduler_load(folder, dask)


if __name__ == "__main__":
    main()
