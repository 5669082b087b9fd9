"""What each phase of a typical batch takes under a layout, in closed form."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from plait.core.mesh import Mesh
from plait.core.parts import BACKBONE, PartSize
from plait.core.phases import Phase, Recomputation, Stage
from plait.core.plan import overlap_chunks
from plait.core.shapes import Load
from plait.cost.cluster import Cluster
from plait.cost.collectives import all_gather_seconds, reduce_scatter_seconds
from plait.cost.memory import UPDATE_BYTES
from plait.cost.pass_time import PassTimer
from plait.planner.budgets import Budgets
from plait.planner.cuts import cut_by_cost
from plait.planner.stages import Partitioner
from plait.planner.workload import Workload
from plait.recipe import Layout, Recipe
from plait.schedule.assign.prices import Seconds

# How full packing leaves microbatches of unequal members.
_FILL = 0.97
# Standard deviations.
_RARE = 3.0


class Work(NamedTuple):
    """A phase's seconds on each rank, if one TP group did all of its work."""

    computing: float = 0.0
    stalled: float = 0.0
    longest: float = 0.0
    """The seconds of the longest item."""
    passes: float = 0.0

    @property
    def seconds(self) -> float:
        return self.computing + self.stalled


class WorkModel:
    def __init__(self, recipe: Recipe, sizes: Mapping[str, PartSize], cluster: Cluster, workload: Workload):
        self.sizes, self.cluster, self.batch, self.heavy = sizes, cluster, workload.batches[0], workload.heavy
        self.budgets = Budgets(recipe, sizes, cluster.gpu)
        self.trainable = [part for part in sizes if part not in recipe.model.frozen]
        # The search asks again and again.
        self._work, self._whole, self.passes = cache(self._of), cache(self._stage), cache(self._passes)
        self._sorted, self.exchanging = cache(self._descending), cache(self._exchanging)
        self._squares = cache(self._sample_squares)
        self.skew, self.imbalance = cache(self._skew), cache(self._imbalance)
        self.tokens, self.largest = cache(self._tokens), cache(self._largest)

    def of(self, name: str, layout: Layout, tokens: int, overlap: bool) -> Work:
        parallel = layout.sequence_parallel is not False
        return self._work(name, layout.tp, layout.recompute or "none", parallel, tokens, overlap)

    def overrun(self, name: str, layout: Layout, slack: float) -> float:
        """The total time by which items outlast the `slack`, each on the ranks of one stage."""
        if not self.has_items(name):
            return 0.0
        negated, totals = self._sorted(name, layout.tp, layout.recompute)
        count = int(negated.searchsorted(-slack * layout.pp))
        return float(totals[count]) / layout.pp - count * slack

    def _descending(self, name: str, tp: int, recompute: Recomputation | None) -> tuple[Seconds, Seconds]:
        stage = self._whole(name, Layout(tp=tp, recompute=recompute))[0]
        negated = np.sort(-(stage.forward + stage.backward).of_each(self.batch, name))
        return negated, np.concatenate([[0.0], -negated.cumsum()])

    def _exchanging(self, name: str, layout: Layout) -> tuple[float, float]:
        """The seconds to all-gather a device's weights, and to reduce-scatter its gradients."""
        size, trains, sharded = self.sizes[name], name in self.trainable, layout.sharding == "full"
        pieces, devices = max(1, size.blocks // layout.pp) if sharded else 1, layout.tp * layout.pp
        ring = self.cluster.ring(Mesh(dp=layout.dp or 1, tp=layout.tp).group(0, "dp"))
        gathered = size.parameters if sharded else size.trainable_parameters
        gather = all_gather_seconds(gathered / devices, self.budgets.element_bytes, ring, pieces)
        reduce = reduce_scatter_seconds(size.trainable_parameters / devices, ring, pieces)
        return gather if trains or sharded else 0.0, reduce if trains else 0.0

    def updating(self, name: str, layout: Layout) -> float:
        shard = self.sizes[name].trainable_parameters / (layout.tp * layout.pp * (layout.dp or 1))
        return UPDATE_BYTES * shard / self.cluster.gpu.memory_bandwidth if name in self.trainable else 0.0

    def crowd(self, name: str, share: float) -> float:
        """About the most tokens that a phase has in any such share of a step's samples."""
        mean = share * self.tokens(name)
        return mean + _RARE * math.sqrt(share * (1 - min(share, 1.0)) * self._squares(name))

    def _sample_squares(self, name: str) -> float:
        if name not in self.batch.items:
            return 0.0
        items = self.batch.items[name]
        return float(np.bincount(items.sample, items.tokens, len(self.batch)).var() * len(self.batch))

    def has_items(self, name: str) -> bool:
        return name == BACKBONE or name in self.batch.items

    def _tokens(self, name: str) -> int:
        return int(self.batch.tokens_of(name).sum()) if self.has_items(name) else 0

    def _largest(self, name: str) -> int:
        """The tokens of the largest item in all the data."""
        return int(self.heavy.tokens_of(name).max()) if name == BACKBONE or name in self.heavy.items else 0

    def _passes(self, name: str, budget: int) -> float:
        tokens = self.batch.tokens_of(name)
        if tokens.min() == tokens.max():
            return len(tokens) / max(1, budget // int(tokens[0]))
        return max(float(tokens.clip(max=budget).sum()) / (_FILL * budget), int((2 * tokens > budget).sum()))

    def _partitioner(self, name: str, layout: Layout) -> Partitioner:
        gpu, element_bytes = self.cluster.gpu, self.budgets.element_bytes
        return Partitioner(
            self.sizes, {name: layout}, self.trainable, self.batch, gpu, element_bytes, self.budgets.execution
        )

    def _stage(self, name: str, layout: Layout) -> tuple[Stage, float, float]:
        """All of a phase's blocks as one stage, with the seconds of all its items and of the longest."""
        stage = self._partitioner(name, layout).stage(name, range(self.sizes[name].blocks))
        each = (stage.forward + stage.backward).of_each(self.batch, name)
        return stage, float(each.sum()), float(each.max())

    def _of(
        self,
        name: str,
        tp: int,
        recompute: Recomputation,
        sequence_parallel: bool,
        budget: int,
        overlap: bool,
    ) -> Work:
        if not self.has_items(name):
            return Work()
        stage, _, longest = self._whole(name, Layout(None, tp, 1, 1, recompute, None, sequence_parallel))
        passes, gpu, mesh = self.passes(name, budget), self.cluster.gpu, Mesh(tp=tp)
        phase = Phase((stage,), mesh, "quadratic", False, budget, budget, width=self.sizes[name].width)
        timer = PassTimer(
            name,
            replace(phase, sequence_parallel=sequence_parallel, recompute=recompute),
            self.cluster.links(mesh, 0),
            self.budgets.element_bytes,
            lambda tokens: overlap_chunks(tokens, gpu.least_chunk_tokens) if overlap else 1,
        )
        loads = self.batch.load(name, tuple(range(len(self.batch.tokens_of(name)))))
        mean = Load(*(math.ceil(each / passes) for each in loads))
        times = [timer.time(0, mean, backward=backward) for backward in (False, True)]
        computing, seconds = sum(each.compute for each in times), sum(each.seconds for each in times)
        return Work(passes * computing, passes * (seconds - computing), longest, passes)

    def _skew(self, depth: int, chunks: int) -> float:
        """The factor by which cutting at whole blocks makes the backbone slower than its mean stage."""
        costs = self._partitioner(BACKBONE, Layout()).block_costs(BACKBONE)
        stages = np.array([sum(costs[run.start : run.stop]) for run in cut_by_cost(costs, depth * chunks)])
        busiest = stages.reshape(chunks, depth).mean(axis=0).max()
        return float((busiest + stages.max() / chunks) / (1 + 1 / chunks) / stages.mean())

    def _imbalance(self, name: str, replicas: int) -> float:
        """The busiest replica's work over the mean, under round-robin assignment."""
        if not self.has_items(name):
            return 1.0
        stage = self._whole(name, Layout())[0]
        samples = np.arange(len(self.batch)) if name == BACKBONE else self.batch.items[name].sample
        loads = np.bincount(samples % replicas, (stage.forward + stage.backward).of_each(self.batch, name))
        return float(loads.max() * replicas / loads.sum())
