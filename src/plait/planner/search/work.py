"""What each phase of a typical batch takes under a layout, in closed form."""

import math
from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

import numpy as np

from plait.core.parts import BACKBONE, PartSize
from plait.core.phases import Recomputation, Stage
from plait.core.plan import overlap_chunks
from plait.core.shapes import Load
from plait.cost.cluster import Cluster
from plait.cost.collectives import TensorStalls
from plait.cost.memory import FP32_BYTES, UPDATE_BYTES
from plait.planner.budgets import Budgets
from plait.planner.cuts import cut_by_cost
from plait.planner.stages import Cutter
from plait.planner.workload import Workload
from plait.recipe import Layout, Recipe
from plait.schedule.assign.prices import Seconds

# How full packing leaves microbatches of unequal members.
_FILL = 0.97
# Standard deviations.
_RARE = 3.0


class Work(NamedTuple):
    """Seconds on each rank of a tensor group that did all of it."""

    computing: float = 0.0
    stalled: float = 0.0
    longest: float = 0.0
    """Of one item."""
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
        self.skew, self.dealt = cache(self._skew), cache(self._dealt)
        self.tokens, self.largest = cache(self._tokens), cache(self._largest)

    def of(self, name: str, layout: Layout, tokens: int, overlap: bool) -> Work:
        parallel = layout.sequence_parallel is not False
        return self._work(name, layout.tp, layout.recompute or "none", parallel, tokens, overlap)

    def overrun(self, name: str, layout: Layout, slack: float) -> float:
        """By how much all its items together outlast the `slack`, each on one stage's ranks."""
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
        """The seconds to gather a device's weights from the replicas, and to reduce its gradients."""
        size, learns, sharded = self.sizes[name], name in self.trainable, layout.sharding == "full"
        pieces = max(1, size.blocks // layout.pp * sharded)
        copies = range(0, (layout.dp or 1) * layout.tp, layout.tp)
        gathered = size.parameters if sharded else size.trainable_parameters
        gather, reduce = (
            pieces * self.cluster.ring_seconds(each / (layout.tp * layout.pp * pieces), copies)
            for each in (gathered * self.budgets.element_bytes, size.trainable_parameters * FP32_BYTES)
        )
        return gather * (learns or sharded), reduce * learns

    def updating(self, name: str, layout: Layout) -> float:
        shard = self.sizes[name].trainable_parameters / (layout.tp * layout.pp * (layout.dp or 1))
        return UPDATE_BYTES * shard / self.cluster.gpu.memory_bandwidth * (name in self.trainable)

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

    def _cutter(self, name: str, layout: Layout) -> Cutter:
        gpu, element_bytes = self.cluster.gpu, self.budgets.element_bytes
        return Cutter(
            self.sizes, {name: layout}, self.trainable, self.batch, gpu, element_bytes, self.budgets.execution
        )

    def _stage(self, name: str, layout: Layout) -> tuple[Stage, float, float]:
        """All its blocks as one, with the seconds of all its items and of the longest."""
        stage = self._cutter(name, layout).stage(name, range(self.sizes[name].blocks))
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
        stage, total, longest = self._whole(name, Layout(None, tp, 1, 1, recompute, None, sequence_parallel))
        passes, size = self.passes(name, budget), self.sizes[name]
        tokens = math.ceil(self.tokens(name) / passes)
        chunks = overlap_chunks(tokens, self.cluster.gpu.least_chunk_tokens) if overlap else 1
        ring = self.cluster.ring_seconds(tokens * size.width * self.budgets.element_bytes / chunks, range(tp))
        products = stage.matmuls.of(Load(tokens, 0)) * self.cluster.gpu.hides_transfers
        stalls = TensorStalls(2 * size.blocks * chunks * ring, products, chunks, sequence_parallel)
        backward = stalls.backward(with_weights=name in self.trainable, recomputes=recompute == "full")
        stalled = stalls.forward + backward * (name == BACKBONE or name in self.trainable)
        computing = total + passes * (stage.forward.fixed + stage.backward.fixed)
        launching = passes * sum(each.of(chunks) for each in stage.launches)
        return Work(max(computing, launching - passes * stalled), passes * stalled, longest, passes)

    def _skew(self, depth: int, chunks: int) -> float:
        """By how much whole blocks make the backbone's pace slower than its mean stage's."""
        costs = self._cutter(BACKBONE, Layout()).block_costs(BACKBONE)
        stages = np.array([sum(costs[run.start : run.stop]) for run in cut_by_cost(costs, depth * chunks)])
        busiest = stages.reshape(chunks, depth).mean(axis=0).max()
        return float((busiest + stages.max() / chunks) / (1 + 1 / chunks) / stages.mean())

    def _dealt(self, name: str, replicas: int) -> float:
        """The busiest replica's work over the mean, where samples are dealt in turn."""
        if not self.has_items(name):
            return 1.0
        stage = self._whole(name, Layout())[0]
        samples = np.arange(len(self.batch)) if name == BACKBONE else self.batch.items[name].sample
        loads = np.bincount(samples % replicas, (stage.forward + stage.backward).of_each(self.batch, name))
        return float(loads.max() * replicas / loads.sum())
