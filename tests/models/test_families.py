"""Each released family against its own class and its own processor."""

import json
import pickle
import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file

from plait.core.errors import PlaitError
from plait.core.sample.conversation import AudioSlot, ImageSlot, Turn, VideoSlot
from plait.core.sample.video_info import VideoInfo
from plait.data.overlong import split
from plait.distributed.events import Warned
from plait.families import check_family
from plait.models.registry import open_model
from plait.models.weights.saving import ShardWriter
from plait.recipe import ModelSettings, load_recipe
from tests.support.models.families import FAMILIES, save_family
from tests.support.runs import train_here
from tests.support.tiny import recipe

SEEING = [name for name in FAMILIES if name != "qwen2_audio"]
SIZES = [(4, 4), (600, 5), (5, 600), (16, 16), (17, 16), (32, 33), (48, 48)]
SIZES += list(map(tuple, np.random.default_rng(0).integers(4, 150, (60, 2)).tolist()))
LONGROPE = {"rope_type": "longrope", "factor": 2.0, "short_factor": [1.0] * 64, "long_factor": [1.0] * 64}
ANSWER = Turn("assistant", ("kite",))
# Between pixels that the same library has resized, and between Pillow's and torchvision's.
SAME_RESIZER, OTHER_RESIZER = 1e-5, 0.06

stock_processor = transformers.AutoProcessor.from_pretrained


def opened(folder, **processor):
    return open_model(ModelSettings(str(folder), processor=processor))


def picture(size, seed=0):
    coarse = np.random.default_rng(seed).integers(40, 216, size=(3, 3, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(size)


def prompt(processor, *kinds):
    question = [*({"type": kind} for kind in kinds), {"type": "text", "text": "goat"}]
    turns = {"user": question, "assistant": [{"type": "text", "text": "kite"}]}
    chat = [{"role": role, "content": content} for role, content in turns.items()]
    return processor.apply_chat_template(chat, chat_template=processor.chat_template)


def assert_same_arguments(source, sample, payloads, expected, pixels=SAME_RESIZER):
    (phase,) = sample.items
    assert sample.input_ids.tolist() == expected["input_ids"][0].tolist()
    arguments = source.forward_arguments(sample, {phase: list(map(torch.from_numpy, payloads))})
    assert expected.keys() - arguments.keys() <= {"input_ids", "attention_mask", "pixel_attention_mask"}
    for name, value in arguments.items():
        known = torch.as_tensor(expected[name]).to(value.dtype).reshape(value.shape)
        torch.testing.assert_close(value, known, atol=pixels if "pixel" in name else 1e-5, rtol=0, msg=None)


@pytest.mark.parametrize("name", [*FAMILIES, "idefics3"])
def test_conforms(released, tiny, name):
    check_family(tiny / "deep" if name == "idefics3" else released / name)


@pytest.mark.parametrize(
    ("name", "text", "vision"),
    [
        ("qwen3_vl", {"num_hidden_layers": 3}, {"deepstack_visual_indexes": [0, 1, 2]}),
        (
            "qwen2_5_vl",
            {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 2},
            {"window_size": 24},
        ),
        ("gemma3", {"sliding_window": 9}, {}),
        ("internvl", {"model_type": "qwen3", "head_dim": 8}, {"use_qk_norm": True, "norm_type": "rms_norm"}),
    ],
)
def test_variants_conform(tmp_path, name, text, vision):
    check_family(save_family(tmp_path, name, text, vision))


@pytest.mark.parametrize("name", SEEING)
def test_the_image_processor_is_the_one_that_will_serve_the_model(released, name):
    ours, stock = opened(released / name).processor.medium, stock_processor(released / name).image_processor
    assert type(ours) is type(stock)


@pytest.mark.parametrize("backend", ["pil", "torchvision"])
@pytest.mark.parametrize("name", SEEING)
def test_images_from_their_sizes_equal_the_processors(released, name, backend, monkeypatch):
    # Which is the default depends on the model and on torchvision's version.
    loader = transformers.AutoImageProcessor
    monkeypatch.setattr(loader, "from_pretrained", partial(loader.from_pretrained, backend=backend))
    source, processor = opened(released / name), stock_processor(released / name)
    assert processor.image_processor.backend == backend
    # plait resizes Qwen-VL's pictures itself, with Pillow.
    pixels = OTHER_RESIZER if name.startswith("qwen") and backend != "pil" else SAME_RESIZER
    preprocessor = pickle.loads(pickle.dumps(source.preprocessor()))
    for sizes in [*([size] for size in SIZES), *zip(SIZES[:8], SIZES[8:], strict=False)]:
        images = list(map(picture, sizes))
        sample = preprocessor.tokenize([Turn("user", (*[ImageSlot()] * len(sizes), "goat")), ANSWER], sizes)
        payloads = [
            preprocessor.cut("vision", images[item.source])[item.piece] for item in sample.items["vision"]
        ]
        text = prompt(processor, *["image"] * len(sizes))
        expected = processor(text=text, images=[images], return_tensors="pt")
        assert_same_arguments(source, sample, payloads, expected, pixels)
        for image in images:
            scaled = image.resize(preprocessor.scaled_size("vision", image.size))
            whole, reduced = preprocessor.cut("vision", image), preprocessor.cut_scaled("vision", scaled)
            assert [each.shape for each in whole] == [each.shape for each in reduced]


@pytest.mark.parametrize("name", [name for name in SEEING if name not in ("gemma3", "llava")])
@pytest.mark.parametrize(
    ("size", "length", "rate"), [((48, 32), 9, 4.0), ((30, 70), 100, 29.97), ((90, 44), 700, 3.0)]
)
def test_videos_from_their_headers_equal_the_processors(released, name, size, length, rate):
    source, processor = opened(released / name), stock_processor(released / name)
    preprocessor, video_info = source.preprocessor(), VideoInfo(size, length, rate)
    video_info = replace(video_info, frames=tuple(preprocessor.choose_frames(video_info, 2, 14)))
    metadata = transformers.video_utils.VideoMetadata(length, rate, duration=video_info.seconds)
    if name.startswith(("qwen", "smol")):
        processor.video_processor.max_frames = 14
        most = {"num_frames": 14} if name == "smolvlm" else {}
        assert (
            list(video_info.frames)
            == processor.video_processor.sample_frames(metadata, fps=2, **most).tolist()
        )
    metadata.frames_indices = list(video_info.frames)
    frames = {number: picture(size, number) for number in video_info.frames}
    sample = preprocessor.tokenize([Turn("user", (VideoSlot(), "goat")), ANSWER], (), (), [video_info])
    groups = video_info.groups(preprocessor.frames_per_item)
    payloads = [preprocessor.cut_frames(video_info, [frames[number] for number in group]) for group in groups]
    expected = processor(
        text=prompt(processor, "video"),
        videos=[np.stack(list(frames.values()))],
        video_metadata=[metadata],
        do_sample_frames=False,
        return_tensors="pt",
    )
    # Video processors have only torchvision's backend.
    assert_same_arguments(source, sample, payloads, expected, OTHER_RESIZER)


def test_time_positions_follow_the_rate_that_was_really_sampled(released):
    preprocessor, turns = (
        opened(released / "qwen2_5_vl").preprocessor(),
        [Turn("user", (VideoSlot(),)), ANSWER],
    )
    video_info = VideoInfo((16, 16), 600, 10.0)
    # A minute in 4 frames, so 30 s from the one pair to the other, at 2 positions a second.
    thinned = replace(video_info, frames=tuple(preprocessor.choose_frames(video_info, 2, 4)))
    sample = preprocessor.tokenize(turns, (), (), [thinned])
    first, second = (sample.positions[0, item.start] for item in sample.items["vision"])
    assert second - first == 60


def test_a_part_of_a_split_row_has_the_positions_that_it_would_have_alone(released):
    preprocessor = opened(released / "qwen2_vl").preprocessor()
    turns = [Turn("user", (ImageSlot(), "goat")), ANSWER] * 2
    sample = preprocessor.tokenize(turns, [(40, 24), (24, 40)])
    parts = split(sample, len(sample.input_ids) - 5, preprocessor.opening_token, supervise_all=False)
    assert [len(part.items["vision"]) for part in parts] == [1, 1]
    for part in parts:
        assert part.positions.tolist() == preprocessor._positions(part).tolist()


def test_clips_from_their_lengths_equal_the_processors(released):
    source, processor = opened(released / "qwen2_audio"), stock_processor(released / "qwen2_audio")
    preprocessor, rng = source.preprocessor(), np.random.default_rng(0)
    for length in [321, 480, 481, 15_680, 15_999, 16_000, *rng.integers(400, 16_000, 40).tolist()]:
        sound = rng.uniform(-0.5, 0.5, length).astype(np.float32)
        sample = preprocessor.tokenize([Turn("user", (AudioSlot(), "goat")), ANSWER], (), [length])
        expected = processor(
            text=prompt(processor, "audio"), audio=[sound], sampling_rate=16_000, return_tensors="pt"
        )
        (payload,) = preprocessor.cut("audio", sound)
        # No token that is kept reaches the frames beyond.
        expected["input_features"][:, :, payload.shape[1] :] = 0
        assert_same_arguments(source, sample, [payload], expected)


@pytest.mark.parametrize("released_names", [True, False])
@pytest.mark.parametrize("name", FAMILIES)
def test_an_export_has_the_bases_tensor_names_and_files(tmp_path, name, released_names):
    base, export = (
        save_family(tmp_path / "base", name, save_original_format=released_names),
        tmp_path / "export",
    )
    export.mkdir()
    source = opened(base)
    ShardWriter(source.lazy_model(), export).write()
    source.save_processor(export)
    torch.testing.assert_close(
        *(load_file(each / "model.safetensors") for each in (export, base)), rtol=0, atol=0
    )
    for file in base.glob("*config.json"):
        if not file.name.startswith(("tokenizer", "generation")):
            assert json.loads((export / file.name).read_text()) == json.loads(file.read_text())
    assert stock_processor(export).chat_template == stock_processor(base).chat_template


def test_processor_settings_reach_the_export(released, tmp_path):
    opened(released / "qwen2_vl", max_pixels=24 * 24).save_processor(tmp_path)
    assert stock_processor(tmp_path).image_processor.size["longest_edge"] == 24 * 24


@pytest.mark.parametrize("name", FAMILIES)
def test_control_tokens_that_a_user_typed_stay_text(released, name):
    source = opened(released / name)
    preprocessor = source.preprocessor()
    typed = "".join(source.tokenizer.get_added_vocab()) + "<video>"
    sample = preprocessor.tokenize([Turn("user", (typed,)), ANSWER], ())
    assert not np.isin(sample.input_ids, preprocessor.fillers).any()
    assert typed in preprocessor.decode(sample.input_ids)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        (
            "qwen3_vl",
            {"model_type": "qwen3_vl_moe", "text_config": {}, "vision_config": {}},
            r"experts \(qwen3_vl_moe",
        ),
        ("internvl", {"text_config": {"model_type": "qwen3_moe"}}, r"mixture of experts \(qwen3_moe\)"),
        ("internvl", {"model_type": "internvl_chat", "auto_map": {"AutoConfig": "a.B"}}, "plait never runs"),
        ("llava", {"vision_feature_layer": [-2, -1]}, "vision_feature_layer"),
        ("llava", {"vision_config": {"model_type": "pixtral"}}, "has a pixtral tower"),
        ("llava", {"text_config": {"rope_parameters": LONGROPE}}, "uses longrope rotary scaling"),
        ("gemma3", {"quantization_config": {"quant_method": "awq"}}, "is quantized"),
    ],
)
def test_what_cannot_be_exact_is_refused_with_the_reason(released, tmp_path, name, changes, message):
    file = shutil.copytree(released / name, tmp_path / "model") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    with pytest.raises(PlaitError, match=message):
        opened(file.parent)


def test_dynamic_scaling_is_exact_up_to_where_it_begins(released, tmp_path):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
    model = save_family(
        tmp_path / "model", "internvl", {"rope_parameters": rope, "max_position_embeddings": 300}
    )
    check_family(model)
    settings = recipe(released, tmp_path / "run", "seen") | {"model": {"pretrained": str(model)}}
    with pytest.raises(PlaitError, match="is 301, but beyond 300 tokens"):
        train_here(load_recipe(settings, ["data.max_length=301"]))


def test_internvl_is_untied_if_only_its_language_model_says_so(released, tmp_path):
    file = shutil.copytree(released / "internvl", tmp_path / "model") / "config.json"
    config = json.loads(file.read_text())
    del config["tie_word_embeddings"]
    file.write_text(json.dumps(config))
    check_family(file.parent)


def test_an_export_of_internvl_without_crops_has_none(released, tmp_path):
    export = shutil.copytree(released / "internvl", tmp_path / "model")
    opened(released / "internvl", crop_to_patches=False).save_processor(export)
    assert len(opened(export).preprocessor().cut("vision", picture((64, 16)))) == 1


@pytest.mark.parametrize(("name", "key"), [("gemma3", "size"), ("llava", "crop_size")])
def test_tiles_of_another_size_are_refused(released, name, key):
    with pytest.raises(PlaitError, match="tiles of 8x8 pixels, but the model takes 16x16"):
        opened(released / name, **{key: {"height": 8, "width": 8}}).preprocessor()


def test_a_template_that_never_ends_an_answer_is_warned_of(released, tmp_path):
    template = (released / "llava" / "chat_template.jinja").read_text().replace("<|im_end|>", " ")
    model = {"pretrained": str(released / "llava"), "chat_template": template}
    events = train_here(load_recipe(recipe(released, tmp_path, "seen") | {"model": model}))
    assert ["teaches the model to stop" in each.text for each in events if isinstance(each, Warned)] == [True]
