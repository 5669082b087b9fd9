"""Whether a run is long enough for `torch.compile` to save more time than it takes."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from plait.core.parts import GENERATORS, PHASE_NAMES, PartSize
from plait.cost.cluster import Cluster, OwnKernels
from plait.planner.prediction import Prediction, predict
from plait.planner.search.best_first import Trial
from plait.planner.workload import Workload
from plait.recipe import Recipe

# For a graph, forward and backward, with a cold cache. docs/reference/planning.md gives the source.
_GRAPH_SECONDS = 20.0
# A transformer's blocks share a graph, but its first or last may need another. A UNet's differ.
_GRAPHS_OF_A_TRANSFORMER, _GRAPHS_OF_A_GENERATOR = 2, 20
# An eager plan of its own saves less than this share of what the compiled plan loses when it runs eager.
_REGAINED_BY_PLANNING = 0.5


def compile_seconds(sizes: Mapping[str, PartSize]) -> float:
    phases = (name for name in PHASE_NAMES if name in sizes)
    return _GRAPH_SECONDS * sum(
        _GRAPHS_OF_A_GENERATOR if name in GENERATORS else _GRAPHS_OF_A_TRANSFORMER for name in phases
    )


def with_compile(recipe: Recipe, compiles: bool) -> Recipe:
    return replace(recipe, parallel=replace(recipe.parallel, compile=compiles))


def compiled_if_it_pays(
    find: Callable[[Recipe], list[Trial]],
    recipe: Recipe,
    sizes: Mapping[str, PartSize],
    cluster: Cluster,
    workload: Workload,
    steps: int | None,
) -> list[Trial]:
    """The plans that it can `find`, the chosen one first. Without a number of `steps` the run is long."""
    found = find(recipe)
    is_open = recipe.parallel.compile == "auto" and isinstance(cluster.gpu.kernels, OwnKernels)
    if not (is_open and steps is not None and found):
        return found
    compiled, cost = found[0].prediction, compile_seconds(sizes)

    def saved(eager: Prediction) -> float:
        return steps * (eager.step_s - compiled.step_s)

    # This spares a long run the second search.
    alike = predict(with_compile(compiled.recipe, False), sizes, cluster, workload.batches)
    if saved(alike) * (1 - _REGAINED_BY_PLANNING) > cost:
        return found
    eager = find(with_compile(recipe, False))
    fits = eager and (eager[0].fits or not found[0].fits)
    return eager if fits and saved(eager[0].prediction) <= cost else found
