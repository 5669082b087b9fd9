"""How much later step 1 starts on a large data file than on a small one, and how much more a rank holds.

Each run is two ranks with a worker each, and has no offsets left from an earlier run. Time is from the launch
to the later rank's first step. Memory is the kernel's high-water mark of the resident set. Linux only.
"""

import argparse
import io
import json
import os
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import redirect_stdout
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from unittest import mock

import numpy as np
from PIL import Image

from benchmarks import workload
from benchmarks.ranks import run_ranks
from tests.support.models.random_smolvlm import save_random_model
from tests.support.running import WHOLE

RANKS = 2
MOST_SECONDS_LATER, MOST_MB_MORE = 10, 100
WORDS = workload.WORDS[:500]


def save_model(folder: Path) -> None:
    """Small, so that the data's cost is not lost in the model's."""
    block = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    save_random_model(
        folder,
        words=WORDS,
        text={**block, "num_key_value_heads": 2},
        vision={**block, "image_size": 16, "patch_size": 4},
        merge=2,
        image_processor={"do_image_splitting": False, "size": {"longest_edge": 16}},
    )


def llava_rows(**style: int) -> Iterator[str]:
    """A thousand different rows, over and over."""
    rng = np.random.default_rng(0)

    def row(number: int) -> str:
        question, answer = (workload.sentence(rng, WORDS, words) for words in (16, 64))
        turns = [{"from": "human", "value": f"<image>\n{question}"}, {"from": "gpt", "value": answer}]
        return json.dumps({"id": str(number), "image": "picture.png", "conversations": turns}, **style)

    return cycle(map(row, range(1000)))


def save_lines(file: Path, count: int) -> Path:
    with file.open("w") as text:
        text.writelines(f"{row}\n" for row in islice(llava_rows(), count))
    return file


def save_array(file: Path, size: float) -> Path:
    rows = llava_rows(indent=2)
    with file.open("wb") as text:
        text.write(f"[\n{next(rows)}".encode())
        while text.tell() < size:
            text.write(f",\n{next(rows)}".encode())
        text.write(b"\n]")
    return file


def kernel_figure(process: object, file: str, name: str) -> int:
    return int(re.search(rf"{name}:\s+(\d+)", Path(f"/proc/{process}/{file}").read_text())[1])


def measure(folder: Path, data: str) -> None:
    import psutil

    import plait
    from plait.training.loop import Trainer

    figures, step = {}, Trainer._step

    def watched(*arguments: object) -> object:
        figures["began"] = time.time()
        stepped = step(*arguments)
        workers = [child.pid for child in psutil.Process().children(recursive=True)]
        figures["rank"] = kernel_figure("self", "status", "VmHWM") * 1024 / 1e6
        figures["worker"] = max(kernel_figure(pid, "status", "VmHWM") for pid in workers) * 1024 / 1e6
        figures["read"] = kernel_figure("self", "io", "rchar") / 1e6
        return stepped

    recipe = {
        "model": {"pretrained": str(folder / "model")},
        "data": {"path": data, "workers": 1},
        "train": {"steps": 1, "global_batch": 8, "precision": "fp32"},
        "parallel": {
            "device_type": "cpu",
            "strategy": "orchmllm",
            "microbatch_tokens": 1024,
            "layout": dict.fromkeys(("vision", "backbone"), WHOLE),
        },
        "output": str(folder / "run"),
    }
    with mock.patch.object(Trainer, "_step", watched), redirect_stdout(io.StringIO()):
        plait.train(recipe, restart=True)
    (folder / f"rank {os.environ['RANK']}").write_text(json.dumps(figures))


def run(folder: Path, data: Path | str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, PLAIT_CACHE=cache):
        launched = time.time()
        run_ranks(RANKS, "benchmarks.startup", folder, data)
    ranks = [json.loads((folder / f"rank {rank}").read_text()) for rank in range(RANKS)]
    most = {key: max(rank[key] for rank in ranks) for key in ranks[0]}
    least_read = min(rank["read"] for rank in ranks)
    return most | {"seconds": most["began"] - launched, "least_read": least_read}


def main() -> None:
    if "RANK" in os.environ:
        return measure(Path(sys.argv[1]), sys.argv[2])
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--array-gb", type=float, default=1.0)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        save_model(folder / "model")
        Image.new("RGB", (64, 48), "teal").save(folder / "picture.png")
        files = {
            "1,000 JSON lines": save_lines(folder / "small.jsonl", 1000),
            f"{options.rows:,} JSON lines": save_lines(folder / "large.jsonl", options.rows),
            "a LLaVA array": save_array(folder / "array.json", options.array_gb * 1e9),
        }
        # In turn, so that a slow minute of the machine's falls on all alike.
        rounds = [{name: run(folder, file) for name, file in files.items()} for _ in range(options.repeats)]
        sizes = {name: file.stat().st_size / 1e6 for name, file in files.items()}
    print("| data | file MB | step 1 starts, s | peak MB: rank | worker | MB read: most, least | targets |")
    print("|---" * 7 + "|")
    small = None
    for name, file in files.items():
        runs = [each[name] for each in rounds]
        usual = {key: median(each[key] for each in runs) for key in runs[0]}
        small = small or usual
        is_light = usual["rank"] - small["rank"] <= MOST_MB_MORE
        is_quick = file.suffix == ".json" or usual["seconds"] - small["seconds"] <= MOST_SECONDS_LATER
        times = sorted(each["seconds"] for each in runs)
        print(
            f"| {name} | {sizes[name]:,.0f} | {usual['seconds']:.1f} ({times[0]:.1f} to {times[-1]:.1f}) "
            f"| {usual['rank']:.0f} | {usual['worker']:.0f} "
            f"| {usual['read']:,.0f}, {usual['least_read']:,.0f} "
            f"| {'' if usual is small else 'met' if is_light and is_quick else 'missed'} |"
        )
    return None


if __name__ == "__main__":
    main()
