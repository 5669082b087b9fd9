"""One rank's step of a full-size Qwen2-VL on a traced H100. docs/design/traced-gpu.md says how."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from benchmarks.traced_gpu.cases import Case, run_case
from benchmarks.traced_gpu.h100 import ATTENTION_KERNELS
from benchmarks.traced_gpu.models import MODELS
from benchmarks.traced_gpu.report import breakdown_of, described, figures_of
from plait.core.errors import PlaitError


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.traced_gpu", description=__doc__)
    parser.add_argument("overrides", nargs="*", help="of the recipe, such as parallel.microbatch_tokens=4096")
    parser.add_argument("--model", choices=MODELS, default="2b")
    parser.add_argument(
        "--devices", type=int, default=1, help="H100s, with 32 rows each; a single one has 64"
    )
    parser.add_argument("--seed", type=int, default=0, help="of the rows")
    parser.add_argument("--eager", action="store_true", help="compile nothing")
    parser.add_argument("--attention", choices=ATTENTION_KERNELS, help="fa3, unless --as-measured")
    parser.add_argument("--as-measured", action="store_true", help="set up as the one measured step was")
    parser.add_argument("--step", type=int, default=1, help="the step to report, after those before it")
    parser.add_argument("--operators", action="store_true", help="break the step down by operator")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_intermixed_args()
    for name, least in {"devices": 1, "step": 1, "seed": 0}.items():
        if getattr(options, name) < least:
            parser.error(f"--{name} must be at least {least}")
    if options.as_measured and (options.model, options.devices, options.attention or "fa2") != (
        "2b",
        1,
        "fa2",
    ):
        parser.error("--as-measured is the 2b model on one device, with fa2")
    return options


def main() -> None:
    options = parse()
    attention = options.attention or ("fa2" if options.as_measured else "fa3")
    case = Case(options.model, options.devices, attention, options.eager, options.as_measured)
    try:
        with tempfile.TemporaryDirectory() as folder:
            traced = run_case(case, Path(folder), options.seed, options.step, options.overrides)
    except PlaitError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    figures = figures_of(traced) | {"breakdown": breakdown_of(traced, by_operator=options.operators)}
    print(json.dumps(figures) if options.json else described(figures))


if __name__ == "__main__":
    main()
