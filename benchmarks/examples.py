"""The demo and the digits example, run as their documentation says, with their seconds and scores."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
DIGITS = ROOT / "examples" / "digits"
# How the demo's lines with a score begin.
SCORES = ("Accuracy", "Ranks wait")


def timed(what: str, *arguments: object) -> str:
    began = time.monotonic()
    command = [sys.executable, *map(str, arguments)]
    said = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, cwd=ROOT).stdout
    print(f"{what} takes {time.monotonic() - began:.0f} s.", flush=True)
    print(said, file=sys.stderr)
    return said


def demo() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        said = timed("The demo", "-m", "plait", "demo", "--to", Path(scratch, "demo"))
    print(*(line for line in said.splitlines() if line.startswith(SCORES)), sep="\n")


def digits(data: Path) -> None:
    mnist, fsdd = data / "mnist-5k" / "mnist_5k.csv.gz", data / "fsdd" / "fsdd-600.tar"
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch, "digits")
        timed("Preparing", DIGITS / "prepare.py", mnist, fsdd)
        timed("Training", "-m", "plait", "train", DIGITS / "recipe.yaml", f"output={run}")
        print(timed("Judging", DIGITS / "evaluate.py", mnist, "--run", run))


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
