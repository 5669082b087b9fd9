"""Each layout's ordinary variations, and columns of other names."""

import json
import re

import pytest

from plait.core.errors import PlaitError, RowError
from plait.core.sample.media_source import Segment, Url
from plait.data.fields.references import media_source
from plait.data.media.audio import load_clip
from plait.data.media.images import image_size, load_image
from tests.data.reading import names, outcomes
from tests.data.saving import as_jsonl, in_base64, picture, recording, save, sound
from tests.support.data.opening import open_path

MEDIA = {"a.png": picture(0, (80, 60)), "b.png": picture(1), "x.wav": recording(sound(0, 16_000))}
ENCODED = in_base64(MEDIA["b.png"])
QA, SEEN, HEARD = "user: Q | assistant: A", "user: [image] | assistant: A", "user: [clip] | assistant: A"
ASKED = "user: [image]Q | assistant: A"
CALL = '{"name": "add", "arguments": {"a": 1}}'
USED_TOOL = f'system: [{{"name": "add"}}] | user: Q | assistant: {CALL} | tool: 2 | assistant: A'


def said(*turns, **columns):
    return {"messages": [{"role": role, "content": content} for role, content in turns], **columns}


def exchange(question="Q", answer="A", **columns):
    return said(("user", question), ("assistant", answer), **columns)


def boxed(**objects):
    return exchange(
        "<image>Find <ref-object>.", "<bbox>", images=["a.png"], objects={"ref": ["it"], **objects}
    )


@pytest.fixture
def opened(tmp_path):
    return lambda *rows, **settings: open_path(
        save(tmp_path, {"rows.jsonl": as_jsonl(rows), **MEDIA}), **settings
    )


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"instruction": "Q", "input": "", "output": "A"}, QA),
        ({"instruction": "Q", "input": "I", "output": 4}, "user: Q\nI | assistant: 4"),
        ({"input": "Q", "output": "A"}, QA),
        ({" Question": "Q", "ANSWER": ["A"]}, QA),
        ({"query": "Q", "response": "A", "history": [["Q", "A"]], "system": "S"}, f"system: S | {QA} | {QA}"),
        ({"instruction": "Q", "output": "A", "text": "### Instruction: Q ### Response: A"}, QA),
        ({"question": "Q", "answer": "A", "img_path": "a.png"}, ASKED),
        ({"question": "Q", "answer": "A", "image_1": "a.png", "image_2": None}, ASKED),
        ({"conversation": [{"system": "S", "input": "Q", "output": "A"}]}, f"system: S | {QA}"),
        ({"texts": [{"user": "Q", "assistant": "A"}], "images": [], "relevance_ratings": [5]}, QA),
        ({"texts": {"user": ["Q"], "assistant": ["A"]}, "images": [{"bytes": None, "path": "a.png"}]}, ASKED),
        ({"conversations": {"from": ["human", "gpt"], "value": ["Q", "A"]}}, QA),
        ({"messages": str(exchange()["messages"])}, QA),
        (
            said(
                ("user", "Q"),
                ("function_call", CALL),
                ("observation", "2"),
                ("assistant", "A"),
                tools='[{"name":"add"}]',
            ),
            USED_TOOL,
        ),
        (
            {
                "tools": [{"name": "add"}],
                "messages": [
                    {"role": "user", "content": "Q"},
                    {
                        "role": "assistant",
                        "tool_calls": [{"function": {"name": "add", "arguments": '{"a":1}'}}],
                    },
                    {"role": "tool", "content": "2", "tool_call_id": "7"},
                    {"role": "assistant", "content": "A"},
                ],
            },
            USED_TOOL,
        ),
        ({"file_name": "a.png", "Beschreibung": "A"}, SEEN),
        ({"file_name": "a.png", "caption": ["A"], "width": 80, "license": "CC0"}, SEEN),
        ({"image": "a.png", "label": "A"}, SEEN),
        ({"image": "a.png", "prompt": "Q", "caption": "A"}, ASKED),
        ({"left_file_name": "a.png", "right_file_name": "b.png", "text": "A"}, SEEN.replace("]", "][image]")),
        ({"file_names": ["a.png", "x.wav"], "text": "A"}, "user: [image][clip] | assistant: A"),
        ({"url": "https://example.invalid/7", "caption": "A"}, SEEN),
        ({"path": "x.wav", "sentence": "A", "client_id": "f0", "gender": "other"}, HEARD),
        (
            {"audio_filepath": "x.wav", "duration": None, "context": "Q", "answer": "A"},
            HEARD.replace("]", "]Q"),
        ),
        ({"texts": ["A", "B", None], "images": [None, None, "a.png"]}, "document: A\n\nB[image]"),
        ({"text_list": ["A", "B"], "image_info": []}, "document: A B"),
        ({"text": "A", "url": "https://example.invalid/7", "file_name": "a.html"}, "document: A"),
        ({"content": "A", "path": "main.py"}, "document: A"),
        ({"instruction": "Q", "input": "I", "context": "C", "output": "A"}, "user: Q\nI\nC | assistant: A"),
        ({"instruction": "Q", "input": float("nan"), "image": float("nan"), "output": "A"}, QA),
        ({"conversation": [{"query": "Q", "response": "A"}]}, QA),
        (exchange([{"Type": "Image", "Image": {"Path": "a.png"}}, {"Type": "text", "Text": "Q"}]), ASKED),
        (exchange([{"type": "image", "base64": ENCODED}, "Q"]), ASKED),
        (exchange([{"type": "image", "source": {"type": "base64", "data": ENCODED}}, "Q"]), ASKED),
        ({"image_base64": ENCODED, "caption": "A"}, SEEN),
        (exchange(id="elsewhere.png"), QA),
        ({"System Prompt": "S", "Image-Path": "a.png", **exchange()}, f"system: S | {ASKED}"),
        (exchange(image="a.png", image2="b.png"), ASKED.replace("]", "][image]")),
        ({"URL": "https://example.invalid/7", "TEXT": "A", "WIDTH": 8, "HEIGHT": 6}, SEEN),
        ({"File Name": "a.png", "name": "A"}, SEEN),
        ({"file_name": "a.png", "prompt": "A"}, SEEN),
        ({"file_name": "a.png", "digits": "007"}, SEEN.replace("A", "007")),
        ({"image": "a.png", "caption": "A", "user": "ann", "prompt": "A"}, SEEN),
        (
            {"audio_filepath": "x.wav", "system_prompt": "S", "query": "Q", "response": "A", "text": "T"},
            "system: S | user: [clip]Q | assistant: A",
        ),
        # What was typed stays text.
        ({"text": "<image> and <audio>x</audio>"}, "document: <image> and <audio>x</audio>"),
        ({"image": "a.png", "caption": "The <image> tag"}, "user: [image] | assistant: The <image> tag"),
        ({"question": "[1, 2]", "answer": "null"}, "user: [1, 2] | assistant: null"),
        (exchange("<bbox>", "{{ 1 }}"), "user: <bbox> | assistant: {{ 1 }}"),
    ],
    ids=lambda value: " ".join(value)[:50] if isinstance(value, dict) else "",
)
def test_a_variation_is_read(opened, row, expected):
    assert outcomes(opened(row)) == [expected]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"question": "Q", "answer": "B", "choices": ["x", "y"]}, "would not see 'choices'"),
        ({"question": "Q", "A": "x", "B": "y", "answer": "B"}, "would not see 'a', 'b'"),
        (
            {"question": "Q", "answer": "4", "solution": "2 + 2"},
            "differ; choose one with data.columns.response",
        ),
        ({"question": "Q", "answer": ["A", "B"]}, "a list; choose one"),
        ({"question": "Q", "answer": 1.5}, "the content is a number"),
        ({"query": "Q", "response": "A", "history": ["Q", "A"]}, r"\[question, answer\] pairs"),
        ({"prompt": "Q", "completion": "A", "label": False}, "preference data"),
        ({"texts": [{"user": "Q", "assistant": "A"}, {"user": "Q"}]}, "pair 2 needs"),
        ({"texts": ["A"], "images": [None, "a.png"]}, "must be parallel"),
        ({"texts": ["A"], "images": ["a.png"]}, "both a text and an image"),
        (
            {"text_list": ["A"], "image_info": [{"image_name": "a.png", "matched_text_index": 1}]},
            "1 sentences",
        ),
        ({"image": "a.png", "caption": ["A", "B"]}, "several captions"),
        ({"audio_filepath": "x.wav", "offset": "0,5", "text": "A"}, "'offset' is '0,5', not a number"),
        (boxed(bbox=[]), "1 <bbox> tags, and 'objects' fills 0"),
        (boxed(bbox=[[1, 2, 3]]), "not a list of boxes"),
        (boxed(bbox=[[1, 2]], image_id=[1]), "among the row's 1 images"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_row_that_would_be_misread_is_rejected(opened, row, reason):
    (outcome,) = outcomes(opened(row))
    assert re.match(f"rejected: .*{reason}", outcome)


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        ({"image": "a.png", "id": 3}, {}, "has media but no caption"),
        (
            {"image": "a.png", "long_caption": "A", "short_caption": "B"},
            {},
            "Choose one with data.columns.text",
        ),
        ({"image": "a.png", "text": "Q", "answer": "A"}, {}, "has text in 'text', 'answer'"),
        ({"input": "Q", "text": "A"}, {}, "unknown format"),
        ({"image": "a.png", "by": "ann", "Beschreibung": "A goat"}, {}, "set data.columns.text=beschreibung"),
        ({"file_name": "a.png", "by": "ann", "alt": "A goat"}, {}, "set data.columns.text=alt"),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, {}, "preference data is not supported"),
        ({"question_id": 0, "text": "Q"}, {}, "only the questions or only the answers"),
        ({"q": "Q"}, {"columns": {"prompt": "qq"}}, "has no column 'qq'.* Its columns are 'q'"),
        ({"q": "Q"}, {"columns": {"promt": "q"}}, "is given 'promt' in data.columns"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_whose_meaning_is_unclear_is_refused(opened, row, settings, message):
    with pytest.raises(PlaitError, match=rf"rows\.jsonl .*{message}"):
        opened(row, **settings)


@pytest.mark.parametrize(
    ("row", "columns", "expected"),
    [
        ({"Q": "Q", "a": "A", "pic": "a.png"}, {"prompt": "Q", "response": "A", "images": "pic"}, ASKED),
        ({"q": "Q", "a": "A"}, {"q": "query", "a": "response"}, QA),
        ({"q": "Q", "meta": {"answers": ["B", "A"]}}, {"prompt": "q", "response": "meta.answers.1"}, QA),
        ({"q": "Q", "meta": json.dumps({"a": "A"})}, {"prompt": "q", "response": "meta.a"}, QA),
        ({"question": "Q", "answer": "4", "solution": "A"}, {"response": "solution"}, QA),
        ({"question": "Q", "answer": "A", "choices": ["A"]}, {"choices": None}, QA),
        ({"image": "a.png", "text": "B", "alt": "A"}, {"text": "alt"}, SEEN),
        ({"voice": "x.wav", "words": "A"}, {"audio": "voice", "text": "words"}, HEARD),
        ({"image": "a.png", "text": "Q", "answer": "A"}, {"prompt": "text"}, ASKED),
        ({"audio_filepath": "x.wav", "answer": "na", "text": "A"}, {"text": "text"}, HEARD),
        ({"body": "A", "title": "B"}, {"text": "body"}, "document: A"),
        (exchange(image_url="a.png"), {"image_url": None}, QA),
    ],
)
def test_columns_may_be_named(opened, row, columns, expected):
    assert outcomes(opened(row, columns=columns)) == [expected]


def test_a_format_overrules_detection(opened):
    row = {"instruction": "Q", "output": "A", "text": "Q A"}
    assert outcomes(opened(row, format="text")) == ["document: Q A"]


def test_a_prompt_asks_only_where_the_row_does_not(opened):
    rows = [{"image": "a.png", "caption": "A"}, {"image": "a.png", "caption": "A", "question": "Why?"}]
    assert outcomes(opened(*rows, prompt="Q")) == [ASKED, ASKED.replace("Q", "Why?")]


def test_a_caption_without_its_image_is_no_document(opened):
    first, second = outcomes(opened({"image": None, "text": "A"}, {"image": "a.png", "text": "A"}))
    assert (first.startswith("rejected: the row has no image"), second) == (True, SEEN)


def test_rows_may_differ_in_what_they_call_their_caption(opened):
    rows = [{"image": "a.png", "text": "A", "caption": None}, {"image": "a.png", "caption": "A"}]
    assert outcomes(opened(*rows)) == [SEEN, SEEN]


@pytest.mark.parametrize("clip", ["audio", "audio_filepath", "file_name"])
@pytest.mark.parametrize(("second", "frames"), [("x.wav", [4000, 8000]), ("y.wav", [16_000, 16_000])])
def test_start_and_end_give_segments_where_rows_share_a_file(opened, tmp_path, clip, second, frames):
    save(tmp_path, {"y.wav": MEDIA["x.wav"]})
    spans = [("x.wav", 0, 0.25), (second, 0.5, 1)]
    dataset = opened(*({clip: name, "start": start, "end": end, "text": "A"} for name, start, end in spans))
    assert [len(load_clip(dataset.conversation(at).audios[0], 16_000)) for at in (0, 1)] == frames


def test_numbered_columns_keep_their_order(opened):
    row = {"image_10": "a.png", "image_2": "b.png", "question": "Q", "answer": "A"}
    assert names(opened(row).conversation(0).images) == ["b.png", "a.png"]


def test_the_pixel_cap_shrinks_the_image(opened):
    dataset = opened(boxed(bbox=[[8, 6, 40, 30]]), max_pixels=1200)
    (image,) = dataset.conversation(0).images
    assert image_size(image) == load_image(image).size == (40, 30)


@pytest.mark.parametrize(
    ("size", "capped"), [((8000, 6000), (115, 86)), ((30_000, 2), (10_000, 1)), ((1, 1), (1, 1))]
)
def test_the_pixel_cap_holds_for_any_shape(opened, tmp_path, size, capped):
    (tmp_path / "c.pgm").write_bytes(b"P5 %d %d 255 " % size)
    (image,) = opened({"image": "c.pgm", "text": "A"}, max_pixels=10_000).conversation(0).images
    assert image_size(image) == capped


@pytest.mark.parametrize(
    ("fields", "start", "stop"),
    [
        ({"offset": 0.25, "duration": 0.5}, 4000, 12_000),
        ({"offset": "0.25", "duration": None}, 4000, 16_000),
        ({"duration": 0.5}, 0, 8000),
        ({"duration": 0.995}, 0, 16_000),
        ({"offset": 0.5, "duration": 0.55}, 8000, 16_000),
    ],
)
def test_only_a_segment_is_decoded(opened, fields, start, stop):
    (clip,) = opened({"audio_filepath": "x.wav", "text": "A", **fields}).conversation(0).audios
    assert (load_clip(clip, 16_000) * 32768).tolist() == sound(0, 16_000)[start:stop].tolist()


def test_a_segment_past_the_end_is_not_paired_with_its_whole_transcript():
    with pytest.raises(RowError, match=r"from 0\.5 s to 2\.5 s runs past its end at 1 s"):
        load_clip(Segment(MEDIA["x.wav"], 0.5, 2), 16_000)


def test_mmc4_prefers_a_downloaded_copy(opened, tmp_path):
    url = "https://example.invalid/7.png"
    info = [{"image_name": name, "raw_url": url, "matched_text_index": 0} for name in ("a.png", "gone.png")]
    images = opened({"text_list": ["A"], "image_info": info}).conversation(0).images
    assert images == (tmp_path / "a.png", Url(url))


def test_a_media_root_keeps_its_query_after_the_name():
    root = Url("https://example.invalid/pets/?sv=1&sig=a%2Fb")
    assert media_source("a b.png", "image", root) == Url(
        "https://example.invalid/pets/a%20b.png?sv=1&sig=a%2Fb"
    )
