"""New projectors and tokens learn under LoRA and in a frozen backbone, and nothing old moves with them."""

import json
import shutil

import pytest
import torch

import plait
from plait.distributed.events import Started, Warned
from plait.planner.layouts import complete_layouts
from plait.reporting.subject import sizes_of
from plait.verification.trial import compare
from tests.support import reference
from tests.support.cases import (
    EPOCH,
    SMALL,
    ComposedCase,
    assert_equals_one_process,
    rows_by_ranks,
    training_only,
)
from tests.support.layouts import keys_of
from tests.support.ranks import once_each, run_recipes
from tests.support.runs import assert_same_run, train_here
from tests.training.exactness.test_lora import assert_adapter_gives_the_merged_model

FROZEN = f"{EPOCH} train.lr=0.5 model.freeze=[vision,audio,backbone,image_generator]"
LORA = f"{EPOCH} train.lr=0.5 model.lora.rank=3"
ADAMW = "train.optimizer=adamw train.lr=0.01"
MONOLITHIC = "parallel.strategy=monolithic"
# Llama's matrices are tied. Qwen2's are not, and have spare rows.
UNTIED = {"backbone": "qwen2"}


def case(keys, model=None, **layouts):
    return ComposedCase(f"{keys} {keys_of(**layouts)}", "epoch", model or {})


CASES = {
    2: {
        "frozen, untied": case(FROZEN, UNTIED),
        "lora, pp, tied": case(f"{LORA} {MONOLITHIC}", backbone="pp=2"),
        "frozen, tp": case(f"{FROZEN} {MONOLITHIC}", backbone="tp=2"),
        "frozen, sharded": case(FROZEN, backbone="sharding=full"),
    },
    4: {
        "frozen, pp, tied": case(f"{FROZEN} {MONOLITHIC}", backbone="pp=2"),
        "frozen, tp and pp, untied": case(
            f"{FROZEN} {SMALL} parallel.strategy=auto", UNTIED, backbone="tp=2 pp=2"
        ),
        "lora, tp and pp, tied": case(f"{LORA} {SMALL} parallel.strategy=auto", backbone="tp=2 pp=2"),
        "lora, sharded, untied": case(LORA, UNTIED, backbone="sharding=full"),
        "lora, sharded, pp, tied": case(f"{LORA} {MONOLITHIC}", backbone="pp=2 sharding=full"),
        "tp and sharded": case(f"{FROZEN} {MONOLITHIC}", backbone="tp=2 sharding=full"),
        "no sequence parallelism": case(
            f"{FROZEN} {MONOLITHIC}", UNTIED, backbone="tp=4 sequence_parallel=false recompute=full"
        ),
        "interleaved": case(f"{FROZEN} {SMALL} {MONOLITHIC}", backbone="pp=2 virtual_stages=2"),
        "apart": case(f"{FROZEN} parallel.strategy=disttrain"),
        "optimus": case(f"{FROZEN} {SMALL} parallel.strategy=optimus", backbone="pp=2"),
        "only tokens learn": case(f"{EPOCH} train.lr=0.5 {training_only()} model.train_new=[tokens]", UNTIED),
        "adapters elsewhere": case(f"{LORA} model.lora.parts=[vision]"),
        "adamw": case(f"{FROZEN} {ADAMW}", UNTIED),
        "bf16": case(f"{FROZEN} train.precision=bf16"),
        "bf16, sharded": case(f"{FROZEN} train.precision=bf16", UNTIED, backbone="sharding=full"),
    },
}


def matrices(model):
    return model.backbone.model.embed_tokens.weight, model.backbone.lm_head.weight


def assert_only_new_rows_moved(recipe):
    first, trained = reference.Composed(recipe), plait.load(recipe.output)
    for before, after in zip(matrices(first.model), matrices(trained), strict=True):
        assert (before != after).any(dim=1).nonzero().flatten().tolist() == list(first.new_tokens)


@pytest.fixture(scope="module")
def runs(omni, tmp_path_factory):
    @once_each
    def run(ranks):
        folder = tmp_path_factory.mktemp("new")
        recipes = {name: each.recipe(omni, folder / name) for name, each in CASES[ranks].items()}
        run_recipes(ranks, [(recipe, {}) for recipe in recipes.values()], folder)
        return recipes

    return run


@pytest.mark.parametrize(("ranks", "name"), rows_by_ranks(CASES))
def test_equals_one_process_that_masks_the_old_rows(runs, ranks, name):
    recipe = runs(ranks)[name]
    assert_equals_one_process(recipe, reference.train(recipe))
    assert_only_new_rows_moved(recipe)
    if recipe.model.lora:
        assert_adapter_gives_the_merged_model(recipe, recipe.output / "adapter", recipe.output / "model")


def warnings_of(events):
    return [each.text for each in events if isinstance(each, Warned) and "random" in each.text]


@pytest.mark.slow
def test_under_lora_they_learn_and_resume_with_no_rate_of_their_own(omni, tmp_path):
    keys = ComposedCase(f"{LORA} {ADAMW}", "epoch", UNTIED)
    whole, broken = (keys.recipe(omni, tmp_path / name, "train.lr={backbone: 0.01}") for name in "ab")
    assert not warnings_of(train_here(whole))
    train_here(broken, last=3)
    train_here(broken)
    assert_same_run(broken.output, whole.output)
    assert_only_new_rows_moved(whole)
    assert_adapter_gives_the_merged_model(whole, whole.output / "adapter", whole.output / "model")
    base, trained = (plait.load(whole.output / name).state_dict() for name in ("base", "model"))
    moved = {name.partition(".")[0] for name in base if not torch.equal(base[name], trained[name])}
    assert moved == {"backbone", "vision_projector", "audio_projector", "image_generator_projector"}


def test_a_frozen_backbone_learns_to_say_an_end_token_that_is_new(omni, tmp_path):
    config = shutil.copytree(omni / "llama", tmp_path / "llama") / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"eos_token": None}))
    tokens = config.with_name("tokenizer.json")
    tokens.write_text(tokens.read_text().replace("<|end|>", "<|other|>"))
    pieces = {"backbone": tmp_path / "llama", "audio": None, "generator": None}
    keys = ComposedCase(f"{EPOCH} train.lr=0.5 model.freeze=[vision,backbone]", "one_of_each", pieces)
    train_here(recipe := keys.recipe(omni, tmp_path / "run"))
    assert_only_new_rows_moved(recipe)
    assert plait.load(recipe.output).tokenizer.eos_token == "<|end|>"


@pytest.mark.slow
def test_verify_checks_their_gradients(omni, tmp_path):
    recipe = ComposedCase(f"{LORA} parallel.devices=2", model=UNTIED).recipe(omni, tmp_path / "run")
    layouts = complete_layouts(recipe.parallel, sizes_of(recipe.model), 2)
    errors = compare(recipe, layouts, tmp_path).errors
    assert {"backbone.lm_head.new_rows.weight", "vision_projector.first.weight"} < errors.keys()
    assert max(errors.values()) < 1e-4


def test_placeholders_alone_leave_a_frozen_backbone_without_a_gradient(omni, tmp_path):
    keys = ComposedCase("model.freeze=[vision,audio,backbone]", "no_drawing", {"generator": None})
    events = train_here(keys.recipe(omni, tmp_path))
    assert "backbone" in next(each for each in events if isinstance(each, Started)).recipe.model.frozen
    assert not warnings_of(events)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("model.freeze=[audio_projector]", ["audio_projector is new, and stays random, since model.freeze"]),
        ("model.lora.rank=2 model.train_new=[projectors]", ["<|draw|>, stay random, since model.train_new"]),
        ("model.lora.rank=2 model.train_new=[tokens]", ["since model.train_new lacks projectors"] * 3),
        ("train.lr.vision_projector=0", ["vision_projector is new, and stays random, since its train.lr"]),
    ],
)
def test_whatever_is_kept_random_is_named(omni, tmp_path, keys, expected):
    warnings = warnings_of(train_here(ComposedCase(keys, "one_row").recipe(omni, tmp_path)))
    assert all(part in text for part, text in zip(expected, warnings, strict=True))
