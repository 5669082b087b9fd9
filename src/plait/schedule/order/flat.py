"""Orders a rank's passes under plain data parallelism. Transfers are left to lowering.

OrchMLLM encodes everything first and holds all of it until the backbone is done. Only remote items
need that. The rest are encoded just before their microbatch and freed just after, which takes
less memory and gives each all-to-all work to overlap.

Generators mirror this. Samples whose images are generated on other ranks run forward first and backward
last, and a rank generates the images of others in the middle of its own work.
"""

from collections.abc import Mapping, Sequence
from itertools import groupby

import numpy as np

from plait.core.parts import BACKBONE
from plait.core.program import Backward, Computation, Forward, Microbatch
from plait.schedule.assign.by_phase import Assignment, cost_of
from plait.schedule.assign.pack import pack, pack_phase
from plait.schedule.order.passes import PassMaker

Items = Mapping[str, Sequence[int]]


def order(assignment: Assignment, rank: int) -> list[Computation]:
    batch, own = assignment.batch, _RankItems(assignment, rank)
    passes = PassMaker(batch, assignment.plan)
    samples = set(assignment.members(BACKBONE, rank))
    senders = samples & _with_remote_items(assignment, batch.generators)
    # Where few items are remote, their samples go first, so that those gradients return early.
    first = (samples - senders) & _with_remote_items(assignment, batch.encoders if assignment.jointly else [])
    sending, leading, others = (
        own.packed({BACKBONE: sorted(each)}) for each in (senders, first, samples - senders - first)
    )
    if assignment.plan.overlaps_dp_collectives:
        others = own.encoding_at_the_ends(others, opens=not (sending or leading))
    whole = [*leading, *others]
    local = own.local([*sending, *whole], batch.encoders)
    early = {phase: items[: _count_early(phase, items, assignment, rank)] for phase, items in local.items()}

    def encode(microbatch: Microbatch) -> list[Forward]:
        needed = own.local([microbatch], batch.encoders)
        left = {phase: sorted(set(needed[phase]) - set(early[phase])) for phase in needed}
        return own.joined(passes.hold(own.packed(left)))

    foreign, opening = passes.hold(own.packed(own.foreign(batch.encoders))), passes.hold(own.packed(early))
    sent = [
        forward for microbatch in sending for forward in (*encode(microbatch), *passes.hold([microbatch]))
    ]
    for_others = passes.at_once(own.packed(own.foreign(batch.generators)))
    computations: list[Computation] = [*foreign, *opening, *sent]
    for at, microbatch in enumerate(whole):
        encoded, has_backward = encode(microbatch), passes.has_backward(microbatch)
        computations += [*encoded, Forward(microbatch, keep=has_backward)]
        # Late enough for the conditions to have come, and early enough for their gradients to get back.
        if at == (len(whole) - 1) // 2:
            computations += for_others
        computations += passes.at_once(own.packed(own.local([microbatch], batch.generators)))
        if has_backward:
            computations.append(Backward(microbatch))
        computations += passes.release(encoded)
    if not whole:
        computations += for_others
    computations += passes.at_once(own.packed(own.local(sending, batch.generators)))
    backbone = [forward for forward in sent if forward.microbatch.phase == BACKBONE]
    encoders = [forward for forward in sent if forward.microbatch.phase != BACKBONE]
    # Foreign items come last, since only their gradients come from other ranks.
    for held in (backbone, [*opening, *encoders], foreign):
        computations += passes.release(held)
    return computations


def _with_remote_items(assignment: Assignment, phases: Sequence[str]) -> set[int]:
    """The samples that have an item on another rank."""
    items = assignment.batch.items
    return {sample for name in phases for sample in items[name].sample[assignment.is_remote(name)].tolist()}


def _count_early(encoder: str, local: Sequence[int], assignment: Assignment, rank: int) -> int:
    """How many of its own items a rank encodes first, to keep busy until the slowest sender is done."""
    cost = cost_of(encoder, assignment.batch, assignment.plan)
    each = cost.own + cost.padded
    sending = np.zeros(assignment.plan.ranks, dtype=np.int64)
    np.add.at(sending, assignment.rank_of[encoder], np.where(assignment.is_remote(encoder), each, 0))
    done = sending[rank] + np.cumsum([0, *each[list(local)]])
    return int(np.searchsorted(done, sending.max()))


class _RankItems:
    """The items that one rank computes, for its own samples and for those of others."""

    def __init__(self, assignment: Assignment, rank: int) -> None:
        self.assignment, self.rank = assignment, rank
        self.batch, self.plan = assignment.batch, assignment.plan

    def foreign(self, phases: Sequence[str]) -> Items:
        """The items that this rank computes for the samples of others."""
        rank_of, is_remote = self.assignment.rank_of, self.assignment.is_remote
        return {
            name: np.flatnonzero((rank_of[name] == self.rank) & is_remote(name)).tolist() for name in phases
        }

    def local(self, microbatches: Sequence[Microbatch], phases: Sequence[str]) -> Items:
        """The items of these backbone microbatches that this rank computes itself."""
        samples = [sample for microbatch in microbatches for sample in microbatch.members]
        return {
            phase: [item for item in items if self.assignment.rank_of[phase][item] == self.rank]
            for phase, items in self.batch.items_of(samples, phases).items()
        }

    def encoding_at_the_ends(self, microbatches: Sequence[Microbatch], opens: bool) -> list[Microbatch]:
        """Puts the most encoder work last, to hide the reduce-scatter, and the second most first."""

        def encoded(microbatch: Microbatch) -> int:
            local = self.local([microbatch], self.batch.encoders)
            return sum(self.batch.load(phase, tuple(items)).tokens for phase, items in local.items())

        ordered = sorted(microbatches, key=encoded)
        return [*ordered[-2:-1], *ordered[:-2], *ordered[-1:]] if opens else ordered

    def joined(self, forwards: Sequence[Forward]) -> list[Forward]:
        """Merges forward passes into fewer and larger ones, where their activations are kept anyway."""
        result: list[Forward] = []
        for name, run in groupby(forwards, key=lambda forward: forward.microbatch.phase):
            own, phase = list(run), self.plan.phases[name]
            if phase.joined_tokens > phase.microbatch_tokens:
                kept = [member for each in own if each.keep for member in each.microbatch.members]
                larger = pack(name, kept, self.batch.tokens_of(name), phase.joined_tokens)
                own = [*(each for each in own if not each.keep), *(Forward(each, True) for each in larger)]
            result += own
        return result

    def packed(self, items: Items) -> list[Microbatch]:
        return [each for name in items for each in pack_phase(name, items[name], self.batch, self.plan)]
