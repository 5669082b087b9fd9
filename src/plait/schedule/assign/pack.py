"""Packs samples or items into microbatches under a token budget."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest

from plait.core.arithmetic import ceil_div
from plait.core.program import Microbatch
from plait.core.shapes import Ints
from plait.schedule.assign.solvers.lpt import lpt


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


def pack_shares(
    phase: str, shares: Mapping[int, Sequence[int]], tokens: Ints, budget: int, *, in_lockstep: bool
) -> dict[int, list[Microbatch]]:
    """Packs each replica's members. Replicas `in_lockstep` get equally many microbatches, if possible."""
    packed = {replica: pack(phase, members, tokens, budget) for replica, members in shares.items()}
    if not in_lockstep:
        return packed
    most = max(map(len, packed.values()))
    return {
        replica: each if len(each) == most else pack(phase, shares[replica], tokens, budget, most)
        for replica, each in packed.items()
    }


def lockstep_steps(
    phase: str, queues: Mapping[int, Sequence[Microbatch]], dummies: Iterator[int] | None
) -> list[dict[int, Microbatch]]:
    """The replicas' first microbatches, then their second, and so on. `dummies` numbers any padding."""
    steps = []
    for row in zip_longest(*queues.values()):
        dummy = Microbatch(phase, (), dummy=next(dummies)) if dummies else None
        steps.append(
            {replica: found for replica, each in zip(queues, row, strict=True) if (found := each or dummy)}
        )
    return steps
