"""Putting a model together, and taking it up again in a later stage."""

import json
import pickle
import shutil

import pytest
import torch
import transformers

from plait.core.errors import PlaitError
from plait.core.sample.conversation import AudioSlot, ImageSlot, Turn
from plait.models.registry import open_model
from plait.recipe import load_recipe
from tests.support.omni import BACKBONES, model


def opened(section, *overrides):
    return open_model(load_recipe({"model": section, "data": {"path": "."}, "output": "."}, overrides).model)


def edited(folder, copy, file, **changes):
    shutil.copytree(folder, copy)
    (copy / file).write_text(json.dumps(json.loads((folder / file).read_text()) | changes))
    return copy


def spelled(preprocessor, sample):
    supervised = sample.input_ids[sample.labels != -100]
    return preprocessor.decode(sample.input_ids.tolist()), preprocessor.decode(supervised.tolist())


@pytest.fixture(scope="module")
def stage(omni, tmp_path_factory):
    folder, source = tmp_path_factory.mktemp("stage"), opened(model(omni, audio=None))
    source.lazy_model(seed=5).filled().save_pretrained(folder)
    source.save_processor(folder)
    return folder


TURNS = [
    Turn("user", (AudioSlot(), "goat <|draw|>", ImageSlot())),
    Turn("assistant", ("kite", ImageSlot())),
    Turn("user", ("door",)),
    Turn("assistant", (ImageSlot(),)),
]
QUERIES = "<|draw|><|query_0|><|query_1|><|query_2|>"


def test_the_plain_template_supervises_answers_and_the_choice_to_draw(omni):
    preprocessor = pickle.loads(pickle.dumps(opened(model(omni)).preprocessor()))
    sample = preprocessor.tokenize(TURNS, [(16, 16), (99, 5), (3, 3)], [2560])
    assert spelled(preprocessor, sample) == (
        f"User: {'<|audio|>' * 2}goat <|draw|>{'<|image|>' * 4}\nAssistant: kite{QUERIES}<|end|>\n"
        f"User: door\nAssistant: {QUERIES}<|end|>\n",
        " kite<|draw|><|end|> <|draw|><|end|>",
    )
    # The user's own "<|draw|>" is only text.
    assert (sample.input_ids == preprocessor.ids["draw"][0]).sum() == 2
    assert [item.source for item in sample.items["image_generator"]] == [1, 2]
    assert sample.shape.items == {"vision": [(16, 4)], "audio": [(50, 2)], "image_generator": [(16, 3)] * 2}


def test_without_a_generator_an_answers_image_is_an_input(omni):
    sample = opened(model(omni, generator=None)).preprocessor().tokenize(TURNS, [(16, 16)] * 3, [2560])
    assert [item.source for item in sample.items["vision"]] == [0, 1, 2]


def test_a_backbones_own_template_is_used_and_its_end_token_stops_generation(omni, tmp_path):
    folder = shutil.copytree(omni / "llama", tmp_path / "chat")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<|stop|>"], special_tokens=True)
    tokenizer.chat_template = (
        "{% for m in messages %}{{ '[' + m.role + ']' + m.content + '<|stop|>' }}{% endfor %}"
        "{{ '[assistant]' if add_generation_prompt }}"
    )
    tokenizer.save_pretrained(folder)
    source = opened(model(omni) | {"backbone": str(folder)})
    preprocessor, turns = source.preprocessor(), [Turn("user", ("goat",)), Turn("assistant", ("kite",))]
    assert spelled(preprocessor, preprocessor.tokenize(turns, [])) == (
        "[user]goat<|stop|>[assistant]kite<|stop|>",
        "kite<|stop|>",
    )
    prompt = preprocessor.tokenize(turns[:1], [], as_prompt=True)
    assert spelled(preprocessor, prompt) == ("[user]goat<|stop|>[assistant]", "")
    assert preprocessor.decode(source.config.token_ids["end"]) == "<|stop|><|end|>"


@pytest.mark.parametrize("backbone", BACKBONES)
def test_on_text_it_is_its_backbone(omni, backbone):
    stock, ids = transformers.AutoModelForCausalLM.from_pretrained(omni / backbone), torch.arange(30)[None]
    known = len(transformers.AutoTokenizer.from_pretrained(omni / backbone))
    composed = opened(model(omni, backbone)).lazy_model().filled()
    assert isinstance(composed, transformers.PreTrainedModel)
    torch.testing.assert_close(composed(ids).logits[..., :known], stock(ids).logits[..., :known])
    queries = composed.get_input_embeddings().weight[composed.config.token_ids["image_generator"]]
    assert torch.pdist(queries).min() > 0.5 * stock.get_input_embeddings().weight.norm(dim=1).mean()


def test_new_weights_depend_on_the_seed_and_on_nothing_else(omni):
    def weights(seed, noise, **pieces):
        torch.manual_seed(noise)
        return opened(model(omni, **pieces)).lazy_model(seed).filled().state_dict()

    first, again, other, fewer = weights(1, 1), weights(1, 2), weights(2, 1), weights(1, 3, audio=None)
    torch.testing.assert_close(first, again, rtol=0, atol=0)
    changed = {name.partition(".")[0] for name in first if not torch.equal(first[name], other[name])}
    assert changed == {"backbone", "vision_projector", "audio_projector", "image_generator_projector"}
    assert all(torch.equal(first[name], fewer[name]) for name in fewer if "projector" in name)


def test_a_later_stage_keeps_what_was_trained_and_adds_a_piece(omni, stage):
    earlier = opened(model(omni, audio=None)).lazy_model(seed=5).filled().state_dict()
    changes = [f"model.encoders.audio={omni / 'wav2vec2'}", "model.encoders.vision.max_tiles=2"]
    source = opened({"pretrained": str(stage)}, *changes, "model.generators.image.queries=5")
    later = source.lazy_model(seed=6).filled().state_dict()
    assert all(torch.equal(later[name][: len(weight)], weight) for name, weight in earlier.items())
    assert any(name.startswith("audio_projector.") for name in later)
    assert source.config.pieces["vision"]["settings"] == {"merge": 2, "max_tiles": 2}
    assert source.config.pieces["image_generator"]["settings"]["loss_weight"] == 0.7
    assert len(set(source.config.token_ids["image_generator"])) == 5


def test_a_saved_model_names_no_path_and_needs_none_of_its_origins(omni, stage):
    assert all(str(omni) not in file.read_text() for file in stage.glob("*.json"))
    assert [file.name for file in stage.glob("*.safetensors")] == ["model.safetensors"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.encoders.vision.merge=4", "trained with 2"),
        ("model.encoders.vision.max_patches=64", "max_patches does not apply.*takes merge, max_tiles"),
        ("model.encoders.audio.merge=2", "has no audio piece"),
        ("model.generators.image.size=9", "multiple of 2"),
        ("model.processor.size=9", "takes no model.processor"),
    ],
)
def test_changes_that_a_saved_model_cannot_take_are_named(stage, override, message):
    with pytest.raises(PlaitError, match=message):
        opened({"pretrained": str(stage)}, override)


def test_a_newer_format_is_refused(stage, tmp_path):
    with pytest.raises(PlaitError, match=r"format version 2.*upgrade plait"):
        opened({"pretrained": str(edited(stage, tmp_path / "new", "config.json", format_version=2))})


@pytest.mark.parametrize(
    ("pieces", "message"),
    [
        ({"backbone": "vit"}, "model.backbone: .* vit backbone; plait supports llama, qwen2, qwen3, mistral"),
        ({"vision": "whisper"}, "model.encoders.vision: .* supports are siglip"),
        ({"audio": "llama"}, "model.encoders.audio: .* supports are whisper, wav2vec2"),
        ({"generator": "llama"}, "model.generators.image: .* supports Stable Diffusion"),
    ],
    ids=str,
)
def test_an_unsupported_piece_is_told_what_is_supported(omni, pieces, message):
    with pytest.raises(PlaitError, match=message):
        opened(model(omni, **pieces))


def test_a_pipeline_with_further_inputs_is_refused(omni, tmp_path):
    xl = edited(omni / "epsilon", tmp_path / "xl", "unet/config.json", addition_embed_type="text_time")
    with pytest.raises(PlaitError, match=r"addition_embed_type.*supports Stable Diffusion 1 and 2"):
        opened(model(omni, generator=xl))


def test_a_backbone_without_its_tokenizer_is_refused(omni, tmp_path):
    shutil.copytree(omni / "qwen2", tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    with pytest.raises(PlaitError, match=r"model\.backbone: .*tokenizer"):
        opened(model(omni, backbone=tmp_path / "bare")).preprocessor()


def test_whole_models_and_backbones_are_not_mistaken_for_each_other(omni, tiny):
    with pytest.raises(PlaitError, match=r"goes in a recipe's model\.backbone"):
        opened({"pretrained": str(omni / "llama")})
    with pytest.raises(PlaitError, match=r"takes no model\.encoders\.audio"):
        opened({"pretrained": str(tiny / "tied")}, f"model.encoders.audio={omni / 'whisper'}")
