"""Two "nodes" on one machine: the bytes that cross between them, with and without node-wise assignment.

Each is a network namespace with two ranks under a torchrun of its own. The kernel counts the bytes on the
one link. It needs root, and `ip` from iproute2.
"""

import sys
import tempfile
from pathlib import Path

from tests.support.nodes import TwoNodes
from tests.support.running import prepare

STEPS, BATCH, WIDTH = 20, 32, 256


def crossing(recipe: Path, *keys: str) -> int:
    with TwoNodes() as nodes:
        arguments = "train", recipe, "--restart", "checkpoint.every=null", "data.workers=0", *keys
        with nodes.torchrun(0, 2, "2", *arguments) as first, nodes.torchrun(1, 2, "2", *arguments) as second:
            assert (first.end(900), second.end()) == (0, 0), first.errors + second.errors
        return nodes.bytes_crossed()


def main() -> None:
    if not TwoNodes.can_be_made():
        sys.exit("This needs root, and ip from iproute2.")
    learning = {"only the projector learns": "[vision,backbone]", "everything learns": "[]"}
    print("| | MB a step, without | with node-wise assignment | ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        recipe = prepare(Path(scratch), STEPS, WIDTH, rows_per_shard=STEPS * BATCH // 10)
        for name, frozen in learning.items():
            keys = f"model.freeze={frozen}", f"train.global_batch={BATCH}"
            without, with_ = (
                crossing(recipe, *keys, f"parallel.schedule.nodewise={nodewise}") / STEPS / 1e6
                for nodewise in ("false", "true")
            )
            print(f"| {name} | {without:.2f} | {with_:.2f} | {with_ / without:.2f} |", flush=True)


if __name__ == "__main__":
    main()
