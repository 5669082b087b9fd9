"""Predictions against figures that can be worked out by hand."""

from dataclasses import replace

import pytest

from plait.core.parts import PartSize
from plait.core.shapes import BatchShape, SampleShape
from plait.cost.cluster import Kernels, named_cluster
from plait.planner.prediction import predict
from plait.recipe import load_recipe

WEIGHTS, TOKENS, RATE = 4 * 10**9, 4000, 0.6 * 312e12
SIZES = {
    "backbone": PartSize(
        WEIGHTS, WEIGHTS, blocks=8, width=4096, heads=32, num_kv_heads=8, activation_width=8 * 10**5
    )
}
# The activations of a microbatch, and the gradients that are alive inside one of its blocks.
HELD, WORKING = 2 * TOKENS * 8e5, 2 * TOKENS * 0.4 * 1e5
PASS = 2 * WEIGHTS * TOKENS / RATE


def predicted(overrides, devices, samples=16):
    recipe = {"model": {"pretrained": "a/b"}, "data": {"shapes": "."}, "output": "."}
    keys = [
        f"parallel.{key}" for key in f"strategy=monolithic microbatch_tokens={TOKENS} {overrides}".split()
    ]
    batch = BatchShape.of([SampleShape(TOKENS, 1)] * samples)
    cluster = named_cluster(f"a100:{devices}")
    cluster = replace(cluster, gpu=replace(cluster.gpu, kernels=Kernels(matmul=0.6)))
    return predict(load_recipe(recipe, keys), SIZES, cluster, [batch])


def test_one_device_takes_its_flops_and_its_update():
    prediction = predicted("", 1)
    assert prediction.step_s == pytest.approx(16 * 3 * PASS + 44 * WEIGHTS / 2.039e12)
    assert prediction.mfu == pytest.approx(0.6 * 16 * 3 * PASS / prediction.step_s)
    assert sum(prediction.idle.values()) == 0
    assert prediction.peak_bytes == pytest.approx(18 * WEIGHTS + HELD + WORKING)


def test_full_recomputation_costs_a_forward_pass_and_keeps_a_blocks_input():
    plain, full = predicted("", 1), predicted("layout.backbone.recompute=full", 1)
    assert full.step_s - plain.step_s == pytest.approx(16 * PASS)
    assert full.peak_bytes - 18 * WEIGHTS - WORKING == pytest.approx(2 * TOKENS * (7 * 4096 + 1e5))


@pytest.mark.parametrize(("devices", "rate"), [(8, 240e9), (16, 160e9)])
def test_replicas_idle_while_gradients_and_weights_go_round_the_ring(devices, rate):
    prediction = predicted("", devices)
    ring = WEIGHTS * (devices - 1) / devices / rate / prediction.step_s
    expected = {
        "pipeline": 0,
        "imbalance": 0,
        "transfers": 0,
        "tensor": 0,
        "gradients": 4 * ring,
        "weights": 2 * ring,
    }
    assert prediction.idle == pytest.approx(expected, abs=1e-3)


def test_a_rank_without_a_sample_idles_through_imbalance():
    prediction = predicted("", 2, samples=1)
    assert prediction.idle["imbalance"] == pytest.approx(3 * PASS / 2 / prediction.step_s)


def test_a_pipeline_has_its_bubble_and_its_first_device_holds_a_microbatch_for_each():
    prediction = predicted("layout.backbone.pp=4", 4)
    assert prediction.idle["pipeline"] == pytest.approx(3 / 19, abs=0.005)
    assert prediction.peak_bytes == pytest.approx(18 * WEIGHTS / 4 + HELD + WORKING)
    interleaved = predicted("layout.backbone.pp=4 layout.backbone.virtual_stages=2", 4)
    assert interleaved.idle["pipeline"] == pytest.approx(3 / 35, abs=0.005)


def test_a_tensor_group_waits_for_four_rings_a_block_forward_and_two_backward_unless_chunks_hide_them():
    def stalled(overlap):
        prediction = predicted(f"layout.backbone.tp=8 schedule.overlap={overlap}", 8)
        # The head gathers its rows, and scatters their gradient.
        return (prediction.idle["tensor"] * prediction.step_s / 16 - 2 * (moving + latency)) / (8 * (4 + 2))

    moving, latency = 2 * TOKENS * 4096 * 7 / 8 / 240e9, 7 * 5e-6
    assert stalled(False) == pytest.approx(moving + latency)
    assert stalled(True) == pytest.approx(moving / 4 + latency)


def test_a_tensor_group_divides_the_state_and_with_sequence_parallelism_all_the_activations():
    split, repeated = (
        predicted(f"layout.backbone.tp=4 layout.backbone.sequence_parallel={on}", 4) for on in (True, False)
    )
    assert split.peak_bytes == pytest.approx((18 * WEIGHTS + HELD + WORKING) / 4)
    assert repeated.peak_bytes - split.peak_bytes == pytest.approx(2 * TOKENS * 4 * 8.4 * 4096 * 3 / 4)


def test_full_sharding_keeps_two_blocks_whole_and_exposes_one_blocks_transfers():
    prediction = predicted("layout.backbone.sharding=full", 8)
    assert prediction.peak_bytes == pytest.approx(WEIGHTS * (16 / 8 + 6 * 2 / 8) + HELD + WORKING)
    block = WEIGHTS / 8 * 7 / 8 / 240e9 / prediction.step_s
    assert (prediction.idle["weights"], prediction.idle["gradients"]) == pytest.approx(
        (8 * block, 8 * block), rel=0.02
    )


@pytest.mark.parametrize("overrides", ["", "layout.backbone.pp=2", "layout.backbone.sharding=full"])
def test_computing_and_idling_make_up_the_step(overrides):
    prediction = predicted(f"layout.backbone.tp=2 {overrides}", 8, samples=7)
    computing = (7 * 3 * PASS + 44 * WEIGHTS / 2.039e12) / 8
    assert computing / prediction.step_s + sum(prediction.idle.values()) == pytest.approx(1)


def test_recomputation_and_sharding_leave_room_for_larger_microbatches():
    def chosen(overrides):
        return predicted(f"microbatch_tokens=auto {overrides}", 8).plan.backbone.microbatch_tokens

    assert (
        chosen("")
        < chosen("layout.backbone.sharding=full")
        < chosen("layout.backbone.recompute=full")
        == 16384
    )
