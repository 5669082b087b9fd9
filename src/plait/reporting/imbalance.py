"""How unevenly some steps' tokens would fall on the ranks, before and after balancing."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from plait.core.parts import BACKBONE, PHASE_NAMES
from plait.core.shapes import BatchShape
from plait.cost.rank_load import PhaseCost
from plait.schedule.assign.solvers import balance

_USUAL_RANKS = (2, 8, 64)


def expected_imbalance(steps: Sequence[BatchShape], devices: int | Literal["auto"]) -> list[dict[str, Any]]:
    """For each part, the busiest rank's tokens over the mean, with every part on every rank."""
    samples = max(map(len, steps))
    usual = [ranks for ranks in _USUAL_RANKS if ranks <= max(samples, _USUAL_RANKS[0])]
    return [
        {"part": phase, "ranks": ranks, **_imbalance(working, phase, ranks)}
        for phase in PHASE_NAMES
        if (working := [step for step in steps if len(step) and phase in (BACKBONE, *step.items)])
        for ranks in (usual if devices == "auto" or devices == 1 else [devices])
    ]


def _imbalance(steps: Sequence[BatchShape], phase: str, ranks: int) -> dict[str, float]:
    total = round_robin = balanced = 0
    for step in steps:
        tokens = step.tokens_of(phase)
        cost = PhaseCost(tokens, np.zeros_like(tokens))
        in_turn = (np.arange(len(step)) if phase == BACKBONE else step.items[phase].sample) % ranks
        total += int(tokens.sum())
        round_robin += int(cost.loads(in_turn, ranks).max())
        balanced += int(cost.loads(balance(cost, in_turn, ranks, local_search=True), ranks).max())
    return {"dealt": round_robin * ranks / total, "balanced": balanced * ranks / total}
