"""A size or a choice of frames in a row, or in one of its parts, is obeyed or refused."""

import csv
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from plait.core.errors import RowError
from plait.recipe import ImageSettings, VideoSettings
from tests.support.data.media_rows import asking, opened, read, save_picture
from tests.support.data.videos import save_video

FIXED = ["gemma3", "internvl", "llava", "llava_onevision", "smolvlm"]


def places(kind, file, settings):
    """Each place in which a row may give them."""
    return [
        asking([{"type": kind, kind: file, **settings}]),
        asking([{"type": kind, kind: file, **settings}], **{kind: file}),
        asking([{"type": kind, **settings}], **{kind: file}),
        asking([{"type": f"{kind}_url", f"{kind}_url": {"url": file, **settings}}]),
        asking("Q", **{f"{kind}s": [{"path": file, **settings}]}),
        asking("Q", **{kind: file}, **settings),
        asking("Q", **{kind: file}, chat_template_kwargs=settings),
        asking("Q", **{kind: file}, mm_processor_kwargs=json.dumps(settings)),
        asking("Q", **{kind: file}, processor_kwargs={f"{kind}s_kwargs": settings}),
        {kind: file, "caption": "A", **settings},
        {kind: file, "text": f"<{kind}>A", **settings},
    ]


@pytest.fixture
def seen(released, tmp_path):
    """A row's sample and payloads. a.png is 200x100, and a.mp4 is 5 s of 64x48 at 8 frames a second."""
    save_picture(tmp_path / "a.png", (200, 100))
    save_video(tmp_path / "a.mp4", 40, size=(64, 48))
    return lambda name, row, **data: read(opened(released / name)[1], tmp_path, row, **data)


@pytest.mark.parametrize("decode", ["full", "reduced"])
@pytest.mark.parametrize(
    ("settings", "size"),
    [
        ({}, (56, 24)),
        ({"max_pixels": 800}, (40, 16)),
        ({"maxPixels": 800}, (40, 16)),
        # Beyond the processor's own bounds of 256 and 1,600.
        ({"max_pixels": 128}, (16, 8)),
        ({"max_pixels": "12800.0"}, (160, 80)),
        ({"min_pixels": 51_200}, (320, 160)),
        ({"resized_width": 30, "resized_height": 65}, (32, 64)),
        ({"detail": "low", "max_pixels": 800}, (40, 16)),
        ({"detail": "auto"}, (56, 24)),
    ],
    ids=str,
)
def test_an_images_size_is_obeyed_wherever_it_stands(seen, settings, size, decode):
    for row in places("image", "a.png", settings):
        sample, (pixels,) = seen("qwen2_5_vl", row, image=ImageSettings(decode=decode))
        assert pixels.shape[:1:-1] == size, row
        assert sample.items["vision"][0].backbone_tokens == size[0] * size[1] // 64


def test_low_detail_is_at_most_512_by_512(released, tmp_path):
    row = asking([{"type": "image_url", "image_url": {"url": "a.png", "detail": "low"}}])
    save_picture(tmp_path / "a.png", (800, 800))
    _, (pixels,) = read(opened(released / "qwen3_vl", max_pixels=10**6)[1], tmp_path, row)
    assert pixels.shape[2:] == (512, 512)


def test_low_detail_never_raises_the_processors_bound(seen):
    _, (pixels,) = seen("qwen3_vl", asking([{"image": "a.png", "detail": "low"}]))
    assert pixels.shape[2:] == (24, 56)


def test_a_part_outranks_its_row(seen):
    row = asking([{"image": "a.png", "max_pixels": 128}, {"image": "a.png"}], max_pixels=800)
    assert [each.shape[2:] for each in seen("qwen3_vl", row)[1]] == [(8, 16), (16, 40)]


@pytest.mark.parametrize("name", FIXED)
def test_a_model_with_sizes_of_its_own_only_scales_down(seen, name):
    for kind, file, data in (("image", "a.png", ImageSettings), ("video", "a.mp4", VideoSettings)):
        row = asking("Q", **{kind: file})
        _, asked = seen(name, row | {"max_pixels": 50})
        _, capped = seen(name, row, **{kind: data(max_pixels=50)})
        assert np.array_equal(asked, capped) and not np.array_equal(asked, seen(name, row)[1])
        for settings in ({"min_pixels": 900}, {"resized_height": 32, "resized_width": 32}):
            with pytest.raises(RowError, match=f"'{next(iter(settings))}' cannot be obeyed"):
                seen(name, row | settings)


@pytest.mark.parametrize("name", ["qwen2_vl", "qwen3_vl", *FIXED])
@pytest.mark.parametrize(
    ("settings", "count"),
    [
        ({}, 10),
        ({"fps": 0.8}, 4),
        ({"frame_rate": 0.8}, 4),
        ({"nframes": 14}, 14),
        ({"max_frames": 6}, 6),
        ({"min_frames": 12}, 12),
    ],
    ids=str,
)
def test_a_videos_frames_are_obeyed(seen, name, settings, count):
    rows = places("video", "a.mp4", settings)
    for row in rows if name == "qwen3_vl" else rows[:1]:
        assert len(seen(name, row)[0].items["vision"][0].video_info.frames) == count, row


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl"])
@pytest.mark.parametrize(
    ("settings", "size"),
    [
        ({"max_pixels": 200}, (16, 8)),
        ({"video_max_pixels": 200, "max_pixels": 9000}, (16, 8)),
        ({"total_pixels": 1000}, (16, 8)),
        ({"min_pixels": 12_288}, (128, 96)),
        ({"resized_width": 24, "resized_height": 40}, (24, 40)),
    ],
    ids=str,
)
def test_a_frames_size_is_obeyed(seen, name, settings, size):
    _, pixels = seen(name, asking([{"video": "a.mp4", **settings}]))
    assert {each.shape[:1:-1] for each in pixels} == {size}


def test_settings_go_with_a_segment(seen):
    row = asking("Q", videos=[{"path": "a.mp4", "nframes": 6}], video_start=1, video_end=3)
    video_info = seen("internvl", row)[0].items["vision"][0].video_info
    assert (len(video_info.frames), video_info.length) == (6, 16)


def test_columns_that_describe_the_file_set_nothing(seen):
    row = asking("Q", video="a.mp4")
    described = row | {"fps": 8, "num_frames": 40, "size": 3482, "detail": "A goat.", "width": 64}
    assert np.array_equal(seen("qwen3_vl", described)[1], seen("qwen3_vl", row)[1])


def test_a_count_of_frames_is_never_thinned(seen):
    with pytest.raises(RowError, match=r"more than data\.max_length"):
        seen("internvl", asking([{"video": "a.mp4", "nframes": 30}]), max_length=100)


def test_tables_give_sizes_as_json_does(seen, tmp_path):
    rows = [{"image": "a.png", "query": "Q", "response": "A", "max_pixels": most} for most in (800.0, None)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    with (tmp_path / "rows.csv").open("w") as file:
        csv.writer(file).writerows(
            [["image", "query", "response", "Max Pixels"], *(row.values() for row in rows)]
        )
    for name in ("rows.parquet", "rows.csv"):
        assert seen("qwen2_vl", tmp_path / name)[1][0].shape[2:] == (16, 40)


@pytest.mark.parametrize(
    ("kind", "settings", "reason"),
    [
        ("image", {"size": {"longest_edge": 64}}, "own 'size' is not supported"),
        ("image", {"max_dynamic_patch": 6}, "own 'max_dynamic_patch' is not supported"),
        ("image", {"resize": [32, 32]}, "own 'resize' is not supported"),
        ("image", {"resized_height": 32}, "must be given together"),
        ("image", {"max_pixels": "many"}, "'max_pixels' is 'many', not a positive whole number"),
        ("image", {"max_pixels": 0}, "not a positive whole number"),
        ("image", {"max_pixels": "200.704"}, "not a positive whole number"),
        ("video", {"fps": -1}, "not a positive number"),
        ("image", {"min_pixels": 900, "max_pixels": 800}, "more than its 'max_pixels'"),
        ("image", {"min_pixels": 10**9}, "more than the limit"),
        ("video", {"fps": 1, "nframes": 4}, "both 'fps' and a number of frames"),
        ("video", {"nframes": 8, "max_frames": 4}, "more than its 'max_frames'"),
        ("video", {"nframes": 8, "max_num_frames": 4}, "more than its 'max_frames'"),
        ("image", {"max_image_tokens": 4}, "own 'max_image_tokens' is not supported"),
        ("video", {"do_sample_frames": False}, "own 'do_sample_frames' is not supported"),
    ],
    ids=str,
)
def test_what_cannot_be_obeyed_is_refused_wherever_it_stands(seen, kind, settings, reason):
    for row in places(kind, {"image": "a.png", "video": "a.mp4"}[kind], settings):
        with pytest.raises(RowError, match=reason):
            seen("qwen3_vl", row)


@pytest.mark.parametrize(
    ("row", "data", "reason"),
    [
        (
            asking("Q", image="a.png", mm_processor_kwargs={"tiles": 2}),
            {},
            "'tiles' in 'mm_processor_kwargs'",
        ),
        (asking("Q", image="a.png", chat_template_kwargs={"input_size": 2}), {}, "'input_size' in 'chat_"),
        (
            asking([{"type": "text", "text": "<image>", "max_pixels": 99}], image="a.png"),
            {},
            "in a text part",
        ),
        (asking([{"type": "video", "video": ["a.png"] * 2, "timestamps": [0, 9]}]), {}, "evenly spaced"),
        (asking([{"image": "a.png", "detail": "fine"}]), {}, "'detail' is 'fine'"),
        (asking([{"video": "a.mp4", "nframes": 41}]), {}, "41 frames of a video that has 40"),
        (
            asking("Q", video="a.mp4", nframes=9),
            {"video": VideoSettings(max_frames=8)},
            "data.video.max_frames",
        ),
        (asking("Q", image="a.png", min_pixels=900), {"image": ImageSettings(800)}, "data.image.max_pixels"),
        ({"messages": [{"role": "user", "content": "Q", "max_pixels": 9}]}, {}, "not supported on a turn"),
    ],
)
def test_other_refusals_name_their_cause(seen, row, data, reason):
    with pytest.raises(RowError, match=reason):
        seen("qwen3_vl", row, **data)
