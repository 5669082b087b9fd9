"""`auto` in a pipeline: each step's bubbles are filled anew, and any encoder replica may take any item."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from plait.core.arithmetic import ceil_div
from plait.core.parts import BACKBONE
from plait.core.program import Microbatch
from plait.core.shapes import Ints
from plait.schedule.assign.pack import pack
from plait.schedule.assign.pipeline import ReplicaGroup
from plait.schedule.assign.prices import Prices
from plait.schedule.assign.replicas import longest_items
from plait.schedule.order.bubble_filling import FilledSchedule, FillPolicy, fill_bubbles
from plait.schedule.order.tasks import Task

# How many replicas are scheduled to judge a step. All of them would take too long on every rank.
_PROBES = 3
# The factor by which a replica that was not probed may be slower.
_MARGIN = 1.02
# With more microbatches than so many times the pipeline's depth, other work always hides a long item.
_SHORT_QUEUE = 16


def beats(prices: Prices, replica_of: Ints, seconds: float) -> bool:
    """Whether filling bubbles takes fewer seconds, judged by the replicas with the longest items."""
    batch, plan = prices.batch, prices.plan
    suspects = dict.fromkeys(replica_of[np.argsort(-longest_items(prices), kind="stable")].tolist())
    groups = (ReplicaGroup(batch, plan, number) for number in islice(suspects, _PROBES))
    margin = _MARGIN if len(suspects) > _PROBES else 1.0
    return all(margin * _best_schedule(group, replica_of).seconds <= seconds for group in groups)


def order(group: ReplicaGroup, replica_of: Ints) -> list[Task]:
    return _best_schedule(group, replica_of).connected()


def _best_schedule(group: ReplicaGroup, replica_of: Ints) -> FilledSchedule:
    samples, backbone = np.flatnonzero(replica_of == group.number).tolist(), group.plan.backbone
    queues, depth = list(_queues(group, samples)), group.pipeline.depth
    policy = FillPolicy(
        fills=group.pipeline.bubbles != "none",
        window=_window(group, len(queues[0]), samples),
        trailing=2 if group.batch.generators else 0,
    )
    schedules = ((fill_bubbles(group, each, policy), each) for each in queues)
    best, queue = min(schedules, key=lambda pair: pair[0])
    # Recomputed activations would all have to be held for the weight gradients.
    if depth > 1 and policy.fills and backbone.trainable and backbone.recompute == "none":
        return min(best, fill_bubbles(group, queue, replace(policy, split_backwards=2 * depth)))
    return best


def _window(group: ReplicaGroup, num_microbatches: int, samples: Sequence[int]) -> int:
    """How many microbatches ahead encoders may run. It does not grow with the batch.

    That is twice the pipeline's depth, or as many as give each encoder replica two items, if those are more.
    """
    wanted = [
        2 * len(group.replicas[name]) * num_microbatches // len(items)
        for name, items in group.batch.items_of(samples, group.batch.encoders).items()
    ]
    return max(2 * group.pipeline.depth + 2, min(wanted, default=0))


def _queues(group: ReplicaGroup, samples: Sequence[int]) -> Iterator[list[Microbatch]]:
    """Candidate sequences of even microbatches. The first and last encode least, as nothing hides that."""
    tokens, budget = group.batch.tokens, group.plan.backbone.microbatch_tokens
    # Interleaving has extra bubbles unless the microbatches are a multiple of the depth.
    multiple = group.pipeline.depth if group.pipeline.chunks > 1 else 1
    count = ceil_div(len(pack(BACKBONE, samples, tokens, budget)), multiple) * multiple
    encoding = np.zeros(len(tokens))
    for name in group.batch.encoders:
        np.add.at(encoding, group.batch.items[name].sample, group.batch.items[name].tokens)
    ends: list[list[int]] = [[], []] if count > 2 and encoding[list(samples)].any() else []
    room, rest = [min(budget, int(tokens[list(samples)].sum()) // max(count, 1))] * len(ends), []
    for sample in sorted(samples, key=lambda sample: encoding[sample] / tokens[sample]):
        roomiest = max(range(len(ends)), key=room.__getitem__, default=None)
        if roomiest is not None and tokens[sample] <= room[roomiest]:
            ends[roomiest].append(sample)
            room[roomiest] -= int(tokens[sample])
        else:
            rest.append(sample)
    outer = [Microbatch(BACKBONE, tuple(sorted(members))) for members in ends if members]
    inner = sorted(pack(BACKBONE, rest, tokens, budget, count - len(outer)), key=lambda each: each.members)
    for ordered in _orders(group, inner):
        yield [*outer[:1], *ordered, *outer[1:]]


def _orders(group: ReplicaGroup, queue: list[Microbatch]) -> list[list[Microbatch]]:
    """Items that outlast a microbatch overlap if their microbatches are neighbours, first or last."""
    if len(queue) < 2 or len(queue) > _SHORT_QUEUE * group.pipeline.depth:
        return [queue]
    longest = {each: _longest_item(group, each) for each in queue}
    per_microbatch = group.pipeline.chunks * group.total_work(queue[0])
    if max(longest.values()) <= per_microbatch:
        return [queue]
    return [sorted(queue, key=longest.__getitem__, reverse=way) for way in (True, False)]


def _longest_item(group: ReplicaGroup, microbatch: Microbatch) -> float:
    passes = (
        Microbatch(name, (max(items, key=group.batch.tokens_of(name).item),))
        for name, items in group.batch.items_of(microbatch.members, group.batch.encoders).items()
    )
    return max(map(group.total_work, passes), default=0.0)
