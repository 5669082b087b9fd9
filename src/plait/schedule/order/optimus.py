"""Optimus: the encoders run in the bubbles of the backbone's pipeline.

As in the paper, the search takes every microbatch to cost the same. It splits them among the encoders'
replicas, and decides which are encoded before the backbone starts. `fill_bubbles` does the rest.
"""

import math
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, combinations, pairwise, product
from statistics import fmean

from plait.core.program import Backward, Forward, Microbatch
from plait.schedule.assign.pipeline import ReplicaGroup
from plait.schedule.order.bubble_filling import FillPolicy, fill_bubbles
from plait.schedule.order.one_f_one_b import Slot, play_1f1b
from plait.schedule.order.tasks import Task

_MOST_SPLITS, _MOST_MOVES = 64, 12


def order(group: ReplicaGroup, microbatches: Sequence[Microbatch]) -> list[Task]:
    def policy(short_warm_up: bool) -> FillPolicy:
        pinned = [(0, True)] * len(microbatches)
        if any(group.batch.items_of(each.members, group.batch.encoders) for each in microbatches):
            pinned = _SplitSearch(group, microbatches, short_warm_up).best().pinned
        return FillPolicy(pinned, fills=group.pipeline.bubbles == "fine", short_warm_up=short_warm_up)

    # A shorter warm-up lets later microbatches be encoded later, but leaves the pipeline no slack.
    warm_ups = (False, True) if group.pipeline.chunks > 1 and group.pipeline.bubbles == "fine" else (False,)
    return min(fill_bubbles(group, microbatches, policy(short)) for short in warm_ups).connected()


@dataclass(frozen=True)
class _Candidate:
    length: float
    overruns: Sequence[float]
    """How far each replica's work reaches beyond its bubbles, at both ends together."""
    split: Sequence[int]
    pinned: list[tuple[int, bool]]


class _Bubbles:
    """A device's usable idle time from its first backbone pass on. After its last, all time is."""

    def __init__(self, spans: Sequence[tuple[float, float, float]]) -> None:
        """Each span is a start, an end, and the work that fits between them. They leave no holes."""
        self.times = [spans[0][0], *(end for _, end, _ in spans)]
        self.totals = [0.0, *accumulate(room for *_, room in spans)]

    def finish(self, start: float, work: float) -> float:
        times, totals, start = self.times, self.totals, max(start, self.times[0])
        if not work or start >= times[-1]:
            return start + work
        at = bisect_right(times, start)
        goal = (
            work
            + totals[at]
            - (totals[at] - totals[at - 1]) * (times[at] - start) / (times[at] - times[at - 1])
        )
        if goal >= totals[-1]:
            return times[-1] + goal - totals[-1]
        at = bisect_left(totals, goal)
        return times[at] - (times[at] - times[at - 1]) * (totals[at] - goal) / (totals[at] - totals[at - 1])


class _SplitSearch:
    """Searches the splits of microbatches among encoder replicas. Time 0 is the backbone's first pass."""

    def __init__(self, group: ReplicaGroup, microbatches: Sequence[Microbatch], short_warm_up: bool) -> None:
        self.group, self.microbatches, self.count = group, microbatches, len(microbatches)
        # Several encoders have one layout, and are scheduled as one.
        first = group.batch.encoders[0]
        phase, self.replicas = group.phases[first], group.replicas[first]
        stages, mesh = range(len(phase.stages)), group.plan.backbone.mesh
        self.devices = [
            [mesh.coordinate(phase.ranks(at, replica)[0], "pp") for at in stages] for replica in self.replicas
        ]
        samples = [sample for each in microbatches for sample in each.members]
        self.passes = group.item_passes(samples, group.batch.encoders)
        self.forward, self.backward = (
            [sum(group.work(each.at(at), backward) for each in self.passes) / self.count for at in stages]
            for backward in (False, True)
        )
        self.paces = list(zip(accumulate(self.forward), accumulate(self.forward, max), strict=True))
        """When each stage ends its first microbatch, and how long each further one takes."""
        self.largest = max(self.passes, key=lambda each: group.work(each, False))
        self._play_backbone(short_warm_up)
        self.inner = {devices: self._inner_forwards(devices) for devices in set(map(tuple, self.devices))}

    def best(self) -> _Candidate:
        count, replicas = self.count, len(self.replicas)
        if self.group.pipeline.bubbles == "none":
            return _Candidate(0.0, [], [], [(self.replicas[at % replicas], True) for at in range(count)])
        if math.comb(count + replicas - 1, count) <= _MOST_SPLITS:
            return min(map(self.evaluate, _splits(count, replicas)), key=lambda candidate: candidate.length)
        best = self.evaluate(self._proportional())
        for _ in range(_MOST_MOVES):
            split, by_overrun = list(best.split), sorted(range(replicas), key=best.overruns.__getitem__)
            split[next(at for at in reversed(by_overrun) if split[at])] -= 1
            split[by_overrun[0]] += 1
            moved = self.evaluate(split)
            if (moved.length, sorted(moved.overruns)[::-1]) >= (best.length, sorted(best.overruns)[::-1]):
                break
            best = moved
        return best

    def evaluate(self, split: Sequence[int]) -> _Candidate:
        """Starts coarse, and moves the critical replica's microbatches to inner bubbles while it helps."""
        moves = self._moves(split)

        def after(count: int) -> list[int]:
            moved = Counter(moves[:count])
            return [total - moved[replica] for replica, total in enumerate(split)]

        def fails(move: int) -> bool:
            before, moved = (self._order(split, after(count)) for count in (move, move + 1))
            return before is None or moved is None or moved[0] > before[0]

        coarse = after(bisect_left(range(len(moves)), True, key=fails))
        delay, pinned = self._order(split, coarse) or (0.0, [])
        overruns = [self._overrun(replica, count) for replica, count in enumerate(coarse)]
        ends = self._backward_ends(
            pinned, [total - early for total, early in zip(split, coarse, strict=True)]
        )
        return _Candidate(
            length=delay + max(self.end, *ends),
            overruns=[max(front, 0.0) + end - self.end for front, end in zip(overruns, ends, strict=True)],
            split=split,
            pinned=[(self.replicas[replica], early) for replica, early in pinned],
        )

    def _moves(self, split: Sequence[int]) -> list[int]:
        """The replica that is critical at each move, were they all to succeed."""
        overruns = sorted(
            (-self._overrun(replica, count), replica)
            for replica, total in enumerate(split)
            for count in range(1, total + 1)
        )
        return [replica for _, replica in overruns] if self.group.pipeline.bubbles == "fine" else []

    def _order(
        self, split: Sequence[int], coarse: Sequence[int]
    ) -> tuple[float, list[tuple[int, bool]]] | None:
        """Global ordering: the backbone's delay, and who encodes each microbatch. None if one is late."""
        inner = sorted(
            (finishes[-1], replica)
            for replica, devices in enumerate(self.devices)
            for finishes in self.inner[tuple(devices)][: split[replica] - coarse[replica]]
        )
        early = sorted(
            ((place, replica) for replica, count in enumerate(coarse) for place in range(count)), reverse=True
        )
        delay = max(self.group.all_gather_s, *map(self._overrun, range(len(coarse)), coarse))
        pinned, taken, first, period = [], 0, sum(self.forward), max(self.forward)
        for needed in self.needed:
            if taken < len(inner) and inner[taken][0] <= needed:
                pinned.append((inner[taken][1], False))
                taken += 1
            elif early:
                place, replica = early.pop()
                delay = max(delay, first + place * period - needed)
                pinned.append((replica, True))
            else:
                return None
        return delay, pinned

    def _overrun(self, replica: int, count: int) -> float:
        """How far a replica's coarse forward passes reach beyond its devices' leading bubbles."""
        if not count:
            return -math.inf
        return max(
            first + (count - 1) * period - self.bubbles[device].times[0]
            for (first, period), device in zip(self.paces, self.devices[replica], strict=True)
        )

    def _inner_forwards(self, devices: Sequence[int]) -> list[list[float]]:
        """When each stage would finish a replica's first, second and later microbatches in inner bubbles."""
        finishes, free = [], [0.0] * len(devices)
        for _ in range(self.count):
            time = 0.0
            for at, device in enumerate(devices):
                time = free[at] = self.bubbles[device].finish(max(time, free[at]), self.forward[at])
            finishes.append(list(free))
        return finishes

    def _backward_ends(self, pinned: Sequence[tuple[int, bool]], inner: Sequence[int]) -> list[float]:
        """Each gradient returns to the replica that encoded it, and takes the first bubbles left there."""
        free = [
            list(self.inner[tuple(devices)][count - 1]) if count else [0.0] * len(devices)
            for devices, count in zip(self.devices, inner, strict=True)
        ]
        for time, (replica, _) in zip(self.returned, pinned, strict=True):
            for at, device in reversed(list(enumerate(self.devices[replica]))):
                time = free[replica][at] = self.bubbles[device].finish(
                    max(time, free[replica][at]), self.backward[at]
                )
        return list(map(max, free))

    def _proportional(self) -> list[int]:
        """A split that gives more microbatches to the replicas with more idle time."""
        spare = [each.totals[-1] + each.times[0] - each.times[-1] for each in self.bubbles]
        idle = [min(spare[device] for device in devices) for devices in self.devices]
        split, each = [0] * len(idle), max(map(sum, zip(self.forward, self.backward, strict=True)))
        for _ in range(self.count):
            split[min(range(len(idle)), key=lambda at: split[at] * each - idle[at])] += 1
        return split

    def _play_backbone(self, short_warm_up: bool) -> None:
        """Finds the bubbles, and when each microbatch's embeddings are needed and its gradients return."""
        group, positions = self.group, range(len(self.group.plan.backbone.stages))
        passes = {each: self._mean_pass(*each) for each in product((False, True), positions)}
        spans: list[list[tuple[float, float, float]]] = [[] for _ in group.devices]

        def run(device: int, slot: Slot, ready: float) -> float:
            free, (length, room) = spans[device][-1][1] if spans[device] else ready, passes[slot[:2]]
            if ready > free:
                spans[device].append((free, ready, self._room(ready - free)))
            start = max(ready, free)
            spans[device].append((start, start + length, room))
            return start + length

        ends = play_1f1b(self.count, group.pipeline, run, short=short_warm_up)
        self.bubbles = list(map(_Bubbles, spans))
        self.needed = [ends[Slot(False, 0, at)] - passes[False, 0][0] for at in range(self.count)]
        self.returned = [ends[Slot(True, 0, at)] for at in range(self.count)]
        self.end = self.returned[-1] + group.reduce_scatter_s

    def _mean_pass(self, backward: bool, position: int) -> tuple[float, float]:
        """The length of the backbone's mean pass, and the encoder work that fits in its gaps."""
        group, microbatches = self.group, [each.at(position) for each in self.microbatches]
        gaps = [group.gaps(Backward(each) if backward else Forward(each, True)) for each in microbatches]
        count, gap = gaps[0][0], fmean(length for _, length in gaps)
        length = fmean(group.work(each, backward) for each in microbatches) + count * gap
        if backward and position + 1 == len(group.plan.backbone.stages):
            samples = [sample for each in microbatches for sample in each.members]
            for each in group.item_passes(samples, group.batch.generators):
                length += group.total_work(each) / (self.count * group.plan.backbone.tp)
        if not all(group.can_slice(each, False) for each in self.passes):
            return length, 0.0
        return length, count * self._room(gap)

    def _room(self, idle: float) -> float:
        """The usable seconds of a bubble: as many of the smallest pieces of encoder work as fit."""
        group, largest, piece = self.group, self.largest, max(self.forward)
        if group.can_slice(largest, False):
            piece /= group.phases[largest.phase].stages[0].slices
        return idle // piece * piece if group.pipeline.bubbles == "fine" else 0.0


def _splits(count: int, parts: int) -> Iterator[list[int]]:
    for bars in combinations(range(count + parts - 1), parts - 1):
        yield [stop - start - 1 for start, stop in pairwise([-1, *bars, count + parts - 1])]
