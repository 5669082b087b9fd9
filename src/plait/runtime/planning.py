"""What planning has to learn from the machine and the data at hand."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from plait.core.errors import PlaitError
from plait.core.parts import PartSize
from plait.core.plan import Plan
from plait.core.shapes import SampleShape, count_samples
from plait.cost.cluster import CPU_CORE, Cluster
from plait.cost.memory import PROCESS_BYTES
from plait.data.shapes_file import accepted_shapes
from plait.models.family import Source
from plait.planner.budgets import Budgets
from plait.planner.cluster_file import read_cluster, write_cluster
from plait.planner.layouts import complete_layouts, least_devices
from plait.planner.plan import fill_in, make_plan
from plait.planner.search import EFFORT
from plait.planner.settle import best_effort, is_settled, ranked_plans
from plait.planner.workload import Workload
from plait.recipe import ParallelSettings, Recipe, check_shapes
from plait.runtime import hardware, profiling
from plait.runtime.events import Listener, Planned, Profiled, Profiling
from plait.runtime.measuring import measure_together
from plait.runtime.workers import Workers
from plait.runtime.world import World

# On a CPU each further rank adds a copy of the weights to keep in step; beyond this, threads do better.
_MOST_CPU_RANKS = 8
_TYPICAL_ROWS = 512
# For timing the blocks: before a run that has no profile, and when asked to.
_QUICK_SECONDS, _THOROUGH_SECONDS = 1.0, 40.0
# A run waits for its plan, so small ones search less: a twentieth of the effort for each rank.
_EFFORT_PER_RANK = EFFORT / 20


def count_ranks(recipe: Recipe, sizes: Mapping[str, PartSize]) -> int:
    """For `devices: auto` on a CPU: what a layout needs, or a rank per core within half the memory."""
    parallel, budgets = recipe.parallel, Budgets(recipe, sizes, CPU_CORE)
    degrees = any(each.dp or each.tp * each.pp > 1 for each in parallel.layout.given.values())
    if degrees or parallel.with_preset().strategy == "disttrain":
        return least_devices(parallel, sizes)

    def taken(ranks: int) -> float:
        layouts = complete_layouts(parallel, sizes, ranks)
        return ranks * (sum(budgets.state_bytes(*each) for each in layouts.items()) + PROCESS_BYTES)

    most = min(hardware.thread_count(hardware.usable_cores()), recipe.train.global_batch, _MOST_CPU_RANKS)
    return max(
        (ranks for ranks in range(1, most + 1) if taken(ranks) <= hardware.host_memory() / 2), default=1
    )


class Planning:
    """Every rank must call the same methods, and all get the same."""

    def __init__(self, recipe: Recipe, source: Source, world: World, listener: Listener) -> None:
        if recipe.train.precision == "auto":
            fast = all(world.gather(hardware.prefers_bf16(world.device)))
            recipe = replace(recipe, train=replace(recipe.train, precision="bf16" if fast else "fp32"))
        self.recipe, self.source, self.world = recipe, source, world
        self.tell: Listener = listener if world.rank == 0 else lambda _: None
        self.cached = profiling.cache_file(recipe, source, world)

    def sample_shapes(self, workers: Workers) -> list[SampleShape]:
        """Those of `data.shapes`, or of typical rows."""
        if self.recipe.data.shapes:
            return self.listed_shapes()
        # Shuffled batches keep each source's blocks apart, so that only those of the first steps are read.
        rows = workers.reader.batches(1, self.recipe.train.seed, shuffle=True).typical(_TYPICAL_ROWS)
        measured = measure_together(workers, rows, self.world)
        return [shape for result in measured if isinstance(result, list) for shape in result]

    def listed_shapes(self) -> list[SampleShape]:
        data = self.recipe.data
        assert data.shapes
        with self.world.together():
            shapes = accepted_shapes(data.shapes, data.max_length, data.overlong)
            check_shapes(shapes, self.source.sizes)
        return shapes

    def profile(self, shapes: list[SampleShape], file: Path | None) -> None:
        cluster = self._measure(shapes, _THOROUGH_SECONDS)
        with self.world.together():
            if self.world.rank == 0:
                write_cluster(cluster, file or self.cached)
        self.tell(Profiled(cluster, file or self.cached))

    def plan(self, shapes: list[SampleShape], rows: int) -> tuple[Recipe, Plan]:
        """For the `shapes` of some of so many `rows`, with the recipe that replays it."""
        recipe, sizes = self.recipe, self.source.sizes
        searches = not is_settled(recipe.parallel, sizes)
        cluster = self._cluster(shapes, measures=searches and not recipe.parallel.layout.backbone)
        # With no row accepted there is nothing to plan for, and the first step says why.
        if not shapes:
            recipe = fill_in(recipe, sizes, cluster)
            return recipe, make_plan(recipe, sizes, cluster)
        size = count_samples(min(recipe.train.global_batch, rows), shapes)
        workload = Workload.of(shapes, size, recipe.train.seed, recipe.data.shuffle)
        if searches:
            with self.world.together():
                chosen = self._search(cluster, workload) if self.world.rank == 0 else recipe.parallel
            recipe = replace(recipe, parallel=self.world.gather(chosen)[0])
        recipe = fill_in(recipe, sizes, cluster)
        return recipe, make_plan(recipe, sizes, cluster, workload.batches[0])

    def _search(self, cluster: Cluster, workload: Workload) -> ParallelSettings:
        """A layout that was given runs even if it seems not to fit."""
        arguments = (
            self.recipe,
            self.source.sizes,
            cluster,
            workload,
            min(EFFORT, _EFFORT_PER_RANK * len(cluster)),
        )
        best = (
            best_effort(*arguments)
            if self.recipe.parallel.layout.backbone
            else ranked_plans(*arguments)[0].prediction
        )
        self.tell(
            Planned(best.recipe.parallel, best.step_s if cluster.gpu.measured else None, best.peak_bytes)
        )
        return best.recipe.parallel

    def _cluster(self, shapes: list[SampleShape], *, measures: bool) -> Cluster:
        """As it was profiled. Failing that it `measures` now, or is taken as typical."""
        world, known = self.world, None
        if world.rank == 0:
            with suppress(PlaitError):
                known = read_cluster(self.cached)
        known = world.gather(known)[0]
        if not known and shapes and world.size > 1 and measures:
            known = self._measure(shapes, _QUICK_SECONDS)
        gpu = (known or world.cluster).gpu
        precision: Any = self.recipe.train.precision
        return Cluster(replace(gpu, memory=world.memory, precision=precision), world.node_of_rank)

    def _measure(self, shapes: list[SampleShape], seconds: float) -> Cluster:
        self.tell(Profiling())
        cluster = profiling.measure(self.recipe, self.source, shapes, self.world, seconds)
        if self.world.rank == 0:
            # A run goes on without a cache.
            with suppress(PlaitError):
                write_cluster(cluster, self.cached)
        return cluster
