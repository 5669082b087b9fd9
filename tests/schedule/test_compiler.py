from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plait.core.errors import ProgramError
from plait.core.mesh import Mesh
from plait.core.parts import PHASE_NAMES
from plait.core.phases import Cost, Phase, Stage
from plait.core.plan import Plan
from plait.core.program import (
    AllToAll,
    Backward,
    Forward,
    Post,
    Recompute,
    ReduceScatterGradients,
    Wait,
    format_program,
)
from plait.core.shapes import BatchShape, SampleShape
from plait.schedule.assign.by_phase import assign
from plait.schedule.assign.pack import pack
from plait.schedule.compiler import compile_all, compile_rank
from plait.schedule.verify import verify


def phase(trainable, ranks=2, tp=1, **changes):
    stage = Stage(range(1), 0, 0, trainable, Cost(10, 1), Cost(20, 2))
    return replace(Phase((stage,), Mesh(dp=ranks, tp=tp), "quadratic", True, 100, 10**6), **changes)


def plan_of(vision=None, backbone=None):
    phases = {
        "vision": phase(("vision",), **vision or {}),
        "backbone": phase(("backbone",), **backbone or {}),
    }
    return Plan((0, 0), phases, nodewise=True, local_search=True)


BATCH = BatchShape.of([SampleShape(20, 5, {"vision": [(64, 4)] * 4}), SampleShape(30, 9)])


@st.composite
def plans(draw, together=False):
    def phases(name):
        tp = draw(st.sampled_from([tp for tp in (1, 2, 3, 4) if len(nodes) % tp == 0])) if together else 1
        return st.builds(
            phase,
            st.sampled_from([(), (name,)]),
            st.just(len(nodes) // tp),
            tp=st.just(tp),
            sharded=st.booleans() if together and tp < len(nodes) else st.just(False),
            cost_model=st.sampled_from(["packed", "quadratic", "padded", "convolution"]),
            balanced=st.booleans(),
            microbatch_tokens=st.integers(1, 300),
            held_tokens=st.integers(0, 300),
            joined_tokens=st.sampled_from([0, 200]),
        )

    count = draw(st.sampled_from([2, 4, 6, 12]) if together else st.integers(1, 9))
    nodes = draw(st.lists(st.integers(0, 2), min_size=count, max_size=count))
    chosen = {name: draw(phases(name)) for name in PHASE_NAMES}
    return Plan(
        tuple(nodes),
        chosen,
        draw(st.booleans()),
        draw(st.booleans()),
        jointly=not together and draw(st.booleans()),
    )


items = st.lists(st.tuples(st.sampled_from([16, 16, 40, 200]), st.integers(1, 9)), max_size=4)
samples = st.builds(
    SampleShape,
    st.integers(2, 200),
    st.just(1),
    st.fixed_dictionaries(dict.fromkeys(["vision", "audio", "image_generator"], items)),
)


@settings(max_examples=500, derandomize=True, deadline=None)
@given(st.lists(samples, max_size=14), plans() | plans(together=True))
def test_every_compiled_program_verifies(shapes, plan):
    batch = BatchShape.of(shapes)
    program = compile_all(batch, plan)
    verify(program, batch, plan)
    assert compile_rank(batch, plan, plan.ranks - 1).actions == program[-1]


def test_a_program_reads_as_text():
    assert format_program(compile_all(BATCH, plan_of())).split("rank 1\n")[1].splitlines() == [
        "  forward vision[2]",
        "  forward vision[3]",
        "  post exchange vision outputs: [2, 3] to 0",
        "  post exchange vision gradients: [2, 3] from 0",
        "  forward backbone[1]",
        "  backward backbone[1]",
        "  post reduce backbone gradients",
        "  wait exchange vision outputs: [2, 3] to 0",
        "  wait exchange vision gradients: [2, 3] from 0",
        "  backward vision[3]",
        "  backward vision[2]",
        "  post reduce vision gradients",
        "  wait reduce backbone gradients",
        "  wait reduce vision gradients",
        "  post sum loss and gradient norm",
        "  wait sum loss and gradient norm",
        "  update backbone, vision",
        "  post gather backbone weights",
        "  post gather vision weights",
        "  wait gather backbone weights",
        "  wait gather vision weights",
    ]


def test_items_that_stay_are_encoded_beside_their_microbatch():
    batch = BatchShape.of([SampleShape(80, 5, {"vision": [(64, 4)] * count}) for count in (3, 1, 3, 1)])
    actions = compile_all(batch, plan_of(backbone={"balanced": False}))[0]
    assert [str(action).split(":")[0] for action in actions[:18] if "reduce" not in str(action)] == [
        "post exchange vision outputs",
        # As long as rank 1 takes for the two that it sends.
        "forward vision[0]",
        "forward vision[1]",
        "forward vision[2]",
        "forward backbone[0]",
        "backward backbone[0]",
        "backward vision[2]",
        "forward vision[4]",
        "wait exchange vision outputs",
        "forward backbone[2]",
        "backward backbone[2]",
        "post exchange vision gradients",
        "backward vision[4]",
        "backward vision[1]",
        "backward vision[0]",
        "wait exchange vision gradients",
    ]


def test_the_baseline_deals_in_turn_and_exchanges_nothing():
    plan = plan_of(vision={"balanced": False}, backbone={"balanced": False})
    assignment = assign(BATCH, plan)
    assert assignment.rank_of["backbone"].tolist() == [0, 1]
    assert assignment.rank_of["vision"].tolist() == [0, 0, 0, 0]
    assert "exchange" not in format_program(compile_all(BATCH, plan))


def test_balancing_removes_the_modelled_wait():
    batch = BatchShape.of([SampleShape(20, 5, {"vision": [(64, 4)] * 4}), SampleShape(36, 9)])
    vision, backbone = 4 * (30 * 64 + 3 * 64**2), 30 * 36 + 3 * 36**2
    step = compile_rank(batch, plan_of(), 0)
    assert step.round_robin_idle_share == pytest.approx(vision / (2 * (vision + backbone)))
    assert step.idle_share == pytest.approx(0)


def test_a_frozen_encoder_keeps_no_graph_and_gets_no_gradients():
    plan = plan_of()
    plan = replace(plan, phases={**plan.phases, "vision": phase(())})
    lines = format_program(compile_all(BATCH, plan)).splitlines()
    assert all(line.endswith("without a graph") for line in lines if "forward vision" in line)
    assert not any("vision gradients" in line or "backward vision" in line for line in lines)


def test_encoder_activations_stay_within_their_bound():
    batch = BatchShape.of([SampleShape(20, 5, {"vision": [(64, 4)] * 40})])
    held = most = 0
    for action in compile_all(batch, plan_of(vision={"held_tokens": 200}))[0]:
        if isinstance(action, Forward | Recompute | Backward) and action.microbatch.phase == "vision":
            held += 64 * (-1 if isinstance(action, Backward) else getattr(action, "keep", True))
            most = max(most, held)
    assert (held, most) == (0, 192)


@pytest.mark.parametrize(
    ("joined", "kept"), [(0, [1, 1, 1, 1]), (128, [2, 2]), (1000, [4])], ids=["none", "pairs", "all"]
)
def test_an_encoders_kept_passes_are_joined_and_its_recomputed_ones_stay_small(joined, kept):
    batch = BatchShape.of([SampleShape(30, 5, {"vision": [(64, 4)] * 6})])
    plan = plan_of(vision={"microbatch_tokens": 64, "held_tokens": 260, "joined_tokens": joined})
    plan = replace(plan, phases={name: replace(each, balanced=False) for name, each in plan.phases.items()})
    program = compile_all(batch, plan)
    verify(program, batch, plan)
    passes = [each for each in program[0] if isinstance(each, Forward) and each.microbatch.phase == "vision"]
    sizes = {keep: [len(each.microbatch.members) for each in passes if each.keep == keep] for keep in (1, 0)}
    assert sizes == {True: kept, False: [1, 1]}


@settings(derandomize=True)
@given(st.lists(st.integers(1, 150), max_size=30), st.integers(1, 200))
def test_packing_keeps_to_the_budget_unless_a_member_is_alone(lengths, budget):
    microbatches = pack("backbone", range(len(lengths)), np.array(lengths), budget)
    assert sorted(member for group in microbatches for member in group.members) == list(range(len(lengths)))
    for group in microbatches:
        assert len(group.members) == 1 or 0 < sum(lengths[member] for member in group.members) <= budget


def test_the_verifier_misses_no_dropped_or_repeated_action():
    plan = plan_of(vision={"held_tokens": 64})
    program = compile_all(BATCH, plan)
    for rank, actions in enumerate(program):
        for at in range(len(actions)):
            for broken in (actions[:at] + actions[at + 1 :], actions[: at + 1] + actions[at:]):
                with pytest.raises(ProgramError):
                    verify([*program[:rank], broken, *program[rank + 1 :]], BATCH, plan)


def moved(actions, text, before):
    names = [str(action) for action in actions]
    source, target = (next(at for at, name in enumerate(names) if name.startswith(s)) for s in (text, before))
    return [*actions[:target], actions[source], *actions[target:source], *actions[source + 1 :]]


@pytest.mark.parametrize(
    ("text", "before", "ranks", "message"),
    [
        (
            "post reduce backbone",
            "post exchange vision gradients",
            [0],
            "deadlock: rank 0 is at `wait exchange vision gradients",
        ),
        ("forward backbone", "wait exchange vision outputs", [0], "needs the rows of vision 2"),
        ("post reduce vision", "backward vision", [0, 1], "needs unreduced gradients of vision"),
        ("wait reduce vision", "wait reduce backbone", [1], "before it waits for `post reduce backbone"),
        ("update", "wait sum", [0, 1], "needs the totals"),
        ("post gather backbone", "update", [0, 1], "needs the updated shard of backbone"),
    ],
)
def test_the_verifier_rejects_a_wrong_order(text, before, ranks, message):
    program = compile_all(BATCH, plan_of())
    for rank in ranks:
        program[rank] = moved(program[rank], text, before)
    with pytest.raises(ProgramError, match=message):
        verify(program, BATCH, plan_of())


def test_the_verifier_rejects_rows_in_the_wrong_order():
    program = compile_all(BATCH, plan_of())
    right = AllToAll("vision", False, ((0, (2, 3)),), ())
    wrong = replace(right, sends=((0, (3, 2)),))
    program[1] = [
        type(action)(wrong) if action in (Post(right), Wait(right)) else action for action in program[1]
    ]
    with pytest.raises(ProgramError, match=r"sends vision items \[3, 2\] to rank 0, which expects \[2, 3\]"):
        verify(program, BATCH, plan_of())


def test_the_verifier_rejects_a_gradient_that_no_rank_reduces():
    skipped = (Post(ReduceScatterGradients("vision")), Wait(ReduceScatterGradients("vision")))
    program = [
        [action for action in actions if action not in skipped] for actions in compile_all(BATCH, plan_of())
    ]
    with pytest.raises(ProgramError, match="needs reduced gradients of vision"):
        verify(program, BATCH, plan_of())
