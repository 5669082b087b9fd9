import json
import pickle
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import AutoProcessor

from plait.core.errors import PlaitError
from plait.core.sample.conversation import ImageSlot, Turn
from plait.models.registry import open_model
from plait.recipe import ModelSettings
from tests.support.models.backbones import item_inputs, text_inputs

TURNS = [Turn("user", (ImageSlot(), "goat")), Turn("assistant", ("kite",))]
PROMPT = "<|start|>User:<image>goat<end_of_utterance>\nAssistant: kite<end_of_utterance>\n"
SIZES = [(1, 1), (3000, 3), (3, 3000), (16, 16), (17, 16), (32, 33)]
SIZES += np.random.default_rng(0).integers(1, 100, (120, 2)).tolist()


def opened(tiny, **processor):
    return open_model(ModelSettings(str(tiny / "untied"), processor=processor))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"do_image_splitting": False},
        {"do_resize": False},
        {"size": {"longest_edge": 41}},
        {"size": {"height": 20, "width": 40}},
        {"max_image_size": {"longest_edge": 8}, "image_seq_len": 1},
    ],
    ids=str,
)
def test_tokens_from_sizes_and_pixels_equal_the_processors(tiny, settings):
    pretrained = opened(tiny, **settings)
    preprocessor = pickle.loads(pickle.dumps(pretrained.preprocessor()))
    rng, processor = np.random.default_rng(0), AutoProcessor.from_pretrained(tiny / "untied", **settings)
    for width, height in SIZES:
        image = Image.fromarray(rng.integers(256, size=(height, width, 3), dtype=np.uint8))
        expected = processor(text=PROMPT, images=[image], return_tensors="np")
        sample = preprocessor.tokenize(TURNS, [image.size])
        assert sample.input_ids.tolist() == expected["input_ids"][0].tolist(), image.size
        tiles = np.stack(preprocessor.cut("vision", image))
        assert len(sample.items["vision"]) == len(tiles)
        np.testing.assert_allclose(tiles / 127.5 - 1, expected["pixel_values"][0], atol=1e-6)


def test_a_packed_sample_does_not_see_its_neighbours(tiny):
    pretrained = opened(tiny)
    backbone = pretrained.split(pretrained.lazy_model().filled()).parts["backbone"]

    def hidden(ids):
        positions = torch.tensor([0, 1, 2, 0, 1, 0, 1])
        return backbone(text_inputs(torch.tensor(ids), positions, [3, 2, 2]))

    changed = (hidden([50, 51, 52, 53, 54, 55, 56]) != hidden([50, 51, 52, 99, 54, 55, 56])).any(dim=1)
    assert changed.tolist() == [False, False, False, True, True, False, False]


def test_a_frozen_encoder_builds_no_graph(tiny):
    pretrained = opened(tiny)
    parts = pretrained.split(pretrained.lazy_model().filled()).parts
    parts["vision"].modules.requires_grad_(False)
    inputs = item_inputs([torch.zeros(3, 16, 16, dtype=torch.uint8)])
    encoded = parts["vision"](inputs)
    assert encoded.grad_fn is None
    assert parts["vision_projector"](replace(inputs, features=encoded)).requires_grad


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"do_image_spliting": False}, "did you mean do_image_splitting"),
        ({"max_image_size": {"longest_edge": 8}}, "set model.processor.image_seq_len=1"),
        ({"max_image_size": {"longest_edge": 12}}, "not a multiple of 8"),
        ({"max_image_size": 16}, "model.processor"),
        ({"size": "large"}, "model.processor"),
    ],
    ids=str,
)
def test_processor_settings_that_cannot_work_are_named(tiny, settings, message):
    with pytest.raises(PlaitError, match=message):
        opened(tiny, **settings).preprocessor()


def test_a_checkpoint_that_lacks_a_tensor_is_refused(tiny, tmp_path):
    folder = shutil.copytree(tiny / "untied", tmp_path / "model")
    tensors = load_file(tiny / "untied" / "model.safetensors")
    del tensors["model.text_model.norm.weight"]
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(PlaitError, match=r"lacks 1 of its tensors, such as model\.text_model\.norm\.weight"):
        open_model(ModelSettings(str(folder))).lazy_model().filled()


def test_another_architecture_is_refused_by_name(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2"}))
    with pytest.raises(PlaitError, match="is a gpt2 model; plait supports idefics3"):
        open_model(ModelSettings(str(tmp_path)))
