"""Settles what a recipe leaves open, or says why nothing fits."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

from plait.core.errors import PlaitError
from plait.core.parts import PHASE_NAMES, PartSize
from plait.cost.cluster import MOST_DEVICES, PER_NODE, Cluster
from plait.cost.memory import usable_bytes
from plait.planner.compiling import compiled_if_it_pays
from plait.planner.layouts import complete_layouts
from plait.planner.prediction import Prediction, predict
from plait.planner.search.best_first import EFFORT, Search, Trial
from plait.planner.search.choice import Choice
from plait.planner.workload import Workload
from plait.recipe import ParallelSettings, Recipe

# In looking for enough devices: how many times as many are tried, and the effort spent on confirming.
_FURTHEST, _CONFIRMING_EFFORT = 64, EFFORT / 10
# Beyond so many devices one simulation of a tight plan takes seconds, so an estimate with some slack must do.
_MOST_CONFIRMED, _SLACK = 64, 0.9


def is_settled(parallel: ParallelSettings, sizes: Mapping[str, PartSize]) -> bool:
    """Whether it leaves nothing to search, as a run's own recipe does."""
    layouts, apart = parallel.layout.given, parallel.settled_strategy.placement == "separate"
    return (
        parallel.microbatch_tokens != "auto"
        and all(
            name in layouts
            and layouts[name].recompute
            and layouts[name].sharding
            and (layouts[name].dp or not apart)
            for name in PHASE_NAMES
            if name in sizes
        )
        and (parallel.strategy, parallel.placement) != ("auto", "auto")
    )


def best_effort(
    recipe: Recipe,
    sizes: Mapping[str, PartSize],
    cluster: Cluster,
    workload: Workload,
    effort: float = EFFORT,
    steps: int | None = None,
) -> Prediction:
    """The plan for so many `steps`. If none fits, the smallest that was simulated, or the plainest."""

    def find(recipe: Recipe) -> list[Trial]:
        settled = is_settled(recipe.parallel, sizes)
        trials = [] if settled else Search(recipe, sizes, cluster, workload).plainest_first(effort)
        if trials and trials[0].fits:
            return trials
        smallest = min((each.prediction for each in trials), key=lambda each: each.peak_bytes, default=None)
        found = smallest or predict(recipe, sizes, cluster, workload.batches)
        found = found.with_room_for(workload.heavy, cluster)
        choice = Choice.of(
            found.recipe.parallel.settled_strategy, found.layouts, found.plan.backbone.microbatch_tokens
        )
        return [Trial(choice, found, found.peak_bytes <= usable_bytes(cluster.gpu.memory))]

    return compiled_if_it_pays(find, recipe, sizes, cluster, workload, steps)[0].prediction


def ranked_plans(
    recipe: Recipe,
    sizes: Mapping[str, PartSize],
    cluster: Cluster,
    workload: Workload,
    effort: float = EFFORT,
    steps: int | None = None,
) -> list[Trial]:
    """The plan for a run of so many `steps`, and then the others. Raises `PlaitError` unless it fits."""
    searches: list[Search] = []

    def find(recipe: Recipe) -> list[Trial]:
        searches.append(Search(recipe, sizes, cluster, workload))
        return searches[-1].plainest_first(effort)

    trials, search = compiled_if_it_pays(find, recipe, sizes, cluster, workload, steps), searches[0]
    if trials and trials[0].fits:
        return trials
    if not search.choices(math.inf):
        complete_layouts(search.recipe.parallel, sizes, len(search.cluster))
    raise PlaitError(f"no plan fits {_too_large(search, trials)} {_remedy(search)}")


def _too_large(search: Search, trials: list[Trial]) -> str:
    estimator, count = search.estimator, len(search.cluster)
    room = usable_bytes(search.cluster.gpu.memory)
    # The smallest layouts are offered only where the room is tight.
    least = max(room, estimator.work.budgets.least_state_bytes() / count)
    choices = next((found for scale in range(64) if (found := search.choices(least * 1.25**scale))), [])
    place = f"{count} device{'s' if count > 1 else ''} with {room / 1e9:.1f} GB for tensors"
    if not choices:
        return f"{place}."
    smallest = min(map(estimator, choices), key=lambda each: each.state + each.activations)
    choice, needs = smallest.choice, {}
    for name, layout in choice.parts:
        state, held = estimator.needs(choice.strategy, name, layout, choice.backbone, choice.tokens)
        needs[f"the {name}'s weights and optimizer state"] = state
        needs[
            f"the {name}'s activations, with {estimator.work.largest(name):,} tokens in its largest item"
        ] = held
    total = min(
        (each.prediction.peak_bytes for each in trials), default=smallest.state + smallest.activations
    )
    what = max(needs, key=needs.__getitem__)
    return (
        f"{place}: the smallest needs {total / 1e9:.1f} GB, of which {needs[what] / 1e9:.1f} GB are {what}."
    )


def _remedy(search: Search) -> str:
    """Fewer devices may do too, where their number divides better."""
    recipe, cluster, spent = search.recipe, search.cluster, 0.0
    recipe = replace(recipe, parallel=replace(recipe.parallel, devices="auto"))
    per_node = cluster.per_node if cluster.per_node < len(cluster) else max(PER_NODE, len(cluster))
    others = "leave more of parallel open, " if recipe.parallel.layout.given else ""
    others += "freeze parts, lower data.max_length, or use devices with more memory"
    least = search.estimator.work.budgets.least_state_bytes() / search.room
    for count in (each for each in _counts(per_node) if each >= least and each != len(cluster)):
        other = Search(recipe, search.sizes, Cluster.of(cluster.gpu, count, per_node), search.workload)
        how = f" (set parallel.devices={count})" if count < len(cluster) else ""
        if count > _MOST_CONFIRMED or spent > _CONFIRMING_EFFORT:
            if other.seems_to_fit(_SLACK):
                return f"By estimate, {count} devices would do{how}. Otherwise {others}."
        elif other.seems_to_fit():
            trials = other.run(_CONFIRMING_EFFORT / 2)
            if trials and trials[0].fits:
                return f"The fewest devices that would do are {count}{how}. Otherwise {others}."
            spent += other.spent
        if count > _FURTHEST * max(least, len(cluster), per_node):
            return f"No number of them up to {count} was found that would do: {others}."
    return f"No number of them would do: {others}."


def _counts(per_node: int) -> Iterator[int]:
    """Yields each device count within two nodes, then whole nodes, and later two counts per doubling."""
    count = 0
    while count < MOST_DEVICES:
        nodes = 1 if count < _MOST_CONFIRMED else 2 ** max(0, (count // per_node).bit_length() - 2)
        step = 1 if count < 2 * per_node else per_node * nodes
        count += step - count % step
        yield count
