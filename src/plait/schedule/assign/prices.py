"""A step's items in seconds, for the balancers that weigh one phase against another."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from plait.core.parts import BACKBONE
from plait.core.plan import Plan
from plait.core.shapes import BatchShape, Ints
from plait.cost.pass_time import PassTimer
from plait.cost.rank_load import PhaseCost
from plait.schedule.assign.solvers import balance

Seconds = NDArray[np.float64]
_COST_STEPS = 2**30


@dataclass(frozen=True, eq=False)
class Prices:
    """For each phase, its items' seconds on each rank that computes them."""

    batch: BatchShape
    plan: Plan
    forward: dict[str, Seconds]
    backward: dict[str, Seconds]

    @classmethod
    def of(cls, batch: BatchShape, plan: Plan) -> "Prices":
        forward, backward = (
            {
                name: PassTimer.of(plan, name).per_token(backward=way).of_each(batch, name)
                for name in (BACKBONE, *batch.items)
            }
            for way in (False, True)
        )
        return cls(batch, plan, forward, backward)

    def both(self, name: str) -> Seconds:
        return self.forward[name] + self.backward[name]

    def again(self, name: str, together: Seconds, room: int) -> Seconds:
        """The recomputation of items that are held `together` with so many tokens, where `room` fit."""
        tokens = self.batch.items[name].tokens
        dropped = np.where(tokens > room, 1.0, (1 - room / together.clip(1)).clip(0))
        return self.forward[name] * (dropped if self.plan.phases[name].trainable else 0)

    def per_sample(self, name: str, values: Seconds | Ints) -> Seconds:
        return np.bincount(self.batch.items[name].sample, values, len(self.batch)).astype(np.float64)

    def sample_tokens(self, name: str) -> Seconds:
        """For each item, the tokens of all its sample's items in that phase."""
        items = self.batch.items[name]
        return self.per_sample(name, items.tokens)[items.sample]

    def of_samples(self) -> Seconds:
        """With all their items, summed over the ranks."""
        total = self.both(BACKBONE) * self.plan.backbone.tp
        for name in self.batch.items:
            total += self.per_sample(name, self.both(name)) * self.plan.phases[name].tp
        return total


def balance_seconds(seconds: Seconds, plan: Plan) -> Ints:
    """A backbone replica for each. In turn, unless that is beaten."""
    units = np.ceil(seconds * (_COST_STEPS / (seconds.max(initial=0) or 1.0))).astype(np.int64)
    in_turn = plan.round_robin(len(seconds))
    return balance(
        PhaseCost(units, np.zeros_like(units)), in_turn, plan.backbone.dp, local_search=plan.local_search
    )
