"""Finding rows in files as people save them."""

import json
import multiprocessing
import os
import pickle
import tracemalloc

import pytest

from plait.core.errors import PlaitError, RowError
from plait.data.files import text_file
from tests.support.checkout import ROOT
from tests.support.data.opening import open_path

ANSWERS = ["plain", 'a "quote" ], {and} \\', "né 猫 🐐 \u2028 \u0a0d\u5b22", "two\nlines"]
FORMATS = ROOT.parent / "shared/data/formats"


def row(answer):
    return {"id": -1.5e-7, "seen": False, "messages": [{"role": "assistant", "content": answer}]}


def lines(answers, **style):
    return "".join(json.dumps(row(answer), ensure_ascii=False, **style) + "\n" for answer in answers)


def answers_of(dataset):
    return [dataset.conversation(index).turns[0].content[0] for index in range(len(dataset))]


def opened(tmp_path, content):
    path = tmp_path / "train.json"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return open_path(path)


STYLES = {
    "lines": lines(ANSWERS),
    "no final newline": lines(ANSWERS).rstrip(),
    "blank lines and CRLF": "\r\n" + lines(ANSWERS).replace("\n", "\r\n \t\r\n"),
    "CR": lines(ANSWERS).replace("\n", "\r"),
    "indented objects": lines(ANSWERS, indent=2),
    "array": json.dumps([row(answer) for answer in ANSWERS]),
    "indented array": "\n" + json.dumps([row(answer) for answer in ANSWERS], indent=2, ensure_ascii=False),
}


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_every_way_of_saving_gives_the_same_rows(tmp_path, style, encoding, mark):
    assert answers_of(opened(tmp_path, (mark + STYLES[style]).encode(encoding))) == ANSWERS


@pytest.mark.parametrize("style", STYLES)
def test_a_chunk_may_end_anywhere(tmp_path, monkeypatch, style):
    for units in range(1, 130):
        monkeypatch.setattr(text_file, "CHUNK_BYTES", units)
        assert answers_of(opened(tmp_path, STYLES[style])) == ANSWERS


def test_the_scan_holds_only_part_of_an_array(tmp_path):
    path = tmp_path / "large.json"
    path.write_text(json.dumps([row("x" * 10_000)] * 3000))
    tracemalloc.start()
    try:
        dataset = open_path(path)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(dataset) == 3000
    assert peak < path.stat().st_size / 3


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (b'{"messages": [', "not valid JSON at column 15"),
        (b"[1, 2]", "a list, not a JSON object"),
        (b"null", "null, not a JSON object"),
        (b'{"messages": "caf\xe9"}', "save the file as UTF-8"),
        (b'{"a":' * 100_000, "nested too deeply"),
        (b'{"id": ' + b"9" * 5000 + b"}", "too many digits"),
        (b'{"image": "a.png", "image": "b.png"}', "'image' appears twice"),
        (b'{"text": "hello"}', "only the keys 'text'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("position", [0, 1])
def test_a_bad_line_costs_only_its_row(tmp_path, line, reason, position):
    content = [lines(["good"]).encode()] * 2
    content.insert(position, line + b"\n")
    dataset = opened(tmp_path, b"".join(content))
    with pytest.raises(RowError, match=reason):
        dataset.conversation(position)
    assert len(dataset) == 3
    assert dataset.conversation(2).turns[0].content == ("good",)


def test_an_element_that_is_no_object_costs_only_its_row(tmp_path):
    dataset = opened(tmp_path, json.dumps([7, row("good")]))
    with pytest.raises(RowError, match="a number, not a JSON object"):
        dataset.conversation(0)
    assert dataset.conversation(1).turns[0].content == ("good",)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[\n{"a": "猫"} {"a": 2}]', "line 2, column 12: expecting ','"),
        ('[\n{"a": 1},\n{"a": oops}]', "line 3, column 7: expecting value"),
        ('[\n{"a": 1},\n', "line 3, column 1: the file ends too early"),
        ('[\n{"a": 1}]\n[]', "line 3, column 1: there is more text after the array"),
        ("[" * 100_000, "nested too deeply"),
        ("", "is empty"),
        ("\ufeff \n", "is empty"),
        ("[]", "is empty"),
        ('{"q": "a", "a": "b"}', "unknown format, with the keys 'q', 'a'.*'messages'.*data.columns"),
        ('{\n "images": [],\n "annotations": []\n}', "keys 'images', 'annotations'.*'messages'"),
        ("Once upon a time\n", "begins 'Once upon a time'. If it is plain text"),
        ("PAR1\x15\x04", "a truncated or damaged parquet file"),
        ("PK\x03\x04", "a zip archive"),
        ("version https://git-lfs.github.com/spec/v1\n", "a Git LFS pointer"),
    ],
    ids=lambda value: value[:30],
)
def test_an_unusable_file_is_named_with_the_cause(tmp_path, content, message):
    with pytest.raises(PlaitError, match=rf"train\.json .*{message}"):
        opened(tmp_path, content)


@pytest.mark.parametrize("pattern", ["", "*.json*", "**/[ab].json*"])
def test_files_follow_each_other_by_name(tmp_path, pattern):
    folder = tmp_path / "set [v2]"
    folder.mkdir()
    (folder / "b.json").write_text(lines(["b0"]) + "\n\n" + lines(["b1"]))
    (folder / "a.jsonl").write_text(json.dumps([row("a0")]))
    (folder / "._a.jsonl").write_bytes(b"\x00\x05\x16\x07")
    (folder / "notes.txt").write_text("not data")
    dataset = open_path(folder / pattern)
    assert answers_of(dataset) == ["a0", "b0", "b1"]
    assert dataset.locate(0) == (str(folder / "a.jsonl"), 0)
    assert dataset.locate(2) == (str(folder / "b.json"), 1)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent.json", "does not exist"),
        ("nul\0/a.json", "does not exist"),
        ("*.jsonl", "matches no file"),
        ("pipe", "not a regular file"),
        ("", "holds no JSON, .* or media file, only 'pipe'"),
    ],
)
def test_a_path_without_data_is_refused(tmp_path, name, message):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(PlaitError, match=message):
        open_path(tmp_path / name)


def test_images_start_at_the_media_root_or_else_beside_the_file(tmp_path):
    path = tmp_path / "train.jsonl"
    path.write_text(json.dumps(row("a") | {"image": "a.png"}))
    assert open_path(path).conversation(0).images == (tmp_path / "a.png",)
    with pytest.raises(PlaitError, match=r"data\.media_root: .*images is not a folder"):
        open_path(path, tmp_path / "images")
    (tmp_path / "images").mkdir()
    assert open_path(path, tmp_path / "images").conversation(0).images == (tmp_path / "images/a.png",)


def test_a_rewritten_file_is_not_read_at_stale_offsets(tmp_path):
    dataset = opened(tmp_path, lines(["a", "b"]))
    (tmp_path / "train.json").write_text(lines(["b"]))
    with pytest.raises(PlaitError, match="has changed"):
        dataset.conversation(0)


def test_a_pickled_dataset_reads_the_same_rows(tmp_path):
    assert answers_of(pickle.loads(pickle.dumps(opened(tmp_path, STYLES["array"])))) == ANSWERS


def test_a_spawned_worker_reads_the_same_rows(tmp_path):
    dataset = opened(tmp_path, STYLES["array"])
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.map(dataset.conversation, range(4)) == [dataset.conversation(index) for index in range(4)]


@pytest.mark.skipif(not FORMATS.is_dir(), reason="../shared/data/formats is absent")
@pytest.mark.parametrize(
    "name",
    [
        "llama-factory/mllm_demo.json",
        "llama-factory/mllm_audio_demo.json",
        "llava/llava_test_CQM-A.json",
        "ms-swift/chatml.jsonl",
        "ms-swift/conversations.jsonl",
    ],
)
def test_other_trainers_samples_read_in_full(name):
    dataset = open_path(FORMATS / name)
    assert {dataset.conversation(index).turns[-1].role for index in range(len(dataset))} == {"assistant"}
