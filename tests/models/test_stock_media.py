"""Files and lists of frames, and `model.processor`, against the stock processor of the base or the export."""

import json
import pickle
import re
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from transformers.video_utils import VideoMetadata, load_video

from plait.core.errors import PlaitError, RowError
from plait.core.sample.video_info import USUAL_SAMPLING
from plait.loader.collate import collate_items
from plait.loader.host_to_device import pin
from plait.models.processing.processor_files import save_sampling
from plait.recipe import VideoSettings, load_recipe
from tests.models.test_families import OTHER_RESIZER, assert_same_arguments, prompt, stock_processor
from tests.support.data.media_rows import asking, opened, read, save_picture
from tests.support.data.videos import save_video
from tests.support.runs import train_here

WATCHING = ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "internvl", "llava_onevision", "smolvlm"]
# In eighths of a second: a burst, and then a still screen that changes now and then.
BURST = [*range(24), 40, 41, 90, 130, 131, 160]


def about(kind, file, **settings):
    return asking([{"type": kind, kind: file, **settings}, {"type": "text", "text": "goat"}], "kite")


def save_stills(folder, count, size=(48, 32)):
    return [save_picture(folder / f"{number}.png", size, number) for number in range(count)]


def served(processor, frames, metadata):
    return processor(
        text=prompt(processor, "video"),
        videos=[np.stack(frames)],
        video_metadata=[metadata],
        do_sample_frames=False,
        return_tensors="pt",
    )


def served_stills(processor, folder, names, rate):
    count = len(names)
    metadata = VideoMetadata(count, rate, duration=count / rate, frames_indices=list(range(count)))
    return served(processor, [Image.open(folder / name) for name in names], metadata)


def edited(model, copy, file, **changes):
    path = shutil.copytree(model, copy) / file
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return copy


@pytest.mark.parametrize("name", WATCHING)
@pytest.mark.parametrize(("count", "rate"), [(2, None), (3, None), (7, 10), (9, 0.3)])
def test_a_list_of_frames_is_shown_whole(released, tmp_path, name, count, rate):
    source, preprocessor = opened(released / name)
    names = save_stills(tmp_path, count)
    sample, payloads = read(preprocessor, tmp_path, about("video", names, fps=rate))
    expected = served_stills(stock_processor(released / name), tmp_path, names, rate or 2)
    assert_same_arguments(source, sample, payloads, expected, OTHER_RESIZER)


@pytest.mark.parametrize("name", WATCHING)
def test_a_long_list_is_thinned_over_its_whole_length(released, tmp_path, name):
    row = about("video", save_stills(tmp_path, 15))
    sample, _ = read(opened(released / name)[1], tmp_path, row, video=VideoSettings(max_frames=4))
    frames = sample.items["vision"][0].video_info.frames
    assert len(frames) == 4 and frames[0] < 4 and frames[-1] > 10


@pytest.mark.parametrize("name", WATCHING)
@pytest.mark.parametrize("times", [range(37), BURST], ids=["even", "uneven"])
def test_a_file_is_sampled_evenly_in_time_as_by_the_processor(released, tmp_path, name, times):
    source, preprocessor = opened(released / name)
    path = save_video(tmp_path / "a.mp4", len(times), size=(48, 32), times=times, bf=0)
    sample, payloads = read(preprocessor, tmp_path, about("video", "a.mp4"), video=VideoSettings(fps=1.1))
    frames, metadata = load_video(str(path), backend="pyav")
    on_screen = np.searchsorted(times, 8 * np.arange(len(times)) / metadata.fps + 1e-6) - 1
    sampling = {"fps": 1.1} | ({"num_frames": 64} if name == "smolvlm" else {})
    processor = stock_processor(released / name)
    chosen = on_screen[np.asarray(processor.video_processor.sample_frames(metadata, **sampling))]
    # A processor takes a frame's time to be its index over the rate, so these give it the true ones.
    true = VideoMetadata(metadata.duration * 8, 8, duration=metadata.duration)
    true.frames_indices = [times[number] for number in chosen]
    expected = served(processor, frames[chosen], true)
    assert_same_arguments(source, sample, payloads, expected, OTHER_RESIZER)


def test_a_stamp_is_the_time_at_which_its_frames_were_taken(released, tmp_path):
    greys = [Image.new("RGB", (16, 16), (8 * number,) * 3) for number in range(len(BURST))]
    delays = (125 * np.diff([*BURST, 161]) // 10 * 10).tolist()
    greys[0].save(tmp_path / "a.gif", save_all=True, append_images=greys[1:], duration=delays)
    _, preprocessor = opened(released / "qwen3_vl")
    sample, pairs = read(preprocessor, tmp_path, about("video", "a.gif"))
    stamps = re.findall(r"<([\d.]+) seconds>", preprocessor.decode(sample.input_ids.tolist()))
    changes = np.cumsum([0, *delays]) / 1000
    assert len(stamps) == 15
    for stamp, (first, second) in zip(stamps, pairs, strict=True):
        assert float(stamp) == pytest.approx(changes[[first.max() // 8, second.max() // 8]].mean(), abs=0.051)


@pytest.mark.parametrize("name", WATCHING)
def test_frames_have_the_video_processors_own_statistics(released, tmp_path, name):
    statistics = {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.9, 0.8, 0.7]}
    model = edited(released / name, tmp_path / "model", "video_preprocessor_config.json", **statistics)
    (source, preprocessor), names = opened(model), save_stills(tmp_path, 4)
    sample, payloads = read(preprocessor, tmp_path, about("video", names))
    expected = served_stills(stock_processor(model), tmp_path, names, 2)
    assert_same_arguments(source, sample, payloads, expected, OTHER_RESIZER)
    tower = source.split(source.lazy_model().filled()).parts["vision"]
    given = pin(collate_items(sample.items["vision"], payloads), torch.device("cpu"))
    assert tower(given).isfinite().all()


@pytest.mark.parametrize("name", WATCHING)
def test_a_worker_needs_no_files_and_a_base_no_video_settings(released, tmp_path, name):
    model = shutil.copytree(released / name, tmp_path / "model")
    (model / "video_preprocessor_config.json").unlink()
    (source, preprocessor), names = opened(model), save_stills(tmp_path, 4)
    expected = served_stills(stock_processor(model), tmp_path, names, 2)
    shutil.rmtree(model)
    sample, payloads = read(pickle.loads(pickle.dumps(preprocessor)), tmp_path, about("video", names))
    assert_same_arguments(source, sample, payloads, expected, OTHER_RESIZER)


@pytest.mark.parametrize(
    ("name", "saved", "settings"),
    [
        ("qwen2_5_vl", {"min_pixels": 256, "max_pixels": 9000}, {"size": {"longest_edge": 500}}),
        (
            "qwen2_5_vl",
            {"size": None, "min_pixels": 256, "max_pixels": 9000},
            {"size": {"longest_edge": 500}},
        ),
        ("qwen2_vl", {"max_pixels": 900}, {"size": {"shortest_edge": 30_000, "longest_edge": 40_000}}),
        ("qwen2_vl", {}, {"size": {"max_pixels": 500}}),
        ("qwen2_vl", {}, {"max_pixels": 500}),
        ("qwen3_vl", {}, {"max_pixels": 300}),
        ("qwen3_vl", {"max_pixels": 9000}, {"size": {"longest_edge": 700}}),
        ("internvl", {}, {"max_patches": 1}),
        ("smolvlm", {}, {"size": {"longest_edge": 48}}),
        ("llava", {}, {"size": {"shortest_edge": 24}}),
        ("gemma3", {}, {"resample": 0}),
    ],
    ids=str,
)
def test_a_setting_is_obeyed_and_exported(released, tmp_path, name, saved, settings):
    base = edited(released / name, tmp_path / "base", "preprocessor_config.json", **saved)
    source, preprocessor = opened(base, **settings)
    source.save_processor(export := shutil.copytree(base, tmp_path / "export"))
    processor, row = stock_processor(export), about("image", save_picture(tmp_path / "a.png", (200, 100)))
    sample, payloads = read(preprocessor, tmp_path, row)
    assert not np.array_equal(payloads, read(opened(base)[1], tmp_path, row)[1])
    images = [[Image.open(tmp_path / "a.png")]]
    expected = processor(text=prompt(processor, "image"), images=images, return_tensors="pt")
    assert_same_arguments(source, sample, payloads, expected, OTHER_RESIZER)
    if name in WATCHING:
        names = save_stills(tmp_path, 2)
        sample, payloads = read(preprocessor, tmp_path, about("video", names))
        expected = served_stills(processor, tmp_path, names, 2)
        assert_same_arguments(source, sample, payloads, expected, OTHER_RESIZER)
        assert np.prod(payloads[0].shape[-2:]) <= settings.get("max_pixels", np.inf)


@pytest.mark.parametrize(
    ("name", "settings", "reason"),
    [
        ("qwen2_vl", {"size": 448}, "size takes shortest_edge and longest_edge"),
        ("qwen2_vl", {"size": {"height": 32, "width": 32}}, "size takes shortest_edge and longest_edge"),
        ("qwen2_vl", {"size": {"longest_edge": 800}, "max_pixels": 900}, "differ; keep one"),
        ("qwen2_vl", {"min_pixels": 2000}, r"least pixels \(2000\) exceed the most \(1600\)"),
        ("qwen2_vl", {"max_pixels": "large"}, "model.processor"),
        ("qwen2_vl", {"crop_size": 32, "do_center_crop": True}, "crop_size would have no effect"),
        ("qwen2_vl", {"patch_size": 8}, "patch_size must be 4"),
        ("qwen3_vl", {"fps": 1}, "data.video chooses"),
        ("gemma3", {"max_pixels": 900}, "max_pixels is not a setting"),
        ("gemma3", {"image_seq_length": 9}, "image_seq_length would have no effect"),
        ("gemma3", {"pan_and_scan_max_num_crops": 2}, "do_pan_and_scan is off"),
        ("smolvlm", {"do_resize": False, "size": {"longest_edge": 48}}, "do_resize is off"),
        ("internvl", {"crop_to_patches": False, "max_patches": 6}, "crop_to_patches is false"),
        ("internvl", {"min_patches": 6}, "exceeds max_patches"),
        ("llava_onevision", {"crop_size": {"height": 8, "width": 8}}, "do_center_crop is off"),
        ("qwen2_audio", {"chunk_length": 2}, "windows of 200 frames"),
        ("qwen2_audio", {"n_samples": 8000}, "n_samples would have no effect"),
    ],
    ids=str,
)
def test_a_setting_that_cannot_be_obeyed_is_refused(released, name, settings, reason):
    with pytest.raises(PlaitError, match=reason):
        opened(released / name, **settings)


def frames_shown(model, folder, **video):
    sample, _ = read(opened(model)[1], folder, about("video", "a.mp4"), video=VideoSettings(**video))
    return list(sample.items["vision"][0].video_info.frames)


@pytest.mark.parametrize(
    ("name", "saved"),
    [
        ("smolvlm", {"video_sampling": {"fps": 1, "max_frames": 64, "video_size": {"longest_edge": 32}}}),
        ("smolvlm", {"fps": 1, "num_frames": 4}),
        ("smolvlm", {"fps": 1}),
        ("qwen3_vl", {"fps": 1}),
        ("qwen3_vl", {"fps": 2, "max_frames": 768}),
        ("qwen2_vl", {}),
        ("qwen2_5_vl", {"num_frames": 4}),
        ("internvl", {}),
        ("llava_onevision", {}),
    ],
    ids=str,
)
@pytest.mark.parametrize("video", [{}, {"fps": 3}, {"fps": 3, "max_frames": 6}], ids=str)
def test_an_export_is_served_the_frames_that_it_was_trained_on(released, tmp_path, name, saved, video):
    base = edited(released / name, tmp_path / "base", "video_preprocessor_config.json", **saved)
    # Two of these processors have no bound, so their video stays within it.
    is_bounded = name not in ("internvl", "llava_onevision")
    path = save_video(tmp_path / "a.mp4", 400 if is_bounded else 17, size=(48, 32))
    frames, metadata = load_video(str(path), backend="pyav")
    sampling = opened(base)[1].sampling.overridden(video.get("fps"), video.get("max_frames"))
    save_sampling(export := shutil.copytree(base, tmp_path / "export"), sampling, by_default=True)
    served = stock_processor(export).video_processor(
        [frames], video_metadata=[metadata], return_metadata=True
    )
    chosen = [int(number) for number in served["video_metadata"][0].frames_indices]
    assert 1 < len(chosen) <= 64
    assert frames_shown(base, tmp_path, **video) == chosen == frames_shown(export, tmp_path)


@pytest.mark.parametrize("name", ["qwen2_vl", "internvl", "llava_onevision"])
def test_an_export_that_samples_frames_can_be_told_otherwise(released, tmp_path, name):
    export = shutil.copytree(released / name, tmp_path / "export")
    if name == "qwen2_vl":
        # As released, its images and videos share one file of settings.
        (export / "video_preprocessor_config.json").unlink()
    save_sampling(export, USUAL_SAMPLING, by_default=True)
    frames, metadata = load_video(str(save_video(tmp_path / "a.mp4", 40, size=(48, 32))), backend="pyav")
    processor = stock_processor(export)

    def pixels(**asked):
        served = processor(
            text=prompt(processor, "video"),
            videos=[frames],
            video_metadata=[metadata],
            return_tensors="pt",
            **asked,
        )
        return served.get("pixel_values_videos", served.get("pixel_values")).numel()

    per_frame = pixels(do_sample_frames=False) / 40
    assert pixels() / per_frame == len(frames_shown(export, tmp_path)) == 10
    assert pixels(num_frames=6, fps=None) / per_frame == 6


@pytest.mark.parametrize("medium", ["image", "stills", "file"])
def test_only_a_run_on_video_files_makes_its_export_sample_frames(released, tmp_path, medium):
    stills = save_stills(tmp_path, 2)
    named = {
        "image": stills[0],
        "stills": stills,
        "file": save_video(tmp_path / "a.mp4", 20, size=(48, 32)).name,
    }
    rows = [about("image" if medium == "image" else "video", named[medium]), about("image", stills[0])]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    recipe = {
        "model": {"pretrained": str(released / "qwen2_5_vl")},
        "data": {"path": str(tmp_path / "rows.jsonl"), "shuffle": False, "workers": 0},
        "train": {"steps": 2, "global_batch": 1, "precision": "fp32"},
        "parallel": {"device_type": "cpu"},
        "output": str(tmp_path / "run"),
    }
    train_here(load_recipe(recipe))
    served = stock_processor(tmp_path / "run/model").video_processor
    expected = (True, 2, 64) if medium == "file" else (False, None, 768)
    assert (served.do_sample_frames, served.fps, served.max_frames) == expected


def test_a_lower_bound_that_cannot_reach_frames_rejects_their_row(released, tmp_path):
    _, preprocessor = opened(released / "qwen3_vl", min_pixels=1000)
    read(preprocessor, tmp_path, about("video", save_stills(tmp_path, 2)))
    small = save_stills(tmp_path, 2, (24, 16))
    read(preprocessor, tmp_path, about("video", small, min_pixels=500))
    with pytest.raises(RowError, match=r"fewer pixels than model\.processor\.min_pixels"):
        read(preprocessor, tmp_path, about("video", small))
