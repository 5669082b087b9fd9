"""Optimus and auto: whatever they weave drains, and the weaving hides what it should."""

from dataclasses import replace
from itertools import pairwise

import pytest

from plait.core.errors import PlaitError, ProgramError
from plait.core.parts import PartSize
from plait.core.plan import Pipeline
from plait.core.program import Backward, Forward, Post, Recompute, Slices, WeightGradients
from plait.core.shapes import BatchShape, SampleShape
from plait.cost.cluster import Cluster, Gpu, Link
from plait.planner.build import fill_in, make_plan
from plait.recipe import load_recipe
from plait.schedule.assign.prices import Prices
from plait.schedule.assign.replicas import share_samples
from plait.schedule.compiler import compile_all
from plait.schedule.order.one_f_one_b import Slot, play_1f1b
from plait.schedule.verify import verify
from plait.simulator.memory import peak_activations
from plait.simulator.play import play
from plait.simulator.timing import ClusterTiming
from tests.schedule.test_pipeline import check_random_program


def transformer(blocks, width, **more):
    weights = 12 * blocks * width**2
    return PartSize(
        weights,
        weights,
        blocks=blocks,
        width=width,
        attention_width=blocks * width,
        heads=8,
        num_kv_heads=8,
        activation_width=16 * blocks * width,
        **more,
    )


SIZES = {
    "vision": transformer(4, 16),
    "audio": transformer(4, 8),
    "backbone": transformer(24, 32, causal=True),
    "image_generator": PartSize(3000, 3000),
    **{f"{name}_projector": PartSize(64, 64) for name in ("vision", "audio", "image_generator")},
}


def planned(keys, devices, sizes=SIZES, frozen=(), link=1e9):
    settings = {"model": {"pretrained": "a/b", "freeze": list(frozen)}, "data": {"path": "."}, "output": "."}
    recipe = load_recipe(settings, ["train.precision=bf16", *(f"parallel.{key}" for key in keys.split())])
    hardware = Cluster(Gpu(6e10, 2**40, 1, *[Link(0.8 * link, 5e-6)] * 2), (0,) * devices)
    return make_plan(fill_in(recipe, sizes, hardware), sizes, hardware)


def random_plan(rng, most_ranks):
    while True:
        dp, tp, pp = rng.choice([1, 1, 2, 3, 16]), rng.choice([1, 2, 4]), rng.choice([1, 2, 3, 4, 8])
        if most_ranks // 8 < dp * tp * pp <= most_ranks and tp * pp > 1:
            break
    strategy = rng.choice(["optimus", "auto"])
    layouts = {"backbone": {"tp": tp, "pp": pp, "virtual_stages": rng.choice([1, 1, 2, 3]) if pp > 1 else 1}}
    layouts["backbone"]["sequence_parallel"] = rng.random() < 0.7
    for name in ("vision", "audio")[: 1 + (strategy == "auto")]:
        layouts[name] = {
            axis: rng.choice([1, *(each for each in (1, 2, 4) if whole % each == 0)])
            for axis, whole in (("tp", tp), ("pp", pp))
        }
    keys = [
        f"layout.{name}.{key}={value}" for name, layout in layouts.items() for key, value in layout.items()
    ]
    keys += [
        f"strategy={strategy} microbatch_tokens={rng.choice([1, 150, 400])}",
        f"schedule.overlap={rng.random() < 0.3}",
        f"schedule.bubbles={rng.choice(['none', 'coarse', 'fine', 'fine', 'fine'])}",
    ]
    sizes = SIZES | {"backbone": replace(SIZES["backbone"], tied=rng.random() < 0.3)}
    frozen = rng.sample(sorted(SIZES), rng.choice([0, 0, 2, 4, 6]))
    plan = planned(" ".join(keys), dp * tp * pp, sizes, frozen, link=rng.choice([1e8, 1e9]))
    held = rng.choice([50, 300, 10**6])
    return replace(plan, phases={name: replace(each, held_tokens=held) for name, each in plan.phases.items()})


@pytest.mark.parametrize(
    ("most_ranks", "count"), [(8, 150), (64, 60), (512, 4), pytest.param(512, 100, marks=pytest.mark.slow)]
)
def test_every_woven_program_verifies(most_ranks, count):
    for seed in range(count):
        check_random_program(seed, most_ranks, random_plan)


def pictures(count):
    return BatchShape.of([SampleShape(99, 9, {"vision": [(60, 1)] * 3})] * count)


NO_GENERATOR = {name: size for name, size in SIZES.items() if "generator" not in name}
SPLIT = "layout.backbone.tp=2 layout.backbone.pp=2 microbatch_tokens=110 schedule.overlap=false"


def test_the_verifier_misses_no_dropped_or_repeated_slice_or_weight_pass():
    plan, batch = planned(f"{SPLIT} layout.backbone.pp=3", 6, NO_GENERATOR, link=4e9), pictures(5)
    program = compile_all(batch, plan)
    kinds = {(type(action), bool(getattr(action, "gaps", None))) for actions in program for action in actions}
    assert {(Slices, True), (Slices, False), (WeightGradients, False)} <= kinds
    for rank, actions in list(enumerate(program))[::2]:
        for at in range(len(actions)):
            for broken in (actions[:at] + actions[at + 1 :], actions[: at + 1] + actions[at:]):
                with pytest.raises(ProgramError):
                    verify([*program[:rank], broken, *program[rank + 1 :]], batch, plan)


def test_the_verifier_keeps_an_encoders_collectives_out_of_the_gaps():
    plan, batch = planned(f"{SPLIT} layout.vision.tp=2", 4, NO_GENERATOR), pictures(4)
    program = compile_all(batch, plan)
    assert not any(isinstance(action, Slices) for actions in program for action in actions)
    rank, at = next(
        (rank, at)
        for rank, actions in enumerate(program)
        for at, each in enumerate(actions)
        if "forward vision" in str(each)
    )
    whole = program[rank][at]
    program[rank][at : at + 1] = Slices(whole, range(1)), replace(whole, done=1)
    with pytest.raises(ProgramError, match="not an encoder's pass without collectives"):
        verify(program, batch, plan)


@pytest.mark.parametrize(("short", "needed"), [(False, [8, 9, 10, 16]), (True, [16, 19, 22, 25])])
def test_the_shorter_warm_up_needs_later_microbatches_later_and_takes_no_longer(short, needed):
    free = [0] * 4

    def run(device, slot, ready):
        free[device] = max(ready, free[device]) + 1 + slot.backward
        return free[device]

    ends = play_1f1b(8, Pipeline(4, 2), run, short=short)
    assert max(free) == 57 and [ends[Slot(False, 0, at)] - 1 for at in range(4, 8)] == needed


def test_optimus_gives_later_devices_more_since_their_bubbles_are_longer():
    plan = planned(
        "strategy=optimus schedule.bubbles=coarse layout.backbone.pp=4 microbatch_tokens=200", 4, NO_GENERATOR
    )
    program = compile_all(pictures(16), plan)
    encoded = [[each for each in actions if isinstance(each, Forward | Backward)] for actions in program]
    counts = [sum(each.microbatch.phase == "vision" for each in actions) // 2 for actions in encoded]
    assert counts == sorted(counts) and counts[0] < counts[-1] and sum(counts) == 16
    for actions, count in zip(encoded, counts, strict=True):
        assert [each.microbatch.phase for each in actions] == ["vision"] * count + ["backbone"] * 32 + [
            "vision"
        ] * count


def test_only_optimus_holds_more_encoder_activations_in_a_larger_batch():
    def peak(strategy, count):
        plan = planned(f"strategy={strategy} layout.backbone.pp=4 microbatch_tokens=200", 4, NO_GENERATOR)
        plan = replace(
            plan, phases={name: replace(each, held_tokens=400) for name, each in plan.phases.items()}
        )
        batch = pictures(count)
        return max(peak_activations(actions, batch, plan, ["vision"]) for actions in compile_all(batch, plan))

    assert peak("auto", 320) == peak("auto", 32) and peak("optimus", 320) > 5 * peak("optimus", 32)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("strategy=optimus layout.backbone.pp=2 layout.vision.tp=2", r"must divide.*works is \{pp: 1\}"),
        (
            "strategy=optimus layout.backbone.pp=2 layout.vision.pp=2 layout.audio.pp=1",
            "schedules the encoders as one",
        ),
        ("strategy=optimus layout.backbone.sharding=full", "cannot keep replicas in step"),
        ("strategy=optimus schedule.reorder=[inter]", "orders microbatches itself"),
        ("strategy=optimus placement=separate", "which optimus is not"),
        ("strategy=monolithic layout.backbone.pp=2 schedule.bubbles=fine", "is for optimus"),
    ],
)
def test_what_cannot_be_woven_is_refused(keys, message):
    with pytest.raises(PlaitError, match=message):
        planned(keys, 4)


def simulated(keys, devices, batch):
    plan = planned(keys, devices, NO_GENERATOR)
    cluster = Cluster(Gpu(6e10, 2**40, 1e20, *[Link(8e8, 5e-6)] * 2), (0,) * devices)
    return play(compile_all(batch, plan), plan, ClusterTiming(batch, plan, cluster))


def test_each_kind_of_filling_shortens_the_step_and_auto_is_the_quickest():
    keys = "layout.backbone.pp=4 microbatch_tokens=110"
    batch = BatchShape.of([SampleShape(99, 9, {"vision": [(60, 1)] * (at * at % 11)}) for at in range(16)])
    choices = [f"strategy=optimus schedule.bubbles={each}" for each in ("none", "coarse", "fine")]
    seconds = [simulated(f"{keys} {each}", 4, batch).seconds for each in (*choices, "strategy=auto")]
    assert all(later < earlier for earlier, later in pairwise(seconds))


def test_a_replicas_reduction_follows_its_messages_which_would_wait_behind_it():
    for actions in compile_all(pictures(12), planned("layout.backbone.pp=2", 4, NO_GENERATOR)):
        posts = [str(action) for action in actions if isinstance(action, Post)]
        assert not any(" from " in post for post in posts[posts.index("post reduce backbone gradients") :])


def test_long_items_share_a_replica_so_that_they_run_side_by_side():
    long = SampleShape(99, 9, {"vision": [(900, 1)]})
    batch = BatchShape.of([long] * 2 + [SampleShape(99, 9, {"vision": [(10, 1)]})] * 200)
    replica_of = share_samples(Prices.of(batch, planned("layout.backbone.pp=4", 8, NO_GENERATOR)))
    assert replica_of[0] == replica_of[1] and sum(replica_of == replica_of[0]) < 101


@pytest.mark.parametrize("count", [20, 200])
def test_a_recomputation_waits_for_room_so_that_the_bound_holds(count):
    plan = planned("layout.backbone.pp=4 microbatch_tokens=200", 4, NO_GENERATOR)
    plan = replace(plan, phases={name: replace(each, held_tokens=400) for name, each in plan.phases.items()})

    def peak(items):
        batch = BatchShape.of([SampleShape(99, 9, {"vision": each}) for each in items])
        program = compile_all(batch, plan)
        most = max(peak_activations(actions, batch, plan, ["vision"]) for actions in program)
        return most, any(isinstance(action, Recompute) for actions in program for action in actions)

    most, recomputes = peak([[(400, 1)] * (at % 3) + [(60, 1)] * 3 for at in range(count)])
    assert recomputes and most <= 1.1 * peak([[(400, 1)]])[0]
