"""LoRA under every layout equals peft's in one process, and peft reads the result."""

import json

import peft
import pytest
import torch
from transformers import AutoModelForImageTextToText

import plait
from plait.core.errors import PlaitError
from plait.distributed.events import Started
from plait.recipe import load_recipe
from plait.training import main
from tests.support import reference
from tests.support import tiny as support
from tests.support.cases import EPOCH, SMALL, Case, ComposedCase, assert_equals_one_process, rows_by_ranks
from tests.support.layouts import keys_of
from tests.support.ranks import once_each, run_recipes
from tests.support.runs import assert_same_run, train_here, weights

# Over several steps, since one matrix starts at zero and so gives the other no gradient in the first.
LORA = f"{EPOCH} train.lr=0.5 model.lora.rank=3 model.lora.alpha=12"
BESIDE = f"{LORA} model.lora.also_train=[vision_projector]"
BOTH = f"{LORA} model.lora.parts=[vision,backbone]"
EVERY = f"{LORA} model.lora.parts=[vision,audio,audio_projector,backbone,image_generator]"
EVERY += " model.lora.also_train=[image_generator_projector]"
MONOLITHIC = "parallel.strategy=monolithic"
CASES = {
    2: {
        "the backbone alone": Case(LORA, "epoch", "tied"),
        "some targets, pp, tied": Case(
            f"{BESIDE} model.lora.targets=[q_proj,mlp.down_proj] {MONOLITHIC} {keys_of(backbone='pp=2')}",
            "epoch",
            "deep_tied",
        ),
        "tp": Case(f"{BOTH} {keys_of(backbone='tp=2 recompute=selective', vision='tp=2')}", "epoch"),
        "sharded": Case(
            f"{BOTH} {keys_of(backbone='sharding=full', vision='sharding=full')}", "epoch", "tied"
        ),
        "woven": ComposedCase(
            f"{EVERY} {SMALL} parallel.strategy=auto {keys_of(backbone='pp=2')}",
            "epoch",
        ),
    },
    4: {
        "key heads copied": Case(f"{BESIDE} {MONOLITHIC} {keys_of(backbone='tp=4')}", "epoch"),
        "no sequence parallelism": Case(
            f"{BOTH} {MONOLITHIC} {keys_of(backbone='tp=2 sequence_parallel=false recompute=full')}", "epoch"
        ),
        "symmetric memory": Case(
            f"{BOTH} {keys_of(backbone='tp=2', vision='tp=2')}", "epoch", conditions={"symmetric": True}
        ),
        "tp and sharded": Case(f"{BESIDE} {MONOLITHIC} {keys_of(backbone='tp=2 sharding=full')}", "epoch"),
        "bf16, sharded": Case(f"{BESIDE} train.precision=bf16 {keys_of(backbone='sharding=full')}", "epoch"),
        "apart": ComposedCase(f"{EVERY} parallel.strategy=disttrain", "epoch"),
        "in gaps": ComposedCase(
            f"{EVERY} {SMALL} parallel.strategy=auto {keys_of(backbone='tp=2 pp=2')}", "epoch"
        ),
        "optimus": Case(
            f"{BOTH} {SMALL} parallel.strategy=optimus {keys_of(backbone='pp=2 recompute=selective')}",
            "epoch",
        ),
        "planned": Case(f"{BESIDE} parallel.strategy=auto", "epoch", conditions={"searched": True}),
    },
}


@pytest.fixture(scope="module")
def runs(tiny, omni, tmp_path_factory):
    @once_each
    def run(ranks):
        folder = tmp_path_factory.mktemp("lora")
        recipes = {
            name: case.recipe(omni if isinstance(case, ComposedCase) else tiny, folder / name)
            for name, case in CASES[ranks].items()
        }
        run_recipes(ranks, [(recipes[name], CASES[ranks][name].conditions) for name in recipes], folder)
        return recipes

    return run


@pytest.mark.parametrize(("ranks", "name"), rows_by_ranks(CASES))
def test_equals_peft_in_one_process(runs, ranks, name):
    recipe = runs(ranks)[name]
    assert_equals_one_process(recipe, reference.train(recipe))
    assert_adapter_gives_the_merged_model(recipe, recipe.output / "adapter", recipe.output / "model")


def assert_adapter_gives_the_merged_model(recipe, adapter, merged):
    named = json.loads((adapter / "adapter_config.json").read_text())["base_model_name_or_path"]
    assert named == recipe.model.pretrained
    base = (
        AutoModelForImageTextToText.from_pretrained(named) if named else plait.load(adapter.parent / "base")
    )
    adapted = peft.PeftModel.from_pretrained(base, adapter).merge_and_unload()
    torch.testing.assert_close(adapted.state_dict(), plait.load(merged).state_dict())


@pytest.fixture
def recipe_at(tiny):
    keys = [*BESIDE.split(), "train.optimizer=adamw", "train.lr=0.01"]
    return lambda output, *more: load_recipe(support.recipe(tiny, output, "epoch", "tied"), [*keys, *more])


def test_it_resumes_and_exports_and_holds_no_state_for_frozen_weights(recipe_at, tmp_path, monkeypatch):
    load, loaded = main.load, []
    monkeypatch.setattr(main, "load", lambda *given, **how: loaded.append(load(*given, **how)) or loaded[-1])
    started = next(each for each in train_here(recipe_at(tmp_path / "whole")) if isinstance(each, Started))
    assert len(started.adapted["backbone"]) == 2 * 7 and started.adapted.keys() == {"backbone"}
    assert all("lora_" in name or "connector" in name for name in loaded[0].shapes)
    executor = loaded[0].executor
    held = [
        weight
        for stage_module in executor.model.stage_modules.values()
        for weight in stage_module.part.modules.parameters()
    ]
    assert sum(weight.numel() for weight in held if weight.grad is not None) == started.trainable_parameters
    moments = sum(state["exp_avg"].numel() for state in executor.optimizer.inner.state.values())
    assert moments <= started.trainable_parameters + 128 * len(loaded[0].shapes)

    train_here(recipe_at(tmp_path / "run"), last=2)
    exported = plait.export(tmp_path / "run")
    assert_adapter_gives_the_merged_model(recipe_at(tmp_path), exported / "adapter", exported)
    with pytest.raises(PlaitError, match=r"model\.lora\.rank was 3"):
        train_here(recipe_at(tmp_path / "run", "model.lora.rank=4"))
    train_here(recipe_at(tmp_path / "run"))
    assert_same_run(tmp_path / "run", tmp_path / "whole")
    assert weights(tmp_path / "run/adapter") == weights(tmp_path / "whole/adapter")


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_a_tied_backbone_may_learn_in_full_beside_an_adapted_encoder(recipe_at, tmp_path):
    recipe = recipe_at(tmp_path, "model.lora.parts=vision", "model.lora.also_train=backbone")
    train_here(recipe)
    assert_adapter_gives_the_merged_model(recipe, tmp_path / "adapter", tmp_path / "model")


@pytest.mark.parametrize(
    ("keys", "pattern"),
    [
        (
            "model.lora.targets=[q_proj,fc1]",
            "has fc1, which names no Linear in the blocks of backbone.*gate_proj",
        ),
        ("model.lora.targets=lm_head", "has lm_head"),
        ("model.lora.parts=[vision,backbone] model.lora.targets=fc1", "no Linear of backbone"),
        ("model.lora.parts=[audio]", "model.lora.parts names audio, which the model lacks"),
        ("model.lora.parts=[]", "model.lora.parts is empty"),
        ("model.freeze=[backbone]", "model.lora.parts and model.freeze both list backbone"),
        ("model.lora.also_train=[backbone]", "both list backbone"),
    ],
)
def test_what_would_adapt_nothing_is_refused(recipe_at, tmp_path, keys, pattern):
    with pytest.raises(PlaitError, match=pattern):
        train_here(recipe_at(tmp_path, *keys.split()))


def test_plans_count_no_gradient_or_moment_for_frozen_weights(tmp_path):
    (tmp_path / "shapes.jsonl").write_text('{"text": 512, "supervised": 256}\n' * 8)
    backbone = {"layers": 32, "hidden": 4096, "ffn": 14336, "heads": 32, "kv_heads": 8, "vocab": 128_256}
    recipe = {
        "model": {"backbone": backbone},
        "data": {"shapes": str(tmp_path / "shapes.jsonl")},
        "train": {"global_batch": 8},
        "parallel": {"layout": {"backbone": {"recompute": "none"}}, "microbatch_tokens": 512},
        "output": str(tmp_path),
    }
    full, adapted = (plait.simulate(recipe, keys, cluster="h100:1") for keys in ([], ["model.lora.rank=16"]))
    assert full["peak_memory_gb"] > 8 * 18 and 8 * 2 < adapted["peak_memory_gb"] < 8 * 3
    assert 0.4 < adapted["step_s"] / full["step_s"] < 0.75
