"""`auto` in a pipeline: each step is woven from its own shapes, and any replica may take any item."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from plait.core.parts import BACKBONE
from plait.core.program import Microbatch
from plait.core.shapes import Ints
from plait.schedule.assign.pack import pack
from plait.schedule.assign.pipeline import ReplicaGroup
from plait.schedule.assign.prices import Prices
from plait.schedule.assign.replicas import longest_items
from plait.schedule.order.bubble_filling import FilledSchedule, FillPolicy, fill_bubbles
from plait.schedule.order.tasks import Task

# Weaving every replica on every rank would take as many times as long.
_PROBES = 3
# Of a step: by how much a replica that was not probed may be slower.
_DOUBT = 1.02
# In a queue longer than so many pipelines, there is always work to do beside a long item.
_SHORT_QUEUE = 16


def beats(prices: Prices, replica_of: Ints, seconds: float) -> bool:
    """Whether weaving takes less, judged by the replicas with the longest items."""
    batch, plan = prices.batch, prices.plan
    suspects = dict.fromkeys(replica_of[np.argsort(-longest_items(prices), kind="stable")].tolist())
    groups = (ReplicaGroup(batch, plan, number) for number in islice(suspects, _PROBES))
    doubt = _DOUBT if len(suspects) > _PROBES else 1.0
    return all(doubt * _best_schedule(group, replica_of).seconds <= seconds for group in groups)


def order(group: ReplicaGroup, replica_of: Ints) -> list[Task]:
    return _best_schedule(group, replica_of).connected()


def _best_schedule(group: ReplicaGroup, replica_of: Ints) -> FilledSchedule:
    samples, backbone = np.flatnonzero(replica_of == group.number).tolist(), group.plan.backbone
    queues, depth = list(_queues(group, samples)), group.pipeline.depth
    policy = FillPolicy(
        fills=group.pipeline.bubbles != "none",
        window=_window(group, len(queues[0]), samples),
        trailing=2 * bool(group.batch.generators),
    )
    best, queue = min(
        ((fill_bubbles(group, each, policy), each) for each in queues), key=lambda pair: pair[0]
    )
    # Recomputed activations would all have to be held for the weight gradients.
    if depth > 1 and policy.fills and backbone.trainable and backbone.recompute == "none":
        return min(best, fill_bubbles(group, queue, replace(policy, split_backwards=2 * depth)))
    return best


def _window(group: ReplicaGroup, num_microbatches: int, samples: Sequence[int]) -> int:
    """Twice the pipeline's length, or the rounds with two items a replica. Neither grows with a batch."""
    wanted = [
        2 * len(group.replicas[name]) * num_microbatches // len(items)
        for name, items in group.batch.items_of(samples, group.batch.encoders).items()
    ]
    return max(2 * group.pipeline.depth + 2, min(wanted, default=0))


def _queues(group: ReplicaGroup, samples: Sequence[int]) -> Iterator[list[Microbatch]]:
    """Even microbatches. Nothing hides the first's encoding or the last's, so they have the least."""
    tokens, budget = group.batch.tokens, group.plan.backbone.microbatch_tokens
    # Interleaving leaves no gaps only in whole sets of rounds.
    multiple = group.pipeline.depth if group.pipeline.chunks > 1 else 1
    count = -(-len(pack(BACKBONE, samples, tokens, budget)) // multiple) * multiple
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
    """Items that outlast a round run side by side if their microbatches are neighbours: early, or late."""
    if len(queue) < 2 or len(queue) > _SHORT_QUEUE * group.pipeline.depth:
        return [queue]
    longest = {each: _longest_item(group, each) for each in queue}
    per_microbatch = group.pipeline.chunks * (group.work(queue[0], False) + group.work(queue[0], True))
    if max(longest.values()) <= per_microbatch:
        return [queue]
    return [sorted(queue, key=longest.__getitem__, reverse=way) for way in (True, False)]


def _longest_item(group: ReplicaGroup, microbatch: Microbatch) -> float:
    passes = (
        Microbatch(name, (max(items, key=group.batch.tokens_of(name).item),))
        for name, items in group.batch.items_of(microbatch.members, group.batch.encoders).items()
    )
    return max((group.work(each, False) + group.work(each, True) for each in passes), default=0.0)
