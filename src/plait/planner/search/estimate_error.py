"""Learns how far estimates fall short of simulations, from the choices that have been simulated."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from plait.core.parts import BACKBONE, PHASE_NAMES
from plait.planner.search.choice import Choice
from plait.recipe import Layout

# Standard deviations of the logarithm's parts: for all choices, and for those that have one trait in common.
_SHARED, _PER_TRAIT = 0.1, 0.02
# Past this many, a choice is not expected to surprise.
_OPTIMISM = 1.5


class EstimateError:
    """A Gaussian process, in which two choices err alike as far as they have traits in common."""

    def __init__(self) -> None:
        self.codes: dict[object, int] = {}
        self.traits: dict[Choice, list[int]] = {}
        self.errors: dict[Choice, float] = {}

    def learn(self, choice: Choice, estimated: float, simulated: float) -> None:
        self.errors[choice] = float(np.log(simulated / estimated))

    def least_factors(self, choices: Sequence[Choice]) -> NDArray[np.float64]:
        """What each one's estimate must be multiplied by at best."""
        if not self.errors:
            return np.ones(len(choices))
        known, asked = (np.array([self._traits(each) for each in some]) for some in (self.errors, choices))
        errors = np.array([*self.errors.values()])
        inverse = np.linalg.inv(_covariance(known, known) + np.eye(len(known)) * _PER_TRAIT**2 / 4)
        between = _covariance(asked, known)
        weights = between @ inverse
        variance = _SHARED**2 + asked.shape[1] * _PER_TRAIT**2 - (weights * between).sum(axis=1)
        # Where the errors so far were wilder than assumed, so may the rest be.
        wildness = max(1.0, float(errors @ inverse @ errors) / len(errors))
        return np.exp(weights @ errors - _OPTIMISM * np.sqrt(variance.clip(0) * wildness))

    def _traits(self, choice: Choice) -> list[int]:
        if choice not in self.traits:
            backbone = choice.backbone
            others = (choice.layouts.get(name, Layout()) for name in PHASE_NAMES if name != BACKBONE)
            traits = [
                *[None] * 2,
                *[choice.family] * 2,
                backbone.tp,
                backbone.pp,
                backbone.virtual_stages,
                choice.tokens,
                (choice.family, choice.tokens),
                (choice.family, backbone.virtual_stages),
                *((each.tp, each.pp, each.sharding) for each in others),
                tuple(each.dp for _, each in choice.parts),
                choice.but_for_recomputation,
            ]
            self.traits[choice] = [
                self.codes.setdefault((choice.strategy, each), len(self.codes)) for each in traits
            ]
        return self.traits[choice]


def _covariance(rows: NDArray[np.int64], columns: NDArray[np.int64]) -> NDArray[np.float64]:
    return _SHARED**2 + _PER_TRAIT**2 * (rows[:, None] == columns[None]).sum(axis=2)
