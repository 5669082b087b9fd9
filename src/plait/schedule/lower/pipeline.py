"""Adds the sends, receives and optimizer step to a replica group's timed tasks.

Every rank posts its messages in the order of the times at which they are made, so all queues agree and
the earliest message can always move. A receive is posted a task or two before it is expected, which hides
it. A task with collectives inside takes its place in that order by its end. The times need not be right
for the program to be.
"""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from plait.core.parts import BACKBONE
from plait.core.program import (
    Action,
    AllGatherWeights,
    AllReduceTensorParallel,
    Post,
    RankProgram,
    ReduceScatterGradients,
    SendRecv,
    Transfer,
    Wait,
)
from plait.schedule.assign.pipeline import ReplicaGroup
from plait.schedule.lower.flat import ending
from plait.schedule.order.tasks import Task


class _TimedTransfer(NamedTuple):
    time: float
    transfer: Transfer
    producer: Task | None = None
    consumer: Task | None = None


def lower_group(
    tasks: Sequence[Task], group: ReplicaGroup, ranks: Iterable[int], *, only: bool = False
) -> Mapping[int, RankProgram]:
    """The programs of some of a group's ranks. If `only` they are simulated, they send for absent peers."""
    own: dict[int, list[Task]] = {rank: [] for rank in ranks}
    transfers: dict[int, list[_TimedTransfer]] = {rank: [] for rank in own}
    for task in tasks:
        for rank in filter(own.__contains__, task.ranks):
            own[rank].append(task)
        for source, payload in task.needs:
            mesh = group.phases[source.microbatch.phase].mesh
            for shard, rank in enumerate(task.ranks):
                # Between stages each rank has a shard of the tokens. Between phases each has them all.
                sender = mesh.sender(source.ranks[0], rank) if payload.stage is None else source.ranks[shard]
                if only and sender not in own:
                    sender = source.ranks[0]
                if rank not in source.ranks and (ends := [end for end in (sender, rank) if end in own]):
                    timed = _TimedTransfer(source.end, SendRecv(sender, rank, *payload), source, task)
                    for end in ends:
                        transfers[end].append(timed)
    reduced = (
        _add_dp_collectives(tasks, own, transfers, group)
        if group.plan.overlaps_dp_collectives and len(group.batch)
        else ()
    )
    return {
        rank: [
            *_TransferQueue(rank, transfers[rank], group).around(own[rank]),
            *ending(group.batch, group.plan, rank, [BACKBONE] if rank in reduced else []),
        ]
        for rank in own
    }


def _add_dp_collectives(
    tasks: Sequence[Task],
    own: Mapping[int, Sequence[Task]],
    transfers: Mapping[int, list[_TimedTransfer]],
    group: ReplicaGroup,
) -> set[int]:
    """Overlaps the backbone's all-gather and reduce-scatter with the first and last encoder passes.

    The reduction follows all of the group's sends, which would otherwise wait behind it for the slowest
    group. Ranks with a tied embedding must wait for the end. Returns the ranks that do not.
    """
    backbone, reduced = group.plan.backbone, set[int]()
    ends = [task.end for task in tasks if task.microbatch.phase == BACKBONE]
    time = max([0.0, *ends, *(source.end for task in tasks for source, _ in task.needs)])
    for rank, queue in transfers.items():
        passes = [task for task in own[rank] if task.microbatch.phase == BACKBONE]
        queue.append(_TimedTransfer(-1.0, AllGatherWeights(BACKBONE), consumer=next(iter(passes), None)))
        if backbone.embedding_group(rank):
            continue
        last = next(reversed(passes), None)
        if backbone.tp > 1:
            queue.append(_TimedTransfer(last.end if last else 0.0, AllReduceTensorParallel(BACKBONE), last))
        # Passes with collectives inside must stand on the same side of it on all their ranks.
        joint = (task for task in own[rank] if task.start < time and _has_collectives(task, group))
        latest = max([*passes[-1:], *joint], key=lambda task: task.end, default=None)
        queue.append(_TimedTransfer(time, ReduceScatterGradients(BACKBONE), latest))
        reduced.add(rank)
    return reduced


def _has_collectives(task: Task, group: ReplicaGroup) -> bool:
    return group.phases[task.microbatch.phase].has_collectives


class _TransferQueue:
    def __init__(self, rank: int, transfers: Sequence[_TimedTransfer], group: ReplicaGroup) -> None:
        # A stable sort of a part of one list, so that ties too fall alike on both ranks of a message.
        self.unposted = deque(sorted(transfers, key=lambda timed: timed.time))
        self.posted: deque[Transfer] = deque()
        self.rank, self.group = rank, group
        self.actions: list[Action] = []

    def around(self, tasks: Sequence[Task]) -> list[Action]:
        needed = {timed.consumer: timed.transfer for timed in self.unposted if not self._sends(timed)}
        done: set[Task | None] = {None}
        for task, following in zip(tasks, [*tasks[1:], *tasks[-1:]], strict=True):
            horizon = (task if _has_collectives(task, self.group) else following).end
            while self.unposted:
                timed = self.unposted[0]
                if not (timed.producer in done if self._sends(timed) else timed.time < horizon):
                    break
                self._post_next()
            if task in needed:
                self._wait_for(needed[task])
            self.actions.append(task.action)
            done.add(task)
        while self.unposted:
            self._post_next()
        self._wait(len(self.posted))
        return self.actions

    def _sends(self, timed: _TimedTransfer) -> bool:
        """Whether a transfer carries something that this rank produces."""
        transfer = timed.transfer
        if isinstance(transfer, SendRecv):
            return transfer.source == self.rank
        return not isinstance(transfer, AllGatherWeights)

    def _post_next(self) -> None:
        transfer = self.unposted.popleft().transfer
        if isinstance(transfer, ReduceScatterGradients):
            self._wait_for(AllReduceTensorParallel(BACKBONE))
        self.posted.append(transfer)
        self.actions.append(Post(transfer))

    def _wait_for(self, transfer: Transfer) -> None:
        if transfer in self.posted:
            self._wait(self.posted.index(transfer) + 1)

    def _wait(self, count: int) -> None:
        # Those before it in the queue arrive before it, so waiting for them is free, and frees their buffers.
        self.actions += [Wait(self.posted.popleft()) for _ in range(count)]
