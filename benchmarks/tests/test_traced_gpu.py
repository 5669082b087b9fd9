"""The traced GPU counts what can be counted by hand, agrees with the measured step, and holds the budgets."""

import json
import os
import subprocess
import sys

import pytest
import torch

from benchmarks.traced_gpu import h100
from benchmarks.traced_gpu.device import traced_h100
from benchmarks.traced_gpu.ledger import Ledger, Work
from benchmarks.traced_gpu.mode import META, Tracing
from benchmarks.traced_gpu.operators import UnpricedError
from benchmarks.traced_gpu.streams import Streams
from benchmarks.traced_gpu.targets import verdicts
from plait.kernels.attention.packed import Packing, packed_attention
from tests.support.checkout import PYTHONPATH

# Forward and backward, compiled: kernels, and elementwise bytes for each token.
BUDGETS = {"vision": (50, 152_000), "backbone": (39, 224_000)}


@pytest.fixture
def ledger():
    ledger = Ledger()
    with traced_h100(ledger), Tracing(ledger, "fa2"):
        yield ledger


def bf16(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device=META)


def run_python(*arguments):
    environment = {**os.environ, "PYTHONPATH": PYTHONPATH}
    return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)


def printed_json(*arguments):
    ended = run_python(*arguments)
    assert ended.returncode == 0, ended.stderr
    return json.loads(ended.stdout)


def test_views_are_free_and_what_is_broadcast_is_read_once(ledger):
    rows, bias = bf16(100, 64), bf16(64)
    for _ in range(2):
        result = (rows.view(10, 10, 64) + bias.expand(10, 10, 64)).float()
    assert (result.shape, result.dtype) == ((10, 10, 64), torch.float32)
    assert (ledger.total().kernels, ledger.total().moved) == (4, 2 * (6400 * (2 + 2 + 2 + 4) + 128))


def test_the_measured_product_takes_its_measured_time(ledger):
    bf16(8192, 8192) @ bf16(8192, 8192)
    assert 2 * 8192**3 / ledger.total("products").seconds == pytest.approx(798e12)


def test_memory_is_held_until_its_last_view_dies(ledger):
    view = bf16(1000)[:1]
    bf16(3000)
    assert (ledger.held, ledger.peak) == (2000, 8000)
    del view
    assert ledger.held == 0


def test_attention_is_priced_by_its_samples_and_not_by_their_sum(ledger):
    def seconds(lengths):
        ledger.begin_step()
        packing, heads = Packing.of(lengths, META, causal=False), bf16(1, 16, sum(lengths), 128)
        packed_attention(None, heads, heads, heads, packing, scaling=1.0)
        return ledger.total("attention").seconds - h100.KERNEL_S

    assert seconds([2048] * 4) == pytest.approx(4 * seconds([2048]))
    assert seconds([8192]) > 3.5 * seconds([2048] * 4)


def test_an_operator_without_a_price_is_refused(ledger):
    with pytest.raises(UnpricedError, match="convolution"):
        torch.conv2d(bf16(1, 3, 8, 8), bf16(4, 3, 2, 2))


@pytest.mark.parametrize(("kernel_s", "bound_by"), [(1e-6, h100.LAUNCH_S), (1e-4, 1e-4)])
def test_a_step_takes_as_long_as_the_slower_of_the_host_and_the_device(kernel_s, bound_by):
    ledger = Ledger()
    for _ in range(5000):
        ledger.launch("add", Work("elementwise", 1, 0, kernel_s))
    assert ledger.seconds == pytest.approx(5000 * bound_by, rel=1e-3)
    assert ledger.total().seconds == pytest.approx(ledger.seconds)
    assert ledger.device - ledger.host <= h100.QUEUE_DEPTH * kernel_s


def test_a_transfer_costs_only_what_computing_does_not_hide():
    ledger = Ledger()
    streams = Streams(ledger)
    side = streams.Stream()
    side.wait_until(ledger.post("all_gather", round(3 * h100.NVLINK_BANDWIDTH), 0, side.now))
    ledger.launch("mm", Work("products", 1, 0, 2.0))
    streams.current_stream().wait_stream(side)
    assert (ledger.seconds, ledger.total("transfers").seconds) == pytest.approx((3, 1), rel=1e-4)


def test_a_compiled_graph_is_counted_as_inductor_fuses_it_at_each_length(ledger):
    compiled = torch.compile(lambda rows, matrix: (rows @ matrix)[:, :128].sin() * rows, dynamic=True)
    for tokens in (1000, 3000):
        ledger.begin_step()
        assert compiled(bf16(tokens, 128), bf16(128, 512)).shape == (tokens, 128)
        fused = ledger.total("elementwise")
        assert (ledger.total("products").kernels, fused.kernels, fused.moved) == (1, 1, 3 * tokens * 128 * 2)


@pytest.mark.slow
def test_the_measured_step_is_traced_within_15_percent():
    figures = printed_json("-m", "benchmarks.traced_gpu", "--as-measured", "--json")
    assert [row[-1] for row in verdicts("2B, as measured", figures)] == ["met", "met"]
    assert figures["mfu"] * figures["step_s"] * 989e12 == pytest.approx(1.183e15, rel=1e-3)
    assert figures["eager_blocks"] > 1000
    assert 40e9 < figures["peak_bytes"] < h100.FREE_BYTES


@pytest.mark.slow
def test_a_compiled_block_of_each_kind_keeps_to_its_budget():
    figures = printed_json("-m", "benchmarks.traced_gpu.blocks", "--json")
    for kind, (kernels, moved) in BUDGETS.items():
        assert figures[kind]["eager_blocks"] == 0
        # Far below a budget, something is no longer counted, or the budget is due to be lowered.
        assert 0.8 * kernels <= figures[kind]["kernels"] <= kernels, kind
        assert 0.8 * moved <= figures[kind]["elementwise_bytes_per_token"] <= moved, kind


_TRANSFERS = """
import json, sys
from benchmarks.traced_gpu.blocks import traced_with
found = []
for keys in sys.argv[2:]:
    traced = traced_with(3, [f"parallel.{key}" for key in ("devices=2", sys.argv[1], *keys.split())])
    inside = {name for action, kind, name in traced.ledger.tallies if kind == "transfers" and " " in action}
    posted = {name for action, kind, name in traced.ledger.tallies if (action, kind) == ("post", "transfers")}
    found.append([sorted(inside), sorted(posted), traced.eager_blocks])
print(json.dumps(found))
"""


@pytest.mark.slow
@pytest.mark.parametrize("compiled", [False, True])
def test_each_layout_is_traced_with_its_own_collectives(compiled):
    layouts = (
        "layout.backbone.tp=2",
        "layout.backbone.sharding=full layout.backbone.dp=2",
        "layout.backbone.pp=2",
    )
    tensor, sharded, piped = found = printed_json("-c", _TRANSFERS, f"compile={compiled}".lower(), *layouts)
    assert {"all_gather", "reduce_scatter"} <= set(tensor[0]) & set(sharded[0])
    assert {"send", "recv"} <= set(piped[1])
    assert all((eager_blocks == 0) == compiled for *_, eager_blocks in found)


@pytest.mark.slow
def test_a_model_that_cannot_fit_is_refused_with_the_planners_reason():
    ended = run_python("-m", "benchmarks.traced_gpu", "--model", "7b", "--json")
    assert (ended.returncode, ended.stdout) == (2, "")
    assert "no plan fits 1 device" in ended.stderr
