"""A team's computations in their order, each with what it needs from others and its time by the costs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from typing import NamedTuple

from plait.core.parts import BACKBONE, ENCODERS
from plait.core.program import Backward, Computation, Forward, Microbatch
from plait.schedule.assign.pipeline import GlobalMicrobatch, ReplicaGroup
from plait.schedule.order.one_f_one_b import Slot, ahead_of, behind, one_f_one_b

# Of the shortest task. 1F1B is full of ties, which any delay on the links breaks one way.
_HOP_SHARE = 1e-4


class Payload(NamedTuple):
    """As a `SendRecv` names it."""

    phase: str
    members: tuple[int, ...]
    gradients: bool
    stage: int | None


@dataclass(eq=False, slots=True)
class Task:
    action: Computation
    ranks: range
    work: float
    opening: "Task | None" = None
    """Where the pass has run in slices: the first, which takes its inputs."""
    needs: list[tuple["Task", Payload]] = field(default_factory=list)
    start: float = 0.0
    end: float = 0.0

    @property
    def microbatch(self) -> Microbatch:
        return self.action.microbatch

    @property
    def backward(self) -> bool:
        return isinstance(self.action, Backward)


def order(microbatches: Sequence[GlobalMicrobatch], group: ReplicaGroup) -> list[Task]:
    """Timed by their costs. Each rank's tasks are listed in the order in which it runs them."""
    stages_at: dict[int, list[tuple[str, int]]] = {}
    for name, phase in group.phases.items():
        for at, each in enumerate(phase.stages):
            stages_at.setdefault(each.position, []).append((name, at))
    # Each is a task, or the tasks that the replicas of a sharded phase run in step.
    joint: list[list[Task]] = []
    for backward, position, mb_index in _slots(len(microbatches), group):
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
                joint += [tasks] if phase.sharded and tasks else [[task] for task in tasks]
    return connect(joint, group)


def connect(joint: Sequence[Sequence[Task]], group: ReplicaGroup) -> list[Task]:
    """Link ordered tasks to what they need, and time them. Those listed together run in step."""
    tasks = [task for each in joint for task in each]
    _link(
        [task for task in tasks if isinstance(task.action, Forward | Backward) and task.microbatch.members],
        group,
    )
    _time(joint)
    return tasks


def finish(tasks: Sequence[Task]) -> float:
    return max((task.end for task in tasks), default=0.0)


def _slots(num_microbatches: int, group: ReplicaGroup) -> Iterator[Slot]:
    depth, chunks = group.pipeline.depth, group.pipeline.chunks
    positions = {stage.position for phase in group.phases.values() for stage in phase.stages}
    beyond = [position for position in positions if position >= depth * chunks]
    devices = [one_f_one_b(num_microbatches, depth, chunks, device, len(beyond)) for device in range(depth)]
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
    for task in tasks:
        backward = task.backward
        phase = task.microbatch.phase
        stage = task.microbatch.stage
        members = task.microbatch.members
        needs = (task.opening or task).needs
        earlier = stage + 1 if backward else stage - 1
        if 0 <= earlier <= last[phase]:
            payload = Payload(phase, members, backward, max(stage, earlier))
            needs.append((task_of[backward, phase, earlier, members[0]], payload))
            continue
        # Rows come from the far end of the phase before, or gradients from the start of the one after.
        sources: dict[tuple[Task, str], list[int]] = {}
        if phase == BACKBONE:
            for name, items in batch.items_of(
                members, batch.generators if backward else batch.encoders
            ).items():
                for item in items:
                    if not backward or group.passes_gradients[name][item]:
                        source = task_of[backward, name, 0 if backward else last[name], item]
                        sources.setdefault((source, name), []).append(item)
        elif (phase in ENCODERS) == backward:
            for item in members:
                source = task_of[
                    backward,
                    BACKBONE,
                    0 if backward else last[BACKBONE],
                    int(batch.items[phase].sample[item]),
                ]
                sources.setdefault((source, phase), []).append(item)
        needs += [
            (source, Payload(name, tuple(items), backward, None)) for (source, name), items in sources.items()
        ]


def _time(joint: Sequence[Sequence[Task]]) -> None:
    work = [max(task.work for task in tasks) for tasks in joint]
    hop = _HOP_SHARE * min(filter(None, work), default=0.0)
    place_of = {task: at for at, tasks in enumerate(joint) for task in tasks}
    latest: dict[int, Task] = {}
    after: list[list[tuple[Task, float]]] = [[] for _ in joint]
    for task, at in place_of.items():
        earlier = [
            *(source for source, _ in task.needs),
            *(latest[rank] for rank in task.ranks if rank in latest),
        ]
        after[at] += [(each, hop * (each.ranks != task.ranks)) for each in earlier]
        latest |= dict.fromkeys(task.ranks, task)
    graph = {at: [place_of[each] for each, _ in earlier] for at, earlier in enumerate(after)}
    in_order = all(before < at for at, earlier in graph.items() for before in earlier)
    for at in graph if in_order else TopologicalSorter(graph).static_order():
        start = max((each.end + delay for each, delay in after[at]), default=0.0)
        for task in joint[at]:
            # Lowering relies on every task taking some time.
            task.start, task.end = start, max(start + work[at], math.nextafter(start, math.inf))
