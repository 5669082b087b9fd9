"""Checks one rank's dataflow, by running its actions on symbolic values instead of tensors.

Each action consumes what earlier ones produced. Nothing may be consumed before it exists or twice,
and nothing may be left at the end. Items' embeddings are only read, since a wider `tp` on the other
side takes several copies of them, and a narrower one fewer.
"""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from plait.core.errors import ProgramError
from plait.core.parts import BACKBONE, phase_of
from plait.core.plan import Plan, exchanged_items, has_backward
from plait.core.program import (
    Action,
    AllGatherWeights,
    AllReduceEmbedding,
    AllReduceTensorParallel,
    AllReduceTotals,
    AllToAll,
    Backward,
    Computation,
    Forward,
    Microbatch,
    Post,
    RankProgram,
    Recompute,
    ReduceScatterGradients,
    Route,
    SendRecv,
    Slices,
    Transfer,
    Update,
    Wait,
    WeightGradients,
)
from plait.core.shapes import BatchShape, ItemKey
from plait.cost.collectives import count_gaps

Value = tuple[Hashable, ...]
_ROWS = ("the rows of", "the gradient of")


def check_dataflow(
    rank: int, actions: RankProgram, batch: BatchShape, plan: Plan, passes: Mapping[str, NDArray[np.bool_]]
) -> None:
    interpreter = _Interpreter(rank, batch, plan, passes)
    for action in actions:
        try:
            interpreter.play(action)
        except ProgramError as error:
            raise ProgramError(f"rank {rank}: `{action}` {error}") from None
    if left := [value for value in interpreter.values if value[0] not in _ROWS]:
        raise ProgramError(f"rank {rank} ends the step with {min(map(_describe, left))} left over")


def _describe(value: Value) -> str:
    return " ".join(map(str, value))


class _Interpreter:
    def __init__(
        self, rank: int, batch: BatchShape, plan: Plan, passes: Mapping[str, NDArray[np.bool_]]
    ) -> None:
        self.rank, self.batch, self.plan, self.passes_gradients = rank, batch, plan, passes
        self.values: set[Value] = {
            ("unreduced gradients of", part) for part in plan.trainable_parts(batch, rank)
        }
        if len(batch):
            self.values.add(("the unsummed loss",))
        self.tied: list[Value] = (
            [("the summed tied gradients",)] if plan.backbone.embedding_group(rank) else []
        )
        self.gaps_taken = 0
        """The gaps of the next backbone pass that slices have claimed."""
        self.weights: list[Value] = []
        if plan.overlaps_dp_collectives and len(batch):
            self.values.add(("the updated shard of", BACKBONE))
            self.weights = [("the gathered weights",)]

    def play(self, action: Action) -> None:
        if isinstance(action, Computation):
            self._check_gaps(action)
        match action:
            case Slices(whole, slices):
                phase = self.plan.phases[whole.microbatch.phase]
                if not self.plan.can_slice(whole.microbatch.phase):
                    raise ProgramError("slices what is not an encoder's pass without collectives")
                if slices.stop > phase.stages[whole.microbatch.stage].slices:
                    raise ProgramError("runs more slices than the pass has")
                self._resume(whole, slices.start)
                self._produce([("slices of", whole, slices.stop)])
            case Forward(microbatch, keep, done):
                self._resume(replace(action, done=0), done)
                self._end_forward(microbatch, keep)
            case WeightGradients(microbatch):
                self._consume([("unused gradients of", microbatch)])
                self._need([("unreduced gradients of", BACKBONE)])
            case Recompute(microbatch):
                self._consume([("the dropped graph of", microbatch)])
                self._produce([("activations of", microbatch)])
            case Backward(microbatch, done, split):
                self._resume(replace(action, done=0), done)
                self._end_backward(microbatch)
                if split:
                    self._produce([("unused gradients of", microbatch)])
            case Post(transfer):
                self._consume(self._carried(transfer)[0])
                self._produce([("a post of", transfer)])
            case Wait(transfer):
                self._consume([("a post of", transfer)])
                self._produce(self._carried(transfer)[1])
            case Update(parts):
                self._consume(
                    [("the totals",), *self.weights, *(("measured gradients of", part) for part in parts)]
                )
                self._produce(
                    ("the updated shard of", part) for part in parts if self.plan.gathers_last(part)
                )

    def _check_gaps(self, action: Computation) -> None:
        if isinstance(action, Slices) and action.gaps:
            if action.gaps.start < self.gaps_taken:
                raise ProgramError("takes gaps that are taken")
            self.gaps_taken = action.gaps.stop
        elif self.gaps_taken:
            hosts = isinstance(action, Forward | Backward) and action.microbatch.phase == BACKBONE
            backward, split = isinstance(action, Backward), isinstance(action, Backward) and action.split
            if not hosts or self.gaps_taken > count_gaps(
                self.plan.backbone, action.microbatch.stage, backward=backward, split=split
            ):
                raise ProgramError(f"follows slices that need a backbone pass with {self.gaps_taken} gaps")
            self.gaps_taken = 0

    def _resume(self, whole: Forward | Backward, done: int) -> None:
        """A pass takes its inputs as it begins."""
        microbatch = whole.microbatch
        taken, given = exchanged_items(self.plan, self.batch, microbatch)
        before, after = self._neighbours(microbatch)
        if done:
            self._consume([("slices of", whole, done)])
        elif isinstance(whole, Forward):
            self._need([("the unsummed loss",), *self._weights_of(microbatch.phase)])
            self._consume(("the rows of", *item) for item in taken)
            self._consume(("the input of", microbatch) for _ in before)
        else:
            self._consume([("activations of", microbatch)])
            self._consume(("the gradient of", *item) for item in self._with_gradients(given))
            self._consume(("the input gradient of", later) for later in after)

    def _end_forward(self, microbatch: Microbatch, keep: bool) -> None:
        self._produce(
            ("the rows of", *item) for item in exchanged_items(self.plan, self.batch, microbatch)[1]
        )
        self._produce(("the input of", later) for later in self._neighbours(microbatch)[1])
        if keep:
            self._produce([("activations of", microbatch)])
        elif self._has_backward(microbatch):
            self._produce([("the dropped graph of", microbatch)])

    def _end_backward(self, microbatch: Microbatch) -> None:
        stage = self.plan.phases[microbatch.phase].stages[microbatch.stage]
        self._need(("unreduced gradients of", part) for part in stage.trainable)
        taken, before = exchanged_items(self.plan, self.batch, microbatch)[0], self._neighbours(microbatch)[0]
        self._produce(("the gradient of", *item) for item in self._with_gradients(taken))
        self._produce(
            ("the input gradient of", microbatch) for earlier in before if self._has_backward(earlier)
        )

    def _has_backward(self, microbatch: Microbatch) -> bool:
        return has_backward(self.plan, self.passes_gradients, microbatch)

    def _neighbours(self, microbatch: Microbatch) -> tuple[list[Microbatch], list[Microbatch]]:
        """The same microbatch at the stage before, and at the stage after, where there is one."""
        if not microbatch.members:
            return [], []
        stage, count = microbatch.stage, len(self.plan.phases[microbatch.phase].stages)
        before = [microbatch.at(stage - 1)] if stage > 0 else []
        return before, [microbatch.at(stage + 1)] if stage + 1 < count else []

    def _carried(self, transfer: Transfer) -> tuple[list[Value], list[Value]]:
        """What a transfer takes when it is posted, and what it gives once it is waited for."""
        match transfer:
            case AllToAll():
                return _routed(transfer, transfer.sends), _routed(transfer, transfer.receives)
            case SendRecv():
                return (_sent(transfer), []) if transfer.source == self.rank else ([], _sent(transfer))
            case AllReduceEmbedding():
                return [self._gradients(BACKBONE)[-1]], self.tied
            case AllReduceTensorParallel(part):
                growing, summed, _ = self._gradients(part)
                return [growing], [summed]
            case ReduceScatterGradients(part):
                _, summed, reduced = self._gradients(part)
                return [summed], [reduced]
            case AllReduceTotals(parts):
                whole = [self._gradients(part)[-1] for part in parts if not (part == BACKBONE and self.tied)]
                return (
                    [("the unsummed loss",), *whole, *self.tied],
                    [("the totals",), *(("measured gradients of", part) for part in parts)],
                )
            case AllGatherWeights(part):
                return [("the updated shard of", part)], self._weights_of(part)

    def _weights_of(self, part: str) -> list[Value]:
        return self.weights if part == BACKBONE else []

    def _gradients(self, part: str) -> tuple[Value, Value, Value]:
        """A part's gradients as they accumulate, after the TP all-reduce, and after the reduce-scatter."""
        growing = "unreduced gradients of", part
        summed = ("summed shared gradients of", part) if self.plan.phases[phase_of(part)].tp > 1 else growing
        return growing, summed, summed if self.plan.shards(part) else ("reduced gradients of", part)

    def _with_gradients(self, items: Iterable[ItemKey]) -> list[ItemKey]:
        return [(phase, item) for phase, item in items if self.passes_gradients[phase][item]]

    def _need(self, values: Iterable[Value]) -> None:
        for value in values:
            if value not in self.values:
                raise ProgramError(f"needs {_describe(value)}, which the rank does not hold")

    def _consume(self, values: Iterable[Value]) -> None:
        for value in values:
            self._need([value])
            if value[0] not in _ROWS:
                self.values.remove(value)

    def _produce(self, values: Iterable[Value]) -> None:
        for value in values:
            if value in self.values:
                raise ProgramError(f"makes {_describe(value)} a second time")
            self.values.add(value)


def _routed(exchange: AllToAll, route: Route) -> list[Value]:
    return [(_ROWS[exchange.gradients], exchange.phase, item) for _, items in route for item in items]


def _sent(message: SendRecv) -> list[Value]:
    if message.stage is None:
        return [(_ROWS[message.gradients], message.phase, item) for item in message.members]
    kind = "the input gradient of" if message.gradients else "the input of"
    return [(kind, Microbatch(message.phase, message.members, message.stage))]
