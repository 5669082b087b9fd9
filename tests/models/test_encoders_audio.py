"""How clips are cut, checked against the stock feature extractors and whole stock models."""

import numpy as np
import pytest
import torch
import transformers

from plait.models.encoders.joining import join_runs
from tests.support.models.encoders import noise, opened, save_encoder


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    return save_encoder("whisper", tmp_path_factory.mktemp("whisper"))


def assert_frames_equal_the_extractors(name, samples):
    encoder, _ = opened("whisper", name, pad=False)
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    # Loudest at its very end, which then sets the floor of every frame.
    sound = noise(samples) * 1e-5
    sound[-1] = 1
    starts = range(0, samples, extractor.n_samples)
    for start, payload in zip(starts, encoder.cut(sound), strict=True):
        window = sound[start : start + extractor.n_samples]
        assert len(window) <= 160 * payload.shape[1] < len(window) + 320
        expected = extractor(window, sampling_rate=16_000)["input_features"][0]
        np.testing.assert_allclose(payload, expected[:, : payload.shape[1]], atol=1e-5)


@pytest.mark.parametrize("samples", [1, 319, 320, 321, 5000, 15_500, 15_999, 16_000, 16_001, 40_000])
def test_whispers_frames_equal_the_extractors(whisper, samples):
    assert_frames_equal_the_extractors(whisper, samples)


@pytest.mark.slow
def test_real_whispers_frames_equal_the_extractors():
    assert_frames_equal_the_extractors("openai/whisper-tiny", 1_000_000)


@pytest.mark.parametrize("samples", [1, 320, 321, 5000, 15_360, 15_500, 15_999, 16_000, 16_001, 36_000])
def test_by_default_whispers_rows_are_the_stock_models_over_the_sound(whisper, samples):
    encoder, origin = opened("whisper", whisper, merge=1)
    extractor = transformers.AutoFeatureExtractor.from_pretrained(whisper)
    stock = transformers.WhisperModel.from_pretrained(whisper).encoder
    module, sound = encoder.lazy_model(origin).filled(), noise(samples)
    windows = [sound[start : start + 16_000] for start in range(0, samples, 16_000)]
    assert encoder.measure(samples) == [(50, -(-len(window) // 320)) for window in windows]
    for window, payload in zip(windows, encoder.cut(sound), strict=True):
        expected = stock(**extractor(window, sampling_rate=16_000, return_tensors="pt")).last_hidden_state
        rows = encoder.features(module, torch.from_numpy(payload))
        torch.testing.assert_close(rows, expected[0, : -(-len(window) // 320)], atol=1e-4, rtol=0)


@pytest.mark.parametrize("tokens", [1, 7, 50])
def test_an_unpadded_whisper_window_equals_a_stock_model_with_that_many_positions(whisper, tokens):
    encoder, origin = opened("whisper", whisper, merge=1, pad=False)
    weights = transformers.WhisperModel.from_pretrained(whisper).encoder.state_dict()
    weights["embed_positions.weight"] = weights["embed_positions.weight"][:tokens]
    config = transformers.AutoConfig.from_pretrained(whisper, max_source_positions=tokens)
    stock = transformers.WhisperModel(config).encoder
    stock.load_state_dict(weights)
    item = torch.from_numpy(encoder.cut(noise(320 * tokens))[0])
    torch.testing.assert_close(
        encoder.features(encoder.lazy_model(origin).filled(), item), stock(item[None]).last_hidden_state[0]
    )


@pytest.mark.parametrize("normalise", [True, False])
@pytest.mark.parametrize("kind", ["wav2vec2", "wav2vec2_stable"])
def test_wav2vec2_in_training_equals_the_stock_model_in_evaluation(kind, normalise, tmp_path):
    extractor = transformers.Wav2Vec2FeatureExtractor(do_normalize=normalise)
    extractor.save_pretrained(save_encoder(kind, tmp_path))
    encoder, origin = opened(kind, tmp_path, merge=1)
    sound = noise(9000)
    inputs = extractor(sound, sampling_rate=16_000, return_tensors="pt")["input_values"]
    expected = transformers.AutoModel.from_pretrained(tmp_path)(inputs).last_hidden_state[0]
    (payload,) = encoder.cut(sound)
    torch.testing.assert_close(
        encoder.features(encoder.lazy_model(origin).filled().train(), torch.from_numpy(payload)), expected
    )


def test_a_long_clip_is_normalised_whole_and_cut_into_20_seconds(tmp_path):
    encoder, _ = opened("wav2vec2", save_encoder("wav2vec2", tmp_path))
    sound = noise(45 * 16_000) * np.linspace(0, 1, 45 * 16_000, dtype=np.float32)
    windows = encoder.cut(sound)
    assert [len(window) / 16_000 for window in windows] == [20, 20, 5]
    expected = transformers.Wav2Vec2FeatureExtractor()(sound, sampling_rate=16_000)["input_values"][0]
    np.testing.assert_allclose(np.concatenate(windows), expected, atol=1e-6)


def test_a_row_is_a_run_of_neighbours_with_zeros_past_the_end():
    assert join_runs(torch.arange(1, 7).view(3, 2), merge=2).tolist() == [[1, 2, 3, 4], [5, 6, 0, 0]]
