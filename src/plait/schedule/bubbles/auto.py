"""`auto` in a pipeline: each step is woven from its own shapes, and any replica may take any item."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from plait.core.parts import BACKBONE
from plait.core.program import Microbatch
from plait.schedule.bubbles.loom import Pattern, weave
from plait.schedule.pack import pack
from plait.schedule.pipeline.rounds import Team
from plait.schedule.pipeline.tasks import Task


def order(team: Team, samples: Sequence[int]) -> list[Task]:
    queue, backbone, depth = _queue(team, samples), team.plan.backbone, team.pipeline.depth
    pattern = Pattern(
        fills=team.pipeline.bubbles != "none",
        window=_window(team, len(queue), samples),
        trailing=2 * bool(team.batch.generators),
    )
    patterns = [pattern]
    # Recomputed activations would all have to be held for the weight gradients.
    if depth > 1 and pattern.fills and backbone.trainable and backbone.recompute == "none":
        patterns.append(replace(pattern, split_rounds=2 * depth))
    return weave(team, [(queue, each) for each in patterns])


def _window(team: Team, rounds: int, samples: Sequence[int]) -> int:
    """Twice the pipeline's length, or the rounds with two items a replica. Neither grows with a batch."""
    wanted = [
        2 * len(team.replicas[name]) * rounds // len(items)
        for name, items in team.batch.items_of(samples, team.batch.encoders).items()
    ]
    return max(2 * team.pipeline.depth + 2, min(wanted, default=0))


def _queue(team: Team, samples: Sequence[int]) -> list[Microbatch]:
    """Even microbatches. Nothing hides the first's encoding or the last's, so they have the least."""
    tokens, budget = team.batch.tokens, team.plan.backbone.microbatch_tokens
    # Interleaving leaves no gaps only in whole sets of rounds.
    multiple = team.pipeline.depth if team.pipeline.chunks > 1 else 1
    count = -(-len(pack(BACKBONE, samples, tokens, budget)) // multiple) * multiple
    encoding = np.zeros(len(tokens))
    for name in team.batch.encoders:
        np.add.at(encoding, team.batch.items[name].sample, team.batch.items[name].tokens)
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
    return [*outer[:1], *inner, *outer[1:]]
