"""Compiled blocks give the same gradients, and are compiled once."""

import shutil
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch._dynamo.utils import counters

from plait.core.errors import PlaitError
from plait.models.attention import Packing
from plait.models.llama import LlamaBackbone
from plait.recipe import ParallelSettings
from plait.runtime import compiled_blocks
from tests.schedule.test_pipeline import plain
from tests.support import reference
from tests.support.cases import CASES as EXACT
from tests.support.cases import SMALL, Case, ComposedCase, assert_equals_one_process
from tests.support.ranks import ENVIRONMENT, run_recipes

CASES = {
    "flat": Case(SMALL),
    "recomputed in a pipeline": Case(
        f"{SMALL} parallel.strategy=monolithic parallel.layout.backbone.pp=2 "
        "parallel.layout.backbone.recompute=full"
    ),
    "woven": Case(f"{SMALL} parallel.strategy=auto parallel.layout.backbone.pp=2"),
    "staggered": EXACT["staggered buckets"],
    "adapters": Case("model.lora.rank=2"),
    "bf16": Case("train.precision=bf16"),
    "composed": ComposedCase(),
}


@pytest.mark.parametrize(
    ("choice", "device", "steps", "compiles"),
    [
        ("auto", "cuda", 500, True),
        ("auto", "cuda", 499, False),
        ("auto", "cpu", 500, False),
        (True, "cpu", 1, True),
        (False, "cuda", 500, False),
    ],
)
def test_only_long_runs_on_gpus_are_compiled_unasked(choice, device, steps, compiles):
    assert ParallelSettings(compile=choice, device_type=device).compiles(steps) is compiles


def test_what_cannot_be_compiled_is_said(monkeypatch):
    def broken(_):
        raise RuntimeError("No working C++ compiler\nSet TORCH_LOGS")

    def will_compile(choice, plan):
        parallel = ParallelSettings(compile=choice, device_type="cuda")
        return compiled_blocks.will_compile(parallel, 1000, plan, world, said.append)

    monkeypatch.setattr(torch, "compile", broken)
    said, world = [], SimpleNamespace(device="cpu", news=lambda value: [value] * bool(value))
    assert not will_compile(True, plain(1, tp=2)) and "leaves out backbone" in said.pop()
    assert not will_compile("auto", plain(1)) and said.pop().endswith("here: No working C++ compiler")
    with pytest.raises(PlaitError, match=r"parallel\.compile is true, but .* No working"):
        will_compile(True, plain(1))


def test_blocks_and_lengths_share_their_graphs_and_nothing_is_compiled_late(monkeypatch):
    compile_ = torch.compile
    monkeypatch.setattr(torch, "compile", lambda call, **how: compile_(call, backend="aot_eager", **how))
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=8, num_hidden_layers=4, **sizes)
    )
    part = LlamaBackbone(model.model, model.lm_head)
    blocks = compiled_blocks.CompiledBlocks()
    torch.compiler.reset()
    counters.clear()

    def graphs_after(lengths, count):
        blocks.begin_step()
        hidden = torch.randn(1, sum(lengths), 16, requires_grad=True) * 1
        packing = Packing.of(lengths, hidden.device, causal=True)
        inputs = {"positions": torch.arange(sum(lengths)), "packing": packing}
        options = part.block_arguments(inputs, hidden)[0]
        for block in part.blocks[:count]:
            torch.testing.assert_close(blocks(block.forward, hidden, **options), block(hidden, **options))
        return counters["stats"]["unique_graphs"]

    first = graphs_after([16], 1)
    assert first > 0
    assert {graphs_after([length] * (1 + length % 3), 3) for length in (5, 6)} == {first}
    # A length of 1 would need graphs of its own.
    assert graphs_after([1], 3) == first


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_compiled_runs_equal_one_process(tiny, omni, tmp_path, monkeypatch):
    monkeypatch.setitem(ENVIRONMENT, "TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "kernels"))
    recipes = [
        case.recipe(tiny if type(case) is Case else omni, tmp_path / name, "parallel.compile=true")
        for name, case in CASES.items()
    ]
    run_recipes(
        2, [(recipe, case.conditions) for recipe, case in zip(recipes, CASES.values(), strict=True)], tmp_path
    )
    assert len(list((tmp_path / "kernels").rglob("*.so"))) > len(CASES)
    for recipe in recipes:
        assert_equals_one_process(
            recipe, reference.train(recipe), 0.08 if recipe.train.precision == "bf16" else 1e-4
        )
