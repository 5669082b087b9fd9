"""The quickest plan that fits. Estimates decide what to simulate next, and learn from each simulation."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from plait.core.parts import BACKBONE, PartSize
from plait.cost.cluster import Cluster
from plait.cost.memory import usable_bytes
from plait.planner.layouts import check_given
from plait.planner.prediction import Prediction, fit_to, predict
from plait.planner.search.choice import Choice
from plait.planner.search.disttrain import Orchestration
from plait.planner.search.estimate import Estimate, Estimator
from plait.planner.search.estimate_error import EstimateError
from plait.planner.search.options import Options
from plait.planner.search.shared_devices import SharedDevices
from plait.planner.search.work import WorkModel
from plait.planner.workload import Workload
from plait.recipe import Recipe, is_consistent
from plait.strategies import Strategy

# Effort is counted, not timed, so that a slow machine finds as good a plan. This is about 20 s on one core.
EFFORT = 1_000_000
# What a prediction takes beside its actions, and for each of its items, in actions.
_EFFORT_TO_BEGIN, _EFFORT_PER_ITEM = 1000, 0.25
# While nothing fits, the search tries ever smaller microbatches. One prediction of those can take 10 GB.
_MOST_EFFORT_OF_ONE = EFFORT / 4
_KEPT_OF_A_FAMILY = 24
# While effort is left, choices that seem slower than the best by up to this are tried too.
_DOUBT = 1.1
# The variants of a choice within this of the best are listed.
_CLOSE = 1.03
# Predictions are too rough to tell plans within this of the best apart, so a run takes the plainest of them.
AS_GOOD = 1.05
_SHARE_FOR_PLAINER = 0.2
# An estimate's memory may be too high by this, since it adds up the parts' peaks, which need not coincide.
_OVERESTIMATE = 1.1


@dataclass(frozen=True, eq=False)
class Trial:
    choice: Choice
    prediction: Prediction
    fits: bool


class Search:
    def __init__(self, recipe: Recipe, sizes: Mapping[str, PartSize], cluster: Cluster, workload: Workload):
        self.cluster, self.recipe = fit_to(cluster, recipe)
        self.sizes, self.workload, self.room = sizes, workload, usable_bytes(cluster.gpu.memory)
        check_given(recipe.parallel, sizes)
        batch = workload.batches[0]
        smallest = min(int(batch.tokens_of(name).min()) for name in (BACKBONE, *batch.items))
        options = Options(self.recipe.parallel, sizes, self.cluster, smallest)
        self.estimator = Estimator(self.recipe, WorkModel(self.recipe, sizes, self.cluster, workload))
        self.spaces = {each: _space_of(each, options, self.estimator) for each in options.strategies()}
        self.pending: dict[Choice, Estimate] = {}
        self.seen: dict[Choice, Estimate] = {}
        self.trials: dict[Choice, Trial] = {}
        self.checked: set[Choice] = set()
        self.estimate_error = EstimateError()
        self.larger: dict[tuple[object, ...], float] = {}
        """For each family, the factor by which activations that did not fit exceeded their estimate."""
        self.spent = 0.0

    def choices(self, room: float) -> list[Choice]:
        return list(self._choices(room))

    def seems_to_fit(self, share: float = 1.0) -> bool:
        """Whether any choice seems to fit in this share of the room."""
        return any(self._choices(share * self.room))

    def _choices(self, room: float) -> Iterator[Choice]:
        allowed: dict[tuple[object, ...], bool] = {}
        for choice in (each for space in self.spaces.values() for each in space.choices(room)):
            # Nothing else about it can conflict with the recipe's other keys.
            kind = choice.family, *(each.sharding for _, each in choice.parts)
            if kind not in allowed:
                allowed[kind] = self._runnable(choice) is not None
            if allowed[kind]:
                yield choice

    def plainest_first(self, effort: float = EFFORT) -> list[Trial]:
        """Like `run`, but leads with the plan that has the fewest techniques among the nearly best."""
        self.run(effort * (1 - _SHARE_FOR_PLAINER), 2 * effort)
        effort = max(effort, self.spent + effort * _SHARE_FOR_PLAINER)
        while chosen := self._plainest():
            self._offer_choices(self.spaces[chosen.choice.strategy].variants(chosen.choice))
            if estimate := self._next(effort, plainer_than=chosen) or self._recomputing_less(chosen, effort):
                self._try(estimate)
            elif not (self._check(self._best()) or self._check(chosen)):
                break
        return sorted(self.trials.values(), key=lambda each: (each is not chosen, _merit(each)))

    def run(self, effort: float = EFFORT, most_effort: float | None = None) -> list[Trial]:
        """Returns the simulated choices, with those that fit first and in order of their speed."""
        self._offer(_leading(map(self.estimator, self.choices(self.room))))
        while True:
            # Where nothing has fitted yet, it is worth going on for longer.
            while self.spent < (effort if self._best() else most_effort or 2 * effort) and (
                estimate := self._next(effort)
            ):
                self._try(estimate)
            if not self._best() and (smallest := self._smallest()) and smallest.choice not in self.trials:
                self._try(smallest)
            if not self._check(self._best()):
                return sorted(self.trials.values(), key=_merit)

    def _check(self, trial: Trial | None) -> bool:
        """Checks a trial's memory on the heavy batch. Returns False if that was done before."""
        if not trial or trial.choice in self.checked:
            return False
        self.checked.add(trial.choice)
        self._record(
            self.estimator(trial.choice), trial.prediction.with_room_for(self.workload.heavy, self.cluster)
        )
        return True

    def simulate(self, choice: Choice) -> Prediction | None:
        """Simulates a choice, or returns None if it conflicts with the recipe."""
        recipe = self._runnable(choice)
        return predict(recipe, self.sizes, self.cluster, self.workload.batches) if recipe else None

    def _runnable(self, choice: Choice) -> Recipe | None:
        recipe = choice.applied_to(self.recipe)
        runs = is_consistent(recipe) and recipe.parallel.settled_strategy == choice.strategy
        return recipe if runs else None

    def _smallest(self) -> Estimate | None:
        """The last resort. Of all that were listed, it leaves the most room for errors in its activations."""
        most = self._affordable()
        return min(
            (each for each in self.seen.values() if self._least_effort(each.choice) <= most),
            key=lambda each: each.activations / max(self.room - each.state, 1.0),
            default=None,
        )

    def _affordable(self) -> float:
        """The most effort for one prediction while nothing fits. Some choice is always within it."""
        return max(_MOST_EFFORT_OF_ONE, 2 * min(map(self._least_effort, self.seen), default=0.0))

    def _best(self) -> Trial | None:
        fitting = (each for each in self.trials.values() if each.fits)
        return min(fitting, key=_merit, default=None)

    def _plainest(self) -> Trial | None:
        if not (best := self._best()):
            return None
        slowest = AS_GOOD * best.prediction.step_s
        good = (each for each in self.trials.values() if each.fits and each.prediction.step_s <= slowest)
        return min(good, key=lambda each: (each.choice.techniques, _merit(each)))

    def _offer(self, estimates: Iterable[Estimate]) -> None:
        for each in estimates:
            if each.choice not in self.seen:
                self.seen[each.choice] = self.pending[each.choice] = each

    def _next(self, effort: float, plainer_than: Trial | None = None) -> Estimate | None:
        """The one that might be quickest, if it might beat the best, or be plainer and as good."""
        best, estimates = self._best(), list(self.pending.values())
        if not estimates:
            return None
        bounds = self.estimate_error.least_factors(list(self.pending)) * [each.seconds for each in estimates]
        fitted = {
            each.choice.but_for_recomputation: each.choice for each in self.trials.values() if each.fits
        }
        most = effort - self.spent if best else self._affordable()
        for at in np.argsort(bounds, kind="stable").tolist():
            estimate, choice = estimates[at], estimates[at].choice
            if best and bounds[at] > _DOUBT * best.prediction.step_s:
                break
            if best and plainer_than and not _might_replace(choice, bounds[at], plainer_than, best):
                continue
            if (twin := fitted.get(choice.but_for_recomputation)) and choice.recomputes_no_less(twin):
                continue
            if self._least_effort(choice) > most:
                continue
            del self.pending[choice]
            factor = self.larger.get(choice.family, 1.0 if best else self._worst_factor(choice))
            if estimate.state + factor * estimate.activations <= self.room:
                return estimate
            self._offer_choices(
                [self.spaces[choice.strategy].fitting(choice.backbone, choice.tokens, self.room, factor)]
            )
        has_grown = not self.pending.keys() <= {each.choice for each in estimates}
        return self._next(effort, plainer_than) if has_grown else None

    def _recomputing_less(self, chosen: Trial, effort: float) -> Estimate | None:
        """The quickest plainer one of its family that might be as good, though it seems not to fit."""
        own, best = chosen.choice, self._best()
        if not best or all(each.recompute in (None, "none") for _, each in own.parts):
            return None
        plainer = [
            self.estimator(each)
            for each in self._nearly_fitting
            if each.family == own.family and each.techniques < own.techniques and each not in self.seen
        ]
        for estimate in sorted(plainer, key=lambda each: each.seconds):
            choice = estimate.choice
            bound = self.estimate_error.least_factors([choice])[0] * estimate.seconds
            if (
                _might_replace(choice, bound, chosen, best)
                and self._least_effort(choice) <= effort - self.spent
            ):
                self.seen[choice] = estimate
                return estimate
        return None

    @cached_property
    def _nearly_fitting(self) -> list[Choice]:
        return self.choices(_OVERESTIMATE * self.room)

    def _worst_factor(self, choice: Choice) -> float:
        """Until something fits, a choice must leave room for the worst that its kind has shown."""
        kin = (
            self.larger[each.family]
            for each in self.trials
            if each.family in self.larger
            and (each.strategy, each.backbone.pp > 1) == (choice.strategy, choice.backbone.pp > 1)
        )
        return max(kin, default=1.0)

    def _least_effort(self, choice: Choice) -> float:
        """A lower bound on the effort to order and simulate a pipeline's passes and messages."""
        backbone = choice.backbone
        passes = (
            2 * self.estimator.microbatches(backbone, choice.tokens) * backbone.pp * backbone.virtual_stages
        )
        return 6 * passes * len(self.workload.batches)

    def _offer_choices(self, choices: Iterable[Choice | None]) -> None:
        self._offer(self.estimator(choice) for choice in choices if choice and choice not in self.seen)

    def _try(self, estimate: Estimate) -> None:
        if prediction := self.simulate(estimate.choice):
            items = sum(
                len(each.tokens_of(name))
                for each in self.workload.batches
                for name in (BACKBONE, *each.items)
            )
            self.spent += _EFFORT_TO_BEGIN + _EFFORT_PER_ITEM * items + prediction.actions
            self.estimate_error.learn(estimate.choice, estimate.seconds, prediction.step_s)
            self._record(estimate, prediction)

    def _record(self, estimate: Estimate, prediction: Prediction) -> None:
        choice, space = estimate.choice, self.spaces[estimate.choice.strategy]
        trial = self.trials[choice] = Trial(choice, prediction, prediction.peak_bytes <= self.room)
        if not trial.fits:
            factor = (prediction.peak_bytes - estimate.state) / max(estimate.activations, 1.0)
            self.larger[choice.family] = max(self.larger.get(choice.family, 1.0), factor)
            self._offer_choices([space.fitting(choice.backbone, choice.tokens, self.room, factor)])
        best = self._best()
        if not (trial.fits and best) or prediction.step_s <= _CLOSE * best.prediction.step_s:
            self._offer_choices(space.variants(choice))


def _space_of(strategy: Strategy, options: Options, estimator: Estimator) -> SharedDevices | Orchestration:
    return (Orchestration if strategy.placement == "separate" else SharedDevices)(
        strategy, options, estimator
    )


def _might_replace(choice: Choice, bound: float, chosen: Trial, best: Trial) -> bool:
    if choice.techniques == chosen.choice.techniques:
        return bound < chosen.prediction.step_s
    return choice.techniques < chosen.choice.techniques and bound <= AS_GOOD * best.prediction.step_s


def _merit(trial: Trial) -> tuple[bool, float, bool]:
    return not trial.fits, trial.prediction.step_s, trial.choice.strategy.assignment != "joint"


def _leading(estimates: Iterable[Estimate]) -> Sequence[Estimate]:
    """Keeps each family's quickest choices, and those with fewer activations in case these do not fit."""
    families: dict[tuple[object, ...], dict[tuple[float, float], Estimate]] = {}
    for each in estimates:
        # Budgets that pack alike give the same estimate.
        families.setdefault(each.choice.family, {}).setdefault((each.seconds, each.state), each)
    leading = []
    for members in families.values():
        least = float("inf")
        for place, each in enumerate(sorted(members.values(), key=lambda each: each.seconds)):
            if place < _KEPT_OF_A_FAMILY or each.activations < least:
                leading.append(each)
            least = min(least, each.activations)
    return leading
