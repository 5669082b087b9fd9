"""Plans on shared devices. As in Optimus, each backbone layout gets the best others that fit beside it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import product
from typing import TypeVar

from plait.core.parts import BACKBONE, ENCODERS
from plait.planner.layouts import widths
from plait.planner.search.choice import Choice
from plait.planner.search.estimate import Estimator, holds_apart
from plait.planner.search.options import Options
from plait.recipe import Layout
from plait.strategies import Strategy

T = TypeVar("T")
Others = tuple[tuple[str, Layout], ...]
# Of a part's time, for each further stage. It has no term in the estimate, but costs messages and slack.
_STAGE_PENALTY = 0.01


class SharedDevices:
    def __init__(self, strategy: Strategy, options: Options, estimator: Estimator) -> None:
        self.strategy = strategy
        self.options = options
        self.estimator = estimator
        self.devices = len(options.cluster)
        # Chained parts are searched beside joint balancing only for the sharded weights that they allow.
        is_joint = options.parallel.settled_strategy.assignment == "joint"
        self.only_sharded = is_joint and strategy.placement == "chained"
        self.candidates, self.of_part = cache(self._candidates), cache(self._of_part)

    def choices(self, room: float) -> Iterator[Choice]:
        for backbone, tokens in product(self._backbones(), self.options.tokens()):
            if choice := self.fitting(backbone, tokens, room):
                yield choice

    def fitting(self, backbone: Layout, tokens: int, room: float, factor: float = 1.0) -> Choice | None:
        """Adds the other parts' quickest layouts that fit, with activations scaled by `factor`."""
        state, activations = self.estimator.needs(self.strategy, BACKBONE, backbone, backbone, tokens)
        if state + factor * activations > room:
            return None
        apart = holds_apart(self.strategy, backbone)
        for others, own_state, own in self.candidates(backbone.tp, backbone.pp, tokens):
            held = max(activations, own) if apart else activations + own
            if state + own_state + factor * held <= room and (
                choice := self.assemble(backbone, others, tokens)
            ):
                return choice
        return None

    def assemble(self, backbone: Layout, others: Others, tokens: int) -> Choice | None:
        layouts = {BACKBONE: backbone, **dict(others)}
        degrees = {(each.tp, each.pp) for name, each in others if name in ENCODERS}
        if (self.strategy.ties_encoders and len(degrees) > 1) or not self.options.keeps_given(
            layouts, self.strategy
        ):
            return None
        if self.only_sharded and all(each.sharding != "full" for each in layouts.values()):
            return None
        return Choice.of(self.strategy, layouts, tokens)

    def variants(self, choice: Choice) -> Iterator[Choice | None]:
        """The choices that differ in one other part's layout, or in all encoders' if those are tied."""
        backbone, others = choice.backbone, {name: each for name, each in choice.parts if name != BACKBONE}
        for name in others:
            for layout in self.of_part(name, backbone.tp, backbone.pp):
                alike = [
                    each for each in others if self.strategy.ties_encoders and {each, name} <= set(ENCODERS)
                ]
                changed = {
                    each: replace(others[each], dp=layout.dp, tp=layout.tp, pp=layout.pp) for each in alike
                }
                yield self.assemble(
                    backbone, tuple((others | changed | {name: layout}).items()), choice.tokens
                )

    def _covering(self, layout: Layout) -> Iterator[Layout]:
        replicas, left = divmod(self.devices, layout.tp * layout.pp)
        if (
            not left
            and layout.dp in (None, replicas)
            and (replicas > 1 or layout.sharding != "full" or self.options.parallel.layout.shards)
        ):
            yield replace(layout, dp=replicas)

    def _backbones(self) -> Iterator[Layout]:
        options = self.options
        for tp, pp in product(options.widths(BACKBONE), options.depths(BACKBONE)):
            if self.devices % (tp * pp) == 0 and (pp == 1 or self.strategy.placement != "replicated"):
                for layout, chunks in product(
                    options.layouts(BACKBONE, self.strategy, tp, pp, pp > 1), options.chunks(pp)
                ):
                    yield from self._covering(replace(layout, virtual_stages=chunks))

    def _of_part(self, name: str, tp: int, pp: int) -> list[Layout]:
        """All that can stand beside a backbone of these degrees."""
        options, strategy = self.options, self.strategy
        if strategy.placement == "chained":
            degrees = [(max(each for each in widths(options.sizes[name]) if tp % each == 0), 1)]
            following = options.layouts(name, strategy, *degrees[0], pp > 1)
            return [replace(each, dp=self.devices // (pp * each.tp)) for each in following]
        degrees = [
            (width, depth)
            for width, depth in product(options.widths(name), options.depths(name))
            if (strategy.placement == "replicated" or tp % width == 0) and pp % depth == 0
        ]
        return [
            covering
            for each in degrees
            for layout in options.layouts(name, strategy, *each, pp > 1)
            for covering in self._covering(layout)
        ]

    def _candidates(self, tp: int, pp: int, tokens: int) -> Sequence[tuple[Others, float, float]]:
        """The other parts' layouts with their bytes: from the quickest on, each smaller than the last."""
        estimator = self.estimator
        strategy = self.strategy
        backbone = Layout(self.devices // (tp * pp), tp, pp)
        entries: list[tuple[float, Others, float, float]] = [(0.0, (), 0.0, 0.0)]
        for name in self.options.others:
            own = [
                (
                    self._seconds(name, layout, backbone, tokens),
                    layout,
                    *estimator.needs(strategy, name, layout, backbone, tokens),
                )
                for layout in self.of_part(name, tp, pp)
            ]
            entries = [
                (seconds + more, (*others, (name, layout)), state + own_state, held + own_held)
                for seconds, others, state, held in entries
                for more, layout, own_state, own_held in (
                    own if strategy.ties_encoders else _pareto_front(own)
                )
                if not strategy.ties_encoders
                or all((each.tp, each.pp) == (layout.tp, layout.pp) for _, each in others if name in ENCODERS)
            ]
        return [(others, state, held) for _, others, state, held in _pareto_front(entries)]

    def _seconds(self, name: str, layout: Layout, backbone: Layout, tokens: int) -> float:
        """The seconds that a part adds to a step if none of its work is hidden."""
        estimator = self.estimator
        work = estimator.of(self.strategy, name, layout, tokens)
        held_up = (
            estimator.holding_up(self.strategy, name, layout, backbone, tokens) if backbone.pp > 1 else 0.0
        )
        seconds = work.seconds * layout.tp / self.devices * (1 + _STAGE_PENALTY * (layout.pp - 1))
        seconds += max(work.longest / 2, held_up)
        moving = sum(estimator.work.exchanging(name, layout))
        if layout.sharding != "full":
            return seconds + moving
        # Each pass gathers the weights twice, beside its computing.
        return max(seconds + moving, 1.5 * moving * work.passes / (layout.dp or 1))


def _pareto_front(entries: Sequence[tuple[float, T, float, float]]) -> list[tuple[float, T, float, float]]:
    front: list[tuple[float, T, float, float]] = []
    for entry in sorted(entries, key=lambda entry: entry[0]):
        if not front or sum(entry[2:]) < sum(front[-1][2:]):
            front.append(entry)
    return front
