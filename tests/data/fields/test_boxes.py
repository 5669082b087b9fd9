"""`objects` in each model's own convention, for the image as that model sees it."""

import copy
import json
import re

import numpy as np
import pytest
from PIL import ExifTags, Image

import plait
from plait.core.errors import RowError
from plait.data.boxes import with_boxes
from plait.data.formats.context import Context
from plait.data.formats.registry import read_row
from plait.families import BoxConvention
from plait.models.registry import open_model
from plait.recipe import ImageSettings, load_recipe
from tests.support import omni as pieces
from tests.support.data.media_rows import asking, learned, opened, read, reader_of, save_picture

QWEN = "<|object_ref_start|>goat<|object_ref_end|><|box_start|>{}<|box_end|>"
BOX = [100, 25, 150, 100]


def boxed(answer="<ref-object><bbox>", images=("a.png",), **objects):
    return asking(
        "Find it.", answer, images=list(images), objects={"ref": ["goat"], "bbox": [BOX], **objects}
    )


@pytest.fixture
def answer(released, tmp_path):
    """What a family learns of a row. a.png is 200x100, which the Qwen models see at 56x24."""
    save_picture(tmp_path / "a.png", (200, 100))

    def of(name, row, processor=(), **data):
        _, preprocessor = opened(released / name, **dict(processor))
        sample, _ = read(preprocessor, tmp_path, row, **data)
        return learned(preprocessor, sample).removesuffix("<|im_end|>")

    return of


@pytest.mark.parametrize(
    ("name", "box", "point"),
    [
        ("qwen2_vl", QWEN.format("(500,250),(750,1000)"), QWEN.format("(500,250)")),
        ("qwen2_5_vl", QWEN.format("(28,6),(42,24)"), QWEN.format("(28,6)")),
        ("qwen3_vl", QWEN.format("(500,250),(750,1000)"), QWEN.format("(500,250)")),
        (
            "internvl",
            "<ref>goat</ref><box>[[500, 250, 750, 1000]]</box>",
            "<ref>goat</ref><box>[[500, 250]]</box>",
        ),
        # Its processor keeps the middle square.
        ("llava", "goat[0.5, 0.25, 1.0, 1.0]", "goat[0.5, 0.25]"),
        ("llava_onevision", "goat[0.5, 0.25, 0.75, 1.0]", "goat[0.5, 0.25]"),
        ("gemma3", "goat(500,250),(750,1000)", "goat(500,250)"),
        ("smolvlm", "goat(500,250),(750,1000)", "goat(500,250)"),
    ],
)
def test_each_family_writes_its_own_boxes(answer, name, box, point):
    assert answer(name, boxed()) == box
    assert answer(name, boxed(bbox=[[0.5, 0.25, 0.75, 1]], bbox_type="norm1")) == box
    assert answer(name, boxed(bbox=[[500, 250, 750, 1000]], bbox_type="norm_1000")) == box
    assert answer(name, boxed(bbox=[BOX[:2]])) == point


def test_a_family_may_have_a_convention_of_its_own(released, tmp_path):
    save_picture(tmp_path / "a.png", (200, 100))
    preprocessor = copy.copy(opened(released / "gemma3")[1])
    preprocessor.boxes = BoxConvention(scale=100, box="{1} {0} {3} {2}", around_box=("<b>", "</b>"))
    assert "goat<b>25 50 100 75</b>" in learned(preprocessor, read(preprocessor, tmp_path, boxed())[0])


def test_a_composed_model_counts_to_a_thousand(omni, tmp_path):
    save_picture(tmp_path / "a.png", (200, 100))
    recipe = {"model": pieces.model(omni, audio=None, generator=None), "data": {"path": "a"}, "output": "b"}
    preprocessor = open_model(load_recipe(recipe).model).preprocessor()
    assert "goat(500,250),(750,1000)" in learned(preprocessor, read(preprocessor, tmp_path, boxed())[0])


@pytest.mark.parametrize(
    ("row", "processor", "data"),
    [
        ({}, {"max_pixels": 800}, {}),
        ({}, {"size": {"longest_edge": 9000}}, {}),
        ({}, {}, {"image": ImageSettings(max_pixels=600)}),
        ({}, {}, {"image": ImageSettings(decode="reduced")}),
        ({"chat_template_kwargs": {"max_pixels": 500}}, {}, {}),
        ({"resized_width": 32, "resized_height": 64}, {}, {}),
    ],
)
def test_pixels_are_those_of_the_image_that_the_encoder_gets(released, tmp_path, row, processor, data):
    save_picture(tmp_path / "a.png", (200, 100))
    _, preprocessor = opened(released / "qwen2_5_vl", **processor)
    sample, (pixels,) = read(preprocessor, tmp_path, boxed() | row, **data)
    height, width = pixels.shape[-2:]
    assert f"({width // 2},{height // 4}),({width * 3 // 4},{height})" in learned(preprocessor, sample)


@pytest.mark.parametrize(
    ("name", "processor", "images"),
    [("llava", {}, 1), ("llava", {"size": {"shortest_edge": 20}}, 1), ("llava_onevision", {}, 2)],
)
def test_a_box_lies_on_its_object_after_cropping_and_padding(released, tmp_path, name, processor, images):
    picture = Image.new("RGB", (400, 200))
    picture.paste("white", (200, 50, 260, 150))
    picture.save(tmp_path / "a.png")
    _, preprocessor = opened(released / name, **processor)
    row = boxed("<bbox>", ["a.png"] * images, bbox=[[200, 50, 260, 150]])
    sample, (tile, *_) = read(preprocessor, tmp_path, row)
    down, across = np.nonzero(tile.reshape(3, 16, 16)[0] > 160)
    written = json.loads(re.search(r"\[.*\]", learned(preprocessor, sample))[0])
    seen = across.min(), down.min(), across.max() + 1, down.max() + 1
    assert np.multiply(written, 16) == pytest.approx(seen, abs=0.6)


def test_each_box_follows_its_own_image(answer, tmp_path):
    save_picture(tmp_path / "b.png", (100, 400))
    row = boxed("<bbox> <bbox>", ["a.png", "b.png"], bbox=[[50, 100], [50, 100]], image_id=[1, 0])
    assert re.findall(r"\(.*?\)", answer("qwen3_vl", row)) == ["(500,250)", "(250,1000)"]
    # b.png is seen at 16x80.
    assert re.findall(r"\(.*?\)", answer("qwen2_5_vl", row)) == ["(8,20)", "(14,24)"]


def test_boxes_are_in_the_upright_image(answer, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    save_picture(tmp_path / "turned.jpg", (100, 200), exif=exif)
    assert answer("qwen2_5_vl", boxed(images=["turned.jpg"])) == answer("qwen2_5_vl", boxed())


def test_a_box_in_json_is_a_list(answer):
    row = boxed('[{"bbox_2d": <bbox>, "label": "<ref-object>"}]', ref=['a 5" nail'])
    assert json.loads(answer("qwen3_vl", row)) == [{"bbox_2d": [500, 250, 750, 1000], "label": 'a 5" nail'}]


def test_tokens_that_the_row_spells_are_not_doubled(answer):
    row = boxed(QWEN.replace("goat", "<ref-object>").format("<bbox>"))
    assert answer("qwen2_vl", row) == answer("qwen2_vl", boxed())


def test_corners_are_ordered_and_kept_within_the_image(answer):
    assert answer("gemma3", boxed("<bbox>", bbox=[[204, 50, 100, -1]])) == "(500,0),(1000,500)"


@pytest.mark.parametrize(
    "row",
    [
        {"query": "Find it.", "response": "<bbox>"},
        {"text": "<image>It is at <bbox>"},
        {"caption": "<bbox>"},
        {"texts": [{"user": "Find it.", "assistant": "<bbox>"}]},
    ],
)
def test_every_layout_has_boxes(answer, row):
    objects = json.dumps({"bbox": [BOX]})
    assert answer("gemma3", row | {"image": "a.png", "objects": objects}).endswith("(500,250),(750,1000)")


def test_a_box_keeps_the_weight_of_its_part(answer):
    parts = [{"type": "text", "text": "<bbox> or ", "loss": False}, {"type": "text", "text": "<bbox>"}]
    assert answer("gemma3", boxed(parts, bbox=[[20, 20], [40, 40]])).strip() == "(200,400)"


def test_reasoning_and_calls_have_boxes(released, tmp_path):
    save_picture(tmp_path / "a.png", (200, 100))
    row = boxed("At <bbox>.", bbox=[[20, 10], [40, 20], [60, 30]])
    call = {"name": "click", "arguments": {"at": "<bbox>"}}
    row["messages"][1] |= {"reasoning_content": "Not <bbox>.", "tool_calls": [call]}
    _, preprocessor = opened(released / "gemma3")
    conversation = reader_of(preprocessor, tmp_path, row).dataset.conversation(0)
    turn = with_boxes(conversation, preprocessor).turns[-1]
    assert (turn.reasoning, turn.content) == ("Not (100,100).", ("At (200,200).",))
    assert turn.calls.entries[0]["function"]["arguments"] == {"at": "(300,300)"}
    assert json.loads(turn.calls.text)["arguments"] == {"at": "(300,300)"}


@pytest.mark.parametrize(
    ("name", "objects", "reason"),
    [
        ("qwen3_vl", {"bbox_type": "norm1"}, "does not lie within its image of 0 to 1"),
        ("qwen3_vl", {"bbox": [[100, 20, 900, 80]]}, "its image of 200x100 pixels"),
        ("llava", {"bbox": [[0, 0, 40, 40]]}, "that the processor crops off"),
    ],
)
def test_a_box_that_the_model_cannot_see_rejects_its_row(answer, name, objects, reason):
    with pytest.raises(RowError, match=reason):
        answer(name, boxed(**objects))


def test_a_loaded_model_is_given_the_same_boxes(released, tmp_path):
    save_picture(tmp_path / "a.png", (200, 100))
    model = plait.load(released / "qwen2_5_vl")
    assert "(28,6),(42,24)" in model.tokenizer.decode(model.prepare(boxed(), tmp_path)["input_ids"][0])


def test_boxes_with_a_width_and_height_are_refused(tmp_path):
    row = asking("<image>", "<bbox>", image="a.png", objects={"bbox": [[4, 4, 8, 8]], "bbox_format": "xywh"})
    with pytest.raises(RowError, match="'bbox_format' in 'objects' is 'xywh'"):
        read_row(row, Context(tmp_path))
