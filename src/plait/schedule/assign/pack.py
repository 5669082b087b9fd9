"""Packs samples or items into microbatches under a token budget."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest

from plait.core.arithmetic import ceil_div
from plait.core.plan import Plan
from plait.core.program import Microbatch
from plait.core.shapes import BatchShape, Ints
from plait.schedule.assign.solvers.lpt import lpt

Queues = Mapping[int, Sequence[Microbatch]]
"""Each replica's microbatches, in their order."""
LockstepStep = Mapping[int, Microbatch]
"""The microbatches that a phase's replicas run at the same time, at most one each."""


def pack(phase: str, members: Sequence[int], tokens: Ints, budget: int, least: int = 0) -> list[Microbatch]:
    """Few microbatches of even size, since a small leftover one has slow matmuls.

    Opens as many as the total needs, or `least`, puts each member, longest first, in the emptiest, and
    opens another when even that has no room. A member longer than the budget goes alone.
    """
    length = {member: tokens.item(member) for member in members}
    needed = ceil_div(sum(min(size, budget) for size in length.values()), budget)
    filled = [0] * max(min(least, len(members)), needed)
    longest_first = sorted(members, key=lambda member: (-length[member], member))
    bins = lpt(map(length.__getitem__, longest_first), filled, capacity=budget)
    groups: list[list[int]] = [[] for _ in filled]
    for member, at in zip(longest_first, bins, strict=True):
        groups[at].append(member)
    return [Microbatch(phase, tuple(sorted(group))) for group in groups]


def pack_phase(
    name: str, members: Sequence[int], batch: BatchShape, plan: Plan, least: int = 0
) -> list[Microbatch]:
    """Packs members under their phase's own budget."""
    return pack(name, members, batch.tokens_of(name), plan.phases[name].microbatch_tokens, least)


def pack_shares(name: str, shares: Mapping[int, Sequence[int]], batch: BatchShape, plan: Plan) -> Queues:
    """Packs each replica's members. Under FSDP all get equally many microbatches, as far as possible."""
    packed = {replica: pack_phase(name, members, batch, plan) for replica, members in shares.items()}
    most = max(map(len, packed.values())) if plan.phases[name].sharded else 0
    return {
        replica: each if len(each) >= most else pack_phase(name, shares[replica], batch, plan, most)
        for replica, each in packed.items()
    }


def lockstep_steps(phase: str, queues: Queues, dummies: Iterator[int] | None) -> Sequence[LockstepStep]:
    """The replicas' first microbatches, then their second, and so on. `dummies` numbers any padding."""
    steps = []
    for row in zip_longest(*queues.values()):
        dummy = Microbatch(phase, (), dummy=next(dummies)) if dummies else None
        steps.append(
            {replica: found for replica, each in zip(queues, row, strict=True) if (found := each or dummy)}
        )
    return steps
