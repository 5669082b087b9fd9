"""Adds the messages and the update to a team's timed tasks.

Every rank posts its messages in the order of the times at which they are made, so all queues agree and
the earliest message can always move. A receive is posted a task or two before it is expected, which hides
it. A task with collectives inside takes its place in that order by its end. The times need not be right
for the program to be.
"""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from plait.core.parts import BACKBONE
from plait.core.program import (
    Action,
    GatherWeights,
    Message,
    Post,
    RankProgram,
    ReduceGradients,
    SumShared,
    Transfer,
    Wait,
)
from plait.schedule.lower import ending
from plait.schedule.pipeline.rounds import Team
from plait.schedule.pipeline.tasks import Task


class _Letter(NamedTuple):
    time: float
    transfer: Transfer
    maker: Task | None = None
    taker: Task | None = None


def lower_team(tasks: Sequence[Task], team: Team, ranks: Iterable[int]) -> Mapping[int, RankProgram]:
    """The programs of these of the team's ranks."""
    own: dict[int, list[Task]] = {rank: [] for rank in ranks}
    mail: dict[int, list[_Letter]] = {rank: [] for rank in own}
    for task in tasks:
        for rank in filter(own.__contains__, task.ranks):
            own[rank].append(task)
        for source, cargo in task.needs:
            for shard, rank in enumerate(task.ranks):
                sender = source.ranks[(rank if cargo.stage is None else shard) % len(source.ranks)]
                if rank not in source.ranks and (ends := [end for end in (sender, rank) if end in own]):
                    letter = _Letter(source.end, Message(sender, rank, *cargo), source, task)
                    for end in ends:
                        mail[end].append(letter)
    reduced = (
        _add_replicas_transfers(tasks, mail, team) if team.plan.overlaps_replicas and len(team.batch) else ()
    )
    return {
        rank: [
            *_Outbox(rank, mail[rank], team).around(own[rank]),
            *ending(team.batch, team.plan, rank, [BACKBONE] * (rank in reduced)),
        ]
        for rank in own
    }


def _add_replicas_transfers(tasks: Sequence[Task], mail: Mapping[int, list[_Letter]], team: Team) -> set[int]:
    """The backbone's weights come beside the first encoding, and its gradients go beside the last.

    Devices reduce from the last to the first in every team, so that the teams' orders agree. Those with a
    tied matrix must wait for the end. Gives the ranks that do not.
    """
    backbone, reduced = team.plan.backbone, set[int]()
    passes: dict[range, list[Task]] = {
        backbone.ranks(device, team.number): [] for device in reversed(range(team.pipeline.depth))
    }
    for task in tasks:
        if task.microbatch.phase == BACKBONE:
            passes[task.ranks].append(task)
    times = accumulate((own[-1].end if own else 0.0 for own in passes.values()), max)
    for (ranks, own), time in zip(passes.items(), times, strict=True):
        for rank in filter(mail.__contains__, ranks):
            mail[rank].append(_Letter(-1.0, GatherWeights(BACKBONE), taker=own[0] if own else None))
            if not backbone.tied_pair(rank):
                mail[rank].append(_Letter(time, ReduceGradients(BACKBONE)))
                reduced.add(rank)
    return reduced


class _Outbox:
    def __init__(self, rank: int, mail: Sequence[_Letter], team: Team) -> None:
        # A stable sort of a part of one list, so that ties too fall alike on both ranks of a message.
        self.unposted = deque(sorted(mail, key=lambda letter: letter.time))
        self.posted: deque[Transfer] = deque()
        self.rank, self.team = rank, team
        self.actions: list[Action] = []

    def around(self, tasks: Sequence[Task]) -> list[Action]:
        needed = {letter.taker: letter.transfer for letter in self.unposted if not self._sends(letter)}
        done: set[Task | None] = set()
        for task, following in zip(tasks, [*tasks[1:], *tasks[-1:]], strict=True):
            horizon = (task if self.team.phases[task.microbatch.phase].computes_jointly else following).end
            while self.unposted:
                letter = self.unposted[0]
                if isinstance(letter.transfer, ReduceGradients):
                    due = letter.time <= task.start
                else:
                    due = letter.maker in done if self._sends(letter) else letter.time < horizon
                if not due:
                    break
                self._post_next()
            if task in needed and needed[task] in self.posted:
                self._wait(self.posted.index(needed[task]) + 1)
            self.actions.append(task.action)
            done.add(task)
        while self.unposted:
            self._post_next()
        self._wait(len(self.posted))
        return self.actions

    def _sends(self, letter: _Letter) -> bool:
        return isinstance(letter.transfer, Message) and letter.transfer.source == self.rank

    def _post_next(self) -> None:
        transfer = self.unposted.popleft().transfer
        if isinstance(transfer, ReduceGradients) and self.team.plan.backbone.tp > 1:
            self._post(SumShared(BACKBONE))
            self._wait(len(self.posted))
        self._post(transfer)

    def _post(self, transfer: Transfer) -> None:
        self.posted.append(transfer)
        self.actions.append(Post(transfer))

    def _wait(self, count: int) -> None:
        # Those before it in the queue arrive before it, so waiting for them is free, and frees their buffers.
        self.actions += [Wait(self.posted.popleft()) for _ in range(count)]
