"""Jobs: the passes that may run in any bubble, whole or a few slices at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from plait.core.parts import ENCODERS
from plait.core.program import Backward, Computation, Forward, Microbatch, Recompute, Slices
from plait.cost.slices import Slicing
from plait.schedule.assign.pack import pack_phase
from plait.schedule.assign.pipeline import ReplicaGroup
from plait.schedule.order.tasks import Task


@dataclass(eq=False, slots=True)
class Job:
    actions: Sequence[tuple[Computation, float]]
    """Its actions and their seconds. A generator has two, and so has a recomputed backward pass."""
    mb_index: int
    due: float
    """Its deadline, as a microbatch index. The earliest runs first."""
    tokens: int = 0
    slicing: Slicing | None = None
    release: float = 0.0
    """When its input is ready."""
    replica: int = 0
    ranks: range | None = None
    """The ranks that run it, or None until a replica takes it."""
    done: int = 0
    """How many of its slices have run."""
    recomputed: bool = False
    """Whether its microbatch found no memory for its activations."""
    begun_by: Task | None = None

    @property
    def action(self) -> Computation:
        return self.actions[-1][0]

    @property
    def phase(self) -> str:
        return self.actions[0][0].microbatch.phase

    @property
    def held_tokens(self) -> int:
        return 0 if self.recomputed else self.tokens

    def drop_graph(self) -> None:
        """Makes an encoder's pass that has not begun keep no activations, so that they are recomputed."""
        (action, work), self.recomputed = self.actions[0], True
        if isinstance(action, Forward):
            self.actions = [(replace(action, keep=False), work)]

    @property
    def left(self) -> float:
        """The seconds of work that remain."""
        if self.slicing:
            return self.slicing.length(range(self.done, self.slicing.count))
        return sum(work for _, work in self.actions)

    def run_slices(self, count: int, gaps: range = range(0)) -> Task:
        """The task for its next slices. In a backbone pass's `gaps` they take no time of their own."""
        action, slices = self.action, range(self.done, self.done + count)
        assert self.slicing and self.ranks and isinstance(action, Forward | Backward)
        task = Task(Slices(action, slices, gaps), self.ranks, 0.0 if gaps else self.slicing.length(slices))
        self.done, self.begun_by = slices.stop, self.begun_by or task
        return task

    def run_rest(self) -> list[Task]:
        action = self.action
        assert self.ranks
        if self.done and isinstance(action, Forward | Backward):
            return [Task(replace(action, done=self.done), self.ranks, self.left, begun_by=self.begun_by)]
        return [Task(each, self.ranks, work) for each, work in self.actions]


@dataclass(frozen=True)
class JobMaker:
    group: ReplicaGroup
    patience: int
    """The microbatches between the deadlines of an encoder's forward pass and of its backward pass."""

    def first(
        self, samples: Microbatch, phases: Sequence[str], mb_index: int, *, spread: bool
    ) -> Iterator[Job]:
        """The first jobs for a backbone microbatch's items. `spread` makes enough for a whole TP group."""
        group = self.group
        for name, items in group.batch.items_of(samples.members, phases).items():
            least = group.plan.backbone.tp // group.phases[name].tp if spread else 1
            for microbatch in pack_phase(name, items, group.batch, group.plan, least):
                yield self._job(microbatch, False, mb_index)

    def following(self, job: Job, stage: int, backward: bool, release: float) -> Job:
        microbatch = job.action.microbatch.at(stage)
        following = self._job(microbatch, backward, job.mb_index)
        following.release = release
        if job.recomputed:
            following.drop_graph()
            if backward:
                again = Recompute(microbatch), self.group.work(microbatch, False)
                following.actions, following.slicing = [again, *following.actions], None
        return following

    def _job(self, microbatch: Microbatch, backward: bool, mb_index: int) -> Job:
        group, has_backward = self.group, self.group.has_backward(microbatch)
        work, tokens = group.work(microbatch, backward), group.tokens(microbatch)
        action = Backward(microbatch) if backward else Forward(microbatch, has_backward)
        if microbatch.phase not in ENCODERS:
            both = [(action, work), (Backward(microbatch), group.work(microbatch, True))]
            return Job(both if has_backward else both[:1], mb_index, due=-1)
        slicing = None
        if group.can_slice(microbatch, backward):
            slicing = Slicing.of(work, microbatch, backward, group.batch, group.plan)
        due = mb_index + self.patience if backward else mb_index
        return Job([(action, work)], mb_index, due, tokens, slicing)
