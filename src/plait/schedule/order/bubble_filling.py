"""Plays one backbone replica's pipeline on its costs, and weaves the other work into each wait as it appears.

What finds no wait before it is needed runs then, on the replica that is free first. That makes the other
devices wait as long, and they fill their waits in turn. So the work spreads without being divided up.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from plait.core.parts import BACKBONE, ENCODERS
from plait.core.program import Backward, Forward, Microbatch, WeightGradients
from plait.schedule.assign.pipeline import ReplicaGroup
from plait.schedule.order.jobs import Job, JobMaker
from plait.schedule.order.one_f_one_b import Slot, in_time_order, one_f_one_b
from plait.schedule.order.ready_queues import Board, Lane
from plait.schedule.order.tasks import Task, connect

# A backward pass longer than so many forward ones holds the pipeline up more than recomputing one would.
_WORTH_FORCING = 6


@dataclass(frozen=True)
class Pattern:
    pinned: Sequence[tuple[int, bool]] | None = None
    """For each round, the encoders' replica, and whether it runs before all the backbone's work there.

    The generator then keeps to the last device. Without it any replica takes any job.
    """
    fills: bool = True
    """Whether the waits between a device's first backbone pass and its last are used."""
    window: int | None = None
    """The most rounds by which an encoder's forward pass may be early, and its backward pass late."""
    trailing: int = 0
    """Rounds by which backward passes trail, to leave a generator time."""
    short_warm_up: bool = False
    split_rounds: int = 0
    """The last so many have their weight gradients apart."""


@dataclass(frozen=True, order=True)
class Woven:
    seconds: float
    tasks: Sequence[Task] = field(compare=False)
    """In the order in which they were placed."""
    team: ReplicaGroup = field(compare=False)

    def connected(self) -> list[Task]:
        return connect([[task] for task in self.tasks], self.team)


def weave(team: ReplicaGroup, queue: Sequence[Microbatch], pattern: Pattern) -> Woven:
    return _Loom(team, queue, pattern).run()


class _Loom:
    def __init__(self, team: ReplicaGroup, queue: Sequence[Microbatch], pattern: Pattern) -> None:
        self.team, self.queue, self.pattern, self.depth = team, queue, pattern, team.pipeline.depth
        self.window = len(queue) if pattern.window is None else pattern.window
        self.devices = [team.plan.backbone.ranks(device, team.number) for device in range(self.depth)]
        self.board = Board(team, self.devices[-1] if pattern.pinned else None)
        in_flight = self.depth * min(team.pipeline.chunks, 2) + pattern.trailing
        self.maker = JobMaker(team, in_flight + self.window)
        self.clock = [0.0] * team.plan.ranks
        self.tasks: list[Task] = []
        # By round and direction: the jobs that the backbone's pass waits for, and when those so far ended.
        self.awaited: dict[tuple[int, bool], list[Job]] = defaultdict(list)
        self.arrival: dict[tuple[int, bool], float] = defaultdict(float)
        self.encoded: dict[int, list[Job]] = defaultdict(list)
        self.admitted = 0

    def run(self) -> Woven:
        pattern, chunks = self.pattern, self.team.pipeline.chunks
        slots = [
            one_f_one_b(len(self.queue), self.depth, chunks, device, pattern.trailing, pattern.short_warm_up)
            for device in range(self.depth)
        ]
        self._admit(self.window)
        for round_, (_, early) in enumerate(pattern.pinned or ()):
            if early:
                self._force(round_, backward=False)
        ends: dict[Slot, float] = {}
        for device, slot, ready in in_time_order(slots, self.depth * chunks, ends):
            ends[slot] = self._run_backbone(device, slot, ready)
        for ranks in self.devices:
            for job in self._weight_jobs(ranks):
                self._finish(job)
        backbone_end = (
            max(task.end for task in self.tasks if task.microbatch.phase == BACKBONE) if ends else 0.0
        )
        while jobs := [job for lane in self.board.lanes.values() for job in lane.jobs]:
            for job in sorted(filter(self.board.can_run, jobs), key=lambda job: job.release):
                self._finish(job)
        return Woven(max(backbone_end + self.team.plan.links.reduce, *self.clock), self.tasks, self.team)

    def _run_backbone(self, device: int, slot: Slot, ready: float) -> float:
        team, (backward, position, round_), ranks = self.team, slot, self.devices[device]
        microbatch, last = self.queue[round_].at(position), len(team.plan.backbone.stages) - 1
        if position == (last if backward else 0):
            self._catch_up(round_, backward)
            ready = max(ready, self.arrival[round_, backward])
        learns = team.learns(microbatch)
        if backward and not learns:
            return ready
        ready = max(ready, team.plan.links.gather, self._free(ranks))
        if self.pattern.fills:
            self._fill_wait(device, ready)
        split = backward and round_ >= len(self.queue) - self.pattern.split_rounds
        action = Backward(microbatch, split=split) if backward else Forward(microbatch, learns)
        gaps, gap = team.gaps(action)
        start = max(ready, self._free(ranks))
        filled = list(self._fill_gaps(device, start, gaps, gap)) if gaps and self.pattern.fills else []
        weights = team.weight_work(microbatch) if split else 0.0
        end = self._append(Task(action, ranks, team.work(microbatch, backward) - weights + gaps * gap), start)
        for job in filled:
            self._finish(job)
        if split:
            self._put_off_weights(device, Job([(WeightGradients(microbatch), weights)], round_, round_))
        if position == (0 if backward else last):
            self._release(round_, backward, end)
        return end

    def _catch_up(self, round_: int, backward: bool) -> None:
        if not backward:
            if self.pattern.window is not None:
                # Backward passes first, which make room.
                for lane, jobs in [
                    (each, each.encoder_backwards(round_)) for each in self.board.lanes.values()
                ]:
                    self._run_overdue(lane, jobs)
            self._admit(round_ + 1 + self.window)
        self._force(round_, backward)

    def _run_overdue(self, lane: Lane, jobs: Sequence[Job]) -> None:
        lane.draining.clear()
        for job in sorted(jobs, key=lambda job: job.recomputed):
            if self.board.can_run(job):
                self._finish(job)
            else:
                lane.draining.add(job.phase)

    def _admit(self, rounds: int) -> None:
        """Offer the encoders' work of all rounds before this one."""
        pinned, encoders = self.pattern.pinned, self.team.batch.encoders
        for round_ in range(self.admitted, min(rounds, len(self.queue))):
            for job in self.maker.opening(self.queue[round_].members, encoders, round_, spread=not pinned):
                self.awaited[round_, False].append(job)
                if pinned:
                    self.board.bind(job, pinned[round_][0])
                else:
                    self.board.offered[job.phase].append(job)
        self.admitted = max(self.admitted, rounds)

    def _release(self, round_: int, backward: bool, now: float) -> None:
        """What a round's pass at either end of the backbone lets start."""
        if backward:
            for forward in self.encoded.pop(round_, ()):
                self._follow(forward, forward.action.microbatch.stage, True, now)
            return
        for job in self.maker.opening(
            self.queue[round_].members, self.team.batch.generators, round_, spread=True
        ):
            job.release = now
            self.awaited[round_, True].append(job)
            self.board.offered[job.phase].append(job)

    def _follow(self, job: Job, stage: int, backward: bool, now: float) -> None:
        """Bind an encoder's next pass, at that stage, to the same replica."""
        if stage < 0 or (backward and not self.team.learns(job.action.microbatch.at(stage))):
            self.board.free_activations(job)
            return
        following = self.maker.following(job, stage, backward, now)
        self.board.bind(following, job.replica)
        if not backward:
            self.awaited[job.round, False].append(following)

    def _weight_jobs(self, ranks: range) -> list[Job]:
        return [job for job in self.board.lanes[ranks].jobs if job.phase == BACKBONE]

    def _put_off_weights(self, device: int, job: Job) -> None:
        """A later device holds fewer forward passes, and may hold as many more of these."""
        self.board.put(job, self.devices[device])
        waiting = self._weight_jobs(self.devices[device])
        if len(waiting) > device:
            self._finish(waiting[0])

    def _force(self, round_: int, backward: bool) -> None:
        while jobs := self.awaited[round_, backward]:
            job = max(jobs, key=lambda job: (job.ranks is not None, job.left))
            if job.ranks is None:
                self.board.take(job, self._make_room(job))
            self._finish(job)

    def _make_room(self, job: Job) -> Lane:
        """The first lane to be free. If none has room after its backward passes, the graph is dropped."""
        lanes = sorted(self.board.takers(job), key=lambda lane: self._free(lane.ranks))
        if lane := next((lane for lane in lanes if self.board.has_room(lane, job)), None):
            return lane
        for lane in lanes:
            for backward in (
                each
                for each in lane.encoder_backwards()
                if not each.recomputed and each.left <= _WORTH_FORCING * job.left
            ):
                self._finish(backward)
                if self.board.has_room(lane, job):
                    return lane
        job.drop_graph()
        return min(lanes, key=lambda lane: self._free(lane.ranks))

    def _fill_wait(self, device: int, until: float) -> None:
        # A job for each lane in turn, so that a tensor group's ranks share what there is.
        ranks, lanes = self.devices[device], self.board.of_device[device]
        if min(self.clock[ranks.start : ranks.stop]) < until:
            while lanes := [lane for lane in lanes if self._fill_lane(lane, until)]:
                pass

    def _fill_lane(self, lane: Lane, until: float) -> bool:
        free = self._free(lane.ranks)
        for job in self.board.candidates(lane, until) if free < until else ():
            start = max(free, job.release)
            count = job.slicing.fitting(until - start) if job.slicing else 0
            # What cannot be cut may overrun, if that costs less than the wait would.
            whole = job.left <= (until - start) * (1 if job.slicing else 2)
            if not (whole or count):
                continue
            self.board.take(job, lane)
            if whole:
                self._finish(job)
            else:
                self._append(job.run_slices(count), start)
            return whole
        return False

    def _fill_gaps(self, device: int, start: float, gaps: int, gap: float) -> Iterator[Job]:
        """Gives the jobs that have no slice left."""
        for lane in self.board.of_device[device]:
            used = 0
            for job in self.board.candidates(lane, start) if len(lane.ranks) == 1 else ():
                if used < gaps and job.slicing and (each := job.slicing.fitting(gap)):
                    self.board.take(job, lane)
                    count = min(job.slicing.count - job.done, each * (gaps - used))
                    first, used = used, used + -(-count // each)
                    self._append(job.run_slices(count, range(first, used)), start)
                    if job.done == job.slicing.count:
                        yield job

    def _finish(self, job: Job) -> None:
        assert job.ranks
        self.board.lanes[job.ranks].jobs.remove(job)
        end = job.release
        for task in job.run_rest():
            end = self._append(task, end)
        microbatch, encodes = job.action.microbatch, job.phase in ENCODERS
        if job.phase == BACKBONE:
            return
        if encodes and isinstance(job.action, Backward):
            self._follow(job, microbatch.stage - 1, True, end)
            return
        key = job.round, not encodes
        self.awaited[key].remove(job)
        self.arrival[key] = max(self.arrival[key], end)
        if microbatch.stage + 1 < len(self.team.phases[job.phase].stages):
            self._follow(job, microbatch.stage + 1, False, end)
        elif encodes and self.team.learns(microbatch):
            self.encoded[job.round].append(job)
        elif encodes:
            self.board.free_activations(job)

    def _free(self, ranks: range) -> float:
        return max(self.clock[ranks.start : ranks.stop])

    def _append(self, task: Task, earliest: float) -> float:
        ranks = task.ranks
        task.end = max(earliest, self._free(ranks)) + task.work
        self.clock[ranks.start : ranks.stop] = [task.end] * len(ranks)
        self.tasks.append(task)
        return task.end
