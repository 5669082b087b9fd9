"""What `plait.load` gives, used from Python."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

import plait
from plait.models.composed.model import ComposedModel
from tests.models.test_composition import opened
from tests.support import omni as pieces
from tests.support.tiny import read_lines


@pytest.fixture(scope="module")
def saved(omni, tmp_path_factory):
    folder, source = tmp_path_factory.mktemp("run") / "model", opened(pieces.model(omni))
    source.lazy_model().filled().save_pretrained(folder)
    source.save_processor(folder)
    return folder


@pytest.fixture(scope="module")
def model(saved):
    return plait.load(saved)


@pytest.fixture
def row(omni):
    """It has a picture, a clip and a target."""
    return read_lines(omni / "one_of_each.jsonl")[2]


def dtypes(model):
    return {parameter.dtype for parameter in model.parameters()}


@pytest.mark.parametrize(
    ("dtype", "expected"), [("bfloat16", torch.bfloat16), (torch.float16, torch.float16)]
)
def test_a_composed_model_runs_in_the_dtype_asked_for(saved, model, omni, row, tmp_path, dtype, expected):
    half = plait.load(saved, dtype=dtype)
    assert dtypes(half) == dtypes(ComposedModel.from_pretrained(saved, dtype=dtype)) == {expected}
    assert dtypes(model) == {torch.float32}
    assert "dtype" not in json.loads((saved / "config.json").read_text())["language_model"]
    found, exact = (each(**each.prepare(row, omni), noise_seeds=[1]).loss.item() for each in (half, model))
    assert found == pytest.approx(exact, rel=0.01)
    plait.generate(half, "goat", draw=tmp_path / "a.png", steps=2, max_new_tokens=2)
    assert Image.open(tmp_path / "a.png").size == (8, 8)


def test_a_whole_model_runs_in_the_dtype_asked_for(tiny):
    half, full = plait.load(tiny / "tied", dtype="bfloat16"), plait.load(tiny / "tied")
    assert (dtypes(half), dtypes(full)) == ({torch.bfloat16}, {torch.float32})
    row = read_lines(tiny / "mixed.jsonl")[0]
    found, exact = (each(**each.prepare(row, tiny)).loss.item() for each in (half, full))
    assert found == pytest.approx(exact, rel=0.01)
    with pytest.raises(plait.PlaitError, match="dtype is int8; it must be one of float32"):
        plait.load(tiny / "tied", dtype="int8")


def test_training_loads_half_precision_checkpoints_in_fp32(saved, omni, tmp_path):
    half = plait.load(saved, dtype="bfloat16")
    half.save_pretrained(tmp_path / "whole")
    half.backbone.save_pretrained(tmp_path / "backbone")
    half.tokenizer.save_pretrained(tmp_path / "backbone")
    for section in ({"pretrained": str(tmp_path / "whole")}, pieces.model(omni, tmp_path / "backbone")):
        assert dtypes(opened(section).lazy_model().filled()) == {torch.float32}


def test_what_it_saves_loads_again(model, omni, row, tmp_path):
    model.save_pretrained(tmp_path)
    again = plait.load(tmp_path)
    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert torch.equal(again.prepare(row, omni)["input_ids"], model.prepare(row, omni)["input_ids"])


def test_media_may_be_path_objects(model, omni, row):
    paths = {key: [omni / name for name in row[key]] for key in ("images", "audios")}
    torch.testing.assert_close(model.prepare(row | paths), model.prepare(row, omni))


@pytest.mark.parametrize("medium", [Image.new("RGB", (4, 4)), np.zeros((4, 4))], ids=["Image", "ndarray"])
def test_media_that_are_not_files_are_named(model, medium):
    message = f"an image is given as a Python {type(medium).__name__}, not as a path"
    for images in (medium, [medium]):
        with pytest.raises(plait.PlaitError, match=message):
            model.prepare({"messages": [{"role": "user", "content": "<image>"}], "images": images})
        with pytest.raises(plait.PlaitError, match=message):
            plait.generate(model, "goat", images=images)


def test_prepare_takes_one_row(model, row):
    with pytest.raises(plait.PlaitError, match="the row is a list; give one row"):
        model.prepare([row, row])


@pytest.mark.parametrize("kind", ["images", "audios"])
def test_a_missing_file_brings_no_advice_about_recipes(model, kind):
    with pytest.raises(plait.PlaitError, match=r"absent' does not exist$"):
        plait.generate(model, "goat", **{kind: ["absent"]})


def test_a_run_named_in_the_wrong_way_is_told_the_right_one(saved, tmp_path):
    with pytest.raises(plait.PlaitError, match=f"output folder; name its model, {saved}$"):
        opened({"pretrained": str(saved.parent)})
    with pytest.raises(plait.PlaitError, match=r"model\.backbone: .* name it as model\.pretrained"):
        opened({"backbone": str(saved)})
    (tmp_path / "recipe.yaml").touch()
    with pytest.raises(plait.PlaitError, match="has not finished"):
        opened({"pretrained": str(tmp_path)})
    with pytest.raises(plait.PlaitError, match="has not finished"):
        plait.load(tmp_path)


def test_draw_takes_only_rows_that_end_with_the_draw_token(model):
    (draw,) = model.config.token_ids["draw"]
    left = model.draw(torch.tensor([[0, 5, draw]]), torch.tensor([[0, 1, 1]]), steps=2)
    alone = model.draw(torch.tensor([[5, draw]]), steps=2)
    np.testing.assert_allclose(np.array(left[0], int), np.array(alone[0], int), atol=1)
    with pytest.raises(plait.PlaitError, match="end with the draw token; pad a batch on the left"):
        model.draw(torch.tensor([[5, 5, draw], [5, draw, 0]]), torch.tensor([[1, 1, 1], [1, 1, 0]]))


def test_forward_counts_targets_and_seeds(model, omni, row):
    inputs = model.prepare(row, omni)
    for count in (0, 2):
        with pytest.raises(plait.PlaitError, match=f"has {count} images, but input_ids has 3 query tokens"):
            model(**inputs | {"target_images": inputs["target_images"] * count})
        with pytest.raises(plait.PlaitError, match=f"has {count} seeds for 1 target_images"):
            model(**inputs, noise_seeds=[0] * count)
    assert model(**inputs | {"labels": None, "target_images": ()}).loss is None


def test_forward_takes_return_dict(model, omni, row):
    inputs = model.prepare(row, omni) | {"noise_seeds": [0]}
    named, plain = model(**inputs, return_dict=True), model(**inputs, return_dict=False)
    assert type(plain) is tuple
    torch.testing.assert_close(plain, (named.loss, named.logits, named.text_loss, named.generator_loss))


def test_all_but_the_vae_can_learn(model):
    assert not any(weight.requires_grad for weight in model.image_generator.vae.parameters())
    assert all(weight.requires_grad for weight in model.image_generator.unet.parameters())
