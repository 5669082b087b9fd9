"""The values that a recipe leaves open."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, product
from typing import Literal

from plait.core.parts import BACKBONE, GENERATORS, PHASE_NAMES, PartSize
from plait.core.phases import Recomputation
from plait.cost.cluster import Cluster
from plait.planner.budgets import AMPLE_TOKENS, LEAST_TOKENS
from plait.planner.layouts import Layouts, widths
from plait.recipe import Layout, ParallelSettings
from plait.strategies import AUTO, DISTTRAIN, MONOLITHIC, OPTIMUS, ORCHMLLM, Strategy

Sharding = Literal["optimizer", "full"]
_CHUNKS = (1, 2, 3, 4, 5, 6, 8, 10, 12)
# With sharded weights in a pipeline, every rank compiles every other's passes.
_MOST_SHARDED_IN_A_PIPELINE = 64


@dataclass(frozen=True)
class Options:
    parallel: ParallelSettings
    sizes: Mapping[str, PartSize]
    cluster: Cluster
    smallest: int
    """The tokens of the smallest item of any phase."""

    @property
    def others(self) -> list[str]:
        return [name for name in PHASE_NAMES if name in self.sizes and name != BACKBONE]

    def given(self, name: str) -> Layout | None:
        return self._given.get(name)

    def strategies(self) -> list[Strategy]:
        """`auto` gives way to any other that is quicker."""
        parallel, settled = self.parallel, self.parallel.settled_strategy
        # Until the backbone has a layout, the other parts' do not settle anything.
        unsettled = parallel.strategy == "auto" and not (
            self.given(BACKBONE) or parallel.schedule.is_by_phase
        )
        if parallel.placement == "separate" or not (settled is AUTO or unsettled):
            return [settled]
        if not self.others:
            return [AUTO, MONOLITHIC]
        shared = [AUTO, ORCHMLLM, OPTIMUS, MONOLITHIC]
        return [*shared, DISTTRAIN] if parallel.placement == "auto" else shared

    def keeps_given(self, layouts: Layouts, strategy: Strategy) -> bool:
        """Where the parts are chained, another part's `tp` follows the backbone's, and cannot be given."""
        return all(
            given.dp in (None, layouts[name].dp)
            and given.pp == layouts[name].pp
            and given.tp == (1 if strategy.placement == "chained" and name != BACKBONE else layouts[name].tp)
            for name, given in self._given.items()
        )

    @cached_property
    def _given(self) -> Layouts:
        return self.parallel.layout.given

    def tokens(self) -> list[int]:
        if self.parallel.microbatch_tokens != "auto":
            return [self.parallel.microbatch_tokens]
        steps = (half * LEAST_TOKENS // 2 << power for power in range(8) for half in (2, 3))
        budgets = [each for each in steps if each <= AMPLE_TOKENS[self.cluster.gpu.kind]]
        # All those below the smallest item pack alike.
        return [*(each for each, larger in pairwise(budgets) if larger > self.smallest), budgets[-1]]

    def widths(self, name: str) -> list[int]:
        """A TP group stays inside a node."""
        if given := self.given(name):
            return [given.tp]
        nodes = self.cluster.per_node
        return [
            tp
            for tp in widths(self.sizes[name])
            if tp <= nodes and (nodes % tp == 0 or len(self.cluster) == nodes)
        ]

    def depths(self, name: str) -> Sequence[int]:
        if given := self.given(name):
            return [given.pp]
        return range(1, min(self.sizes[name].blocks, len(self.cluster)) + 1)

    def chunks(self, depth: int) -> list[int]:
        if given := self.given(BACKBONE):
            return [given.virtual_stages]
        return [each for each in _CHUNKS if each == 1 or 1 < depth <= self.sizes[BACKBONE].blocks // each]

    def savings(
        self, name: str, strategy: Strategy, pipelined: bool
    ) -> Iterator[tuple[Recomputation, Sharding]]:
        given = self.given(name) or Layout()
        recomputations: Sequence[Recomputation] = (
            [given.recompute] if given.recompute else ["none", "selective", "full"]
        )
        shardings: Sequence[Sharding] = [given.sharding] if given.sharding else ["optimizer", "full"]
        if not given.sharding and (
            strategy.placement == "nested"
            or name in GENERATORS
            or (pipelined and len(self.cluster) > _MOST_SHARDED_IN_A_PIPELINE)
        ):
            shardings = ["optimizer"]
        return product(recomputations, shardings)

    def layouts(self, name: str, strategy: Strategy, tp: int, pp: int, pipelined: bool) -> Iterator[Layout]:
        """A part's layouts with these degrees, and with `dp` as the recipe gives it."""
        given = self.given(name) or Layout()
        for recompute, sharding in self.savings(name, strategy, pipelined):
            yield Layout(given.dp, tp, pp, 1, recompute, sharding, given.sequence_parallel is not False)
