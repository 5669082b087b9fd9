"""Tells the watchdog which action a rank is at, and whom that action needs."""

from collections.abc import Sequence

import torch

from plait.core.plan import Plan
from plait.core.program import Action, Post, Update, Wait
from plait.runtime.world import World

_LONGEST_ACTION = 120


class Whereabouts:
    def __init__(self, plan: Plan, world: World) -> None:
        self.plan, self.world = plan, world
        self.begun: list[tuple[Action, torch.cuda.Event | None]] = []

    def begin(self, action: Action) -> None:
        # A GPU's host runs ahead, so only the device knows which action it has reached.
        reached = torch.cuda.current_stream().record_event() if self.world.device.type == "cuda" else None
        self.begun.append((action, reached))
        self.world.watchdog.doing(self._describe)

    def _describe(self) -> tuple[str, Sequence[int]]:
        begun = self.begun[::-1]
        action = next((each for each, event in begun if event is None or event.query()), begun[-1][0])
        text = str(action)
        return f"is at `{text[:_LONGEST_ACTION]}{'...' * (len(text) > _LONGEST_ACTION)}`", self._peers(action)

    def _peers(self, action: Action) -> Sequence[int]:
        match action:
            case Wait(transfer):
                return self.plan.group(transfer, self.world.rank)
            case Post() | Update():
                return ()
        return self.plan.phases[action.microbatch.phase].companions(self.world.rank)
