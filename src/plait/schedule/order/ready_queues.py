"""The queues in which jobs wait for a bubble, and the activation memory that each replica has left."""

from bisect import insort
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice, takewhile

from plait.core.parts import ENCODERS
from plait.core.program import Backward, Forward
from plait.schedule.assign.pipeline import ReplicaGroup
from plait.schedule.order.jobs import Job

# A bubble that none of so many jobs fits stays empty, or filling would be quadratic in the batch.
_CANDIDATES = 6


@dataclass(eq=False)
class ReadyQueue:
    """The jobs of one TP group."""

    ranks: range
    takes: dict[str, int] = field(default_factory=dict)
    """The phases whose offered jobs it may take, with its replica in each."""
    jobs: list[Job] = field(default_factory=list)
    """The jobs that are bound to it, the most urgent first."""
    draining: set[str] = field(default_factory=set)
    """The phases of which it takes no more jobs until an overdue recomputation has found memory."""

    def encoder_backwards(self, due: float = float("inf")) -> list[Job]:
        return [
            job
            for job in takewhile(lambda job: job.due <= due, self.jobs)
            if isinstance(job.action, Backward) and job.phase in ENCODERS
        ]


class ReadyQueues:
    def __init__(self, group: ReplicaGroup, takers: range | None) -> None:
        """Only queues within `takers`, if given, take offered jobs."""
        self.group = group
        self.by_ranks = {ranks: ReadyQueue(ranks) for ranks in group.devices}
        for name in group.batch.items:
            for replica in group.replicas[name]:
                for stage in range(len(group.phases[name].stages)):
                    ranks = group.phases[name].ranks(stage, replica)
                    queue = self.by_ranks.setdefault(ranks, ReadyQueue(ranks))
                    if stage == 0 and (takers is None or ranks[0] in takers):
                        queue.takes[name] = replica
        self.of_device = [
            [queue for queue in self.by_ranks.values() if queue.ranks[0] in ranks] for ranks in group.devices
        ]
        self.offered: dict[str, deque[Job]] = {name: deque() for name in group.batch.items}
        """The jobs that no replica has taken yet."""
        self.held: Counter[tuple[str, int]] = Counter()
        """The tokens whose activations each encoder's replica holds."""
        self.all_held: Counter[str] = Counter()

    def bind(self, job: Job, replica: int) -> None:
        microbatch = job.action.microbatch
        job.replica = replica
        self.put(job, self.group.phases[job.phase].ranks(microbatch.stage, replica))
        if isinstance(job.action, Forward) and microbatch.stage == 0 and job.phase in ENCODERS:
            self.held[job.phase, replica] += job.held_tokens
            self.all_held[job.phase] += job.held_tokens

    def put(self, job: Job, ranks: range) -> None:
        job.ranks = ranks
        insort(self.by_ranks[ranks].jobs, job, key=lambda job: job.due)

    def take(self, job: Job, queue: ReadyQueue) -> None:
        if job.ranks is None:
            self.offered[job.phase].remove(job)
            self.bind(job, queue.takes[job.phase])

    def free_activations(self, job: Job) -> None:
        self.held[job.phase, job.replica] -= job.held_tokens
        self.all_held[job.phase] -= job.held_tokens

    def has_room(self, queue: ReadyQueue, job: Job) -> bool:
        return job.phase not in queue.draining and self._fits(job, queue.takes[job.phase])

    def can_run(self, job: Job) -> bool:
        """A recomputation must wait for memory too, and holds little while it waits."""
        return not (job.recomputed and isinstance(job.action, Backward)) or self._fits(job, job.replica)

    def _fits(self, job: Job, replica: int) -> bool:
        held = self.held[job.phase, replica]
        return not held or held + job.tokens <= self.group.phases[job.phase].held_tokens

    def _wants(self, queue: ReadyQueue, job: Job) -> bool:
        """A backward pass runs where its forward pass did, so a queue above its share takes no more."""
        name = job.phase
        share = self.all_held[name] / len(self.group.replicas[name])
        return self.has_room(queue, job) and self.held[name, queue.takes[name]] <= share

    def takers(self, job: Job) -> Iterator[ReadyQueue]:
        return (queue for queue in self.by_ranks.values() if job.phase in queue.takes)

    def candidates(self, queue: ReadyQueue, by: float) -> list[Job]:
        """The jobs that a queue could start by that time, the most urgent first."""
        bound = (job for job in queue.jobs if job.release <= by and self.can_run(job))
        jobs = list(islice(bound, _CANDIDATES)) if queue.jobs else []
        for name in queue.takes:
            if (offers := self.offered[name]) and offers[0].release <= by and self._wants(queue, offers[0]):
                jobs.append(offers[0])
        return sorted(jobs, key=lambda job: (job.due, not job.done)) if len(jobs) > 1 else jobs
