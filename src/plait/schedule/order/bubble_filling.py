"""A list scheduler that fills the bubbles of one backbone replica's pipeline with the other phases' work.

It plays 1F1B on the modelled costs, and fills each bubble as it appears. A job that has found no bubble
by the time it is needed runs then, on the replica that is free first. That stalls the other devices, which
fill their stalls too. So the work spreads without being divided up in advance.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from plait.core.arithmetic import ceil_div
from plait.core.parts import BACKBONE, ENCODERS
from plait.core.program import Backward, Forward, Microbatch, WeightGradients
from plait.schedule.assign.pipeline import ReplicaGroup
from plait.schedule.order.jobs import Job, JobMaker
from plait.schedule.order.one_f_one_b import Slot, play_1f1b
from plait.schedule.order.ready_queues import ReadyQueue, ReadyQueues
from plait.schedule.order.tasks import Task, connect

# A backward pass longer than so many forward ones holds the pipeline up more than recomputing one would.
_WORTH_FORCING = 6


@dataclass(frozen=True)
class FillPolicy:
    pinned: Sequence[tuple[int, bool]] | None = None
    """For each microbatch, the encoder replica that takes it, and whether before the backbone starts.

    Generators then stay on the last device. If None, any replica takes any job.
    """
    fills: bool = True
    """Whether the bubbles between a device's first backbone pass and its last are used."""
    window: int | None = None
    """The most microbatches by which an encoder's forward pass may be early, and its backward pass late."""
    trailing: int = 0
    """The microbatches by which backward passes trail, to leave time for a generator."""
    short_warm_up: bool = False
    split_backwards: int = 0
    """How many of the last backward passes are split into input and weight gradients, as in Zero Bubble."""


@dataclass(frozen=True, order=True)
class FilledSchedule:
    seconds: float
    tasks: Sequence[Task] = field(compare=False)
    """The tasks in the order in which they were placed."""
    group: ReplicaGroup = field(compare=False)

    def connected(self) -> list[Task]:
        return connect([[task] for task in self.tasks], self.group)


def fill_bubbles(
    group: ReplicaGroup, microbatches: Sequence[Microbatch], policy: FillPolicy
) -> FilledSchedule:
    return _BubbleFiller(group, microbatches, policy).run()


class _BubbleFiller:
    def __init__(self, group: ReplicaGroup, microbatches: Sequence[Microbatch], policy: FillPolicy) -> None:
        self.group, self.microbatches, self.policy = group, microbatches, policy
        self.window = len(microbatches) if policy.window is None else policy.window
        self.devices = group.devices
        self.queues = ReadyQueues(group, self.devices[-1] if policy.pinned else None)
        in_flight = group.pipeline.depth * min(group.pipeline.chunks, 2) + policy.trailing
        self.maker = JobMaker(group, in_flight + self.window)
        self.clock = [0.0] * group.plan.ranks
        self.tasks: list[Task] = []
        # By microbatch and direction: the jobs that the backbone's pass waits for, and when the last ended.
        self.awaited: dict[tuple[int, bool], list[Job]] = defaultdict(list)
        self.arrival: dict[tuple[int, bool], float] = defaultdict(float)
        # By microbatch: the encoders' forward jobs whose backward passes are still to come.
        self.encoded: dict[int, list[Job]] = defaultdict(list)
        self.admitted = 0

    def run(self) -> FilledSchedule:
        policy, count = self.policy, len(self.microbatches)
        self._admit(self.window)
        for mb_index, (_, early) in enumerate(policy.pinned or ()):
            if early:
                self._force(mb_index, backward=False)
        play_1f1b(count, self.group.pipeline, self._run_backbone, policy.trailing, policy.short_warm_up)
        for ranks in self.devices:
            for job in self._weight_jobs(ranks):
                self._finish(job)
        backbone_end = max(
            (task.end for task in self.tasks if task.microbatch.phase == BACKBONE), default=0.0
        )
        while jobs := [job for queue in self.queues.by_ranks.values() for job in queue.jobs]:
            for job in sorted(filter(self.queues.can_run, jobs), key=lambda job: job.release):
                self._finish(job)
        return FilledSchedule(
            max(backbone_end + self.group.reduce_scatter_s, *self.clock), self.tasks, self.group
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
        ready = max(ready, group.all_gather_s, self._free_at(ranks))
        if self.policy.fills:
            self._fill_bubble(device, ready)
        split = backward and mb_index >= len(self.microbatches) - self.policy.split_backwards
        action = Backward(microbatch, split=split) if backward else Forward(microbatch, has_backward)
        gaps, gap = group.gaps(action)
        start = max(ready, self._free_at(ranks))
        filled = list(self._fill_gaps(device, start, gaps, gap)) if gaps and self.policy.fills else []
        weights = group.weight_work(microbatch) if split else 0.0
        end = self._append(
            Task(action, ranks, group.work(microbatch, backward) - weights + gaps * gap), start
        )
        for job in filled:
            self._finish(job)
        if split:
            self._defer(device, Job([(WeightGradients(microbatch), weights)], mb_index, due=mb_index))
        if position == (0 if backward else last):
            self._release(mb_index, backward, end)
        return end

    def _catch_up(self, mb_index: int, backward: bool) -> None:
        """Runs the jobs that a microbatch's pass needs in order to enter the backbone."""
        if not backward:
            if self.policy.window is not None:
                # Overdue backward passes go first, since they free memory.
                overdue = {each: each.encoder_backwards(mb_index) for each in self.queues.by_ranks.values()}
                for queue, jobs in overdue.items():
                    self._run_overdue(queue, jobs)
            self._admit(mb_index + 1 + self.window)
        self._force(mb_index, backward)

    def _run_overdue(self, queue: ReadyQueue, jobs: Sequence[Job]) -> None:
        queue.draining.clear()
        for job in sorted(jobs, key=lambda job: job.recomputed):
            if self.queues.can_run(job):
                self._finish(job)
            else:
                queue.draining.add(job.phase)

    def _admit(self, num_microbatches: int) -> None:
        """Makes the encoders' jobs of the first so many microbatches ready."""
        pinned, encoders = self.policy.pinned, self.group.batch.encoders
        for mb_index in range(self.admitted, min(num_microbatches, len(self.microbatches))):
            for job in self.maker.first(self.microbatches[mb_index], encoders, mb_index, spread=not pinned):
                self.awaited[mb_index, False].append(job)
                if pinned:
                    self.queues.bind(job, pinned[mb_index][0])
                else:
                    self.queues.offered[job.phase].append(job)
        self.admitted = max(self.admitted, num_microbatches)

    def _release(self, mb_index: int, backward: bool, now: float) -> None:
        """Makes the jobs ready that waited for a microbatch's pass to leave the backbone."""
        if backward:
            for forward in self.encoded.pop(mb_index, ()):
                self._follow(forward, forward.action.microbatch.stage, True, now)
            return
        generators = self.group.batch.generators
        for job in self.maker.first(self.microbatches[mb_index], generators, mb_index, spread=True):
            job.release = now
            self.awaited[mb_index, True].append(job)
            self.queues.offered[job.phase].append(job)

    def _follow(self, job: Job, stage: int, backward: bool, now: float) -> None:
        """Binds an encoder's next pass, at that stage, to the same replica."""
        if stage < 0 or (backward and not self.group.has_backward(job.action.microbatch.at(stage))):
            self.queues.free_activations(job)
            return
        following = self.maker.following(job, stage, backward, now)
        self.queues.bind(following, job.replica)
        if not backward:
            self.awaited[job.mb_index, False].append(following)

    def _weight_jobs(self, ranks: range) -> list[Job]:
        return [job for job in self.queues.by_ranks[ranks].jobs if job.phase == BACKBONE]

    def _defer(self, device: int, job: Job) -> None:
        """A later device has fewer microbatches in flight, so it may defer as many more weight gradients."""
        self.queues.put(job, self.devices[device])
        waiting = self._weight_jobs(self.devices[device])
        if len(waiting) > device:
            self._finish(waiting[0])

    def _force(self, mb_index: int, backward: bool) -> None:
        """Runs the awaited jobs at once, bubble or not."""
        while jobs := self.awaited[mb_index, backward]:
            job = max(jobs, key=lambda job: (job.ranks is not None, job.left))
            if job.ranks is None:
                self.queues.take(job, self._make_room(job))
            self._finish(job)

    def _make_room(self, job: Job) -> ReadyQueue:
        """The first free queue with memory for a job. If backward passes free too little, it recomputes."""
        queues = sorted(self.queues.takers(job), key=lambda queue: self._free_at(queue.ranks))
        if queue := next((queue for queue in queues if self.queues.has_room(queue, job)), None):
            return queue
        for queue in queues:
            for backward in queue.encoder_backwards():
                if not backward.recomputed and backward.left <= _WORTH_FORCING * job.left:
                    self._finish(backward)
                    if self.queues.has_room(queue, job):
                        return queue
        job.drop_graph()
        return min(queues, key=lambda queue: self._free_at(queue.ranks))

    def _fill_bubble(self, device: int, until: float) -> None:
        # One job for each queue, round-robin, so that the ranks of a TP group share the work.
        ranks, queues = self.devices[device], self.queues.of_device[device]
        if min(self.clock[ranks.start : ranks.stop]) < until:
            while queues := [queue for queue in queues if self._fill_from(queue, until)]:
                pass

    def _fill_from(self, queue: ReadyQueue, until: float) -> bool:
        """Runs a job, or the slices of it that fit. Returns whether there may be time for another."""
        free = self._free_at(queue.ranks)
        for job in self.queues.candidates(queue, until) if free < until else ():
            start = max(free, job.release)
            count = job.slicing.fitting(until - start) if job.slicing else 0
            # A job without slices may overrun, if that costs less than the bubble would.
            whole = job.left <= (until - start) * (1 if job.slicing else 2)
            if not (whole or count):
                continue
            self.queues.take(job, queue)
            if whole:
                self._finish(job)
            else:
                self._append(job.run_slices(count), start)
            return whole
        return False

    def _fill_gaps(self, device: int, start: float, gaps: int, gap: float) -> Iterator[Job]:
        """Runs slices inside a backbone pass's TP collectives. Yields the jobs that have none left."""
        for queue in self.queues.of_device[device]:
            used = 0
            for job in self.queues.candidates(queue, start) if len(queue.ranks) == 1 else ():
                if used < gaps and job.slicing and (each := job.slicing.fitting(gap)):
                    self.queues.take(job, queue)
                    count = min(job.slicing.count - job.done, each * (gaps - used))
                    first, used = used, used + ceil_div(count, each)
                    self._append(job.run_slices(count, range(first, used)), start)
                    if job.done == job.slicing.count:
                        yield job

    def _finish(self, job: Job) -> None:
        """Runs the rest of a job, and makes its successor ready."""
        assert job.ranks
        self.queues.by_ranks[job.ranks].jobs.remove(job)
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
            self.queues.free_activations(job)

    def _free_at(self, ranks: range) -> float:
        return max(self.clock[ranks.start : ranks.stop])

    def _append(self, task: Task, earliest: float) -> float:
        ranks = task.ranks
        task.end = max(earliest, self._free_at(ranks)) + task.work
        self.clock[ranks.start : ranks.stop] = [task.end] * len(ranks)
        self.tasks.append(task)
        return task.end
