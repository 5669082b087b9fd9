"""The two examples of `post_balance`, each beside its unbalanced loop, on two ranks of four samples."""

import argparse
import json
import os
import random
import subprocess
import tempfile
from pathlib import Path

import torch

from benchmarks.figures import spread
from benchmarks.ranks import torchrun
from tests.support.settings import WORKLOADS_HELP, shapes_of

EXAMPLES = Path(__file__).parents[1] / "examples" / "balancing"
# All lengths are divided by this, which keeps their skew.
SHRINKING = 4


def run(example: str, result: Path, *flags: object) -> dict:
    command = [*torchrun(2), EXAMPLES / f"{example}.py", "--save", result, *flags]
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    ended = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    return torch.load(result)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="?", type=Path, help=WORKLOADS_HELP)
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    native = shapes_of(options.workloads, "native")
    print("| loop | times as fast when balanced |\n|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        file, result = Path(scratch, "shapes.json"), Path(scratch, "result.pt")
        for example in ("ddp", "trainer"):
            ratios = []
            for seed in range(options.repeats):
                shapes = [
                    (
                        1 + each.text // SHRINKING,
                        [1 + rows // SHRINKING for _, rows in each.items.get("vision", ())],
                    )
                    for each in random.Random(seed).sample(list(native), 8 * options.steps)
                ]
                file.write_text(json.dumps(shapes))
                flags = "--shapes", file, "--steps", options.steps
                plain, balanced = (
                    run(example, result, *flags, *more)["seconds"] for more in ((), ["--balance"])
                )
                ratios.append(plain / balanced)
            print(f"| `{example}.py` | {spread(ratios)} |", flush=True)


if __name__ == "__main__":
    main()
