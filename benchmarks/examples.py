"""The demo and the digits example, run as their documentation says, with their seconds and scores."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.figures import merged

ROOT = Path(__file__).parents[1]
DIGITS = ROOT / "examples" / "digits"
# How the lines with a score begin.
SCORES = ("Accuracy", "Ranks wait", "Names", "The classifier", "It recognises")
SEEDS = (0, 1, 2)


def timed(what: str, *arguments: object) -> str:
    """A command's seconds and scores."""
    began = time.monotonic()
    command = [sys.executable, *map(str, arguments)]
    said = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, cwd=ROOT).stdout
    print(said, file=sys.stderr)
    scores = (line for line in said.splitlines() if line.startswith(SCORES))
    return "\n".join([f"{what} takes {time.monotonic() - began:.0f} s.", *scores])


def demo() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        print(timed("The demo", "-m", "plait", "demo", "--to", Path(scratch, "demo")))


def digits(data: Path) -> None:
    mnist, fsdd = data / "mnist-5k" / "mnist_5k.csv.gz", data / "fsdd" / "fsdd-600.tar"

    def learned(seed: int) -> str:
        with tempfile.TemporaryDirectory() as scratch:
            run = Path(scratch, "digits")
            keys = f"output={run}", f"train.seed={seed}"
            training = timed("Training", "-m", "plait", "train", DIGITS / "recipe.yaml", *keys)
            return f"{training}\n{timed('Judging', DIGITS / 'evaluate.py', mnist, '--run', run)}"

    print(timed("Preparing", DIGITS / "prepare.py", mnist, fsdd))
    print(f"The median (least to most) of {len(SEEDS)} seeds:", merged(list(map(learned, SEEDS))), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    examples = parser.add_subparsers(dest="example", required=True)
    examples.add_parser("demo")
    examples.add_parser("digits").add_argument("data", type=Path, help="a folder with mnist-5k/ and fsdd/")
    options = parser.parse_args()
    if options.example == "demo":
        demo()
    else:
        digits(options.data.absolute())


if __name__ == "__main__":
    main()
