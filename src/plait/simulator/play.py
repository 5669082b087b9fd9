"""A program on a clock, under NCCL's rule. Each rank has a lane for computing and one for transfers.

A rank's transfers are one untagged queue. Its head starts only when it heads the queue of every rank
that takes part, which in an exchange are its own peers. Ranks whose passes have collectives inside them
likewise start each pass together.
"""

from collections import defaultdict, deque
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from plait.core.errors import ProgramError
from plait.core.plan import Plan
from plait.core.program import (
    Action,
    AllReduceTotals,
    AllToAll,
    Computation,
    Microbatch,
    Post,
    Program,
    RankProgram,
    Slices,
    Transfer,
    Update,
    Wait,
    WeightGradients,
)


class Timing:
    """The durations of actions. Here they are all zero, which is enough to find a deadlock."""

    hides_transfers = True
    """Otherwise a transfer also takes its time from the computing, when it is waited for."""

    def computing(self, action: Computation | Update, rank: int) -> float:
        return 0.0

    def stalls(self, action: Computation, rank: int) -> Mapping[str, float]:
        """The seconds that a pass waits for the collectives inside it, by their cause."""
        return {}

    def hidden(self, filler: Slices, host: Computation, rank: int) -> float:
        """The seconds of the host pass's stalls that the slices in its gaps use."""
        return 0.0

    def moving(self, sides: Mapping[int, Transfer], group: Sequence[int]) -> tuple[float, float]:
        """The seconds for which a transfer occupies its ranks' links, and its latency."""
        return 0.0, 0.0


@dataclass(frozen=True)
class Span:
    action: Action
    start: float
    end: float
    stalls: Mapping[str, float] = field(default_factory=dict)
    """The seconds of a pass in which the rank does not compute, by their cause."""
    fillers: Sequence[Slices] = ()


@dataclass(frozen=True)
class Timeline:
    ranks: Sequence[int]
    """The ranks that were simulated."""
    computing: Sequence[Sequence[Span]]
    """Each rank's computations, and its waits that took time."""
    moving: Sequence[Sequence[Span]]
    """Each rank's transfers, from when all their ranks were ready until they arrived."""

    @property
    def seconds(self) -> float:
        return max((spans[-1].end for spans in self.computing if spans), default=0.0)


def play(
    program: Program | Mapping[int, RankProgram],
    plan: Plan,
    timing: Timing | None = None,
    *,
    one_queue: bool = False,
) -> Timeline:
    """Raises `ProgramError`, saying who waits for what, if the ranks would hang.

    A mapping may hold only some of the ranks. The others are taken to keep nobody waiting.
    Different communicators may run side by side, but are safe only if they need not. With `one_queue`
    the collectives inside a pass also wait for all that was posted before them, and an exchange for all
    ranks, since a peer that is connecting to its own peers may pass their delay on.
    """
    programs = program if isinstance(program, Mapping) else dict(enumerate(program))
    return _Player(programs, plan, timing or Timing(), one_queue).run()


class _Rank:
    def __init__(self, actions: Sequence[Action]) -> None:
        self.actions = deque(actions)
        self.clock = self.lane_free = 0.0
        self.queue: deque[tuple[Post, float]] = deque()
        self.arrived: deque[Span] = deque()
        self.at_meeting = False
        self.absent_peers = 0
        self.fillers: list[Slices] = []
        self.computing: list[Span] = []
        self.moving: list[Span] = []

    def spend(self, end: float, stalls: Mapping[str, float] | None = None) -> None:
        self.computing.append(Span(self.actions.popleft(), self.clock, end, stalls or {}, self.fillers))
        self.clock, self.fillers = end, []

    def carry(self, post: Post, start: float, holding: float, latency: float) -> None:
        self.lane_free = start + holding
        self.moving.append(Span(post, start, start + holding + latency))
        self.arrived.append(self.moving[-1])


class _Player:
    def __init__(
        self, programs: Mapping[int, RankProgram], plan: Plan, timing: Timing, one_queue: bool
    ) -> None:
        self.plan, self.timing, self.one_queue = plan, timing, one_queue
        self.ranks = {number: _Rank(actions) for number, actions in programs.items()}
        self.runnable = deque(programs)
        self.present: dict[Hashable, int] = {}
        self.played: dict[Sequence[int], Sequence[int]] = {}
        self.exchanging: dict[tuple[Hashable, int], float] = {}
        """Since when an exchange has headed a rank's queue."""
        self.awaiting: dict[tuple[Hashable, int], list[int]] = defaultdict(list)

    def run(self) -> Timeline:
        while self.runnable:
            rank = self.runnable.popleft()
            while self.ranks[rank].actions and self._advance(rank):
                pass
        if stuck := [number for number, rank in self.ranks.items() if rank.actions or rank.queue]:
            raise ProgramError("deadlock: " + "; ".join(map(self._predicament, stuck[:8])))
        ranks = self.ranks.values()
        return Timeline(list(self.ranks), [rank.computing for rank in ranks], [rank.moving for rank in ranks])

    def _advance(self, number: int) -> bool:
        rank = self.ranks[number]
        action = rank.actions[0]
        if isinstance(action, Post):
            rank.actions.popleft()
            rank.queue.append((action, rank.clock))
            if len(rank.queue) == 1:
                self._offer_heads(number)
            return True
        if isinstance(action, Wait):
            return bool(rank.arrived) and self._wait(number, action)
        return not rank.at_meeting and self._compute(number, action)

    def _wait(self, number: int, action: Wait) -> bool:
        rank = self.ranks[number]
        moved = rank.arrived.popleft()
        # The runtime may put a transfer off until it is waited for, so waits must keep the posts' order.
        if moved.action != Post(action.transfer):
            raise ProgramError(f"rank {number} comes to `{action}` before it waits for `{moved.action}`")
        busy = 0.0 if self.timing.hides_transfers else moved.end - moved.start
        end = max(moved.end, rank.clock + busy)
        if end > rank.clock:
            rank.spend(end)
        else:
            rank.actions.popleft()
        return True

    def _compute(self, number: int, action: Computation | Update) -> bool:
        rank = self.ranks[number]
        if isinstance(action, Slices) and action.gaps:
            rank.fillers.append(action)
            rank.actions.popleft()
            return True
        if (
            isinstance(action, Update | WeightGradients | Slices)
            or not self.plan.phases[action.microbatch.phase].has_collectives
        ):
            rank.spend(rank.clock + self.timing.computing(action, number))
            return True
        if self.one_queue and rank.queue:
            return False
        phase = self.plan.phases[action.microbatch.phase]
        group, own = self._played(phase.lockstep_group(number)), self._played(phase.tp_group(number))
        rank.at_meeting = True
        if not self._all_here(action, own):
            return False
        # Replicas agree on the kind of pass, and a TP group on its members too.
        if len(group) > len(own):
            kind = replace(
                action, microbatch=Microbatch(action.microbatch.phase, (), action.microbatch.stage)
            )
            if not self._all_here(kind, group, len(own)):
                return False
        tp_groups = (group[at : at + len(own)] for at in range(0, len(group), len(own)))
        lengths = {member: length for each in tp_groups for member, length in self._lengths(each).items()}
        start = max(self.ranks[member].clock for member in group)
        end = start + max(busy + sum(stalls.values()) for busy, stalls in lengths.values())
        for member, (busy, stalls) in lengths.items():
            rank = self.ranks[member]
            rank.spend(end, {**stalls, "imbalance": end - rank.clock - busy - sum(stalls.values())})
            rank.at_meeting = False
        self.runnable.extend(group)
        return True

    def _lengths(self, tp_group: Sequence[int]) -> dict[int, tuple[float, Mapping[str, float]]]:
        """The seconds for which each rank of a TP group computes in its current pass, and its stalls."""
        action, timing = self.ranks[tp_group[0]].actions[0], self.timing
        lengths: dict[int, tuple[float, Mapping[str, float]]] = {}
        assert isinstance(action, Computation)
        busy, stalls = timing.computing(action, tp_group[0]), timing.stalls(action, tp_group[0])
        for member in tp_group:
            lengths[member] = busy, stalls
            if fillers := self.ranks[member].fillers:
                hidden = sum(timing.hidden(filler, action, member) for filler in fillers)
                filling = sum(timing.computing(filler, member) for filler in fillers)
                lengths[member] = busy + filling, {**stalls, "tensor": stalls.get("tensor", 0.0) - hidden}
        return lengths

    def _offer_heads(self, first: int) -> None:
        """A rank has a new head. If that completes a transfer, so may the heads that follow it."""
        offering = [first]
        while offering:
            number = offering.pop()
            head = self.ranks[number].queue[0][0].transfer
            if isinstance(head, AllToAll) and not self.one_queue:
                offering += [each for each in self._exchange(number, head) if self.ranks[each].queue]
                continue
            group = self.plan.group(head, number)
            if number not in group:
                raise ProgramError(f"rank {number} posts `{head}`, in which it has no part")
            played = self._played(group)
            if self._all_here(_signature(head), played):
                self._move(group, played)
                offering += [member for member in played if self.ranks[member].queue]

    def _exchange(self, number: int, side: AllToAll) -> list[int]:
        """Moves the side of each rank whose peers have now all come, and gives those ranks."""
        rank, name = self.ranks[number], _signature(side)
        self.exchanging[name, number] = max(rank.queue[0][1], rank.lane_free)
        for peer in side.peers:
            if peer in self.ranks and (name, peer) not in self.exchanging:
                self.awaiting[name, peer].append(number)
                rank.absent_peers += 1
        awaiting = self.awaiting.pop((name, number), [])
        for each in awaiting:
            self.ranks[each].absent_peers -= 1
        complete = [each for each in (number, *awaiting) if not self.ranks[each].absent_peers]
        for each in complete:
            post, _ = self.ranks[each].queue.popleft()
            assert isinstance(post.transfer, AllToAll)
            group = tuple(sorted({each, *post.transfer.peers}))
            start = max(self.exchanging.get((name, member), 0.0) for member in group)
            self.ranks[each].carry(post, start, *self.timing.moving({each: post.transfer}, group))
        self.runnable.extend(complete)
        return complete

    def _played(self, group: Sequence[int]) -> Sequence[int]:
        if len(self.ranks) == self.plan.ranks:
            return group
        if group not in self.played:
            self.played[group] = tuple(filter(self.ranks.__contains__, group))
        return self.played[group]

    def _move(self, group: Sequence[int], played: Sequence[int]) -> None:
        ranks = [self.ranks[member] for member in played]
        heads = [rank.queue.popleft() for rank in ranks]
        start = max(*(posted for _, posted in heads), *(rank.lane_free for rank in ranks))
        holding, latency = self.timing.moving(
            {member: post.transfer for member, (post, _) in zip(played, heads, strict=True)}, group
        )
        for rank, (post, _) in zip(ranks, heads, strict=True):
            rank.carry(post, start, holding, latency)
        self.runnable.extend(played)

    def _all_here(self, what: Hashable, group: Sequence[int], arriving: int = 1) -> bool:
        count = self.present.pop((what, group), 0) + arriving
        if count < len(group):
            self.present[what, group] = count
        return count == len(group)

    def _predicament(self, number: int) -> str:
        rank = self.ranks[number]
        place = f"is at `{rank.actions[0]}`" if rank.actions else "has ended"
        return f"rank {number} {place}" + (
            f" while `{rank.queue[0][0]}` heads its queue" if rank.queue else ""
        )


def _signature(transfer: Transfer) -> Hashable:
    """What must be the same on all of its ranks."""
    if isinstance(transfer, AllToAll):
        return transfer.phase, transfer.gradients
    return AllReduceTotals if isinstance(transfer, AllReduceTotals) else transfer
