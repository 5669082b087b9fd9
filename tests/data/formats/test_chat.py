"""What a row of turns means."""

from pathlib import Path

import pytest

from plait.core.errors import RowError
from plait.core.sample.conversation import AudioSlot, Conversation, ImageSlot, Turn
from plait.data.formats.context import Context
from plait.data.formats.registry import read_row

ROOT = Path("/media")
A, B = ROOT / "a.png", ROOT / "b.png"
X, Y = ROOT / "x.wav", ROOT / "y.wav"
SLOT, CLIP = ImageSlot(), AudioSlot()
ANSWER = {"role": "assistant", "content": "A goat."}


def read(row, root=ROOT):
    return read_row(row, Context(root))


def asking(content, **columns):
    return {"messages": [{"role": "user", "content": content}, ANSWER], **columns}


def answering(**fields):
    return {"messages": [ANSWER | fields]}


def test_a_llava_row_keeps_its_text_as_typed():
    turns = [{"from": "Human", "value": "<image>\nWhich? "}, {"from": " GPT", "value": "A goat.\n"}]
    assert read({"id": 7, "image": "a.png", "conversations": turns}) == Conversation(
        (Turn("user", (SLOT, "\nWhich? ")), Turn("assistant", ("A goat.\n",))), (A,)
    )


@pytest.mark.parametrize(
    ("row", "content", "images"),
    [
        (asking("Q", image=None, images=[], video=None, tools="[]"), ("Q",), ()),
        (asking("Q", image=""), ("Q",), ()),
        (asking(0), ("0",), ()),
        (asking("Q\n<image>", images="a.png"), ("Q\n", SLOT), (A,)),
        (asking("Q", image=["a.png", "b.png"]), (SLOT, SLOT, "Q"), (A, B)),
        (asking("Q<image>", images=["a.png", "b.png"]), (SLOT, "Q", SLOT), (A, B)),
        (asking("Q", image={"bytes": None, "path": "a.png"}, images=["a.png"]), (SLOT, "Q"), (A,)),
        (asking("Q", image="pets\\a.png"), (SLOT, "Q"), (ROOT / "pets/a.png",)),
        (asking("Q", image="file:///my%20pets/a.png"), (SLOT, "Q"), (Path("/my pets/a.png"),)),
        (asking(["Q", {"type": "image", "text": None, "index": 0}], image="a.png"), ("Q", SLOT), (A,)),
        (asking([{"type": "image", "path": "b.png"}, {"type": "image"}], image="a.png"), (SLOT,) * 2, (B, A)),
        (asking([{"image": "a.png"}, {"text": "Q"}], images=["a.png"]), (SLOT, "Q"), (A,)),
        (asking([{"type": "image", "url": "a.png"}, {"type": "text", "text": "Q"}]), (SLOT, "Q"), (A,)),
        (asking([{"type": "image_url", "image_url": {"url": "data:;base64,UE5H"}}]), (SLOT,), (b"PNG",)),
    ],
)
def test_images_find_their_places(row, content, images):
    conversation = read(row)
    assert (conversation.turns[0].content, conversation.images) == (content, images)


@pytest.mark.parametrize(
    ("row", "content", "audios"),
    [
        (asking("Q", audio=None, audios=[], offset=3), ("Q",), ()),
        (asking("Q<audio>", audio="x.wav", file_name="x.wav", offset=0), ("Q", CLIP), (X,)),
        (asking("Q<audio>", audios=["x.wav", "y.wav"]), (CLIP, "Q", CLIP), (X, Y)),
        (asking("Q", audio={"bytes": None, "path": "x.wav"}), (CLIP, "Q"), (X,)),
        (asking(["Q", {"type": "audio", "image": None, "text": None}], audio="x.wav"), ("Q", CLIP), (X,)),
        (asking([{"type": "audio", "path": "y.wav"}, {"type": "audio"}], audio="x.wav"), (CLIP,) * 2, (Y, X)),
        (asking([{"audio": "x.wav"}, {"text": "Q"}], audios=["x.wav"]), (CLIP, "Q"), (X,)),
        (asking([{"type": "audio", "url": "x.wav"}]), (CLIP,), (X,)),
        (asking([{"type": "audio", "audio_url": "x.wav"}]), (CLIP,), (X,)),
        (
            asking([{"type": "audio_url", "audio_url": {"url": "data:audio/wav;base64,V0FW"}}]),
            (CLIP,),
            (b"WAV",),
        ),
        (
            asking([{"type": "input_audio", "input_audio": {"data": "V0FW", "format": "wav"}}]),
            (CLIP,),
            (b"WAV",),
        ),
        (asking([{"type": "input_audio", "input_audio": {"data": "data:;base64,V0FW"}}]), (CLIP,), (b"WAV",)),
    ],
)
def test_clips_find_their_places(row, content, audios):
    conversation = read(row)
    assert (conversation.turns[0].content, conversation.audios, conversation.images) == (content, audios, ())


@pytest.mark.parametrize(
    ("question", "content"),
    [
        ("Q", (SLOT, CLIP, "Q")),
        ("<audio>Q<image>", (CLIP, "Q", SLOT)),
        ("Q<image>", (CLIP, "Q", SLOT)),
        ([{"type": "audio", "index": 0}, {"type": "image", "index": 0}], (CLIP, SLOT)),
    ],
)
def test_images_and_clips_are_counted_apart(question, content):
    conversation = read(asking(question, audio="x.wav", image="a.png"))
    assert (conversation.turns[0].content, conversation.images, conversation.audios) == (content, (A,), (X,))


@pytest.mark.parametrize("answer", ["<image>", [{"type": "image"}]])
def test_an_answer_may_be_an_image_alone(answer):
    turns = [{"role": "user", "content": "Paint it red."}, {"role": "assistant", "content": answer}]
    assert read({"messages": turns, "images": ["a.png", "b.png"]}) == Conversation(
        (Turn("user", (SLOT, "Paint it red.")), Turn("assistant", (SLOT,))), (A, B)
    )


@pytest.mark.parametrize(
    ("question", "answer", "columns", "content"),
    [
        ("<image>Q", "Write <image> in SVG.", {"image": "a.png"}, ("Write <image> in SVG.",)),
        ("Q", "An <audio> or a <video> element.", {}, ("An <audio> or a <video> element.",)),
        ("Q", "Open <video> and close </video>.", {}, ("Open <video> and close </video>.",)),
        ("Q", "<audio>No sound.</audio>", {}, ("<audio>No sound.</audio>",)),
        ("<image>Q", "<image> is no <image>", {"images": ["a.png", "b.png"]}, (SLOT, " is no <image>")),
        ([{"image": "a.png"}], "No <image>", {"image": "a.png"}, ("No <image>",)),
        ([{"image": "a.png", "max_pixels": 784}], "No <image>", {"image": "a.png"}, ("No <image>",)),
        ("Q", "See <img>a.png</img>", {}, ("See ", SLOT)),
    ],
)
def test_a_further_tag_in_an_answer_is_text(question, answer, columns, content):
    row = {"messages": [{"role": "user", "content": question}, ANSWER | {"content": answer}], **columns}
    assert read(row).turns[1].content == content


def test_a_later_question_gets_its_image_before_an_answers_tag_does():
    turns = [{"role": "user", "content": "<image>"}, ANSWER | {"content": "<image>"}] * 2
    conversation = read({"messages": turns, "images": ["a.png", "b.png"]})
    assert [turn.content for turn in conversation.turns] == [(SLOT,), ("<image>",)] * 2
    with pytest.raises(RowError, match=r"placeholders \(2\) than images \(1\)"):
        read({"messages": turns, "images": ["a.png"]})


def test_llamafactorys_parts_hold_a_value():
    def parts(**values):
        return [{"type": kind, "value": value} for kind, value in values.items()]

    question = parts(image_url="a.png", audio_url="x.wav", text="Q")
    turns = [{"role": "user", "content": question}, ANSWER | {"content": parts(reasoning="R", text="A")}]
    assert read({"messages": turns}) == Conversation(
        (Turn("user", (SLOT, CLIP, "Q")), Turn("assistant", ("A",), reasoning="R")), (A,), (X,)
    )


@pytest.mark.parametrize(
    ("row", "reasoning"),
    [
        ({"question": "Q", "answer": "A", "reasoning_content": "R"}, "R"),
        ({"question": "Q", "answer": "A", "thinking": "True"}, ""),
        ({"texts": [{"user": "Q", "assistant": "A", "thinking": "<think>R</think>"}]}, "R"),
    ],
)
def test_reasoning_may_stand_beside_a_question_and_its_answer(row, reasoning):
    assert read(row).turns[1] == Turn("assistant", ("A",), reasoning=reasoning)


def test_keys_may_have_any_letter_case():
    row = {"System": "S", "Image": "a.png", "Messages": [{"Role": "user", "Content": "Q"}, ANSWER]}
    assert read(row) == read(asking("Q", system="S", image="a.png"))


def test_a_file_with_a_backslash_in_its_name_wins(tmp_path):
    (tmp_path / "a\\b.png").touch()
    assert read(asking("Q", image="a\\b.png"), tmp_path).images == (tmp_path / "a\\b.png",)


def test_an_untagged_image_gets_a_user_turn_where_there_is_none():
    assert read(answering() | {"system": "Be brief.", "image": "a.png"}).turns == (
        Turn("system", ("Be brief.",)),
        Turn("user", (SLOT,)),
        Turn("assistant", ("A goat.",)),
    )


def test_a_pretraining_row_stays_one_turn():
    row = answering(content="<image> is a goat.", weight=1, loss=True) | {"images": ["a.png"]}
    assert read(row).turns == (Turn("document", (SLOT, " is a goat.")),)


def test_a_repeated_system_prompt_counts_once_and_a_last_question_stays():
    turns = [{"role": "system", "content": "S"}, ANSWER, {"role": "user", "content": "Q"}]
    conversation = read({"system": "S", "messages": turns})
    assert [turn.role for turn in conversation.turns] == ["system", "assistant", "user"]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (asking("<image><image>", image="a.png"), r"placeholders \(2\) than images \(1\)"),
        (asking([{"type": "image"}]), r"placeholders \(1\) than images \(0\)"),
        (asking("Q", image="data:image/png;base64,***"), "not valid base64"),
        (asking("Q", images=[None]), "given as null"),
        (asking("Q", image={"name": "a.png"}), "no 'path' or 'url'"),
        (asking("Q", image="a.png", images=["b.png"]), "both 'image' and 'images'"),
        (asking("Q", image_path="a.png"), "'image_path' seems to name an image"),
        (asking([{"type": "image", "index": 1}], images=["a.png", "b.png"]), "'index'"),
        (asking("<audio><audio>", audios=["x.wav"]), r"audio placeholders \(2\) than clips \(1\)"),
        (asking("Q", audio="x.wav", audios=["y.wav"]), "both 'audio' and 'audios'"),
        (asking("Q", image="a.png", audio_filepath="x.wav"), "'audio_filepath' seems to name an audio clip"),
        (asking("<speech>", speech="x.wav"), "rename it to 'audio'"),
        (asking("Q", file_name="x.wav"), "rename it to 'image', 'video' or 'audio'"),
        (asking([{"type": "audio", "index": 1}], audios=["x.wav", "y.wav"]), "audio parts' 'index'"),
        (asking([{"image": "a.png", "audio": "x.wav"}]), "both image and 'audio'"),
        (asking([{"type": "text", "text": "Q", "audio": "x.wav"}]), "both text and 'audio'"),
        (asking([{"input_audio": {"data": "***"}}]), "inline audio is not valid base64"),
        (answering(audio={"id": "1"}), "audio outside the content"),
        (asking([{"type": "image", "text": "Q"}], image="a.png"), "both image and 'text'"),
        (asking([{"type": "file"}]), "turn 1: content parts of type 'file'"),
        (asking("Q", rejected_response="A cat."), "preference data"),
        (asking("half \ud83d"), r"lone surrogate '\\ud83d'"),
        (asking(None), "missing or null"),
        (asking({"text": "Q"}), "the content is an object"),
        (answering(role="narrator"), "unknown role 'narrator'"),
        (answering(role=["user"]), "names the speaker"),
        (answering(images=["a.png"]), "an image outside the content"),
        (answering(role="system") | {"system": "Other."}, "they differ"),
        ({"messages": []}, "no turns"),
        ({"messages": "Q"}, "not a list of turns"),
        ({"messages": ["Q"]}, "turn 1 is a string"),
    ],
)
def test_what_cannot_be_read_faithfully_is_rejected(row, reason):
    with pytest.raises(RowError, match=reason):
        read(row)


@pytest.mark.parametrize(("result", "text"), [([], "[]"), ({}, "{}")])
def test_a_tool_that_found_nothing_says_so(result, text):
    row = asking("Q")
    row["messages"] += [{"role": "tool", "content": result}, ANSWER]
    assert read(row).turns[2].content == (text,)


def test_reasoning_is_read_or_refused_wherever_it_stands():
    def row(fields, **columns):
        return {"messages": [{"role": "user", "content": "Q"}, ANSWER | fields], **columns}

    assert read(row({"thought": "Horns.", "refusal": None})).turns[1].reasoning == "Horns."
    inline = {"content": "<think>Horns.</think>A goat."}
    assert read(row(inline, reasoning_content="Horns.")) == read(row(inline))
    for refused, key in [
        (row({}, reasoning_content="Horns."), "reasoning_content"),
        (row({"reasoning_details": [{"text": "Horns."}]}), "reasoning_details"),
    ]:
        with pytest.raises(RowError, match=f"'{key}'"):
            read(refused)
