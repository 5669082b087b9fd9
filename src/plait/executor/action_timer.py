"""When a rank reaches each action: for the watchdog, which also learns whom it needs, and the trace."""

import time
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from plait.core.plan import Plan
from plait.core.program import Action, AllToAll, Post, Update, Wait
from plait.devices import describe
from plait.distributed.world import World
from plait.simulator.play import Span

_LONGEST_ACTION = 120


class ActionTimer:
    def __init__(self, plan: Plan, world: World) -> None:
        self.plan, self.world = plan, world
        self.begun: list[Action] = []
        self.marks: list[Any] = []
        """The host's times, or on a GPU its events: one before each action, and one after the last."""
        self.start, self.device = time.perf_counter(), describe(world.device)

    def begin(self, action: Action) -> None:
        self.mark()
        self.begun.append(action)
        self.world.watchdog.doing(self._describe)

    def mark(self) -> None:
        # A GPU's host runs ahead, so only the device knows which action it has reached.
        self.marks.append(self.device.mark())

    def spans(self, origin: float) -> list[Span]:
        """Once the step's totals have been read, so that no event is waited for."""
        times = [self.start + self.device.seconds_between(self.marks[0], mark) for mark in self.marks]
        return [
            Span(action, start - origin, end - origin)
            for action, (start, end) in zip(self.begun, pairwise(times), strict=True)
        ]

    def _describe(self) -> tuple[str, Sequence[int]]:
        begun = list(zip(self.begun, self.marks, strict=False))[::-1]
        action = next((each for each, mark in begun if self.device.has_reached(mark)), begun[-1][0])
        text = str(action)
        return f"is at `{text[:_LONGEST_ACTION]}{'...' if len(text) > _LONGEST_ACTION else ''}`", self._peers(
            action
        )

    def _peers(self, action: Action) -> Sequence[int]:
        match action:
            case Wait(AllToAll() as exchange):
                return exchange.peers
            case Wait(transfer):
                return self.plan.group(transfer, self.world.rank)
            case Post() | Update():
                return ()
        return self.plan.phases[action.microbatch.phase].lockstep_group(self.world.rank)
