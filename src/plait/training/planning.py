"""Plans a run from what it measures of this machine and of the data."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, get_args

from plait.checkpoint.manifest import Devices, Run
from plait.core.errors import PlaitError
from plait.core.parts import PartSize
from plait.core.plan import Plan
from plait.core.shapes import SampleShape, count_samples
from plait.cost.cluster import CPU_CORE, Cluster
from plait.cost.memory import PROCESS_BYTES
from plait.data.shapes_file import accepted_shapes
from plait.devices import describe
from plait.distributed import hardware
from plait.distributed.events import Listener, Planned, Profiled, Profiling, Warned
from plait.distributed.world import World
from plait.loader.shapes import measure_together
from plait.loader.workers import Workers
from plait.models.interface import ModelSource
from plait.parallel.compiled_blocks import compiler_fault
from plait.planner.budgets import Budgets
from plait.planner.build import fill_in, make_plan
from plait.planner.cluster_file import content_of, from_content, read_cluster, write_cluster
from plait.planner.compiling import with_compile
from plait.planner.layouts import complete_layouts, least_devices
from plait.planner.search.best_first import EFFORT
from plait.planner.settle import best_effort, is_settled, ranked_plans
from plait.planner.small_batch import small_batch_warning
from plait.planner.workload import Workload
from plait.recipe import AttentionKernel, ParallelSettings, Recipe, check_shapes
from plait.recipe.changes import stored_recipe
from plait.training import profiling
from plait.training.attention_choice import choose_attention

# On a CPU each further rank adds a copy of the weights to synchronize; beyond this, threads do better.
_MOST_CPU_RANKS = 8
_TYPICAL_ROWS = 512
# For timing the blocks: before a run that has no profile, and when asked to.
_QUICK_SECONDS, _THOROUGH_SECONDS = 1.0, 40.0
# A run waits for its plan, so small ones search less: a twentieth of the effort for each rank.
_EFFORT_PER_RANK = EFFORT / 20
_SPLIT = (
    "parallel.layout.{} has tp: {}, and some of its groups span nodes, which is slow. "
    "Choose a tp that divides each node's devices (at most {})."
)


def count_ranks(recipe: Recipe, sizes: Mapping[str, PartSize]) -> int:
    """Resolves `devices: auto` on a CPU: what a layout needs, or a rank per core within half the memory."""
    parallel, budgets = recipe.parallel, Budgets(recipe, sizes, CPU_CORE)
    degrees = any(each.dp or each.tp * each.pp > 1 for each in parallel.layout.given.values())
    if degrees or parallel.settled_strategy.placement == "separate":
        return least_devices(parallel, sizes)

    def taken(ranks: int) -> float:
        layouts = complete_layouts(parallel, sizes, ranks)
        return ranks * (sum(budgets.state_bytes(*each) for each in layouts.items()) + PROCESS_BYTES)

    most = min(hardware.thread_count(hardware.usable_cores()), recipe.train.global_batch, _MOST_CPU_RANKS)
    return max(
        (ranks for ranks in range(1, most + 1) if taken(ranks) <= hardware.host_memory() / 2), default=1
    )


class Planning:
    """Plans on all ranks at once. Every rank must call the same methods, and all get the same results."""

    def __init__(
        self,
        recipe: Recipe,
        source: ModelSource,
        world: World,
        listener: Listener,
        earlier: Run | None = None,
    ) -> None:
        """A run that resumes an `earlier` one on the same devices comes to the same plan."""
        began = stored_recipe(earlier.recipe) if earlier else None
        if began and began.parallel.device_type != describe(world.device).kind:
            began = None
        if recipe.train.precision == "auto":
            fast = (
                began.train.precision == "bf16"
                if began
                else all(world.gather(hardware.prefers_bf16(world.device)))
            )
            recipe = replace(recipe, train=replace(recipe.train, precision="bf16" if fast else "fp32"))
        self.recipe, self.source, self.world = recipe, source, world
        self.tell: Listener = listener if world.rank == 0 else lambda _: None
        chosen: Mapping[str, Any] = choose_attention(recipe, source, world, self.tell)
        # The kernels for fp32 and for older GPUs have no rates of their own.
        self.attention: dict[str, AttentionKernel] = {
            phase: name if name in get_args(AttentionKernel) else "fa2" for phase, name in chosen.items()
        }
        self.cached = profiling.cache_file(recipe, source, world)
        self.devices = Devices(world.node_of_rank, world.memory, None)
        self.known_before = False
        self.earlier_steps: int | None = None
        self.cluster = world.cluster
        """The cluster that the plan was made for."""
        alike = began and began.train.precision == recipe.train.precision
        if earlier and alike and earlier.devices.node_of_rank == world.node_of_rank:
            self.devices = replace(earlier.devices, memory=min(earlier.devices.memory, world.memory))
            self.known_before, self.earlier_steps = True, earlier.steps

    def sample_shapes(self, workers: Workers) -> list[SampleShape]:
        """The shapes in `data.shapes`, or else those of typical rows."""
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

    def plan(
        self, shapes: list[SampleShape], rows: int, steps: int | None = None, done: int = 0
    ) -> tuple[Recipe, Plan]:
        """Plans for a data set of `rows` with these typical `shapes`, and returns the recipe that replays it.

        Of the run's `steps`, some may be `done`. Without a number, the run is taken to be long.
        """
        recipe, sizes = self._compilable(), self.source.sizes
        searches = not is_settled(recipe.parallel, sizes)
        # A model that cannot fit is refused unmeasured, since even one of its blocks may be too large.
        least = Budgets(recipe, sizes, self.world.cluster.gpu).least_state_bytes()
        may_fit = least <= self.devices.memory * self.world.size
        measures = searches and may_fit and not recipe.parallel.layout.backbone
        self.cluster = cluster = self._cluster(shapes, measures=measures)
        # With no row accepted there is nothing to plan for, and the first step says why.
        if not shapes:
            recipe = fill_in(recipe, sizes, cluster)
            return recipe, make_plan(recipe, sizes, cluster)
        size = count_samples(min(recipe.train.global_batch, rows), shapes)
        workload = Workload.of(shapes, size, recipe.train.seed, recipe.data.shuffle)
        if searches or (recipe.parallel.compile == "auto" and cluster.gpu.kind == "cuda"):
            # A run that only resumes decides as it did when it began, and has the compiler's cache.
            ahead = steps if steps in (None, self.earlier_steps) else steps - done
            parallel = self.world.from_rank0(partial(self._search, recipe, workload, ahead))
            recipe = replace(recipe, parallel=parallel)
        recipe = fill_in(recipe, sizes, cluster)
        plan = make_plan(recipe, sizes, cluster, workload.batches[0])
        for name in plan.split_over_nodes():
            self.tell(Warned(_SPLIT.format(name, plan.phases[name].tp, cluster.per_node)))
        if warning := self.world.from_rank0(lambda: small_batch_warning(workload.batches[0], plan, cluster)):
            self.tell(Warned(warning))
        return recipe, plan

    def _compilable(self) -> Recipe:
        """The recipe, with `compile: auto` turned off where the compiler does not work."""
        parallel, world = self.recipe.parallel, self.world
        faults = parallel.compiles(describe(world.device).kind) and world.gather_nonempty(
            compiler_fault(world.device)
        )
        if not faults:
            return self.recipe
        if parallel.compile is True:
            raise PlaitError(f"parallel.compile is true, but torch.compile fails here: {faults[0]}")
        self.tell(Warned(f"Blocks are not compiled, since torch.compile fails here: {faults[0]}"))
        return with_compile(self.recipe, False)

    def _search(self, recipe: Recipe, workload: Workload, steps: int | None) -> ParallelSettings:
        """Searches for the best settings. A layout that was given runs even if it seems not to fit."""
        cluster = self.cluster
        effort = min(EFFORT, _EFFORT_PER_RANK * len(cluster))
        arguments = recipe, self.source.sizes, cluster, workload, effort, steps
        best = (
            best_effort(*arguments)
            if recipe.parallel.layout.backbone
            else ranked_plans(*arguments)[0].prediction
        )
        self.tell(
            Planned(best.recipe.parallel, best.step_s if cluster.gpu.measured else None, best.peak_bytes)
        )
        return best.recipe.parallel

    def _cluster(self, shapes: list[SampleShape], *, measures: bool) -> Cluster:
        """The cluster as it was profiled. Without a profile it `measures` one, or assumes typical rates."""
        world = self.world
        profile = self.devices.profile if self.known_before else world.from_rank0(self._cached_profile)
        if not profile and shapes and world.size > 1 and measures:
            profile = content_of(self._measure(shapes, _QUICK_SECONDS))
        self.devices, gpu = replace(self.devices, profile=profile), world.cluster.gpu
        # Always from the file's form, which is all that a later run has.
        with suppress(PlaitError):
            gpu = from_content(profile, "the profile").gpu if profile else gpu
        precision: Any = self.recipe.train.precision
        gpu = replace(gpu, memory=self.devices.memory, precision=precision, chosen_attention=self.attention)
        return Cluster(gpu, world.node_of_rank)

    def _cached_profile(self) -> dict[str, Any] | None:
        with suppress(PlaitError):
            return content_of(read_cluster(self.cached))
        return None

    def _measure(self, shapes: list[SampleShape], seconds: float) -> Cluster:
        self.tell(Profiling())
        cluster = profiling.measure(self.recipe, self.source, shapes, self.world, seconds)
        cluster = replace(cluster, gpu=replace(cluster.gpu, measured_attention=self.attention))
        if self.world.rank == 0:
            # A run goes on without a cache.
            with suppress(PlaitError):
                write_cluster(cluster, self.cached)
        return cluster
