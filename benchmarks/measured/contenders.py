"""One timed run of plait or of a peer, alone or as a rank under torchrun.

Each warms up, then trains one whole epoch of the same rows, decoding images as it goes, with fused
AdamW and clipping. The first rank writes the epoch's seconds to `result.json`.
"""

import json
import math
import os
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import torch

import plait
from benchmarks.workload import LEARNING_RATE, LORA_RANK, WARMUP_STEPS
from plait.parallel import compiled_blocks
from plait.recipe import ParallelSettings
from plait.training import main
from plait.training.saver import Saver


def run_plait(
    folder: Path,
    steps: int,
    global_batch: int,
    device: str,
    precision: str,
    lora: bool,
    keys: str,
    profile: bool = False,
) -> dict[str, float]:
    """`keys` are overrides under `parallel`. `profile` records an untimed step on the first rows."""
    # plait decodes ahead, so the run must go on for the timed steps to pay for a whole epoch of decoding.
    lookahead = ParallelSettings().schedule.lookahead
    warm_up = compiled_blocks.WARM_UP_STEPS if "compile=true" in keys else WARMUP_STEPS
    end = warm_up + steps
    profiled = [math.ceil(end / steps) * steps + 1] if profile else []
    recipe = {
        "model": {
            "pretrained": str(folder / "model"),
            "lora": {"rank": LORA_RANK, "alpha": 2 * LORA_RANK} if lora else None,
        },
        # In file order, so that any `steps` steps in a row are one epoch.
        "data": {"path": str(folder / "rows.jsonl"), "shuffle": False},
        "train": {
            "steps": max([end + lookahead, *profiled]),
            "global_batch": global_batch,
            "lr": LEARNING_RATE,
            "precision": precision,
        },
        "parallel": {"device_type": device},
        "monitor": {"profile_steps": profiled},
        "output": str(folder / "plait"),
    }
    with ExitStack() as stack:
        if device == "cuda" or profile:
            # A 2B model's last checkpoint and export are 30 GB, and take longer than the steps.
            stack.enter_context(mock.patch.object(Saver, "save"))
            stack.enter_context(mock.patch.object(main._RankRun, "_export", return_value=None))
        plait.train(recipe, [f"parallel.{key}" for key in keys.split()], restart=True)
    lines = (folder / "plait" / "metrics.jsonl").read_text().splitlines()[warm_up:end]
    timed = list(map(json.loads, lines))
    seconds = sum(line["step_s"] for line in timed)
    return {"seconds": seconds, "mfu": sum(line["mfu"] * line["step_s"] for line in timed) / seconds}


def run(folder: Path, settings: dict) -> None:
    if "peer" in settings:
        from benchmarks.measured.peers import run_peer

        result = run_peer(folder, **settings)
    else:
        result = run_plait(folder, **settings)
    if os.environ.get("RANK", "0") == "0":
        gpu_bytes = torch.cuda.max_memory_allocated() if settings["device"] == "cuda" else 0
        (folder / "result.json").write_text(json.dumps({**result, "gpu_bytes": gpu_bytes}))


def run_alone(folder: Path, settings: dict, log: Path) -> None:
    """Without torchrun, under which a peer would pay for DDP on a single device."""
    with log.open("w") as output:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output.fileno(), stream.fileno())
    if "peer" not in settings:
        # As a rank, so that plait trains in this process.
        os.environ.update(RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    run(folder, settings)


if __name__ == "__main__":
    run(Path(sys.argv[1]), json.loads(sys.argv[2]))
