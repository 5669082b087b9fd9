"""DistTrain's orchestration: enumerate the degrees, solve for each part's share of the devices, and round."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import product

import numpy as np
from numpy.typing import NDArray

from plait.core.parts import BACKBONE
from plait.planner.layouts import Layouts, devices_of
from plait.planner.search.choice import Choice
from plait.planner.search.estimate import Estimator
from plait.planner.search.options import Options
from plait.recipe import Layout
from plait.strategies import Strategy

Floats = NDArray[np.float64]
# A rank compiles its whole replica group's step, which takes too long for a larger one.
_REPLICA_GROUP_DEVICES = 160
# For each of the backbone's degrees and microbatches: the solutions that are rounded.
_ROUNDED = 8
_OTHERS_DEPTHS = (1, 2, 4, 8)


def shares(backbone: float, others: Sequence[float], microbatches: Floats) -> Floats:
    """Each part's share of the devices, for each count of microbatches. The backbone's share is first.

    They minimise the sum of the others' stage times, plus the slowest stage's per further microbatch. At the
    optimum the larger parts' stages are equally slow. One with less work than a threshold is quicker, and its
    devices go with the root of its work.
    """
    threshold = backbone / np.maximum(microbatches - 1, 1e-9)
    work, weight = np.full_like(threshold, backbone), np.maximum(microbatches - 1, 1e-9)
    for each in sorted(others, reverse=True):
        slowest = each > threshold
        work, weight = work + each * slowest, weight + slowest
        threshold = work / weight
    devices = np.array(
        [np.full_like(work, backbone), *(np.maximum(each, np.sqrt(each * threshold)) for each in others)]
    )
    return devices / devices.sum(axis=0)


class Orchestration:
    def __init__(self, strategy: Strategy, options: Options, estimator: Estimator) -> None:
        self.strategy = strategy
        self.options, self.estimator, self.devices = options, estimator, len(options.cluster)
        self.candidates = cache(self._candidates)

    def choices(self, room: float) -> Iterator[Choice]:
        options = self.options
        for tp, tokens in product(options.widths(BACKBONE), options.tokens()):
            for layout in options.layouts(BACKBONE, self.strategy, tp, 1, pipelined=True):
                for backbone in self._solutions(layout, tokens, room):
                    if choice := self.fitting(backbone, tokens, room):
                        yield choice

    def fitting(self, backbone: Layout, tokens: int, room: float, factor: float = 1.0) -> Choice | None:
        """Each other part has devices of its own, and so takes its quickest layout that fits there."""
        options = self.options
        entries = dict.fromkeys(options.others, 0)
        while all(
            entry < len(self.candidates(name, backbone.tp, backbone.pp, tokens))
            for name, entry in entries.items()
        ):
            others = {
                name: self.candidates(name, backbone.tp, backbone.pp, tokens)[entry]
                for name, entry in entries.items()
            }
            if not (choice := self.assemble(backbone, others, tokens)):
                widest = max(
                    others,
                    key=lambda name: 0 if options.given(name) else devices_of(others[name]),
                    default="",
                )
                if not widest or options.given(widest) or devices_of(others[widest]) == 1:
                    return None
                entries[widest] += 1
                continue
            needs = {
                name: self.estimator.needs(self.strategy, name, each, backbone, tokens)
                for name, each in choice.parts
            }
            over = [name for name, (state, held) in needs.items() if state + factor * held > room]
            if not over or BACKBONE in over:
                return None if over else choice
            entries |= {name: entries[name] + 1 for name in over}
        return None

    def variants(self, choice: Choice) -> Iterator[Choice | None]:
        """The choices that differ in the backbone's virtual stages or `dp`, or in another part's layout."""
        backbone, tokens = choice.backbone, choice.tokens
        given = {name: (self.options.given(name) or Layout()).dp for name in choice.layouts}
        others = {name: replace(each, dp=given[name]) for name, each in choice.parts if name != BACKBONE}
        for chunks in self.options.chunks(backbone.pp):
            yield self.assemble(replace(backbone, virtual_stages=chunks), others, tokens)
        for replicas in () if given[BACKBONE] else {max(1, (backbone.dp or 1) + step) for step in (-1, 1)}:
            yield self.assemble(replace(backbone, dp=replicas), others, tokens)
        for name in others:
            for layout in self.candidates(name, backbone.tp, backbone.pp, tokens):
                yield self.assemble(backbone, others | {name: layout}, tokens)

    def assemble(self, backbone: Layout, others: Layouts, tokens: int) -> Choice | None:
        """The devices that the backbone leaves go, a replica per group, to whichever part is slowest."""
        open_ = {name: each for name, each in others.items() if each.dp is None}
        left = (
            self.devices - devices_of(backbone) - sum(devices_of(each) for each in others.values() if each.dp)
        )
        least, replicas = sum(map(devices_of, open_.values())), backbone.dp or 1
        counts = [each for each in range(1, replicas + 1) if replicas % each == 0 and each * least <= left]
        if not counts:
            return None
        groups = next((each for each in counts if self.devices <= each * _REPLICA_GROUP_DEVICES), counts[-1])
        if (
            open_
            and self.devices > 2 * groups * _REPLICA_GROUP_DEVICES
            and replicas > groups
            and not self.options.given(BACKBONE)
        ):
            return None
        seconds = {
            name: self.estimator.of(self.strategy, name, each, tokens).seconds / each.pp
            for name, each in open_.items()
        }
        spread = _hand_out(
            left // groups - least, seconds, {name: devices_of(each) for name, each in open_.items()}
        )
        layouts = others | {name: replace(open_[name], dp=groups * count) for name, count in spread.items()}
        return Choice.of(self.strategy, {BACKBONE: backbone, **layouts}, tokens)

    def _solutions(self, layout: Layout, tokens: int, room: float) -> Iterator[Layout]:
        options, estimator, devices = self.options, self.estimator, self.devices
        work = estimator.of(self.strategy, BACKBONE, layout, tokens)
        whole, others = work.seconds * layout.tp, []
        for name in options.others:
            quickest = self.candidates(name, layout.tp, 1, tokens)[0]
            others.append(estimator.of(self.strategy, name, quickest, tokens).seconds * quickest.tp)
        replicas = np.array([layout.dp]) if layout.dp else np.arange(1, devices // layout.tp + 1)
        microbatches = np.ceil(work.passes / replicas)
        split, depths = shares(whole, others, microbatches), options.depths(BACKBONE)
        # Each depth beside the solution's, and the least that fits.
        spare = devices - sum(devices_of(options.given(name) or Layout()) for name in options.others)
        open_ = any(not (options.given(name) or Layout()).dp for name in options.others)
        exact = np.minimum(devices * split[0] if open_ else spare, spare) / (layout.tp * replicas)
        fitting = [pp for pp in depths if self._fits(layout, pp, tokens, room)]
        if not fitting:
            return
        stages = np.concatenate([np.floor(exact), np.ceil(exact)]).clip(fitting[0], fitting[-1])
        replicas, microbatches, split = np.tile(replicas, 2), np.tile(microbatches, 2), np.tile(split, 2)
        own = layout.tp * replicas * stages
        left = devices - own
        # The others keep their shares of what rounding leaves them.
        loads = [
            each * (1 - split[0]) / (np.maximum(left, 1e-9) * share)
            for each, share in zip(others, split[1:], strict=True)
            if each
        ]
        slowest = np.max([whole / own, *loads], axis=0)
        seconds = (stages * whole / own + sum(loads) + (microbatches - 1) * slowest) / microbatches
        ranked = (at for at in np.argsort(seconds, kind="stable").tolist() if own[at] <= spare)
        found: dict[tuple[int, int], None] = {}
        for at in ranked:
            found[int(replicas[at]), int(stages[at])] = None
            if len(found) == _ROUNDED:
                break
        for dp, pp in found:
            yield replace(layout, dp=dp, pp=pp, virtual_stages=options.chunks(pp)[0])

    def _fits(self, layout: Layout, pp: int, tokens: int, room: float) -> bool:
        """Whether the backbone fits at this depth, with as many replicas as there could be."""
        deep = Layout(
            layout.dp or max(1, self.devices // (layout.tp * pp)),
            layout.tp,
            pp,
            1,
            layout.recompute,
            layout.sharding,
            layout.sequence_parallel,
        )
        return sum(self.estimator.needs(self.strategy, BACKBONE, deep, deep, tokens)) <= room

    def _candidates(self, name: str, width: int, depth: int, tokens: int) -> list[Layout]:
        """A part's layouts from the quickest on, beside a backbone of these degrees."""
        options = self.options
        depths = [pp for pp in options.depths(name) if pp in _OTHERS_DEPTHS or options.given(name)]
        layouts = [
            layout
            for tp, pp in product(options.widths(name), depths)
            for layout in options.layouts(name, self.strategy, tp, pp, pipelined=True)
        ]

        def seconds(layout: Layout) -> tuple[bool, int, float]:
            work = self.estimator.of(self.strategy, name, layout, tokens)
            backbone = Layout(max(1, self.devices // (width * depth)), width, depth)
            held_up = self.estimator.holding_up(self.strategy, name, layout, backbone, tokens)
            return layout.sharding == "full", layout.pp, work.seconds * layout.tp / self.devices + held_up

        return sorted(layouts, key=seconds)


def _hand_out(devices: int, seconds: Mapping[str, float], sizes: Mapping[str, int]) -> dict[str, int]:
    """Gives each part one replica, and each further replica to the slowest part."""
    counts = dict.fromkeys(seconds, 1)
    while wanting := [name for name in counts if seconds[name] and sizes[name] <= devices]:
        slowest = max(wanting, key=lambda name: seconds[name] / counts[name])
        counts[slowest] += 1
        devices -= sizes[slowest]
    return counts
