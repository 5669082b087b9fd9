"""Blocks are compiled once, and add each weight's gradient as often as they use it."""

import copy
import re
import shutil
from functools import partial

import pytest
import torch
import transformers
from torch._dynamo.utils import counters
from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir
from transformers.models.qwen2_vl.modeling_qwen2_vl import Qwen2VisionTransformerPretrainedModel

from plait.distributed.events import Warned
from plait.executor.loss import _softmax_
from plait.kernels import graph_passes
from plait.models.families.qwen_tower import NativeTower
from plait.parallel import compiled_blocks
from plait.parallel.accumulating_layers import MatrixGradients, accumulate_in_place
from plait.parallel.fused_projections import fuse_projections
from tests.parallel.test_layers import flat
from tests.support.cases import Case
from tests.support.compiling import without_kernels
from tests.support.models.backbones import backbone, item_inputs, stem_of
from tests.support.runs import train_here

needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")


def test_a_compiler_that_does_not_work_says_why(monkeypatch):
    def broken(_):
        raise RuntimeError("No working C++ compiler\nSet TORCH_LOGS")

    monkeypatch.setattr(torch, "compile", broken)
    assert compiled_blocks.compiler_fault(torch.device("cpu")) == "No working C++ compiler"


@pytest.fixture
def blocks():
    torch.compiler.reset()
    counters.clear()
    with without_kernels():
        yield compiled_blocks.CompiledBlocks()


def test_blocks_and_lengths_share_their_graphs_and_nothing_is_compiled_late(blocks):
    part = backbone()

    def graphs_after(lengths, count):
        blocks.begin_step()
        state = stem_of(part, lengths)
        hidden, options = state.hidden, state.arguments_of(0)
        for block in part.blocks[:count]:
            expected, hidden = block(hidden, **options), blocks(block.forward, hidden, **options)
            torch.testing.assert_close(hidden, expected)
        return counters["stats"]["unique_graphs"]

    first = graphs_after([16], 1)
    assert first > 0
    assert {graphs_after([length] * (1 + length % 3), 3) for length in (5, 6)} == {first}
    # A length of 1 would need graphs of its own.
    assert blocks.eager_calls == 0
    assert graphs_after([1], 3) == first
    assert blocks.eager_calls == 3


def test_the_loss_does_not_use_up_the_warm_up_of_a_late_validation(blocks):
    part = backbone()
    with torch.no_grad():
        for _ in range(compiled_blocks.WARM_UP_STEPS):
            blocks(_softmax_, torch.randn(5, 8), torch.zeros(5, 1, dtype=torch.long), None)
            blocks.begin_step()
        before, state = counters["stats"]["unique_graphs"], stem_of(part, [7])
        blocks(part.blocks[0].forward, state.hidden, **state.arguments_of(0))
    assert counters["stats"]["unique_graphs"] > before


def test_passes_that_drop_their_activations_do_not_use_up_the_warm_up_of_validation(blocks):
    part = backbone()
    with torch.no_grad():
        for training in [True] * compiled_blocks.WARM_UP_STEPS + [False]:
            part.modules.train(training)
            blocks.begin_step()
            state = stem_of(part, [7])
            blocks(part.blocks[0].forward, state.hidden, **state.arguments_of(0))
    assert blocks.eager_calls == 0


def test_a_qwen_towers_block_is_one_graph(blocks):
    config = transformers.Qwen2VLVisionConfig(depth=2, embed_dim=16, hidden_size=16, num_heads=2)
    tower = NativeTower(
        Qwen2VisionTransformerPretrainedModel(config), transformers.Qwen2VLImageProcessorPil()
    )
    for count in (1, 2, 3):
        state = tower.stem(item_inputs([torch.zeros(1, 3, 28 * count, 84)] * count))
        for number, block in enumerate(tower.blocks):
            state = tower.run_block(number, partial(blocks, block.forward), state)
    assert counters["stats"]["unique_graphs"] == 1 and not counters["graph_break"]


def test_a_bf16_block_is_one_graph_that_adds_to_its_own_fp32_gradients(blocks):
    part = backbone()
    store = flat(part.modules.parameters(), torch.bfloat16, 0, 1)
    accumulate_in_place(part.modules, MatrixGradients())

    def gradients(call):
        store.gradients.zero_()
        for lengths in ([5, 7], [3, 9, 2], [6], [4, 4], [2, 8, 3, 5]):
            blocks.begin_step()
            state = stem_of(part, lengths)
            for number, block in enumerate(part.blocks):
                state = part.run_block(number, call(block), state)
            state.hidden.square().sum().backward()
        return store.views(store.gradients.clone())

    expected = gradients(lambda block: block)
    for block in part.blocks:
        fuse_projections(block)
    found = gradients(lambda block: partial(blocks, block.forward))
    assert counters["stats"]["unique_graphs"] == 1 and not counters["graph_break"]
    assert blocks.eager_calls == 0
    assert all(
        (ours - stock).norm() <= 0.03 * stock.norm() for ours, stock in zip(found, expected, strict=True)
    )


@pytest.mark.slow
@needs_compiler
def test_compiled_dropout_draws_the_masks_of_uncompiled():
    block, rows = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(0.5)), torch.randn(30, 8)
    outputs = []
    for call in (block, partial(compiled_blocks.CompiledBlocks(), lambda rows: block(rows))):
        torch.manual_seed(0)
        outputs.append(call(rows))
    torch.testing.assert_close(*outputs)


class Twice(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.m = torch.nn.Linear(8, 8)

    def forward(self, rows):
        return self.m(rows) + self.m(rows)


class Attention(torch.nn.Module):
    """Its values may come from other rows than its queries and keys, as in DETR."""

    def __init__(self, shifted):
        super().__init__()
        self.shifted = shifted
        self.q_proj, self.k_proj, self.v_proj = (torch.nn.Linear(8, 16, bias=bias) for bias in (1, 0, 1))

    def forward(self, rows):
        asked = rows + 1 if self.shifted else rows
        return self.q_proj(asked) * self.k_proj(asked).sin() + self.v_proj(rows)


def assert_stock_gradients(stock, blocks, rows):
    swapped = copy.deepcopy(stock)
    accumulate_in_place(swapped, MatrixGradients())
    matrices_first = sorted(swapped.parameters(), key=lambda weight: -weight.dim())
    flat(matrices_first, torch.float32, 0, 1)
    fuse_projections(swapped)
    stock(rows).square().sum().backward()
    blocks(swapped.forward, rows).square().sum().backward()
    assert blocks.eager_calls == 0
    for name, weight in stock.named_parameters():
        torch.testing.assert_close(swapped.get_parameter(name).grad, weight.grad, rtol=1e-4, atol=1e-4)
    return swapped


@pytest.mark.parametrize("rows_learn", [True, False])
def test_a_layer_that_is_used_twice_gets_both_gradients(blocks, rows_learn):
    assert_stock_gradients(Twice(), blocks, torch.randn(5, 8, requires_grad=rows_learn))


@pytest.mark.slow
@needs_compiler
def test_inductor_keeps_both_gradients_too():
    torch.compiler.reset()
    assert_stock_gradients(Twice(), compiled_blocks.CompiledBlocks(), torch.randn(5, 8, requires_grad=True))


class OneMatrix(torch.nn.Module):
    """Queries, keys and values as Qwen's towers take them apart, and a residual sum."""

    def __init__(self):
        super().__init__()
        self.qkv, self.proj, self.norm = torch.nn.Linear(8, 24), torch.nn.Linear(8, 8), torch.nn.LayerNorm(8)

    def forward(self, rows):
        query, key, value = self.qkv(rows).reshape(-1, 3, 2, 4).permute(1, 0, 2, 3).unbind(0)
        return self.norm(rows + self.proj((query * key.sin() + value.cos()).flatten(1))).cumsum(1)


@pytest.mark.slow
@needs_compiler
def test_the_graph_passes_keep_the_gradients(monkeypatch):
    torch.compiler.reset()
    copies, rewrite = [], graph_passes._stack_in_final_order

    def counted(graph):
        copies.append(len(graph.find_nodes(op="call_function", target=torch.ops.aten.clone.default)))
        rewrite(graph)
        copies[-1] -= len(graph.find_nodes(op="call_function", target=torch.ops.aten.clone.default))

    monkeypatch.setattr(graph_passes, "_stack_in_final_order", counted)
    with torch._functorch.config.patch(enable_autograd_cache=False):
        assert_stock_gradients(OneMatrix(), compiled_blocks.CompiledBlocks(), torch.randn(7, 8))
    assert sum(copies) == 1


@pytest.mark.parametrize("shifted", [False, True])
def test_fused_projections_give_each_layer_the_product_of_its_own_inputs(blocks, shifted):
    swapped = assert_stock_gradients(Attention(shifted), blocks, torch.randn(5, 8))
    assert swapped.q_proj.fused.weight.shape == (48, 8)


def test_the_compilers_cache_outlasts_the_temporary_folder_unless_the_user_has_placed_it(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("PLAIT_CACHE", str(tmp_path))
    for before, after in [
        (default_cache_dir(), tmp_path / "inductor"),
        (tmp_path / "mine", tmp_path / "mine"),
    ]:
        monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(before))
        compiled_blocks.CompiledBlocks()
        assert cache_dir() == str(after)


def test_a_run_says_how_many_calls_fell_back_to_eager(tiny, tmp_path, blocks, monkeypatch):
    monkeypatch.setattr(compiled_blocks, "WARM_UP_STEPS", 0)
    events = train_here(Case("parallel.compile=true").recipe(tiny, tmp_path))
    (warning,) = (event.text for event in events if isinstance(event, Warned))
    assert re.match(r"By step 1, \d+ calls of blocks had run uncompiled", warning)
