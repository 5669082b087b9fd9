"""Packed attention equals one masked softmax, and is one graph whatever is packed."""

from dataclasses import replace

import pytest
import torch
from torch._dynamo.utils import counters
from torch.fx.experimental import _config as symbolic_shapes
from torch.utils.checkpoint import checkpoint

from plait.kernels.attention import operators, table
from plait.kernels.attention.packed import Packing, packed_attention
from plait.kernels.attention.per_sample import CpuFlash, Plain
from tests.support.kernels.attention import attend, fused_inputs, seen

CPU = torch.device("cpu")
PACKINGS = [
    ([9, 1, 14], [(2, 7), (10, 24)]),
    ([11], []),
    ([13], [(3, 9)]),
    ([3, 0, 4, 5, 6], [(0, 1), (3, 5), (12, 15), (15, 18)]),
]


def packed(inputs, packing, **options):
    heads_first = (each.transpose(0, 1)[None] for each in inputs)
    return packed_attention(None, *heads_first, packing, scaling=0.3, **options)[0][0]


def packing_of(lengths, spans=(), causal=True):
    return replace(Packing.of(lengths, CPU, causal=causal), bidirectional_spans=spans)


def with_gradient(output, fused):
    return output, *torch.autograd.grad(output.sin().sum(), fused, retain_graph=True)


@pytest.mark.parametrize("kernel", [CpuFlash(), Plain()], ids=lambda each: each.name)
@pytest.mark.parametrize(("causal", "window"), [(True, None), (True, 4), (True, 1), (False, None)])
@pytest.mark.parametrize("num_kv_heads", [2, 6])
def test_it_equals_one_masked_softmax(monkeypatch, kernel, causal, window, num_kv_heads):
    monkeypatch.setattr(table, "_built_in", lambda *_: kernel)
    monkeypatch.setattr(Plain, "SCORES_AT_ONCE", 300)
    for lengths, spans in PACKINGS:
        spans = spans if causal else []
        fused, inputs = fused_inputs(sum(lengths), 6, num_kv_heads, 8, dtype=torch.float64)
        found = packed(inputs, packing_of(lengths, spans, causal), sliding_window=window)
        expected, _ = attend(*inputs, seen(lengths, causal, window, spans), 0.3)
        torch.testing.assert_close(with_gradient(found, fused), with_gradient(expected, fused))


def test_a_pass_without_tokens_has_a_gradient():
    fused, inputs = fused_inputs(0, 4, 2, 8)
    assert with_gradient(packed(inputs, packing_of([])), fused)[1].shape == fused.shape


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("lengths", "spans"), PACKINGS[:2])
def test_the_fakes_have_the_strides_of_the_real_results(dtype, lengths, spans):
    inputs = [torch.randn(heads, sum(lengths), 8, dtype=dtype).transpose(0, 1) for heads in (4, 2, 2)]
    packing = packing_of(lengths, spans)
    arguments = *inputs, packing.cu_seqlens, packing.layout, None, True, None, 0.3, 0.0
    results = operators.FORWARD(*arguments)
    for operator, given in [
        (operators.FORWARD, arguments),
        (operators.BACKWARD, (inputs[0].clone(), *results, *arguments)),
    ]:
        torch.library.opcheck(operator, given, test_utils=("test_schema", "test_faketensor"))
        assert all(each.is_contiguous() for each in operator(*given))


def test_dropout_has_the_gradient_of_its_own_masks():
    def dropped(fused):
        torch.manual_seed(0)
        return packed(fused.split([2, 1, 1], 1), packing_of([5, 4], [(1, 4)]), dropout=0.4)

    assert torch.autograd.gradcheck(dropped, fused_inputs(9, 2, 1, 2, dtype=torch.float64)[0])


def test_dropout_keeps_the_mean_and_differs_between_samples_and_calls():
    torch.manual_seed(0)
    ones = torch.ones(200, 4, 2)
    first, second = (packed([ones] * 3, packing_of([100, 100], causal=False), dropout=0.25) for _ in range(2))
    assert first.mean() == pytest.approx(1, abs=0.01) and first.std() == pytest.approx(0.058, abs=0.01)
    assert not first.equal(second) and not first[:100].equal(first[100:])


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("recomputed", "options"), [(False, {}), (True, {"sliding_window": 4}), (True, {"dropout": 0.3})]
)
def test_one_graph_serves_any_samples_and_spans(backend, recomputed, options):
    def block(fused, packing):
        return packed((fused * 2).split([4, 2, 2], 1), packing, **options).tanh()

    def whole(fused, packing):
        return checkpoint(block, fused, packing, use_reentrant=False) if recomputed else block(fused, packing)

    torch.compiler.reset()
    counters.clear()
    compiled = torch.compile(whole, backend=backend, dynamic=True, fullgraph=True)
    for lengths, spans in PACKINGS:
        fused, results = fused_inputs(sum(lengths), 4, 2, 8)[0], []
        for call in (block, compiled):
            torch.manual_seed(0)
            with (
                symbolic_shapes.patch(use_duck_shape=False),
                torch._dynamo.config.patch(specialize_float=True),
            ):
                output = call(fused, packing_of(lengths, spans))
            results.append((output, *torch.autograd.grad(output.sin().sum(), fused)))
        torch.testing.assert_close(*results)
    assert counters["stats"]["unique_graphs"] == 1
