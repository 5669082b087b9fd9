"""Where a backbone replica's jobs wait, and which lane has room for which."""

from bisect import insort
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice, takewhile

from plait.core.parts import ENCODERS
from plait.core.program import Backward, Forward
from plait.schedule.assign.pipeline import ReplicaGroup
from plait.schedule.order.jobs import Job

# A wait that none of so many jobs fits is left, or filling would be quadratic in the batch.
_CANDIDATES = 6


@dataclass(eq=False)
class Lane:
    """The ranks of a stage's replica."""

    ranks: range
    takes: dict[str, int] = field(default_factory=dict)
    """The phases whose offered jobs it may take, with its replica in each."""
    jobs: list[Job] = field(default_factory=list)
    """Those bound to it, the most urgent first."""
    draining: set[str] = field(default_factory=set)
    """The phases in which it holds no more, until an overdue recomputation has found room."""

    def encoder_backwards(self, due: float = float("inf")) -> list[Job]:
        return [
            job
            for job in takewhile(lambda job: job.due <= due, self.jobs)
            if isinstance(job.action, Backward) and job.phase in ENCODERS
        ]


class Board:
    def __init__(self, team: ReplicaGroup, takers: range | None) -> None:
        """Only lanes within `takers`, if given, take offered jobs."""
        self.team = team
        devices = [team.plan.backbone.ranks(device, team.number) for device in range(team.pipeline.depth)]
        self.lanes = {ranks: Lane(ranks) for ranks in devices}
        for name in team.batch.items:
            for replica in team.replicas[name]:
                for stage in range(len(team.phases[name].stages)):
                    ranks = team.phases[name].ranks(stage, replica)
                    lane = self.lanes.setdefault(ranks, Lane(ranks))
                    if stage == 0 and (takers is None or ranks[0] in takers):
                        lane.takes[name] = replica
        self.of_device = [
            [lane for lane in self.lanes.values() if lane.ranks[0] in ranks] for ranks in devices
        ]
        self.offered: dict[str, deque[Job]] = {name: deque() for name in team.batch.items}
        self.held: Counter[tuple[str, int]] = Counter()
        """The tokens whose activations each encoder's replica holds."""
        self.all_held: Counter[str] = Counter()

    def bind(self, job: Job, replica: int) -> None:
        microbatch = job.action.microbatch
        job.replica = replica
        self.put(job, self.team.phases[job.phase].ranks(microbatch.stage, replica))
        if isinstance(job.action, Forward) and microbatch.stage == 0 and job.phase in ENCODERS:
            self.held[job.phase, replica] += job.held_tokens
            self.all_held[job.phase] += job.held_tokens

    def put(self, job: Job, ranks: range) -> None:
        job.ranks = ranks
        insort(self.lanes[ranks].jobs, job, key=lambda job: job.due)

    def take(self, job: Job, lane: Lane) -> None:
        if job.ranks is None:
            self.offered[job.phase].remove(job)
            self.bind(job, lane.takes[job.phase])

    def free_activations(self, job: Job) -> None:
        self.held[job.phase, job.replica] -= job.held_tokens
        self.all_held[job.phase] -= job.held_tokens

    def has_room(self, lane: Lane, job: Job) -> bool:
        return job.phase not in lane.draining and self._fits(job, lane.takes[job.phase])

    def can_run(self, job: Job) -> bool:
        """A recomputation needs room too, and costs little memory while it waits for that."""
        return not (job.recomputed and isinstance(job.action, Backward)) or self._fits(job, job.replica)

    def _fits(self, job: Job, replica: int) -> bool:
        held = self.held[job.phase, replica]
        return not held or held + job.tokens <= self.team.phases[job.phase].held_tokens

    def _wants(self, lane: Lane, job: Job) -> bool:
        """A backward pass must follow its forward one, so a lane with more than its share takes no more."""
        name = job.phase
        share = self.all_held[name] / len(self.team.replicas[name])
        return self.has_room(lane, job) and self.held[name, lane.takes[name]] <= share

    def takers(self, job: Job) -> Iterator[Lane]:
        return (lane for lane in self.lanes.values() if job.phase in lane.takes)

    def candidates(self, lane: Lane, by: float) -> list[Job]:
        """What the lane could start by then, the most urgent first."""
        jobs = (
            list(islice((job for job in lane.jobs if job.release <= by and self.can_run(job)), _CANDIDATES))
            if lane.jobs
            else []
        )
        for name in lane.takes:
            if (offers := self.offered[name]) and offers[0].release <= by and self._wants(lane, offers[0]):
                jobs.append(offers[0])
        return sorted(jobs, key=lambda job: (job.due, not job.done)) if len(jobs) > 1 else jobs
