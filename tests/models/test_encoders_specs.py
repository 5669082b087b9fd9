"""Reading a checkpoint's configs, and refusing what cannot work."""

import json

import pytest
from safetensors.torch import load_file, save_file

from plait.core.errors import PlaitError
from tests.support.models.encoders import described, opened, save_encoder


def edit_json(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


@pytest.mark.parametrize(
    ("kind", "settings", "preprocessing"),
    [
        ("siglip", {"merge": 2, "max_tiles": 4}, {"image_mean": [0.5] * 3, "resample": 3}),
        (
            "siglip2",
            {"merge": 2, "max_patches": 1024, "min_patches": 16},
            {"image_std": [0.5] * 3, "resample": 2},
        ),
        ("clip", {"merge": 2, "max_tiles": 4}, {"image_mean": [0.48145466, 0.4578275, 0.40821073]}),
        ("dinov2", {"merge": 2, "max_tiles": 4}, {"image_std": [0.229, 0.224, 0.225], "crop_size": 224}),
        ("whisper", {"merge": 4, "pad": True}, {"sampling_rate": 16_000, "hop_length": 160}),
        ("wav2vec2", {"merge": 4, "pad": False}, {"sampling_rate": 16_000, "do_normalize": True}),
    ],
)
def test_a_config_alone_gives_the_usual_defaults(kind, settings, preprocessing, tmp_path):
    save_encoder(kind, tmp_path)
    for name in ("preprocessor_config.json", "model.safetensors"):
        (tmp_path / name).unlink()
    spec, _ = described(kind, tmp_path)
    assert spec["settings"] == settings
    assert {key: spec["preprocessing"][key] for key in preprocessing} == preprocessing


def test_a_whole_processors_section_is_read(tmp_path):
    section = {"image_processor": {"do_normalize": False, "rescale_factor": 0.5, "resample": None}}
    (save_encoder("vit", tmp_path) / "processor_config.json").write_text(json.dumps(section))
    expected = {"rescale_factor": 0.5, "image_mean": [0] * 3, "image_std": [1] * 3, "resample": 2}
    assert described("vit", tmp_path)[0]["preprocessing"] == expected


def test_dropout_is_kept_and_paths_are_not(tmp_path):
    edit_json(save_encoder("vit", tmp_path) / "config.json", hidden_dropout_prob=0.25, trained_on="/data")
    assert "/data" not in json.dumps(described("vit", tmp_path)[0])
    assert opened("vit", tmp_path)[0].build().embeddings.dropout.p == 0.25


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("vit", {"merge": 5}, "vision.merge is 5, but a tile is only 4 patches a side"),
        ("vit", {"max_tiles": 0}, "vision.max_tiles must be a whole number from 1"),
        ("siglip", {"max_patches": 9}, "vision.max_patches does not apply to a siglip encoder"),
        ("siglip2", {"max_tiles": 2}, "vision.max_tiles does not apply .* takes merge, max_patches"),
        ("siglip2", {"max_patches": 3}, "vision.max_patches is 3, but a merge of 2 joins 4"),
        ("wav2vec2", {"pad": True}, "audio.pad is for Whisper"),
        ("whisper", {"merge": 51}, "audio.merge is 51, but a window has only 50 tokens"),
    ],
)
def test_a_setting_that_cannot_work_is_named(kind, settings, message, tmp_path):
    with pytest.raises(PlaitError, match=f"model.encoders.{message}"):
        opened(kind, save_encoder(kind, tmp_path), **settings)


@pytest.mark.parametrize(
    ("wanted", "config", "message"),
    [
        (
            "vit",
            {"model_type": "whisper"},
            "vision: .* is a whisper model; .* are siglip, siglip2, clip, vit",
        ),
        ("whisper", {"model_type": "clip"}, "audio: .* is a clip model; .* are whisper, wav2vec2"),
        ("vit", {"model_type": "llava"}, "vision: .* is a llava model"),
        ("vit", {"model_type": "vit", "num_channels": 1}, "vision: .* has num_channels 1"),
        ("vit", {"model_type": "vit", "image_size": [32, 64]}, "vision: .* has image_size"),
    ],
)
def test_an_unsupported_checkpoint_is_refused_by_name(wanted, config, message, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(PlaitError, match=f"model.encoders.{message}"):
        described(wanted, tmp_path)


@pytest.mark.parametrize("text", ["{", "[1]", '{"image_mean": [1, 2]}', '{"resample": "sharp"}'])
def test_a_broken_preprocessor_config_is_refused(text, tmp_path):
    (save_encoder("vit", tmp_path) / "preprocessor_config.json").write_text(text)
    with pytest.raises(PlaitError, match=r"model\.encoders\.vision: cannot load the preprocessor config"):
        described("vit", tmp_path)


def test_a_checkpoint_that_lacks_a_tensor_is_refused(tmp_path):
    encoder, origin = opened("whisper", save_encoder("whisper", tmp_path))
    tensors = load_file(tmp_path / "model.safetensors")
    kept = {name: tensor.clone() for name, tensor in tensors.items() if name != "model.encoder.conv2.bias"}
    save_file(kept, tmp_path / "model.safetensors")
    with pytest.raises(PlaitError, match=r"lacks 1 of its tensors, such as conv2\.bias"):
        encoder.lazy_model(origin).filled()
