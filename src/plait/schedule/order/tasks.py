"""A replica group's computations as a graph of tasks, each with its inputs and its modelled times."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from typing import NamedTuple

from plait.core.parts import BACKBONE, ENCODERS
from plait.core.program import Backward, Computation, Forward, Microbatch
from plait.schedule.assign.pipeline import GlobalMicrobatch, ReplicaGroup
from plait.schedule.order.one_f_one_b import Slot, ahead_of, behind, one_f_one_b

# A transfer's delay, as a share of the shortest task. 1F1B is full of ties, which any delay breaks one way.
_HOP_SHARE = 1e-4


class Payload(NamedTuple):
    """What one task takes from another: the fields of a `SendRecv` after its two ranks."""

    phase: str
    members: tuple[int, ...]
    gradients: bool
    stage: int | None


@dataclass(eq=False, slots=True)
class Task:
    action: Computation
    ranks: range
    work: float
    begun_by: "Task | None" = None
    """The task that began this pass and took its inputs, if it has run in slices."""
    needs: list[tuple["Task", Payload]] = field(default_factory=list)
    start: float = 0.0
    end: float = 0.0

    @property
    def microbatch(self) -> Microbatch:
        return self.action.microbatch

    @property
    def backward(self) -> bool:
        return isinstance(self.action, Backward)


def order(
    microbatches: Sequence[GlobalMicrobatch], group: ReplicaGroup, slots: Sequence[Slot] = ()
) -> list[Task]:
    """The timed tasks of a pipeline. Each rank's are listed in their order: that of `slots`, or else 1F1B."""
    stages_at: dict[int, list[tuple[str, int]]] = {}
    for name, phase in group.phases.items():
        for at, each in enumerate(phase.stages):
            stages_at.setdefault(each.position, []).append((name, at))
    # Each entry is one task, or those that the replicas of a sharded phase run in lockstep.
    lockstep: list[list[Task]] = []
    for backward, position, mb_index in slots or _slots(len(microbatches), group):
        for name, stage in stages_at.get(position, [])[:: -1 if backward else 1]:
            phase = group.phases[name]
            for step in microbatches[mb_index][name]:
                staged = {replica: microbatch.at(stage) for replica, microbatch in step.items()}
                tasks = [
                    Task(
                        Backward(each) if backward else Forward(each, group.has_backward(each)),
                        phase.ranks(stage, replica),
                        group.work(each, backward),
                    )
                    for replica, each in staged.items()
                    if not backward or group.has_backward(each)
                ]
                lockstep += [tasks] if phase.sharded and tasks else [[task] for task in tasks]
    return connect(lockstep, group)


def connect(lockstep: Sequence[Sequence[Task]], group: ReplicaGroup) -> list[Task]:
    """Links ordered tasks to their inputs, and times them. Those listed together run in lockstep."""
    tasks = [task for each in lockstep for task in each]
    passes = [task for task in tasks if isinstance(task.action, Forward | Backward)]
    _link([task for task in passes if task.microbatch.members], group)
    _time(lockstep)
    return tasks


def finish(tasks: Sequence[Task]) -> float:
    return max((task.end for task in tasks), default=0.0)


def _slots(num_microbatches: int, group: ReplicaGroup) -> Iterator[Slot]:
    pipeline = group.pipeline
    positions = {stage.position for phase in group.phases.values() for stage in phase.stages}
    beyond = [position for position in positions if position >= pipeline.depth * pipeline.chunks]
    devices = [one_f_one_b(num_microbatches, pipeline, at, len(beyond)) for at in range(pipeline.depth)]
    for slots in devices:
        yield from slots
    for position in sorted(positions):
        if position < 0:
            yield from ahead_of(devices[0], position, num_microbatches)
        elif position in beyond:
            yield from behind(position, num_microbatches)


def _link(tasks: Sequence[Task], group: ReplicaGroup) -> None:
    batch = group.batch
    last = {name: len(phase.stages) - 1 for name, phase in group.phases.items()}
    task_of = {
        (task.backward, task.microbatch.phase, task.microbatch.stage, member): task
        for task in tasks
        for member in task.microbatch.members
    }

    def producer(backward: bool, phase: str, member: int) -> Task:
        """A phase's outputs come from its last stage, and its inputs' gradients from its first."""
        return task_of[backward, phase, 0 if backward else last[phase], member]

    for task in tasks:
        backward, microbatch = task.backward, task.microbatch
        phase, stage, members = microbatch.phase, microbatch.stage, microbatch.members
        needs = (task.begun_by or task).needs
        earlier = stage + 1 if backward else stage - 1
        if 0 <= earlier <= last[phase]:
            payload = Payload(phase, members, backward, max(stage, earlier))
            needs.append((task_of[backward, phase, earlier, members[0]], payload))
            continue
        sources: dict[tuple[Task, str], list[int]] = {}
        if phase == BACKBONE:
            others = batch.generators if backward else batch.encoders
            for name, items in batch.items_of(members, others).items():
                for item in items:
                    if not backward or group.passes_gradients[name][item]:
                        sources.setdefault((producer(backward, name, item), name), []).append(item)
        elif (phase in ENCODERS) == backward:
            for item in members:
                source = producer(backward, BACKBONE, batch.items[phase].sample.item(item))
                sources.setdefault((source, phase), []).append(item)
        needs += [
            (source, Payload(name, tuple(items), backward, None)) for (source, name), items in sources.items()
        ]


def _time(lockstep: Sequence[Sequence[Task]]) -> None:
    """Starts each task as soon as its inputs are made and its ranks are free."""
    work = [max(task.work for task in tasks) for tasks in lockstep]
    hop = _HOP_SHARE * min(filter(None, work), default=0.0)
    place_of = {task: at for at, tasks in enumerate(lockstep) for task in tasks}
    latest: dict[int, Task] = {}
    after: list[list[tuple[Task, float]]] = [[] for _ in lockstep]
    for task, at in place_of.items():
        earlier = [
            *(source for source, _ in task.needs),
            *(latest[rank] for rank in task.ranks if rank in latest),
        ]
        after[at] += [(each, hop if each.ranks != task.ranks else 0.0) for each in earlier]
        latest |= dict.fromkeys(task.ranks, task)
    graph = {at: [place_of[each] for each, _ in earlier] for at, earlier in enumerate(after)}
    in_order = all(before < at for at, earlier in graph.items() for before in earlier)
    for at in graph if in_order else TopologicalSorter(graph).static_order():
        start = max((each.end + delay for each, delay in after[at]), default=0.0)
        for task in lockstep[at]:
            # Lowering relies on every task taking some time.
            task.start, task.end = start, max(start + work[at], math.nextafter(start, math.inf))
