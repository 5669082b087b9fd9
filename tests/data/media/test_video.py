import io
import subprocess
import sys
from bisect import bisect
from itertools import accumulate

import numpy as np
import pytest
from PIL import Image

from plait.core.errors import RowError
from plait.core.sample.media_source import Segment, Stills
from plait.core.sample.video_info import VideoInfo
from plait.data import limits
from plait.data.media.video import load_frames, read_video_info
from plait.data.media.video_containers import Track
from plait.recipe import VideoSettings
from tests.support.data.videos import decoded, save_video

av = pytest.importorskip("av")

USUAL = VideoSettings()
B_FRAMES = {"g": 8, "bf": 3, "x264-params": "b-adapt=0:scenecut=0"}
OPEN_GOP = B_FRAMES | {"x264-params": "b-adapt=0:scenecut=0:open-gop=1"}
UNEVEN = list(accumulate([0, *[1, 1, 5] * 13]))
CLIPS = {
    "b-frames.mp4": B_FRAMES,
    "open-gop.mp4": OPEN_GOP,
    "refreshed.mp4": {"g": 8, "x264-params": "intra-refresh=1"},
    "fragments.mp4": B_FRAMES | {"muxing": {"movflags": "frag_keyframe+empty_moov"}},
    "edit-list.mp4": B_FRAMES | {"times": range(-11, 29)},
    "late.mp4": B_FRAMES | {"times": range(100, 140)},
    "uneven.mp4": B_FRAMES | {"times": UNEVEN},
    "hevc.mp4": {"codec": "libx265", "x265-params": "keyint=8:log-level=none:pools=none", "size": (64, 64)},
    "odd.mov": B_FRAMES | {"size": (33, 21)},
    "open-gop.mkv": OPEN_GOP,
    "uneven.mkv": B_FRAMES | {"times": UNEVEN},
    "vp9.webm": {"g": 8},
    "live.webm": {"g": 8, "muxing": {"live": "1"}},
    "vp8.webm": {"codec": "libvpx", "g": 8},
    "h264.avi": B_FRAMES,
    "mpeg4.avi": {"codec": "mpeg4", "g": 8},
    "b-frames.avi": {"codec": "mpeg4", "g": 8, "bf": 2},
    "mjpeg.avi": {"codec": "mjpeg"},
    "open-gop.m2ts": OPEN_GOP,
    "mpeg2.mpg": {"codec": "mpeg2video", "g": 8, "bf": 2, "rate": 25},
    "h264.flv": B_FRAMES,
    "wmv2.wmv": {"codec": "wmv2", "g": 8},
}


def frames_of(source, numbers=None, settings=USUAL):
    video_info = read_video_info(source, settings)
    numbers = range(video_info.length) if numbers is None else numbers
    return [np.asarray(frame) for frame in load_frames(source, video_info.size, numbers)]


def assert_as_decoded_in_order(path, times=None):
    """With uneven `times`, in eighths of a second, each frame is the one that is on the screen."""
    expected, video_info = decoded(path), read_video_info(path, USUAL)
    count = len(expected)
    assert len({frame.tobytes() for frame in expected}) == count == video_info.length
    if times is UNEVEN:
        expected = [expected[bisect(times, 8 * at / video_info.rate + 1e-6) - 1] for at in range(count)]
    strides = [range(first, count, step) for first, step in ((0, 1), (1, 3), (2, 7), (0, 9), (5, 17))]
    for numbers in [*strides, *([number] for number in range(count))]:
        assert np.array_equal(frames_of(path, numbers), [expected[number] for number in numbers]), numbers


def copy_packets(sources, to, skip=0):
    with av.open(str(to), "w") as output:
        stream, shift = None, 0
        for source in sources:
            with av.open(str(source)) as container:
                stream = stream or output.add_stream_from_template(container.streams.video[0])
                for packet in [each for each in container.demux(video=0) if each.size][skip:]:
                    packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                    end = packet.pts + packet.duration
                    output.mux(packet)
            shift = end
    return to


@pytest.fixture
def decodes(monkeypatch):
    """Grows by each frame that leaves a decoder."""
    seen, frames = [], Track.frames
    monkeypatch.setattr(Track, "frames", lambda *given: (seen.append(1) or each for each in frames(*given)))
    return seen


@pytest.mark.parametrize("name", CLIPS)
def test_a_frame_is_the_same_whichever_others_are_asked_for(tmp_path, name):
    assert_as_decoded_in_order(save_video(tmp_path / name, 40, **CLIPS[name]), CLIPS[name].get("times"))


@pytest.mark.parametrize("skip", [3, 5])
def test_a_stream_cut_from_another_has_the_frames_that_decode(tmp_path, skip):
    whole = save_video(tmp_path / "whole.m2ts", 40, **OPEN_GOP)
    cut = copy_packets([whole], tmp_path / "cut.m2ts", skip)
    assert read_video_info(cut, USUAL).length < 40 - skip
    assert_as_decoded_in_order(cut)


@pytest.mark.parametrize(
    "name",
    [
        *("b-frames.mp4", "open-gop.mp4", "edit-list.mp4", "late.mp4", "fragments.mp4", "hevc.mp4"),
        *("open-gop.mkv", "live.webm", "mpeg4.avi", "open-gop.m2ts", "h264.flv"),
    ],
)
def test_only_what_follows_a_keyframe_is_decoded(tmp_path, decodes, name):
    path = save_video(tmp_path / name, 40, **CLIPS[name])
    length = read_video_info(path, USUAL).length
    assert len(decodes) == 1
    frames_of(path, [length - 5])
    assert len(decodes) < 14


@pytest.mark.parametrize(
    ("name", "settings", "length", "rate"),
    [
        ("a.webm", {"rate": 30}, 40, 30),
        ("a.mp4", CLIPS["edit-list.mp4"], 29, 8),
        ("a.mp4", CLIPS["late.mp4"], 40, 8),
        ("a.avi", B_FRAMES, 40, 8),
        ("a.mpg", CLIPS["mpeg2.mpg"], 40, 25),
        ("a.mkv", {"times": range(0, 80, 2)}, 40, 4),
        ("a.mkv", {"times": UNEVEN}, 40, pytest.approx(8 * 3 / 7)),
    ],
)
def test_length_and_rate_are_those_of_the_frames(tmp_path, name, settings, length, rate):
    path = save_video(tmp_path / name, 40, **settings)
    assert read_video_info(path.read_bytes(), USUAL) == VideoInfo((32, 24), length, rate)


def test_metadata_need_not_be_utf8(tmp_path):
    clip = save_video(tmp_path / "clip.mkv", 3)
    assert b"Lavf" in (content := clip.read_bytes())
    assert read_video_info(content.replace(b"Lavf", b"\xff\xfevf"), USUAL).length == 3


def test_one_frame_is_a_video(tmp_path):
    path = save_video(tmp_path / "a.mp4", 1)
    assert np.array_equal(frames_of(path), decoded(path))


@pytest.mark.parametrize("turns", [1, 2, 3])
def test_frames_are_turned_upright(tmp_path, turns):
    path = save_video(tmp_path / "a.mp4", 3, rotation=90 * turns)
    assert np.array_equal(frames_of(path), [np.rot90(frame, turns) for frame in decoded(path)])


def test_large_frames_are_scaled_down(tmp_path):
    path = save_video(tmp_path / "a.mp4", 2)
    expected = [Image.fromarray(each).resize((16, 12), Image.Resampling.BICUBIC) for each in decoded(path)]
    assert np.array_equal(frames_of(path, settings=VideoSettings(max_pixels=200)), expected)


@pytest.mark.parametrize("name", ["late.mp4", "h264.avi"])
def test_a_segment_has_the_frames_that_begin_in_it(tmp_path, name):
    path = save_video(tmp_path / name, 40, **CLIPS[name])
    assert np.array_equal(frames_of(Segment(path, 1.5, 2)), decoded(path)[12:28])
    assert np.array_equal(frames_of(Segment(path, 4.3, None)), decoded(path)[35:])
    for segment, cause in (((4, 3), "reaches 7 s, and it is only 5 s"), ((1.01, 0.05), "no frame begins")):
        with pytest.raises(RowError, match=cause):
            read_video_info(Segment(path, *segment), USUAL)


def test_a_segment_has_its_own_rate(tmp_path):
    path = save_video(tmp_path / "a.mkv", 16, times=[*range(8), *range(8, 40, 4)])
    assert [read_video_info(Segment(path, *span), USUAL).rate for span in ((0, 1), (1, 3))] == [8, 2]


def test_a_segment_begins_with_the_frame_that_is_on_the_screen(tmp_path):
    path = save_video(tmp_path / "a.mp4", 4, times=[0, 1, 80, 81])
    assert np.array_equal(frames_of(Segment(path, 3, 2)), decoded(path)[1:2])
    assert read_video_info(Segment(path, 3, 2), USUAL).seconds == 2


def test_a_clock_that_only_jitters_moves_no_frame(tmp_path):
    path = save_video(tmp_path / "a.mp4", 40, rate=30, times=[*range(20), *range(22, 42)])
    assert np.array_equal(frames_of(path), decoded(path))


def test_a_gif_shows_each_frame_for_its_own_time(tmp_path):
    first, *others = (Image.new("RGB", (8, 8), (grey,) * 3) for grey in (0, 60, 120, 180))
    first.save(tmp_path / "a.gif", save_all=True, append_images=others, duration=[100, 100, 3700, 100])
    assert [frame.max() for frame in frames_of(tmp_path / "a.gif")][:3] == [0, 120, 120]


def test_stills_are_frames(tmp_path):
    paths = tuple(tmp_path / f"{grey}.png" for grey in range(3))
    for grey, path in enumerate(paths):
        Image.new("L", (4, 3 + grey // 2), grey).save(path)
    assert read_video_info(Stills(paths), VideoSettings(fps=5)) == VideoInfo((4, 3), 3, 5, presampled=True)
    assert read_video_info(Stills(paths, 0.5), USUAL).rate == 0.5
    assert [frame.max() for frame in frames_of(Stills(paths), [0, 1])] == [0, 1]
    with pytest.raises(RowError, match=r"2\.png' is not of the size"):
        frames_of(Stills(paths))


def test_a_file_that_is_replaced_is_read_anew(tmp_path):
    lengths = [read_video_info(save_video(tmp_path / "a.mp4", count), USUAL).length for count in (3, 5)]
    assert lengths == [3, 5]


@pytest.mark.parametrize(
    ("name", "muxing"), [("a.mp4", {}), ("a.mp4", {"movflags": "faststart"}), ("a.webm", {}), ("a.avi", {})]
)
def test_a_truncated_file_is_rejected_from_its_header(tmp_path, name, muxing):
    whole = save_video(tmp_path / name, 40, muxing=muxing).read_bytes()
    with pytest.raises(RowError, match="it is truncated"):
        read_video_info(whole[: len(whole) * 2 // 3], USUAL)


def sound_alone(container_format, codec):
    with av.open(file := io.BytesIO(), "w", container_format) as container:
        stream = container.add_stream(codec, 8000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 4000), np.int16), "s16", "mono")
        frame.sample_rate = 8000
        container.mux([*stream.encode(frame), *stream.encode()])
    return file.getvalue()


def test_each_fault_is_named(tmp_path, monkeypatch):
    Image.new("RGB", (8, 8)).save(tmp_path / "still.png")
    sizes = [save_video(tmp_path / f"{side}.m2ts", 4, (side, side), bf=0) for side in (32, 48)]
    faults = [
        (tmp_path / "gone.mp4", "the video .*gone.mp4' does not exist"),
        (tmp_path, "it is a folder"),
        (b"<html>Not found</html>", "it is not MP4"),
        (tmp_path / "still.png", "it is a still image"),
        (sound_alone("mp4", "aac"), "it holds only sound"),
        (sound_alone("wav", "pcm_s16le"), "it holds only sound"),
        (save_video(tmp_path / "none.avi", 0, codec="mpeg4"), "it has no frames"),
        (copy_packets(sizes, tmp_path / "two.m2ts"), "its size changes from 32x32 to 48x48"),
    ]
    for source, cause in faults:
        with pytest.raises(RowError, match=cause):
            frames_of(source)
    clip = save_video(tmp_path / "a.mp4", 6).read_bytes()
    for limit, cause in (("VIDEO_FRAMES", "limit of 5 frames"), ("PIXELS", "more than 5 pixels")):
        monkeypatch.setattr(limits, limit, 5)
        with pytest.raises(RowError, match=cause):
            frames_of(clip)


def test_a_file_that_refers_to_others_is_not_followed(tmp_path, server, monkeypatch):
    monkeypatch.chdir(tmp_path)
    server.files["a.ts"] = save_video(tmp_path / "a.ts", 8).read_bytes()
    playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n"
    texts = [
        playlist.format(f"{server.url}/a.ts"),
        playlist.format("a.ts"),
        "ffconcat version 1.0\nfile a.ts\n",
    ]
    for text, name in zip(texts, ("a.m3u8", "b.m3u8", "c.mp4"), strict=True):
        (tmp_path / name).write_text(text)
        with pytest.raises(RowError, match="it is not MP4"):
            frames_of(tmp_path / name)
    assert not server.asked


@pytest.mark.parametrize("name", ["b-frames.mp4", "vp9.webm", "b-frames.avi", "open-gop.m2ts"])
def test_damage_only_ever_rejects_the_row(tmp_path, capfd, name):
    whole = np.frombuffer(save_video(tmp_path / name, 40, **CLIPS[name]).read_bytes(), np.uint8)
    rng, rejected = np.random.default_rng(0), 0
    for _ in range(25):
        damaged = whole.copy()
        damaged[rng.integers(len(whole), size=12)] = rng.integers(256, size=12)
        try:
            frames_of(damaged.tobytes())
        except RowError:
            rejected += 1
    assert rejected and not capfd.readouterr().err


def test_without_pyav_only_video_and_lossy_audio_are_lost():
    script = (
        "import sys; sys.modules['av'] = None; import plait.data.samples as samples;"
        "samples.fitted_video_info(b'clip', None, samples.VideoSettings())"
    )
    error = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False).stderr
    assert "PlaitError: Reading audio or video needs av" in error and "pip install av" in error
