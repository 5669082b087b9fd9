"""Rows with videos: how they are read, thinned and cut into items."""

import json
from dataclasses import replace

import numpy as np
import pytest

import plait
from plait.core.errors import PlaitError, RowError
from plait.core.sample.media_source import Segment, Stills
from plait.data.dataset import open_dataset
from plait.data.samples import SampleReader
from plait.models.registry import open_model
from plait.recipe import DataSettings, ModelSettings, VideoSettings
from tests.data.reading import outcomes
from tests.support.data.videos import save_video


def asking(content, **more):
    return {"messages": [{"role": "user", "content": content}, {"role": "assistant", "content": "A"}], **more}


def dataset_of(folder, row):
    (folder / "rows.jsonl").write_text(json.dumps(row))
    data = DataSettings(folder / "rows.jsonl")
    return open_dataset(data.sources, data)


def reader_of(model, folder, row, max_length=8192, **video):
    preprocessor = open_model(ModelSettings(str(model))).preprocessor()
    return SampleReader(dataset_of(folder, row), preprocessor, max_length, video=VideoSettings(**video))


@pytest.mark.parametrize(
    ("row", "question", "source"),
    [
        (asking("Q<video>", videos=["a.mp4"]), "Q[video]", None),
        (asking("Q", video="a.mp4", image="b.png"), "[image][video]Q", None),
        (asking("Q<video>a.mp4</video>"), "Q[video]", None),
        (asking([{"type": "video"}], video="a.mp4"), "[video]", None),
        (asking([{"type": "video_url", "video_url": {"url": "a.mp4"}}]), "[video]", None),
        ({"question": "Q", "answer": "A", "video_file": "a.mp4"}, "[video]Q", None),
        ({"file_name": "a.mp4", "text": "A"}, "[video]", None),
        (
            asking("Q", video="a.mp4", video_start=1, video_end=3),
            "[video]Q",
            lambda at: Segment(at / "a.mp4", 1, 2),
        ),
        (asking("Q", video=["1.png", "2.png"]), "[video]Q", lambda at: Stills((at / "1.png", at / "2.png"))),
        (asking([{"video": ["1.png"], "fps": 3}]), "[video]", lambda at: Stills((at / "1.png",), 3)),
    ],
)
def test_each_way_to_name_a_video(tmp_path, row, question, source):
    dataset = dataset_of(tmp_path, row)
    assert outcomes(dataset) == [f"user: {question} | assistant: A"]
    assert dataset.conversation(0).videos == (source(tmp_path) if source else tmp_path / "a.mp4",)


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (asking("<video><video>", video="a.mp4"), "more video placeholders (2) than videos (1)"),
        (asking("Q", video="a.mp4", start_time=3), "'start_time' may give a part of the video"),
        (asking("Q", videos=["a.mp4", "b.mp4"], video_start=1), "one segment for several"),
        (asking([{"video": ["1.png"], "video_end": 4}]), "a list of frames cannot have a segment"),
    ],
)
def test_what_would_show_other_frames_than_were_meant_is_rejected(tmp_path, row, reason):
    (outcome,) = outcomes(dataset_of(tmp_path, row))
    assert outcome.startswith("rejected") and reason in outcome


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "smolvlm", "llava_onevision"])
def test_a_long_video_keeps_the_most_frames_that_fit(released, tmp_path, name):
    row = asking("Q", video=save_video(tmp_path / "a.mp4", 40, rate=2).name)
    reader, lengths = reader_of(released / name, tmp_path, row), {}
    for most in range(1, 41):
        (sample,) = replace(reader, video=VideoSettings(max_frames=most)).samples(0)
        lengths[len(sample.items["vision"][0].video_info.frames)] = len(sample.input_ids)
    for limit in range(min(lengths.values()), max(lengths.values()) + 1, 23):
        (sample,) = replace(reader, max_length=limit).samples(0)
        frames = sample.items["vision"][0].video_info.frames
        assert len(frames) == max(count for count, length in lengths.items() if length <= limit)
        assert frames[-1] >= 20 or len(frames) == 1
    with pytest.raises(RowError, match="video at its fewest frames"):
        replace(reader, max_length=min(lengths.values()) - 1).samples(0)


@pytest.mark.parametrize(("name", "count"), [("qwen2_vl", 4), ("qwen3_vl", 5), ("internvl", 9)])
def test_each_item_of_a_video_can_be_decoded_alone(released, tmp_path, name, count):
    row = asking("Q", video=save_video(tmp_path / "a.mp4", 36, g=8).name)
    reader = reader_of(released / name, tmp_path, row)
    items = [("vision", item) for item in reader.samples(0)[0].items["vision"]]
    together = reader.payloads(0, items[::-1])[::-1]
    assert len({each.tobytes() for each in together}) == len(items) == count
    assert np.array_equal(together, [reader.payloads(0, [item])[0] for item in items])


def test_a_model_that_cannot_see_rejects_a_video(released, tmp_path):
    with pytest.raises(RowError, match="the row has a video, but this model takes only"):
        reader_of(released / "qwen2_audio", tmp_path, asking("Q", video="a.mp4")).samples(0)


def test_a_loaded_model_is_shown_a_video(released, tmp_path):
    model, file = plait.load(released / "qwen2_5_vl"), save_video(tmp_path / "a.mp4", 48)
    row = {"messages": [{"role": "user", "content": "goat"}], "video": file}
    inputs = model.prepare(row)
    pairs = [each["video_grid_thw"][0, 0] for each in (inputs, model.prepare(row, video={"fps": 1}))]
    assert pairs == [6, 3]
    ids = model.generate(**inputs, max_new_tokens=3, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    answer = model.tokenizer.decode(ids, skip_special_tokens=True).strip()
    assert plait.generate(model, "goat", videos=[file], max_new_tokens=3) == answer
    with pytest.raises(PlaitError, match="Did you mean max_frames"):
        model.prepare(row, video={"max_frame": 1})
