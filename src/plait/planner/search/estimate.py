"""A choice's step time and memory by formula. They only decide what is worth simulating."""

import math
from dataclasses import dataclass, replace
from functools import cache

from plait.core.parts import BACKBONE, ENCODERS, GENERATORS
from plait.cost.memory import usable_bytes
from plait.planner.budgets import held_bytes, in_flight
from plait.planner.search.choice import Choice
from plait.planner.search.work import Work, WorkModel
from plait.recipe import Layout, Recipe
from plait.strategies import Strategy

# Of a pipeline's waits, and of a TP group's gaps: what other parts' work can fill.
_FILLED_WAITS, _FILLED_GAPS = 0.8, 0.4
# An item stalls a pipeline for as long as it outlasts this many microbatches, or for a share of that time.
_MICROBATCHES_OF_SLACK, _FELT_BY_AUTO = 1.0, 0.25
# Of an encoder's time. It is not only recomputed, but too late to fill any wait.
_LOST_IN_A_PIPELINE = 1.3
# Of a step, for each further stage on a device. More messages leave less slack.
_LOST_PER_CHUNK = 0.002


@dataclass(frozen=True)
class Estimate:
    choice: Choice
    seconds: float
    state: float
    activations: float
    """Bytes on the fullest device, as is the `state`."""


def holds_apart(strategy: Strategy, backbone: Layout) -> bool:
    """Whether a device has an encoder's blocks in place of the backbone's, rather than beside them."""
    return strategy.placement == "chained" and backbone.pp > 1 and backbone.virtual_stages == 1


class Estimator:
    def __init__(self, recipe: Recipe, work: WorkModel) -> None:
        self.recipe, self.work, self.devices = recipe, work, len(work.cluster)
        self.overlaps, self.weights = cache(self._overlaps), cache(work.budgets.state_bytes)
        self.token_bytes = cache(work.budgets.token_bytes)

    def __call__(self, choice: Choice) -> Estimate:
        needs = [
            self.needs(choice.strategy, name, each, choice.backbone, choice.tokens)
            for name, each in choice.parts
        ]
        if choice.strategy.placement == "separate":
            return Estimate(choice, self._separate(choice), *max(needs, key=sum))
        state, activations = zip(*needs, strict=True)
        seconds = self._flat(choice) if choice.backbone.pp == 1 else self._pipelined(choice)
        seconds += self._lacking_room(choice, sum(state), activations[list(choice.layouts).index(BACKBONE)])
        together = max if holds_apart(choice.strategy, choice.backbone) else sum
        return Estimate(choice, seconds, sum(state), together(activations))

    def of(self, strategy: Strategy, name: str, layout: Layout, tokens: int) -> Work:
        return self.work.of(name, layout, tokens, self.overlaps(strategy))

    def holding_up(
        self, strategy: Strategy, name: str, layout: Layout, backbone: Layout, tokens: int
    ) -> float:
        """The seconds for which a pipeline waits on a phase's long items. Where bubbles are filled, less."""
        work = self.of(strategy, BACKBONE, backbone, tokens)
        slack = _MICROBATCHES_OF_SLACK * work.seconds / (work.passes * backbone.pp)
        overrun = self.work.overrun(name, layout, slack) / (backbone.dp or 1)
        return overrun * (_FELT_BY_AUTO if strategy.order == "bubble_filling" else 1)

    def microbatches(self, backbone: Layout, tokens: int) -> int:
        return math.ceil(self.work.passes(BACKBONE, tokens) / (backbone.dp or 1))

    def needs(
        self, strategy: Strategy, name: str, layout: Layout, backbone: Layout, tokens: int
    ) -> tuple[float, float]:
        """The bytes of a phase's state on one device, and of its activations."""
        work = self.work
        microbatches = self.microbatches(backbone, tokens)
        kept, working = self.token_bytes(name, layout)
        state = self.weights(name, layout)
        largest = work.largest(name)
        own = work.tokens(name) / (layout.dp or 1)
        each, flying = min(tokens, max(own, largest)), min(microbatches, backbone.pp * in_flight(backbone))
        if name == BACKBONE:
            each = min(each, max(largest, own / microbatches))
            held = each * flying + max(0, largest - each)
            return state, held * kept / layout.pp + max(each, largest) * working
        held = max(largest, min(each, own / microbatches))
        # The share of a replica's samples whose items wait for their gradients at once.
        window = (
            1.0
            if strategy.order == "encoder_pipelines"
            else min(1.0, (flying + (strategy.placement == "separate")) / microbatches)
        )
        waiting = work.crowd(name, window / (backbone.dp or 1)) * (backbone.dp or 1) / (layout.dp or 1)
        if name not in ENCODERS or strategy.order in ("bubble_filling", "phase_by_phase"):
            waiting = 0.0
        if strategy.placement == "chained" and backbone.pp > 1:
            share = self._share_of_a_stage(strategy, name, layout, backbone, tokens)
            return state / backbone.pp, max(held, waiting) * kept * share + held * working
        if strategy.placement == "chained":
            waiting = 0.0
        return state, max(held, waiting) * kept / layout.pp + held * working

    def _lacking_room(self, choice: Choice, state: float, backbones: float) -> float:
        """The seconds that are lost where encoders cannot hold their activations until the gradients come."""
        backbone, fills_bubbles = (
            choice.backbone,
            choice.strategy.order == "bubble_filling" and choice.backbone.pp > 1,
        )
        if not (fills_bubbles or choice.strategy.order == "phase_by_phase"):
            return 0.0
        encoders = [
            (name, each) for name, each in choice.parts if name in ENCODERS and name in self.work.trainable
        ]
        room = held_bytes(usable_bytes(self.work.cluster.gpu.memory) - state, backbones) / max(
            1, len(encoders)
        )
        waiting = (
            min(1.0, 2 * backbone.pp / self.microbatches(backbone, choice.tokens)) if fills_bubbles else 1.0
        )
        lost = 0.0
        for name, layout in encoders:
            wanted = (
                waiting
                * self.work.tokens(name)
                * self.token_bytes(name, layout)[0]
                / ((layout.dp or 1) * layout.pp)
            )
            seconds = self.of(choice.strategy, name, layout, choice.tokens).seconds * layout.tp / self.devices
            lost += seconds * max(0.0, 1 - max(room, 0.0) / wanted) if wanted else 0.0
        return lost * (_LOST_IN_A_PIPELINE if fills_bubbles else 1 / 3)

    def _share_of_a_stage(
        self, strategy: Strategy, name: str, layout: Layout, backbone: Layout, tokens: int
    ) -> float:
        """The share of a phase that one device of a monolithic pipeline has."""
        own, whole = (
            self.of(strategy, *each, tokens).seconds for each in ((name, layout), (BACKBONE, backbone))
        )
        return min(1.0, (own + whole) / (backbone.pp * own)) if own else 1.0

    def _overlaps(self, strategy: Strategy) -> bool:
        return bool(replace(self.recipe.parallel, strategy=strategy.name).with_preset().schedule.overlap)

    def _flat(self, choice: Choice) -> float:
        strategy, loads, tails, ending = choice.strategy, [], [], 0.0
        for name, layout in choice.parts:
            work, replicas = self.of(strategy, name, layout, choice.tokens), layout.dp or 1
            load = work.seconds / replicas
            if strategy.assignment == "round_robin":
                load *= self.work.imbalance(name, choice.backbone.dp or 1)
            gather, reduce = self.work.exchanging(name, layout)
            if layout.sharding == "full":
                load = self._sharded(name, load, math.ceil(work.passes / replicas), gather, reduce)
            else:
                ending += (gather + reduce) * (0.5 if name == BACKBONE and strategy.fills_bubbles else 1)
            loads.append(load)
            tails.append(work.longest)
            ending += self.work.updating(name, layout)
        if strategy.order == "phase_by_phase":
            return sum(map(max, loads, tails)) + ending
        return max(sum(loads), *tails) + ending

    def _sharded(self, name: str, load: float, passes: float, gather: float, reduce: float) -> float:
        if not self.work.cluster.gpu.hides_transfers:
            return load + passes * (2 * gather + reduce)
        ways = (load / 3, passes * gather), (2 * load / 3, passes * (gather + reduce))
        return sum(max(way) + min(way) / self.work.sizes[name].blocks for way in ways)

    def _backbone(self, choice: Choice) -> tuple[Work, float, float]:
        """The backbone's work, the seconds of its busiest device, and the seconds of the bubble."""
        layout, tokens = choice.backbone, choice.tokens
        work = self.of(choice.strategy, BACKBONE, layout, tokens)
        microbatches = self.microbatches(layout, tokens)
        replicas = layout.dp or 1
        imbalance = (
            self.work.imbalance(BACKBONE, replicas) if choice.strategy.assignment == "round_robin" else 1.0
        )
        whole = max(work.seconds / replicas * imbalance, work.longest)
        if layout.sharding == "full":
            gather, reduce = (each * layout.pp for each in self.work.exchanging(BACKBONE, layout))
            whole = self._sharded(BACKBONE, whole, microbatches, gather, reduce)
        busy = whole / layout.pp * self.work.skew(layout.pp, layout.virtual_stages)
        # A sample longer than a microbatch holds the pipeline up for its own length.
        microbatch = max(whole / microbatches, (whole / microbatches + work.longest) / 2)
        bubble = (layout.pp - 1) * microbatch / (layout.pp * layout.virtual_stages)
        bubble += busy * _LOST_PER_CHUNK * (layout.virtual_stages - 1)
        return (
            work,
            busy,
            max(
                bubble, microbatch + (microbatches - 1) * busy / (microbatches * layout.virtual_stages) - busy
            ),
        )

    def _ending(self, name: str, layout: Layout) -> float:
        exchanging = 0.0 if layout.sharding == "full" else sum(self.work.exchanging(name, layout))
        return self.work.updating(name, layout) + exchanging

    def _pipelined(self, choice: Choice) -> float:
        backbone, strategy = choice.backbone, choice.strategy
        work, busy, bubble = self._backbone(choice)
        ending, others, longest, own_ending, held_up = self._ending(BACKBONE, backbone), 0.0, 0.0, 0.0, 0.0
        for name, layout in choice.parts:
            if name != BACKBONE:
                each = self.of(strategy, name, layout, choice.tokens)
                imbalance = (
                    1.0 if strategy.assignment == "joint" else self.work.imbalance(name, backbone.dp or 1)
                )
                others += each.seconds * layout.tp / self.devices * imbalance
                longest = max(longest, each.longest)
                own_ending += self._ending(name, layout)
                held_up += self.holding_up(strategy, name, layout, backbone, choice.tokens)
        if strategy.placement == "chained":
            return (busy + bubble) * (1 + others / busy) + max(longest, held_up / 2) + ending
        mean = work.seconds * backbone.tp / self.devices
        gaps = work.stalled * backbone.tp / self.devices if self.work.cluster.gpu.hides_transfers else 0.0
        hidden = _FILLED_WAITS * (busy - mean + bubble + ending) + _FILLED_GAPS * gaps
        # Waits fill ever less well. Only the replicas' transfers hide the first item and the last.
        exposed = (others**3 + hidden**3) ** (1 / 3) - hidden + others / 10
        return (
            busy + bubble + ending + own_ending + min(others, exposed) + max((longest - ending) / 2, held_up)
        )

    def _separate(self, choice: Choice) -> float:
        """DistTrain's objective: one microbatch through every stage, and the slowest stage for the rest."""
        _, busy, bubble = self._backbone(choice)
        microbatches, loads, warm_up, longest = (
            self.microbatches(choice.backbone, choice.tokens),
            [busy],
            bubble,
            0.0,
        )
        for name, layout in choice.parts:
            if name in (*ENCODERS, *GENERATORS):
                work = self.of(choice.strategy, name, layout, choice.tokens)
                loads.append(work.seconds / ((layout.dp or 1) * layout.pp))
                warm_up += layout.pp * loads[-1] / microbatches
                held_up = self.holding_up(choice.strategy, name, layout, choice.backbone, choice.tokens)
                longest = max(longest, work.longest / 2, held_up)
        ending = max(self._ending(*each) for each in choice.parts)
        return warm_up + (busy + (microbatches - 1) * max(loads)) / microbatches + longest + ending
