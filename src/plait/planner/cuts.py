"""Cutting a chain of blocks into contiguous runs."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from plait.core.arithmetic import ceil_div


def cut_evenly(blocks: int, runs: int) -> list[range]:
    return [range(*ends) for ends in pairwise(ceil_div(blocks * run, runs) for run in range(runs + 1))]


def cut_by_cost(costs: Sequence[float], runs: int) -> list[range]:
    """The slowest run is as cheap as it can be. Among such cuts, the runs are the most alike."""
    totals = np.concatenate([[0.0], np.cumsum(costs)])
    # The cost of the blocks from a start (the row) to a stop (the column). No run may be empty.
    spans = np.where(np.tri(len(totals), dtype=bool), np.inf, totals[None] - totals[:, None])
    slowest = spans[0]
    for _ in range(runs - 1):
        slowest = np.maximum(slowest[:, None], spans).min(axis=0)
    squares = np.where(spans <= slowest[-1] * (1 + 1e-9), spans**2, np.inf)
    least, starts = squares[0], []
    for _ in range(runs - 1):
        options = least[:, None] + squares
        least = options.min(axis=0)
        starts.append(options.argmin(axis=0))
    stops = [len(costs)]
    for start_of in reversed(starts):
        stops.insert(0, int(start_of[stops[0]]))
    return [range(*ends) for ends in pairwise([0, *stops])]
