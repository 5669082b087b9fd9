"""With vision, audio and a generator, a run gives the loss and gradients of the plain forward pass."""

from functools import cache

import pytest
import torch
from safetensors.torch import load_file

from tests.support import reference
from tests.support.cases import (
    COMPOSED_CASES,
    PIECES,
    ComposedCase,
    assert_as_close_as_stock_bf16,
    assert_equals_one_process,
)
from tests.support.ranks import run_recipes
from tests.support.tiny import read_lines

DECAY = "train.optimizer=adamw train.lr=0.01 train.weight_decay=0.5 train.global_batch=3"
# Many of these tensors hold 8 or 16 numbers, so the ratio of two rounding errors needs several draws.
IN_BF16 = {f"bf16, seed {seed}": ComposedCase(f"train.precision=bf16 train.seed={seed}") for seed in range(4)}
EXTRAS = IN_BF16 | {
    "frozen in bf16": ComposedCase(f"{DECAY} train.precision=bf16 model.freeze=[{','.join(PIECES)}]"),
    "decay": ComposedCase(DECAY, data="epoch", model={"audio": "wav2vec2", "vision": "dinov2"}),
}
# The quick rows of test_exact_layouts.py have composed models too.
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=[1, 2, 3, 4], ids="{} ranks".format)
def runs(request, omni, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    cases = COMPOSED_CASES | EXTRAS
    recipes = {name: case.recipe(omni, folder / name) for name, case in cases.items()}
    run_recipes(request.param, [(recipes[name], cases[name].conditions) for name in cases], folder)
    return recipes


@pytest.fixture(scope="module")
def expected(omni):
    return cache(lambda name: reference.train((COMPOSED_CASES | EXTRAS)[name].recipe(omni, omni / "unused")))


@pytest.mark.parametrize("name", COMPOSED_CASES)
def test_equals_one_process(runs, expected, name):
    assert_equals_one_process(runs[name], expected(name))


def test_the_cases_hold_what_they_are_named_for(expected):
    steps = expected("an epoch of sgd")[2]
    assert [step["generator_loss"] is not None for step in steps] == [
        True,
        False,
        False,
        False,
        True,
        False,
        True,
    ]
    assert [step["samples"] for step in steps] == [3, 3, 3, 3, 3, 2, 1]
    assert expected("clipping")[2][0]["grad_norm"] > 10 * 0.2
    before, after, _ = expected("frozen: nothing")
    assert not torch.equal(*(side["image_generator_projector.unconditional"] for side in (before, after)))


def test_rows_that_fail_late_are_reported_once_each(runs):
    assert sorted(line["row"] for line in read_lines(runs["bad rows"].output / "rejected.jsonl")) == [2, 4]


def test_bf16_is_close(runs, expected):
    assert_as_close_as_stock_bf16([(runs[name], expected(name)) for name in IN_BF16])


def test_frozen_weights_keep_every_bit_of_their_files(runs, omni):
    shards = (runs["frozen in bf16"].output / "model").glob("*.safetensors")
    trained = {name: tensor for shard in shards for name, tensor in load_file(shard).items()}
    files = {
        "backbone.": ("llama/model.safetensors", ""),
        "vision.": ("siglip/model.safetensors", "vision_model."),
        "audio.": ("whisper/model.safetensors", "model.encoder."),
        "image_generator.unet.": ("epsilon/unet/diffusion_pytorch_model.safetensors", ""),
        "image_generator.vae.": ("epsilon/vae/diffusion_pytorch_model.safetensors", ""),
    }
    compared = set()
    for prefix, (file, own_prefix) in files.items():
        original = load_file(omni / file)
        for name in (name for name in trained if name.startswith(prefix)):
            source = original[own_prefix + name.removeprefix(prefix).removeprefix(own_prefix)]
            # The embedding has grown by the new tokens' rows.
            assert torch.equal(trained[name][: len(source)], source), name
            compared.add(name)
    assert all("_projector." in name for name in trained.keys() - compared)


def test_adamw_steps_and_decays_only_what_has_a_gradient(runs, expected):
    before, after, steps = expected("decay")
    trained = dict(reference.plait.load(runs["decay"].output).named_parameters())
    untouched = {name for name in before if torch.equal(before[name], after[name])}
    assert {name for name in before if torch.equal(before[name], trained[name])} == untouched
    assert any(".vae." in name for name in untouched)
    losses = [line["loss"] for line in read_lines(runs["decay"].output / "metrics.jsonl")]
    assert losses == pytest.approx([step["loss"] for step in steps], rel=1e-4)
