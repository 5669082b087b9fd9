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
from plait.schedule.order.ready_queues import ReadyQueue, ReadyQueues
from plait.schedule.order.tasks import Task, connect

# A backward pass longer than so many forward ones holds the pipeline up more than recomputing one would.
_WORTH_FORCING = 6


@dataclass(frozen=True)
class FillPolicy:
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
    split_backwards: int = 0
    """The last so many have their weight gradients apart."""


@dataclass(frozen=True, order=True)
class FilledSchedule:
    seconds: float
    tasks: Sequence[Task] = field(compare=False)
    """In the order in which they were placed."""
    group: ReplicaGroup = field(compare=False)

    def connected(self) -> list[Task]:
        return connect([[task] for task in self.tasks], self.group)


def fill_bubbles(
    group: ReplicaGroup, microbatches: Sequence[Microbatch], policy: FillPolicy
) -> FilledSchedule:
    return _BubbleFiller(group, microbatches, policy).run()


class _BubbleFiller:
    def __init__(self, group: ReplicaGroup, microbatches: Sequence[Microbatch], policy: FillPolicy) -> None:
        self.group, self.microbatches, self.policy, self.depth = (
            group,
            microbatches,
            policy,
            group.pipeline.depth,
        )
        self.window = len(microbatches) if policy.window is None else policy.window
        self.devices = [group.plan.backbone.ranks(device, group.number) for device in range(self.depth)]
        self.ready = ReadyQueues(group, self.devices[-1] if policy.pinned else None)
        in_flight = self.depth * min(group.pipeline.chunks, 2) + policy.trailing
        self.maker = JobMaker(group, in_flight + self.window)
        self.clock = [0.0] * group.plan.ranks
        self.tasks: list[Task] = []
        # By round and direction: the jobs that the backbone's pass waits for, and when those so far ended.
        self.awaited: dict[tuple[int, bool], list[Job]] = defaultdict(list)
        self.arrival: dict[tuple[int, bool], float] = defaultdict(float)
        self.encoded: dict[int, list[Job]] = defaultdict(list)
        self.admitted = 0

    def run(self) -> FilledSchedule:
        policy, chunks = self.policy, self.group.pipeline.chunks
        slots = [
            one_f_one_b(
                len(self.microbatches), self.depth, chunks, device, policy.trailing, policy.short_warm_up
            )
            for device in range(self.depth)
        ]
        self._admit(self.window)
        for mb_index, (_, early) in enumerate(policy.pinned or ()):
            if early:
                self._force(mb_index, backward=False)
        ends: dict[Slot, float] = {}
        for device, slot, ready in in_time_order(slots, self.depth * chunks, ends):
            ends[slot] = self._run_backbone(device, slot, ready)
        for ranks in self.devices:
            for job in self._weight_jobs(ranks):
                self._finish(job)
        backbone_end = (
            max(task.end for task in self.tasks if task.microbatch.phase == BACKBONE) if ends else 0.0
        )
        while jobs := [job for queue in self.ready.by_ranks.values() for job in queue.jobs]:
            for job in sorted(filter(self.ready.can_run, jobs), key=lambda job: job.release):
                self._finish(job)
        return FilledSchedule(
            max(backbone_end + self.group.plan.links.reduce, *self.clock), self.tasks, self.group
        )

    def _run_backbone(self, device: int, slot: Slot, ready: float) -> float:
        group, (backward, position, mb_index), ranks = self.group, slot, self.devices[device]
        microbatch, last = self.microbatches[mb_index].at(position), len(group.plan.backbone.stages) - 1
        if position == (last if backward else 0):
            self._catch_up(mb_index, backward)
            ready = max(ready, self.arrival[mb_index, backward])
        has_backward = group.has_backward(microbatch)
        if backward and not has_backward:
            return ready
        ready = max(ready, group.plan.links.gather, self._free(ranks))
        if self.policy.fills:
            self._fill_bubble(device, ready)
        split = backward and mb_index >= len(self.microbatches) - self.policy.split_backwards
        action = Backward(microbatch, split=split) if backward else Forward(microbatch, has_backward)
        gaps, gap = group.gaps(action)
        start = max(ready, self._free(ranks))
        filled = list(self._fill_gaps(device, start, gaps, gap)) if gaps and self.policy.fills else []
        weights = group.weight_work(microbatch) if split else 0.0
        end = self._append(
            Task(action, ranks, group.work(microbatch, backward) - weights + gaps * gap), start
        )
        for job in filled:
            self._finish(job)
        if split:
            self._defer_weight_gradients(
                device, Job([(WeightGradients(microbatch), weights)], mb_index, mb_index)
            )
        if position == (0 if backward else last):
            self._release(mb_index, backward, end)
        return end

    def _catch_up(self, mb_index: int, backward: bool) -> None:
        if not backward:
            if self.policy.window is not None:
                # Backward passes first, which make room.
                for queue, jobs in [
                    (each, each.encoder_backwards(mb_index)) for each in self.ready.by_ranks.values()
                ]:
                    self._run_overdue(queue, jobs)
            self._admit(mb_index + 1 + self.window)
        self._force(mb_index, backward)

    def _run_overdue(self, queue: ReadyQueue, jobs: Sequence[Job]) -> None:
        queue.draining.clear()
        for job in sorted(jobs, key=lambda job: job.recomputed):
            if self.ready.can_run(job):
                self._finish(job)
            else:
                queue.draining.add(job.phase)

    def _admit(self, num_microbatches: int) -> None:
        """Offer the encoders' work of all rounds before this one."""
        pinned, encoders = self.policy.pinned, self.group.batch.encoders
        for mb_index in range(self.admitted, min(num_microbatches, len(self.microbatches))):
            for job in self.maker.opening(
                self.microbatches[mb_index].members, encoders, mb_index, spread=not pinned
            ):
                self.awaited[mb_index, False].append(job)
                if pinned:
                    self.ready.bind(job, pinned[mb_index][0])
                else:
                    self.ready.offered[job.phase].append(job)
        self.admitted = max(self.admitted, num_microbatches)

    def _release(self, mb_index: int, backward: bool, now: float) -> None:
        """What a round's pass at either end of the backbone lets start."""
        if backward:
            for forward in self.encoded.pop(mb_index, ()):
                self._follow(forward, forward.action.microbatch.stage, True, now)
            return
        for job in self.maker.opening(
            self.microbatches[mb_index].members, self.group.batch.generators, mb_index, spread=True
        ):
            job.release = now
            self.awaited[mb_index, True].append(job)
            self.ready.offered[job.phase].append(job)

    def _follow(self, job: Job, stage: int, backward: bool, now: float) -> None:
        """Bind an encoder's next pass, at that stage, to the same replica."""
        if stage < 0 or (backward and not self.group.has_backward(job.action.microbatch.at(stage))):
            self.ready.free_activations(job)
            return
        following = self.maker.following(job, stage, backward, now)
        self.ready.bind(following, job.replica)
        if not backward:
            self.awaited[job.mb_index, False].append(following)

    def _weight_jobs(self, ranks: range) -> list[Job]:
        return [job for job in self.ready.by_ranks[ranks].jobs if job.phase == BACKBONE]

    def _defer_weight_gradients(self, device: int, job: Job) -> None:
        """A later device holds fewer forward passes, and may hold as many more of these."""
        self.ready.put(job, self.devices[device])
        waiting = self._weight_jobs(self.devices[device])
        if len(waiting) > device:
            self._finish(waiting[0])

    def _force(self, mb_index: int, backward: bool) -> None:
        while jobs := self.awaited[mb_index, backward]:
            job = max(jobs, key=lambda job: (job.ranks is not None, job.left))
            if job.ranks is None:
                self.ready.take(job, self._make_room(job))
            self._finish(job)

    def _make_room(self, job: Job) -> ReadyQueue:
        """The first lane to be free. If none has room after its backward passes, the graph is dropped."""
        queues = sorted(self.ready.takers(job), key=lambda queue: self._free(queue.ranks))
        if queue := next((queue for queue in queues if self.ready.has_room(queue, job)), None):
            return queue
        for queue in queues:
            for backward in (
                each
                for each in queue.encoder_backwards()
                if not each.recomputed and each.left <= _WORTH_FORCING * job.left
            ):
                self._finish(backward)
                if self.ready.has_room(queue, job):
                    return queue
        job.drop_graph()
        return min(queues, key=lambda queue: self._free(queue.ranks))

    def _fill_bubble(self, device: int, until: float) -> None:
        # A job for each lane in turn, so that a tensor group's ranks share what there is.
        ranks, queues = self.devices[device], self.ready.of_device[device]
        if min(self.clock[ranks.start : ranks.stop]) < until:
            while queues := [queue for queue in queues if self._fill_from(queue, until)]:
                pass

    def _fill_from(self, queue: ReadyQueue, until: float) -> bool:
        free = self._free(queue.ranks)
        for job in self.ready.candidates(queue, until) if free < until else ():
            start = max(free, job.release)
            count = job.slicing.fitting(until - start) if job.slicing else 0
            # What cannot be cut may overrun, if that costs less than the wait would.
            whole = job.left <= (until - start) * (1 if job.slicing else 2)
            if not (whole or count):
                continue
            self.ready.take(job, queue)
            if whole:
                self._finish(job)
            else:
                self._append(job.run_slices(count), start)
            return whole
        return False

    def _fill_gaps(self, device: int, start: float, gaps: int, gap: float) -> Iterator[Job]:
        """Gives the jobs that have no slice left."""
        for queue in self.ready.of_device[device]:
            used = 0
            for job in self.ready.candidates(queue, start) if len(queue.ranks) == 1 else ():
                if used < gaps and job.slicing and (each := job.slicing.fitting(gap)):
                    self.ready.take(job, queue)
                    count = min(job.slicing.count - job.done, each * (gaps - used))
                    first, used = used, used + -(-count // each)
                    self._append(job.run_slices(count, range(first, used)), start)
                    if job.done == job.slicing.count:
                        yield job

    def _finish(self, job: Job) -> None:
        assert job.ranks
        self.ready.by_ranks[job.ranks].jobs.remove(job)
        end = job.release
        for task in job.run_rest():
            end = self._append(task, end)
        microbatch, encodes = job.action.microbatch, job.phase in ENCODERS
        if job.phase == BACKBONE:
            return
        if encodes and isinstance(job.action, Backward):
            self._follow(job, microbatch.stage - 1, True, end)
            return
        key = job.mb_index, not encodes
        self.awaited[key].remove(job)
        self.arrival[key] = max(self.arrival[key], end)
        if microbatch.stage + 1 < len(self.group.phases[job.phase].stages):
            self._follow(job, microbatch.stage + 1, False, end)
        elif encodes and self.group.has_backward(microbatch):
            self.encoded[job.mb_index].append(job)
        elif encodes:
            self.ready.free_activations(job)

    def _free(self, ranks: range) -> float:
        return max(self.clock[ranks.start : ranks.stop])

    def _append(self, task: Task, earliest: float) -> float:
        ranks = task.ranks
        task.end = max(earliest, self._free(ranks)) + task.work
        self.clock[ranks.start : ranks.stop] = [task.end] * len(ranks)
        self.tasks.append(task)
        return task.end
