"""What each layout saves on two ranks, and whether loading or the export takes more than training.

Tensors are all those alive in a rank after its last step, less the gradients. Peaks are the kernel's
high-water mark of the resident set, mapped files included, started afresh for each period. Linux only.
"""

import gc
import io
import json
import os
import re
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

import torch

import plait
from benchmarks import workload
from benchmarks.ranks import run_ranks
from plait.training.loop import Trainer
from tests.support.running import WHOLE

TARGET = 0.65
LAYOUTS = {
    "one process": (1, ""),
    "`pp: 2`": (2, "layout.backbone.pp=2"),
    "`tp: 2`": (2, "layout.backbone.tp=2"),
    "`sharding: full`": (2, "layout.backbone.sharding=full layout.vision.sharding=full"),
}
TEXT = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 12, "num_attention_heads": 16}


def peak_since_last() -> int:
    peak = int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    Path("/proc/self/clear_refs").write_text("5")
    return peak


def tensor_bytes(trainer: Trainer) -> int:
    gc.collect()
    tensors = [each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter)]
    sizes = {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in tensors}
    for lot in trainer.executor.optimizer.lots:
        for bucket in lot.store.buckets:
            sizes.pop(bucket.gradients.untyped_storage().data_ptr(), None)
    return sum(sizes.values())


def measure(folder: Path, keys: list[str]) -> None:
    figures, train = {}, Trainer.train

    def watched(trainer: Trainer, *arguments: object) -> object:
        figures["loading"] = peak_since_last()
        progress = train(trainer, *arguments)
        figures.update(tensors=tensor_bytes(trainer), training=peak_since_last())
        return progress

    recipe = {
        "model": {"pretrained": str(folder / "model")},
        "data": {"path": str(folder / "rows.jsonl"), "workers": 0},
        "train": {"steps": 2, "global_batch": 4, "precision": "fp32"},
        "parallel": {
            "device_type": "cpu",
            "strategy": "monolithic",
            "microbatch_tokens": 256,
            "layout": dict.fromkeys(("vision", "backbone"), WHOLE),
        },
        "output": str(folder / "run"),
    }
    with mock.patch.object(Trainer, "train", watched), redirect_stdout(io.StringIO()):
        plait.train(recipe, [f"parallel.{key}" for key in keys], restart=True)
    (folder / f"rank {os.environ['RANK']}").write_text(json.dumps(figures | {"export": peak_since_last()}))


def main() -> None:
    if "RANK" in os.environ:
        return measure(Path(sys.argv[1]), sys.argv[2:])
    print("| layout | weights and optimizer GB | share | peak GB: loading | training | export | targets |")
    print("|---" * 7 + "|", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        folder, whole = Path(scratch), None
        workload.save_model(folder / "model", **TEXT)
        workload.save_rows(folder / "rows.jsonl", 64, seed=0)
        for name, (count, keys) in LAYOUTS.items():
            run_ranks(count, "benchmarks.memory", folder, *keys.split())
            ranks = [json.loads((folder / f"rank {rank}").read_text()) for rank in range(count)]
            most = {key: max(rank[key] for rank in ranks) / 1e9 for key in ranks[0]}
            whole = whole or most["tensors"]
            share = most["tensors"] / whole
            met = (count == 1 or share <= TARGET) and all(
                rank["loading"] <= rank["training"] for rank in ranks
            )
            peaks = " | ".join(f"{most[period]:.2f}" for period in ("loading", "training", "export"))
            print(
                f"| {name} | {most['tensors']:.2f} | {share:.0%} | {peaks} | {'met' if met else 'missed'} |",
                flush=True,
            )
    return None


if __name__ == "__main__":
    main()
