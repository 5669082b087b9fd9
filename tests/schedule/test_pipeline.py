"""Pipelines: every layout compiles to a program that drains, and the plain ones have their known bubbles."""

import json
import random
from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plait.core.errors import ProgramError
from plait.core.mesh import Mesh
from plait.core.phases import Cost, Phase, Stage
from plait.core.plan import Pipeline, Plan
from plait.core.program import (
    AllReduceEmbedding,
    Backward,
    Forward,
    Post,
    ReduceScatterGradients,
    SendRecv,
    Update,
    Wait,
)
from plait.core.shapes import BatchShape, SampleShape
from plait.schedule.compiler import compile_all, compile_rank
from plait.schedule.order.disttrain import fill_intervals
from plait.schedule.verify import verify
from plait.simulator.play import Timing, play
from tests.support.checkout import ROOT

PUBLISHED = ROOT.parent / "shared" / "published" / "given.json"
LINEAR, CURVED = (Cost(1), Cost(2)), (Cost(10, 1), Cost(20, 2))


def phase(name, places, dp=1, tp=1, learns=True, flops=CURVED, **more):
    """`places` has each stage's first rank and position."""
    first, last = min(places)[0], max(places)[0]
    mesh = Mesh(pp=(last - first) // (dp * tp) + 1, dp=dp, tp=tp, first_rank=first)
    stages = [
        Stage(range(at, at + 1), mesh.coordinate(rank, "pp"), position, (name,) * learns, *flops)
        for at, (rank, position) in enumerate(places)
    ]
    return Phase(tuple(stages), mesh, "quadratic", False, 100, 0, **more)


def plain(depth, chunks=1, flops=LINEAR, **more):
    places = [(position % depth, position) for position in range(depth * chunks)]
    backbone = phase("backbone", places, flops=flops, **more)
    return Plan((0,) * depth, {"backbone": backbone}, False, False, pipeline=Pipeline(depth, chunks))


def alike(count):
    return BatchShape.of([SampleShape(100, 1)] * count)


class Fixed(Timing):
    def __init__(self, forward, backward, hop=0.0):
        self.times, self.hop = {Forward: forward, Backward: backward, Update: 0}, hop

    def computing(self, action, rank):
        return self.times[type(action)]

    def moving(self, sides, group):
        return 0.0, self.hop * isinstance(next(iter(sides.values())), SendRecv)


def random_plan(rng, most_ranks):
    while True:
        depth, tp, dp = (
            rng.choice([1, 2, 3, 4, 8]),
            rng.choice([1, 1, 2, 4]),
            rng.choice([1, 2, 3, 4, 6, 16, 32]),
        )
        chunks = rng.choice([1, 1, 2, 3]) if depth > 1 else 1
        names = [name for name in ("vision", "audio", "image_generator") if rng.random() < 0.7]
        lay_out = rng.choice([_shared, _separate])
        shapes, ranks = lay_out(rng, names, depth, chunks, dp, tp)
        if most_ranks // 8 < ranks <= most_ranks:
            break
    phases = {}
    for name, (places, replicas, shards) in shapes.items():
        learns = rng.random() < 0.6
        chosen = phase(
            name, places, replicas, shards, learns, tied=name == "backbone" and learns and rng.random() < 0.5
        )
        if name != "backbone" and rng.random() < 0.5:
            last = replace(chosen.stages[-1], trainable=(*chosen.trainable, f"{name}_projector"))
            chosen = replace(chosen, stages=(*chosen.stages[:-1], last))
        phases[name] = replace(
            chosen, microbatch_tokens=rng.choice([1, 150, 400]), sharded=replicas > 1 and rng.random() < 0.25
        )
    pipeline = Pipeline(depth, chunks, rng.random() < 0.5, rng.random() < 0.5)
    return Plan((0,) * ranks, phases, False, True, pipeline=pipeline)


def _shared(rng, names, depth, chunks, dp, tp):
    chain = [name for name in ("vision", "audio", "backbone") if name in (*names, "backbone")]
    ends = sorted(rng.choice([0, rng.randrange(depth * chunks)]) for _ in chain[1:])
    shapes = {}
    for name, start, end in zip(chain, [0, *ends], [*ends, depth * chunks - 1], strict=True):
        shards = tp if name == "backbone" else rng.choice([tp, min(tp, 2), 1])
        places = [(position % depth * dp * tp, position) for position in range(start, end + 1)]
        shapes[name] = places, dp * tp // shards, shards
    if "image_generator" in names:
        shapes["image_generator"] = shapes["backbone"][0][-1:], dp * tp, 1
    return shapes, depth * dp * tp


def _separate(rng, names, depth, chunks, dp, tp):
    shapes = {
        "backbone": ([(position % depth * dp * tp, position) for position in range(depth * chunks)], dp, tp)
    }
    ranks = depth * dp * tp
    for name in names:
        replicas, shards, stages = (
            rng.choice([1, 2, 3, dp, 2 * dp]),
            rng.choice([1, 1, 2, 4]),
            rng.randint(1, 3),
        )
        positions = [depth * chunks] if name == "image_generator" else range(-stages, 0)
        places = [(ranks + at * replicas * shards, position) for at, position in enumerate(positions)]
        shapes[name], ranks = (places, replicas, shards), ranks + len(places) * replicas * shards
    return shapes, ranks + rng.choice([0, 0, 1])


def random_batch(rng, plan):
    def items():
        return [
            (rng.choice([16, 16, 40, 200]), rng.randint(1, 9)) for _ in range(rng.choice([0, 0, 1, 1, 4]))
        ]

    count = rng.randint(0, rng.choice([2, 10]) * plan.backbone.dp)
    phases = [name for name in plan.phases if name != "backbone"]
    return BatchShape.of(
        [SampleShape(rng.randint(2, 200), 1, {name: items() for name in phases}) for _ in range(count)]
    )


def check_random_program(seed, most_ranks, random_plan=random_plan):
    rng = random.Random(seed)
    plan = random_plan(rng, most_ranks)
    batch, rank = random_batch(rng, plan), rng.randrange(plan.ranks)
    program = compile_all(batch, plan)
    verify(program, batch, plan)
    assert compile_rank(batch, plan, rank).actions == program[rank]
    # NCCL holds the host in a pair's first message, and so may the allocator while any transfer is queued.
    play([list(blocking(actions)) for actions in program], plan, one_queue=True)


def blocking(actions):
    for action in actions:
        if not isinstance(action, Wait):
            yield action
        if isinstance(action, Post):
            yield Wait(action.transfer)


@pytest.mark.parametrize(
    ("most_ranks", "count"), [(7, 200), (64, 100), (512, 10), pytest.param(512, 150, marks=pytest.mark.slow)]
)
def test_every_compiled_pipeline_verifies(most_ranks, count):
    for seed in range(count):
        check_random_program(seed, most_ranks)


@pytest.mark.parametrize("seed", range(6))
def test_the_verifier_misses_no_dropped_or_repeated_action(seed):
    rng = random.Random(seed)
    plan = random_plan(rng, 12)
    batch = BatchShape.of(
        [SampleShape(90, 1, {name: [(16, 2)] for name in plan.phases.keys() - {"backbone"}})] * 2
    )
    program = compile_all(batch, plan)
    for rank, actions in enumerate(program):
        for at in range(len(actions)):
            for broken in (actions[:at] + actions[at + 1 :], actions[: at + 1] + actions[at:]):
                with pytest.raises(ProgramError):
                    verify([*program[:rank], broken, *program[rank + 1 :]], batch, plan)


def test_the_verifier_rejects_two_ranks_that_each_send_first():
    """gloo would run this."""
    plan, batch = plain(2), alike(2)
    program = compile_all(batch, plan)
    forward, backward = SendRecv(0, 1, "backbone", (1,), False, 1), SendRecv(1, 0, "backbone", (0,), True, 1)
    last = [action for action in program[1] if action not in (Post(forward), Wait(forward))]
    after = last.index(Post(backward)) + 1
    program[1] = [
        *last[:after],
        Post(forward),
        Wait(backward),
        Wait(forward),
        *(a for a in last[after:] if a != Wait(backward)),
    ]
    with pytest.raises(
        ProgramError, match=r"deadlock: rank 0 .*backbone\[1\] stage 1 inputs from 0 to 1` heads"
    ):
        verify(program, batch, plan)


def test_the_verifier_rejects_tied_gradients_that_are_summed_early_or_never():
    plan, batch, summing = (
        plain(2, tied=True),
        alike(2),
        [Post(AllReduceEmbedding()), Wait(AllReduceEmbedding())],
    )
    without = [
        [action for action in actions if action not in summing] for actions in compile_all(batch, plan)
    ]
    with pytest.raises(ProgramError, match="needs the summed tied gradients"):
        verify(without, batch, plan)
    reduction = Post(ReduceScatterGradients("backbone"))
    for actions in without:
        actions[actions.index(reduction) : actions.index(reduction)] = summing
    with pytest.raises(ProgramError, match="needs reduced gradients of backbone"):
        verify(without, batch, plan)


def test_the_verifier_rejects_tensor_parallel_ranks_that_compute_in_different_orders():
    backbone = phase("backbone", [(0, 0)], tp=2)
    plan, batch = Plan((0, 0), {"backbone": backbone}, False, False, pipeline=Pipeline(1)), alike(2)
    first, second = compile_all(batch, plan)
    with pytest.raises(ProgramError, match="deadlock"):
        verify([first, [*second[2:4], *second[:2], *second[4:]]], batch, plan)


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 8), st.integers(1, 4), st.integers(1, 24))
def test_the_bubble_is_the_closed_forms(depth, chunks, count):
    chunks = chunks if depth > 1 else 1
    count = count if chunks == 1 else -(-count // depth) * depth
    plan = plain(depth, chunks)
    seconds = play(compile_all(alike(count), plan), plan, Fixed(1, 2)).seconds
    assert 1 - 3 * count * chunks / seconds == pytest.approx((depth - 1) / (count * chunks + depth - 1))


@pytest.mark.parametrize(("depth", "count"), [(4, 2), (4, 11), (7, 30)])
def test_one_f_one_b_holds_no_more_microbatches_than_stages_are_left(depth, count):
    for device, actions in enumerate(compile_all(alike(count), plain(depth))):
        held = np.cumsum([{Forward: 1, Backward: -1}.get(type(action), 0) for action in actions])
        assert held.max() == min(count, depth - device)


@pytest.mark.skipif(not PUBLISHED.exists(), reason="../shared is absent")
def test_the_published_bubble_rates_are_reproduced():
    rows = [row for row in json.loads(PUBLISHED.read_text())["rows"] if row["id"].endswith("-1f1b")]
    errors = []
    for row in rows:
        times, count = row["extra"]["stage_ms"], row["extra"]["microbatches"]
        forward, backward = times["F"], times["B"] + times["W"]
        plan = plain(row["pp"], flops=(Cost(round(forward * 1000)), Cost(round(backward * 1000))))
        seconds = play(compile_all(alike(count), plan), plan, Fixed(forward, backward, times["comm"])).seconds
        errors.append(abs(1 - count * (forward + backward) / seconds - row["extra"]["bubble_rate"]))
    print(f"{len(rows)} runs, worst error {max(errors):.5f}")
    assert len(rows) == 12 and max(errors) < 2e-4


def one_f_one_b_seconds(forward, backward, order):
    class ByRow(Timing):
        def computing(self, action, rank):
            times = {Forward: forward, Backward: backward}.get(type(action))
            return 0.0 if times is None else times[order[action.microbatch.members[0]], rank]

    plan = plain(forward.shape[1])
    return play(compile_all(alike(len(order)), plan), plan, ByRow()).seconds


def test_inter_reordering_opens_and_closes_small_and_beats_most_orders():
    rng, shares = np.random.default_rng(0), []
    for _ in range(5):
        forward = np.column_stack([rng.lognormal(-0.3, 0.8, 5), np.ones((5, 2))])
        order = fill_intervals(forward, 2 * forward)
        smallest = np.argsort(forward[:, 0]).tolist()
        assert sorted(order) == list(range(5)) and [order[0], *order[:-3:-1]] == smallest[:3]
        every = [one_f_one_b_seconds(forward, 2 * forward, each) for each in permutations(range(5))]
        shares.append(np.mean(np.array(every) < one_f_one_b_seconds(forward, 2 * forward, order) - 1e-9))
    assert np.mean(shares) < 0.5


def sharded_pair():
    backbone = phase("backbone", [(0, 0)], dp=2, sharded=True)
    return Plan((0, 0), {"backbone": backbone}, False, False, pipeline=Pipeline(1))


def test_the_verifier_rejects_a_sharded_replica_that_skips_the_passes_in_which_it_has_no_work():
    plan, batch = sharded_pair(), alike(3)
    first, second = compile_all(batch, plan)
    working = [each for each in second if not isinstance(each, Forward | Backward) or each.microbatch.members]
    assert len(working) == len(second) - 2
    with pytest.raises(ProgramError, match=r"deadlock: rank 0 is at `forward backbone\[2\]`"):
        verify([first, working], batch, plan)


def test_the_verifier_rejects_ranks_that_launch_on_two_communicators_in_different_orders():
    """This runs only where both happen to make progress side by side."""
    phases = {
        "vision": phase("vision", [(0, 0)], tp=2),
        "backbone": phase("backbone", [(0, 0)], dp=2, sharded=True),
    }
    plan = Plan((0, 0), phases, False, False)
    batch = BatchShape.of([SampleShape(9, 1, {"vision": [(16, 2)]})])
    first, second = compile_all(batch, plan)
    # Rank 1 has no gradient to send, so nothing else keeps it from posting early.
    post = next(each for each in second if "post exchange vision gradients" in str(each))
    early = [each for each in second if each != post]
    early.insert(next(at for at, each in enumerate(early) if isinstance(each, Backward)), post)
    play([first, early], plan)
    with pytest.raises(ProgramError, match="deadlock"):
        verify([first, early], batch, plan)
