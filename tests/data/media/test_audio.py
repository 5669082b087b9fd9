import io
import os
import sys
from pathlib import Path

import numpy as np
import pytest

from plait.core.errors import PlaitError, RowError
from plait.core.sample.media_source import Segment
from plait.data import limits
from plait.data.media.audio import clip_length, load_clip
from plait.data.media.opening import kind_of_source
from tests.data.saving import as_jsonl, as_tar, save
from tests.support.checkout import ROOT
from tests.support.data.opening import open_path
from tests.support.data.videos import save_video

soundfile = pytest.importorskip("soundfile")
av = pytest.importorskip("av")
pytest.importorskip("soxr")

FORMATS = ROOT.parent / "shared/data/formats"
RATE = 16_000
CODECS = ["WAV", "RF64", "FLAC", "MP3", "OGG VORBIS", "OGG OPUS"]
# FFmpeg's names of a container and a codec, and the most seconds of delay and padding that stay.
MUXED = {"ipod aac": 0, "ipod alac": 0, "adts aac": 0.1, "webm libopus": 0, "matroska aac": 0.1}
ID3 = b"ID3\x04\0\0\0\0\x01\0" + b"\xff\xfb\x90\0" * 32


def encoded(samples, codec="WAV", rate=48_000, **options):
    file_format, _, subtype = codec.partition(" ")
    buffer = io.BytesIO()
    if file_format.islower():
        layout = "mono" if samples.size == len(samples) else "stereo"
        frame = av.AudioFrame.from_ndarray(samples.astype(np.float32).reshape(1, -1), "flt", layout)
        frame.rate, frame.pts = rate, 0
        with av.open(buffer, "w", file_format) as container:
            # Left to itself, FFmpeg's AAC encoder distorts a tone, and has the decoder add random noise.
            options = options or {"bit_rate": 4 * rate, "options": {"aac_pns": "0", "aac_tns": "0"}}
            stream = container.add_stream(subtype, rate, layout=layout, **options)
            container.mux([*stream.encode(frame), *stream.encode(None)])
        return buffer.getvalue()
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


@pytest.mark.parametrize("codec", MUXED)
@pytest.mark.parametrize("rate", [16_000, 48_000])
@pytest.mark.parametrize("channels", [1, 2])
def test_m4a_aac_and_webm_keep_length_and_pitch(codec, rate, channels):
    clip = loaded(encoded(np.tile(tone(3 * rate, rate)[:, None], channels), codec, rate))
    assert 3 <= len(clip) / RATE <= 3 + 2 * MUXED[codec]
    assert np.abs(np.fft.rfft(clip[RATE : 2 * RATE])).argmax() == 440
    if not MUXED[codec]:
        assert_is_tone(clip, 0.1)


@pytest.mark.parametrize(
    ("name", "codec"), [("a.m4a", "ipod aac"), ("a.aac", "adts aac"), ("a.webm", "webm libopus")]
)
@pytest.mark.parametrize("way", ["audio", "file_name", "sidecar", "tar"])
def test_a_clip_is_known_for_audio_wherever_it_is_named(tmp_path, name, codec, way):
    files = {name: encoded(tone(48_000), codec)}
    if way in ("audio", "file_name"):
        files["metadata.jsonl"] = as_jsonl([{way: name, "text": "A"}])
    else:
        files["a.txt"] = "A"
    save(tmp_path, {"0.tar": as_tar(files)} if way == "tar" else files)
    row = open_path(tmp_path).conversation(0)
    assert not row.videos and [round(len(loaded(clip)) / RATE) for clip in row.audios] == [1]


def test_a_webm_with_a_picture_is_a_video_whose_sound_can_be_named(tmp_path):
    frame = av.VideoFrame(16, 16, "yuv420p")
    sound = av.AudioFrame.from_ndarray(tone(48_000).astype(np.float32)[None], "flt", "mono")
    sound.rate, sound.pts = 48_000, 0
    with av.open(tmp_path / "a.webm", "w") as container:
        audio = container.add_stream("libopus", 48_000, layout="mono")
        video = container.add_stream("libvpx", 1, width=16, height=16)
        container.mux([*audio.encode(sound), *audio.encode(None), *video.encode(frame), *video.encode(None)])
    assert kind_of_source(tmp_path / "a.webm") == "video"
    assert len(loaded(tmp_path / "a.webm")) == RATE
    with pytest.raises(RowError, match="has no sound"):
        clip_length(save_video(tmp_path / "a.mp4", 2), RATE)


def test_opus_in_its_mode_for_speech_keeps_its_length():
    clip = loaded(encoded(tone(144_000), "ogg libopus", bit_rate=8000, options={"application": "voip"}))
    assert len(clip) == 3 * RATE


@pytest.mark.parametrize("codec", [*CODECS, *MUXED])
def test_a_segment_is_that_part_of_the_whole(codec):
    # Clicks make Vorbis change the size of its blocks.
    seconds = np.arange(8 * 48_000) / 48_000
    source = encoded(0.4 * np.sin(2 * np.pi * 4 * seconds**2) + 0.3 * (seconds % 0.37 < 0.001), codec)
    whole = loaded(source, 48_000)
    # Matroska keeps times in milliseconds.
    shifts = range(-48, 49) if codec.startswith(("webm", "matroska")) else [0]
    for start in (0.5, 1.5, 2.25, 4, 5.125, 7):
        part, at = loaded(Segment(source, start, 0.5), 48_000), round(start * 48_000)
        assert len(part) == 24_000
        assert min(np.abs(part - whole[at + shift :][:24_000]).max() for shift in shifts) < 0.02
    assert len(loaded(Segment(source, 6, None), 48_000)) == len(whole) - 6 * 48_000
    with pytest.raises(RowError, match="runs past its end at 8"):
        clip_length(Segment(source, 7.5, 1), RATE)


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


@pytest.mark.parametrize("codec", [*CODECS, *MUXED])
def test_measuring_reads_no_sound(monkeypatch, codec):
    source = encoded(tone(48_000), codec)
    monkeypatch.setattr(soundfile.SoundFile, "read", lambda *_, **__: pytest.fail("the clip was decoded"))
    monkeypatch.setattr(av, "AudioResampler", lambda *_: pytest.fail("the clip was decoded"))
    assert clip_length(source, RATE) == pytest.approx(RATE, abs=MUXED.get(codec, 0) * RATE)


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
    assert len(loaded(Segment(flac_claiming(0), 2, 1))) == RATE
    with pytest.raises(RowError, match="runs past its end at 3 s"):
        load_clip(Segment(flac_claiming(0), 2, 2), RATE)


@pytest.mark.parametrize("codec", [*CODECS, *MUXED])
@pytest.mark.parametrize("kept", [30, 5000, -3])
def test_a_truncated_file_is_rejected(codec, kept):
    source = encoded(noise(144_000), codec)[:kept]
    # Only decoding shows where a FLAC ends.
    for read in (load_clip,) if codec == "FLAC" else (load_clip, clip_length):
        with pytest.raises(RowError, match=r"inline audio .* truncated"):
            read(source, RATE)


def test_a_file_cut_between_frames_is_rejected():
    mp3 = encoded(noise(48_000), "MP3", bitrate_mode="CONSTANT", compression_level=0.5)
    with pytest.raises(RowError, match="fewer MP3 frames than its header states"):
        clip_length(mp3[: 10 * mp3.index(mp3[:2], 100)], RATE)
    with pytest.raises(RowError, match="ends inside an MP3 frame"):
        clip_length(without_count(mp3)[:5000], RATE)
    with pytest.raises(RowError, match="144,000 of its 150,000 samples decode"):
        load_clip(flac_claiming(150_000), RATE)


@pytest.mark.parametrize("codec", ["FLAC", "MP3", "OGG VORBIS", "OGG OPUS", *MUXED])
def test_a_hole_is_rejected(codec):
    source = bytearray(encoded(noise(240_000), codec))
    source[len(source) // 2 : len(source) // 2 + 1500] = bytes(1500)
    with pytest.raises(RowError, match="damaged"):
        load_clip(bytes(source), RATE)


@pytest.mark.parametrize("codec", [*CODECS, "ipod aac", "adts aac", "webm libopus"])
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
            "not audio in a known format; plait reads WAV, FLAC, MP3, Ogg, M4A, AAC and WebM",
        ),
        (holding(encoded(noise(9), "AIFF")), "plait reads WAV"),
        (holding(b"#EXTM3U\n#EXTINF:1,\nb.mp3\n"), "not audio in a known format"),
        (holding(b"version https://git-lfs.github.com/spec/v1"), "git lfs pull"),
        (holding(encoded(noise(9000), "wav libmp3lame")), "MP3 inside a WAV"),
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


@pytest.mark.parametrize("endian", ["little", "big"])
def test_a_cut_wav_is_rejected_however_many_chunks_precede_its_sound(endian):
    plain = encoded(np.full(RATE, 0.25), rate=RATE, endian=endian)
    tagged = plain[12:36] + (b"note" + (3).to_bytes(4, endian) + b"abc\0") * 200 + plain[36:]
    whole = plain[:4] + (4 + len(tagged)).to_bytes(4, endian) + b"WAVE" + tagged
    assert clip_length(whole, RATE) == RATE
    with pytest.raises(RowError, match="truncated"):
        clip_length(whole[:-100], RATE)
