"""How close post-balancing gets to a lower bound, and how long it takes.

python -m benchmarks.simulated.balance [SHAPES_FILES...]
"""

import argparse
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import NamedTuple, get_args

import numpy as np

from plait.core.shapes import BatchShape, Ints, SampleShape
from plait.cost.rank_load import CostModel, PhaseCost, phase_cost
from plait.data.shapes_file import read_shapes
from plait.schedule.assign.nodewise import off_node_volume, place_near
from plait.schedule.assign.solvers import balance
from plait.schedule.assign.solvers.greedy import greedy
from plait.schedule.assign.solvers.solve import lower_bound

SAMPLES_PER_RANK = 8
RANKS_PER_NODE = 8
MODELS: tuple[CostModel, ...] = get_args(CostModel)
ADDITIVE: tuple[CostModel, ...] = ("packed", "quadratic")

# Forward and backward FLOPs per token and per pair of tokens: a causal Llama 8B, and a 27-layer ViT that
# also stands in for the other parts.
BACKBONE = 6 * 32 * (2 * 4096 * (4096 + 1024) + 3 * 4096 * 14336), 6 * 32 * 4096
ENCODER = 6 * 27 * (4 * 1152**2 + 2 * 1152 * 4304), 12 * 27 * 1152

Clock = Callable[[], float]
Figures = dict[tuple[str, ...], list[float]]


class Phase(NamedTuple):
    name: str
    cost: PhaseCost
    sample: Ints


def seeded_shapes(count: int) -> list[SampleShape]:
    """Text, native-resolution pictures, tiled pages and speech, in equal shares."""
    random = np.random.default_rng(0)

    def length(median: int, most: int) -> int:
        return int(np.clip(random.lognormal(np.log(median), 0.8), 8, most))

    def sample(kind: int) -> SampleShape:
        text, rows = length(200, 4096), length(256, 4096)
        items = [
            {},
            {"vision": [(4 * rows, rows)]},
            {"vision": [(1024, 256)] * int(random.integers(1, 13))},
            {"audio": [(2 * min(rows, 750), min(rows, 750))]},
        ]
        return SampleShape(text, text // 2, items[kind])

    return [sample(kind) for kind in random.integers(4, size=count)]


def phases(batch: BatchShape, model: CostModel) -> Iterator[Phase]:
    yield Phase("backbone", phase_cost(model, batch.tokens, *BACKBONE), np.arange(len(batch)))
    for name, items in batch.items.items():
        yield Phase(name, phase_cost(model, items.tokens, *ENCODER), items.sample)


def timed(clock: Clock, solve: Callable[[], Ints]) -> tuple[Ints, float]:
    began = clock()
    return solve(), clock() - began


def measure_step(batch: BatchShape, ranks: int, model: CostModel, clock: Clock, figures: Figures) -> None:
    node_of = np.arange(ranks) // RANKS_PER_NODE
    placed, balancing, placing = {}, 0.0, 0.0
    for name, cost, sample in phases(batch, model):
        in_turn = sample % ranks
        placed[name], seconds = timed(clock, partial(balance, cost, in_turn, ranks))
        balancing += seconds
        if model in ADDITIVE:
            bound = lower_bound(cost, ranks)
            for solver, rank_of in ("turn", in_turn), ("lpt", greedy(cost, ranks)), ("plait", placed[name]):
                figures[model, name, solver].append(cost.loads(rank_of, ranks).max() / bound)
    figures[model, "balancing"].append(balancing)
    if model not in ADDITIVE:
        return

    for name, items in batch.items.items():
        route = placed["backbone"][items.sample], items.backbone_tokens, node_of
        near, seconds = timed(clock, partial(place_near, placed[name], items.tokens, *route))
        placing += seconds
        for when, rank_of in ("before", placed[name]), ("after", near):
            fetched = off_node_volume(rank_of, *route)
            figures[model, name, "peak", when].append(fetched.max())
            figures[model, name, "share", when].append(fetched.sum() / items.backbone_tokens.sum())
    figures[model, "placing"].append(placing)
    figures[model, "step"].append(balancing + placing)


def measure(samples: Sequence[SampleShape], ranks: int, most_batches: int, clock: Clock) -> Figures:
    size = ranks * SAMPLES_PER_RANK
    figures: Figures = defaultdict(list)
    for index in range(min(len(samples) // size, most_batches)):
        batch = BatchShape.of(samples[index * size : (index + 1) * size])
        for model in MODELS:
            measure_step(batch, ranks, model, clock, figures)
    return figures


def balance_rows(figures: Figures) -> Iterator[list[str]]:
    for name in dict.fromkeys(key[1] for key in figures if key[-1] == "plait"):
        ratios = [figures[model, name, solver] for model in ADDITIVE for solver in ("turn", "lpt", "plait")]
        yield [name, *(f"{fmean(ratio):.3f}" for ratio in ratios)]


def time_rows(figures: Figures) -> Iterator[list[str]]:
    seconds = [fmean(figures[model, "balancing"]) for model in MODELS]
    seconds.append(fmean(value for model in ADDITIVE for value in figures[model, "placing"]))
    seconds.append(max(value for model in ADDITIVE for value in figures[model, "step"]))
    yield [f"{1000 * value:.0f}" for value in seconds]


def traffic_rows(figures: Figures) -> Iterator[list[str]]:
    for name in dict.fromkeys(key[1] for key in figures if key[-1] == "after"):
        cells = [
            format(fmean(figures["quadratic", name, figure, when]), style)
            for figure, style in (("peak", ",.0f"), ("share", ".0%"))
            for when in ("before", "after")
        ]
        yield [name, *cells]


TABLES = [
    (
        "Slowest rank / lower bound, mean over batches",
        ["phase", "packed: in turn", "LPT", "searched", "quadratic: in turn", "LPT", "searched"],
        balance_rows,
    ),
    ("Milliseconds for all phases of a step", [*MODELS, "node-wise", "slowest step"], time_rows),
    (
        "Rows received from other nodes, quadratic costs",
        ["phase", "worst rank: before", "after", "share of all rows: before", "after"],
        traffic_rows,
    ),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", type=Path, help="shapes files (default: seeded data)")
    parser.add_argument("--ranks", nargs="+", type=int, default=[64, 2560])
    parser.add_argument("--batches", type=int, default=128, help="the most batches to read from a file")
    parser.add_argument("--cpu-time", action="store_true", help="use CPU time, for a busy machine")
    arguments = parser.parse_args()
    clock = time.process_time if arguments.cpu_time else time.perf_counter

    # One unreported step, so that no figure includes importing scipy.
    measure(seeded_shapes(64 * SAMPLES_PER_RANK), 64, 1, clock)
    results = {}
    for path in arguments.shapes or [None]:
        name = path.name.split(".")[0] if path else "seeded"
        samples = read_shapes(path) if path else seeded_shapes(3 * max(arguments.ranks) * SAMPLES_PER_RANK)
        for ranks in arguments.ranks:
            if len(samples) < ranks * SAMPLES_PER_RANK:
                parser.error(f"{path} has {len(samples)} samples, too few for a batch on {ranks} ranks")
            results[name, ranks] = measure(samples, ranks, arguments.batches, clock)

    for title, columns, rows in TABLES:
        print(f"\n{title}\n\n| workload | ranks | {' | '.join(columns)} |\n{'|---' * (len(columns) + 2)}|")
        for (name, ranks), figures in results.items():
            for row in rows(figures):
                print(f"| {name} | {ranks:,} | {' | '.join(row)} |")


if __name__ == "__main__":
    main()
