import io
import os
import sys
from pathlib import Path

import numpy as np
import pytest

from plait.core.errors import PlaitError, RowError
from plait.data import limits
from plait.data.audio import clip_length, load_clip

soundfile = pytest.importorskip("soundfile")
pytest.importorskip("soxr")

FORMATS = Path(__file__).parents[3] / "shared/data/formats"
RATE = 16_000
CODECS = ["WAV", "RF64", "FLAC", "MP3", "OGG VORBIS", "OGG OPUS"]
ID3 = b"ID3\x04\0\0\0\0\x01\0" + b"\xff\xfb\x90\0" * 32


def encoded(samples, codec="WAV", rate=48_000, **options):
    file_format, _, subtype = codec.partition(" ")
    buffer = io.BytesIO()
    soundfile.write(buffer, samples, rate, subtype or None, format=file_format, **options)
    return buffer.getvalue()


def tone(frames, rate=48_000, hertz=440):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(frames) / rate)


def noise(frames):
    return np.random.default_rng(0).uniform(-0.4, 0.4, frames)


def loaded(source, rate=RATE):
    clip = load_clip(source, rate)
    assert (clip.shape, clip.dtype) == ((clip_length(source, rate),), np.float32)
    return clip


def assert_is_tone(clip, tolerance):
    np.testing.assert_allclose(clip[500:-500], tone(len(clip), RATE)[500:-500], atol=tolerance)


def without_count(mp3):
    return mp3[mp3.index(mp3[:2], 180) :]


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("rate", [8000, 16_000, 24_000, 48_000])
@pytest.mark.parametrize("channels", [1, 2])
def test_every_codec_keeps_length_pitch_and_timing(codec, rate, channels):
    clip = loaded(encoded(np.tile(tone(3 * rate, rate)[:, None], channels), codec, rate))
    assert len(clip) == 3 * RATE
    assert_is_tone(clip, 0.1)  # Lossy codecs, but a shift of two samples would exceed it.


@pytest.mark.parametrize(
    "codec",
    [f"WAV {name}" for name in ("PCM_U8", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW", "ALAW")]
    + ["WAVEX", "FLAC PCM_S8", "FLAC PCM_24"],
)
def test_every_sample_format_has_the_same_scale(codec):
    assert_is_tone(loaded(encoded(tone(44_100, 44_100), codec, 44_100)), 0.02)


@pytest.mark.parametrize("codec", ["WAV IMA_ADPCM", "WAV MS_ADPCM", "WAV GSM610"])
def test_block_codecs_give_their_whole_blocks(codec):
    assert RATE <= len(loaded(encoded(tone(8000, 8000), codec, 8000))) < 1.1 * RATE


def test_a_big_endian_wav_loads():
    assert_is_tone(loaded(encoded(tone(48_000), endian="BIG")), 1e-3)


@pytest.mark.parametrize("rate", [100, 7999, 11_025, 22_050, 32_000, 44_100, 192_000, 768_000])
@pytest.mark.parametrize("frames", [1, 2, 3, 441, 1001])
def test_a_part_of_a_sample_counts_as_one(rate, frames):
    assert len(loaded(encoded(noise(frames), rate=rate))) == np.ceil(frames * RATE / rate)


def test_channels_are_averaged():
    assert loaded(encoded(np.array([[0.5, 0.25, 0, 0, 0, 0]]), rate=RATE)).tolist() == [0.125]


def test_what_the_new_rate_cannot_hold_is_filtered_out():
    assert np.abs(loaded(encoded(tone(48_000, hertz=10_000)))[500:-500]).max() < 1e-3


@pytest.mark.parametrize(("stored", "expected"), [([1.1, -0.5], [1, -0.5]), ([8192, -16_384], [0.5, -1])])
def test_floats_end_within_full_scale(stored, expected):
    assert loaded(encoded(np.array(stored, float), "WAV FLOAT", RATE)).tolist() == expected


@pytest.mark.parametrize("codec", CODECS)
def test_measuring_decodes_nothing(monkeypatch, codec):
    source = encoded(tone(48_000), codec)
    monkeypatch.setattr(soundfile.SoundFile, "read", lambda *_, **__: pytest.fail("the clip was decoded"))
    assert clip_length(source, RATE) == RATE


@pytest.mark.parametrize("codec", CODECS)
def test_tags_around_a_file_change_nothing(codec):
    source = encoded(noise(48_000), codec)
    assert np.array_equal(loaded(ID3 + source + b"TAG" + bytes(125)), loaded(source))


@pytest.mark.parametrize("rate", [8000, 22_050, 48_000])
@pytest.mark.parametrize("channels", [1, 2])
@pytest.mark.parametrize("loud_first", [True, False])
def test_a_variable_rate_mp3_without_a_count_is_read_whole(rate, channels, loud_first):
    samples = np.concatenate([noise(rate), np.zeros(3 * rate)])[:: 1 if loud_first else -1]
    source = encoded(np.tile(samples[:, None], channels), "MP3", rate, bitrate_mode="VARIABLE")
    # Nothing then tells of the encoder's delay and padding, so they stay.
    assert 4 <= len(loaded(without_count(source))) / RATE < 4.25


def test_joined_mp3s_are_both_heard():
    source = ID3 + bytes(40) + encoded(noise(48_000), "MP3")
    assert 2 <= len(loaded(source + source)) / RATE < 2.1


@pytest.mark.parametrize("size", [0x7FFFF000, 0xFFFFFFFF])
def test_a_wav_written_to_a_pipe_is_read_to_its_end(size):
    source = bytearray(encoded(tone(48_000)))
    source[4:8] = source[40:44] = size.to_bytes(4, "little")
    assert len(loaded(bytes(source))) == RATE


def flac_claiming(frames):
    source = bytearray(encoded(noise(144_000), "FLAC"))
    source[22:26] = frames.to_bytes(4)
    return bytes(source)


def test_a_flac_written_to_a_pipe_is_counted_by_decoding():
    assert len(loaded(flac_claiming(0))) == 3 * RATE


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("kept", [30, 5000, -3])
def test_a_truncated_file_is_rejected(codec, kept):
    source = encoded(noise(144_000), codec)[:kept]
    # Only decoding shows where a FLAC ends.
    for read in (load_clip,) if codec == "FLAC" else (load_clip, clip_length):
        with pytest.raises(RowError, match=r"inline audio .* truncated"):
            read(source, RATE)


def test_a_file_cut_between_frames_is_rejected():
    mp3 = encoded(noise(48_000), "MP3", bitrate_mode="CONSTANT", compression_level=0.5)
    with pytest.raises(RowError, match=r"truncated: it holds 9 of its \d+ MP3 frames"):
        clip_length(mp3[: 10 * mp3.index(mp3[:2], 100)], RATE)
    with pytest.raises(RowError, match="144,000 of its 150,000 samples decode"):
        load_clip(flac_claiming(150_000), RATE)


@pytest.mark.parametrize("codec", ["FLAC", "MP3", "OGG VORBIS", "OGG OPUS"])
def test_a_hole_is_rejected(codec):
    source = bytearray(encoded(noise(240_000), codec))
    source[len(source) // 2 : len(source) // 2 + 1500] = bytes(1500)
    with pytest.raises(RowError, match="damaged"):
        load_clip(bytes(source), RATE)


@pytest.mark.parametrize("codec", CODECS)
def test_random_damage_gives_the_promised_length_or_a_rejection(codec):
    whole, random = encoded(noise(12_000), codec), np.random.default_rng(0)
    for _ in range(100):
        source = bytearray(whole)
        source[random.integers(random.choice([100, len(whole)]))] = random.integers(256)
        try:
            clip = load_clip(bytes(source), RATE)
        except RowError:
            continue
        assert len(clip) == clip_length(bytes(source), RATE)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("rate", [RATE, 48_000])
def test_samples_must_be_finite(value, rate):
    with pytest.raises(RowError, match="NaN or infinite"):
        load_clip(encoded(np.array([[0, 0], [value, -value]]), "WAV FLOAT", rate), RATE)


def holding(content):
    return lambda path: path.write_bytes(content)


@pytest.mark.parametrize("read", [clip_length, load_clip])
@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda path: None, r"does not exist; set data\.media_root"),
        (Path.touch, "is empty"),
        (Path.mkdir, "is a folder"),
        (os.mkfifo, "not a regular file"),
        (holding(encoded(noise(0))), "holds no samples"),
        (holding(ID3), "nothing follows its ID3 tag"),
        (
            holding(b"<html>Not found</html>"),
            "not audio in a known format; plait reads WAV, FLAC, MP3 and Ogg",
        ),
        (holding(b"\0\0\0\x20ftypM4A "), "M4A.*plait reads WAV"),
        (holding(ID3 + b"\xff\xf1\x50\x80"), "AAC.*plait reads WAV"),
        (holding(b"\x1a\x45\xdf\xa3\x9f"), "WebM.*plait reads WAV"),
        (holding(encoded(noise(9), "AIFF")), "AIFF.*plait reads WAV"),
        (holding(b"version https://git-lfs.github.com/spec/v1"), "git lfs pull"),
        (holding(b"RIFF\0\0\0\0WAVEfmt \x1e\0\0\0\x55\0"), "MP3 inside a WAV"),
        (holding(encoded(noise(900), "OGG") * 2), "several Ogg streams"),
        (holding(encoded(noise(9000), "MP3") + encoded(noise(9000), "MP3", 44_100)), "changes midway"),
        (holding(flac_claiming(2**32 - 1)), "more than 2 hours"),
        (holding(encoded(noise(9), rate=2_000_000)), "sampling rate of 2,000,000 Hz"),
    ],
)
def test_an_unusable_file_is_rejected_by_name(tmp_path, read, make, reason):
    make(tmp_path / "a.wav")
    with pytest.raises(RowError, match=rf"a\.wav.*{reason}"):
        read(tmp_path / "a.wav", RATE)


def test_a_flac_of_unknown_length_obeys_the_limit(monkeypatch):
    monkeypatch.setattr(limits, "CLIP_SECONDS", 1)
    with pytest.raises(RowError, match="lasts more than"):
        clip_length(flac_claiming(0), RATE)


@pytest.mark.parametrize("name", ["soundfile", "soxr"])
def test_a_missing_library_is_no_fault_of_the_row(monkeypatch, name):
    source = encoded(noise(9))
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(PlaitError, match=f"needs {name}.*pip install"):
        load_clip(source, RATE)


@pytest.mark.skipif(not FORMATS.is_dir(), reason="../shared/data/formats is absent")
@pytest.mark.parametrize(
    ("name", "seconds"),
    [
        ("hf-datasets/test_audio_16000.mp3", 2.556),
        ("hf-datasets/test_audio_44100.mp3", 2.508),
        ("hf-datasets/test_audio_44100.wav", 4.588),
        ("hf-datasets/test_audio_48000.opus", 1),
        ("llama-factory/mllm_demo_data/1.mp3", 4.032),
        ("llama-factory/mllm_demo_data/3.flac", 5.855),
        ("llama-factory/mllm_demo_data/4.mp3", 5),
    ],
)
def test_real_recordings_load(name, seconds):
    assert len(loaded(FORMATS / name)) / RATE == pytest.approx(seconds, abs=0.04)
