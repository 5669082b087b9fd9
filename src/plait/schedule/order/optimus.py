"""Optimus: the encoders run in the bubbles of the backbone's pipeline.

As in the paper, the search takes every microbatch to cost the same. It splits them among the encoders'
replicas, and decides which are encoded before the backbone starts. The loom then places their slices.
"""

import math
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, combinations, pairwise
from statistics import fmean

from plait.core.program import Backward, Forward, Microbatch
from plait.schedule.assign.pipeline import ReplicaGroup
from plait.schedule.order.bubble_filling import Pattern, weave
from plait.schedule.order.one_f_one_b import Slot, in_time_order, one_f_one_b
from plait.schedule.order.tasks import Task

_MOST_SPLITS, _MOST_MOVES = 64, 12


def order(team: ReplicaGroup, queue: Sequence[Microbatch]) -> list[Task]:
    def pattern(short_warm_up: bool) -> Pattern:
        pinned = [(0, True)] * len(queue)
        if any(team.batch.items_of(each.members, team.batch.encoders) for each in queue):
            pinned = Search(team, queue, short_warm_up).best().pinned
        return Pattern(pinned, fills=team.pipeline.bubbles == "fine", short_warm_up=short_warm_up)

    # A shorter warm-up lets later microbatches be encoded later, but leaves the pipeline no slack.
    warm_ups = (False, True) if team.pipeline.chunks > 1 and team.pipeline.bubbles == "fine" else (False,)
    return min(weave(team, queue, pattern(short)) for short in warm_ups).connected()


@dataclass(frozen=True)
class Outcome:
    length: float
    overruns: Sequence[float]
    """How far each replica's work reaches beyond its bubbles, at both ends together."""
    split: Sequence[int]
    pinned: list[tuple[int, bool]]


class Bubbles:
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


class Search:
    """Times count from the backbone's first pass."""

    def __init__(self, team: ReplicaGroup, queue: Sequence[Microbatch], short_warm_up: bool) -> None:
        self.team, self.queue, self.rounds = team, queue, len(queue)
        # Several encoders have one layout, and are scheduled as one.
        first = team.batch.encoders[0]
        phase, self.replicas = team.phases[first], team.replicas[first]
        stages, mesh = range(len(phase.stages)), team.plan.backbone.mesh
        self.devices = [
            [mesh.coordinate(phase.ranks(at, replica)[0], "pp") for at in stages] for replica in self.replicas
        ]
        samples = [sample for each in queue for sample in each.members]
        self.passes = [
            Microbatch(name, tuple(items))
            for name, items in team.batch.items_of(samples, team.batch.encoders).items()
        ]
        self.forward, self.backward = (
            [sum(team.work(each.at(at), backward) for each in self.passes) / self.rounds for at in stages]
            for backward in (False, True)
        )
        self.paces = list(zip(accumulate(self.forward), accumulate(self.forward, max), strict=True))
        """When each stage ends its first microbatch, and how long each further one takes."""
        self.largest = max(self.passes, key=lambda each: team.work(each, False))
        self._play_backbone(short_warm_up)
        self.inner = {devices: self._inner_forwards(devices) for devices in set(map(tuple, self.devices))}

    def best(self) -> Outcome:
        count, replicas = self.rounds, len(self.replicas)
        if self.team.pipeline.bubbles == "none":
            return Outcome(0.0, [], [], [(self.replicas[at % replicas], True) for at in range(count)])
        if math.comb(count + replicas - 1, count) <= _MOST_SPLITS:
            return min(map(self.evaluate, _splits(count, replicas)), key=lambda outcome: outcome.length)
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

    def evaluate(self, split: Sequence[int]) -> Outcome:
        """Coarse first. Then the critical replica moves a microbatch into the inner bubbles, while it can."""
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
        return Outcome(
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
        return [replica for _, replica in overruns] if self.team.pipeline.bubbles == "fine" else []

    def _order(
        self, split: Sequence[int], coarse: Sequence[int]
    ) -> tuple[float, list[tuple[int, bool]]] | None:
        """Global ordering: the backbone's delay, and who encodes each round. None if one comes too late."""
        inner = sorted(
            (finishes[-1], replica)
            for replica, devices in enumerate(self.devices)
            for finishes in self.inner[tuple(devices)][: split[replica] - coarse[replica]]
        )
        early = sorted(
            ((place, replica) for replica, count in enumerate(coarse) for place in range(count)), reverse=True
        )
        delay = max(self.team.plan.links.gather, *map(self._overrun, range(len(coarse)), coarse))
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
        """Of its coarse forward passes, beyond its devices' leading bubbles."""
        if not count:
            return -math.inf
        return max(
            first + (count - 1) * period - self.bubbles[device].times[0]
            for (first, period), device in zip(self.paces, self.devices[replica], strict=True)
        )

    def _inner_forwards(self, devices: Sequence[int]) -> list[list[float]]:
        """When each stage would finish a replica's first, second and later microbatches in inner bubbles."""
        finishes, free = [], [0.0] * len(devices)
        for _ in range(self.rounds):
            time = 0.0
            for at, device in enumerate(devices):
                time = free[at] = self.bubbles[device].finish(max(time, free[at]), self.forward[at])
            finishes.append(list(free))
        return finishes

    def _backward_ends(self, pinned: Sequence[tuple[int, bool]], inner: Sequence[int]) -> list[float]:
        """Each gradient returns to the replica that made its rows, and takes the first bubbles left there."""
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
        idle = [
            min(
                self.bubbles[device].totals[-1]
                + self.bubbles[device].times[0]
                - self.bubbles[device].times[-1]
                for device in devices
            )
            for devices in self.devices
        ]
        split, each = [0] * len(idle), max(map(sum, zip(self.forward, self.backward, strict=True)))
        for _ in range(self.rounds):
            split[min(range(len(idle)), key=lambda at: split[at] * each - idle[at])] += 1
        return split

    def _play_backbone(self, short_warm_up: bool) -> None:
        team, depth, positions = self.team, self.team.pipeline.depth, len(self.team.plan.backbone.stages)
        slots = [
            one_f_one_b(self.rounds, depth, team.pipeline.chunks, at, 0, short_warm_up) for at in range(depth)
        ]
        passes = {
            (backward, at): self._mean_pass(backward, at)
            for backward in (False, True)
            for at in range(positions)
        }
        spans: list[list[tuple[float, float, float]]] = [[] for _ in range(depth)]
        ends: dict[Slot, float] = {}
        for device, slot, ready in in_time_order(slots, positions, ends):
            free, (length, room) = spans[device][-1][1] if spans[device] else ready, passes[slot[:2]]
            if ready > free:
                spans[device].append((free, ready, self._room(ready - free)))
            ends[slot] = max(ready, free) + length
            spans[device].append((max(ready, free), ends[slot], room))
        self.bubbles = list(map(Bubbles, spans))
        self.needed = [ends[Slot(False, 0, at)] - passes[False, 0][0] for at in range(self.rounds)]
        self.returned = [ends[Slot(True, 0, at)] for at in range(self.rounds)]
        self.end = self.returned[-1] + team.plan.links.reduce

    def _mean_pass(self, backward: bool, position: int) -> tuple[float, float]:
        """Its length, and the encoder work that fits in its gaps."""
        team, queue = self.team, [each.at(position) for each in self.queue]
        gaps = [team.gaps(Backward(each) if backward else Forward(each, True)) for each in queue]
        count, gap = gaps[0][0], fmean(length for _, length in gaps)
        length = fmean(team.work(each, backward) for each in queue) + count * gap
        if backward and position + 1 == len(team.plan.backbone.stages):
            samples = [sample for each in queue for sample in each.members]
            for name, items in team.batch.items_of(samples, team.batch.generators).items():
                drawing = Microbatch(name, tuple(items))
                length += (team.work(drawing, False) + team.work(drawing, True)) / (
                    self.rounds * team.plan.backbone.tp
                )
        return length, count * self._room(gap) * all(team.can_slice(each, False) for each in self.passes)

    def _room(self, idle: float) -> float:
        """Of a bubble: as many of the smallest pieces as fit."""
        team, largest, piece = self.team, self.largest, max(self.forward)
        if team.can_slice(largest, False):
            piece /= team.phases[largest.phase].stages[0].slices
        return idle // piece * piece if team.pipeline.bubbles == "fine" else 0.0


def _splits(count: int, parts: int) -> Iterator[list[int]]:
    for bars in combinations(range(count + parts - 1), parts - 1):
        yield [stop - start - 1 for start, stop in pairwise([-1, *bars, count + parts - 1])]
