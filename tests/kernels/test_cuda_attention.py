"""Every attention kernel that the device has, against one masked softmax in fp32."""

from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
from torch._dynamo.utils import counters
from torch.fx.experimental import _config as symbolic_shapes
from torch.utils.checkpoint import checkpoint

from plait.devices import describe
from plait.distributed.events import AttentionChosen
from plait.kernels.attention import table
from plait.kernels.attention.base import Heads
from plait.kernels.attention.packed import Packing
from plait.recipe import load_recipe
from tests.kernels.test_attention import packed
from tests.support.gpu import DEVICE, TINY, few_if_tiny, needs_device, needs_gpu
from tests.support.kernels.attention import attend, fused_inputs, seen
from tests.support.models.families import save_data, save_family
from tests.support.runs import train_here
from tests.support.tiny import recipe

pytestmark = [pytest.mark.cuda, needs_device]

KERNELS = {each.name: each for each in (*table.CONTENDERS, *table.BUILT_IN)}
MODULES = {
    "windowed": Heads(4, 2, 64, causal=True, window=20),
    "Llama's": Heads(6, 2, 128, causal=True),
    "Gemma's": Heads(4, 1, 256, causal=True, window=512),
    "Whisper's": Heads(6, 6, 64, causal=False),
    "SigLIP's": Heads(6, 6, 72, causal=False),
    "Qwen's tower's": Heads(6, 6, 80, causal=False),
}
# Lengths, and the spans where attention is causal.
PACKINGS = [
    ([5, 130, 1, 64, 700], [(6, 70), (70, 72), (300, 556)]),
    ([1100, 2050], [(10, 1090)]),
    ([1, 1], []),
    ([300], []),
]


def packing_of(lengths, spans, causal):
    return replace(
        Packing.of(lengths, torch.device(DEVICE), causal=causal), bidirectional_spans=spans if causal else ()
    )


@contextmanager
def never_waiting():
    if not TINY:
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if not TINY:
            torch.cuda.set_sync_debug_mode("default")


def use(monkeypatch, name, kind):
    if reason := KERNELS[name].refusal(kind, describe(torch.device(DEVICE))):
        pytest.skip(f"{name} {reason}")
    monkeypatch.setitem(table.CHOSEN, kind, KERNELS[name])


@pytest.mark.parametrize("module", few_if_tiny(MODULES))
@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, torch.bfloat16) for name in KERNELS] + [("efficient", torch.float32), ("plain", torch.float32)],
    ids=str,
)
def test_a_kernel_is_right_and_never_waits_for_the_device(monkeypatch, name, dtype, module):
    heads = MODULES[module]
    use(monkeypatch, name, heads.kind(dtype))
    for lengths, spans in few_if_tiny(PACKINGS):
        fused, inputs = fused_inputs(sum(lengths), *heads[:3], device=DEVICE, dtype=dtype)
        packing, gradient = packing_of(lengths, spans, heads.causal), torch.randn_like(inputs[0])
        with never_waiting():
            output = packed(inputs, packing, sliding_window=heads.window)
            found = output, *torch.autograd.grad(output, fused, gradient, retain_graph=True)
        mask = seen(lengths, heads.causal, heads.window, packing.bidirectional_spans)
        output, _ = attend(*(each.float() for each in inputs), mask, 0.3)
        expected = output, *torch.autograd.grad(output, fused, gradient.float())
        for ours, plain in zip(found, expected, strict=True):
            assert (ours.float() - plain).norm() < (0.02 if dtype == torch.bfloat16 else 1e-4) * plain.norm()


@pytest.mark.parametrize("name", ["fa2", "plain"])
def test_dropouts_backward_pass_finds_the_masks_of_its_forward_pass(monkeypatch, name):
    heads, (lengths, spans) = Heads(4, 2, 64, causal=True, dropout=True), PACKINGS[0]
    use(monkeypatch, name, heads.kind(torch.bfloat16))
    _, inputs = fused_inputs(sum(lengths), *heads[:3], device=DEVICE, dtype=torch.bfloat16)
    packing = packing_of(lengths, spans, causal=True)
    with never_waiting():
        output, other = (packed(inputs, packing, dropout=0.5) for _ in range(2))
        (of_value,) = torch.autograd.grad(output, inputs[2], output.detach())
    assert not output.equal(other)
    # The output is linear in the values. With other masks the left would be far less.
    found, expected = (of_value.float() * inputs[2]).sum(), output.float().square().sum()
    torch.testing.assert_close(found, expected, rtol=0.02, atol=0)


@needs_gpu
@pytest.mark.parametrize("options", [{"sliding_window": 20}, {"dropout": 0.3}], ids=str)
def test_a_compiled_and_recomputed_block_is_one_graph_with_the_eager_gradient(options):
    def block(fused, packing):
        return packed((fused * 2).split([4, 2, 2], 1), packing, **options) * 2

    torch.compiler.reset()
    counters.clear()
    compiled = torch.compile(
        lambda *given: checkpoint(block, *given, use_reentrant=False), dynamic=True, fullgraph=True
    )
    for lengths, spans in PACKINGS:
        fused, results = fused_inputs(sum(lengths), 4, 2, 64, device=DEVICE, dtype=torch.bfloat16)[0], []
        for call in (block, compiled):
            torch.manual_seed(0)
            with (
                symbolic_shapes.patch(use_duck_shape=False),
                torch._dynamo.config.patch(specialize_float=True),
            ):
                output = call(fused, packing_of(lengths, spans, causal=True))
            results.append(torch.autograd.grad(output, fused, output.detach())[0].float())
        assert (results[0] - results[1]).norm() < 0.01 * results[0].norm()
    assert counters["stats"]["unique_graphs"] == 1


@needs_gpu
def test_a_run_tries_the_kernels_and_says_which_it_took(tmp_path):
    save_family(tmp_path / "qwen2_vl", "qwen2_vl")
    save_data(tmp_path)
    keys = ["parallel.device_type=cuda", "train.precision=bf16", "train.steps=1", "parallel.compile=false"]
    events = train_here(load_recipe(recipe(tmp_path, tmp_path / "run", model="qwen2_vl"), keys))
    (chosen,) = (each for each in events if isinstance(each, AttentionChosen))
    assert "vision phase" in chosen.lines[0] and "backbone phase" in chosen.lines[1]
    assert table.CHOSEN and "plain" not in {each.name for each in table.CHOSEN.values()}
