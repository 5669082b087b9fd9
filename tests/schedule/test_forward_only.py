"""Validation's programs, under any plan, are sound and change nothing."""

import random

import pytest
from hypothesis import given, settings

from plait.core.program import AllReduceTotals, AllToAll, Forward, Post, SendRecv, Slices, Update, Wait
from plait.schedule.compiler import compile_all
from plait.schedule.validation import forward_only, pending_all_gather
from plait.schedule.verify import verify
from plait.schedule.verify.queue import check_queues
from tests.schedule import test_bubbles, test_compiler, test_pipeline


def check(plan, rng):
    batch = test_pipeline.random_batch(rng, plan)
    program = compile_all(batch, forward_only(plan))
    verify(program, batch, forward_only(plan))
    check_queues([pending_all_gather(plan, rank) for rank in range(plan.ranks)], plan)
    for action in (action for actions in program for action in actions):
        match action:
            case Forward(keep=False) | Slices(Forward(keep=False)) | Update(()) | Wait():
                pass
            case Post(AllToAll(gradients=False) | SendRecv(gradients=False) | AllReduceTotals(())):
                pass
            case _:
                pytest.fail(f"validation would {action}")


@pytest.mark.parametrize(
    "random_plan", [test_pipeline.random_plan, test_bubbles.random_plan], ids=["fixed", "woven"]
)
@pytest.mark.parametrize(("most_ranks", "count"), [(8, 60), pytest.param(64, 300, marks=pytest.mark.slow)])
def test_in_a_pipeline(random_plan, most_ranks, count):
    for rng in map(random.Random, range(count)):
        check(random_plan(rng, most_ranks), rng)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(test_compiler.plans() | test_compiler.plans(together=True))
def test_without_one(plan):
    check(plan, random.Random(plan.ranks))
