"""Makes a rank's passes, within each phase's bound on held activations. The rest is recomputed."""

from collections.abc import Sequence

from plait.core.plan import Plan, has_backward
from plait.core.program import Backward, Computation, Forward, Microbatch, Recompute
from plait.core.shapes import BatchShape


class PassMaker:
    def __init__(self, batch: BatchShape, plan: Plan) -> None:
        self.batch, self.plan, self.passes_gradients = batch, plan, plan.passes_gradients(batch)
        self.room = {name: plan.held_tokens(name, batch) for name in plan.phases}
        self.charged: dict[Microbatch, int] = {}
        """Sizes that count in place of these microbatches' own."""

    def has_backward(self, microbatch: Microbatch) -> bool:
        return has_backward(self.plan, self.passes_gradients, microbatch)

    def size(self, microbatch: Microbatch) -> int:
        return self.charged.get(microbatch, self.batch.load(microbatch.phase, microbatch.members).tokens)

    def at_once(self, microbatches: Sequence[Microbatch]) -> list[Computation]:
        """Forward passes with their backward passes right behind, for phases with a loss of their own."""
        computations: list[Computation] = []
        for microbatch in microbatches:
            computations.append(Forward(microbatch, keep=self.has_backward(microbatch)))
            if self.has_backward(microbatch):
                computations.append(Backward(microbatch))
        return computations

    def hold(self, microbatches: Sequence[Microbatch]) -> list[Forward]:
        """Forward passes whose backward ones come later, from `release`."""
        forwards = []
        for microbatch in microbatches:
            keep = self.has_backward(microbatch) and self.size(microbatch) <= self.room[microbatch.phase]
            self.room[microbatch.phase] -= self.size(microbatch) if keep else 0
            forwards.append(Forward(microbatch, keep))
        return forwards

    def release(self, forwards: Sequence[Forward]) -> list[Computation]:
        """The backward passes of `hold`. Those with activations go first, which frees memory for the rest."""
        held: list[Computation] = []
        recomputed: list[Computation] = []
        for forward in reversed(forwards):
            microbatch = forward.microbatch
            if forward.keep:
                self.room[microbatch.phase] += self.size(microbatch)
                held.append(Backward(microbatch))
            elif self.has_backward(microbatch):
                recomputed += [Recompute(microbatch), Backward(microbatch)]
        return held + recomputed
