"""Conversations with tools, reasoning, marks and media give the same tokens in every container."""

import json
from dataclasses import replace

import pyarrow
import pytest
from pyarrow import parquet

from plait.data.files.registry import open_rows
from plait.data.samples import SampleReader
from plait.models.registry import open_model
from plait.recipe import load_recipe
from tests.data.reading import outcomes
from tests.data.saving import CONTAINERS, as_parquet, as_tar, picture, save
from tests.support import omni as pieces
from tests.support.data.opening import open_path
from tests.support.models.conversations import FILES, SPELLINGS, draw, save_media
from tests.support.models.templates import HABITS, agent_template


def as_python_csv(rows):
    """pandas writes a cell as Python prints it."""
    return CONTAINERS["csv"]([{key: str(value) for key, value in row.items()} for row in rows])


def as_json_cells(rows):
    """`datasets` saves objects of mixed shapes with Arrow's JSON type."""

    def column(values):
        if not all(isinstance(value, list) for value in values):
            return pyarrow.array(values)
        texts = pyarrow.array([[json.dumps(each) for each in value] for value in values])
        return texts.cast(pyarrow.list_(pyarrow.string())).cast(pyarrow.list_(pyarrow.json_()))

    keys = dict.fromkeys(key for row in rows for key in row)
    table = pyarrow.table({key: column([row.get(key) for row in rows]) for key in keys})
    parquet.write_table(table, file := pyarrow.BufferOutputStream())
    return {"rows.parquet": file.getvalue().to_pybytes()}


SAVERS = CONTAINERS | {"csv from pandas": as_python_csv, "parquet of JSON": as_json_cells}


@pytest.fixture(scope="module")
def media(tmp_path_factory):
    save_media(folder := tmp_path_factory.mktemp("media"))
    return folder


@pytest.fixture(scope="module")
def tokens_in(omni):
    model = load_recipe(
        {"model": pieces.model(omni, generator=None), "data": {"path": "."}, "output": "."}
    ).model
    preprocessor = open_model(replace(model, chat_template=agent_template(HABITS[0]))).preprocessor()

    def tokens_in(file, media_root=None):
        reader = SampleReader(open_path(file, media_root), preprocessor, max_length=100_000)
        return [
            [
                (each.input_ids.tolist(), each.labels.tolist(), each.weights is None or each.weights.tolist())
                for each in reader.samples(row)
            ]
            for row in range(len(reader.dataset))
        ]

    return tokens_in


@pytest.mark.parametrize("seeds", [range(8), pytest.param(range(8, 80), marks=pytest.mark.slow)], ids=len)
@pytest.mark.parametrize("spell", SPELLINGS)
def test_drawn_conversations(tokens_in, media, tmp_path, spell, seeds):
    rows = [spell(draw(seed, tuple(FILES))) for seed in seeds]
    expected = tokens_in(save(tmp_path, SAVERS["lines"](rows)), media)
    for name, saver in SAVERS.items():
        assert tokens_in(save(tmp_path / name, saver(rows)), media) == expected, name
    # A shard holds each row's media beside its JSON.
    members = {}
    for at, (seed, row) in enumerate(zip(seeds, rows, strict=True)):
        used = {name for kind in FILES for name in draw(seed, tuple(FILES)).files(kind)}
        members |= {f"{at}.json": row} | {
            f"{at}.{name}": (media / name).read_bytes() for name in sorted(used)
        }
    assert tokens_in(save(tmp_path, {"shard.tar": as_tar(members)})) == expected


def calling(arguments, **schema):
    call = {"function": {"name": "f", "arguments": arguments}}
    turns = [{"role": "user", "content": "goat"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
    return {"messages": turns, "tools": [{"name": "f", "parameters": {"type": "object", **schema}}]}


CALLS = {
    "keys of other rows": [calling({"a": 1}, a={"type": "integer"}), calling({"b": "x"}, b={"enum": ["x"]})],
    "no arguments": [calling({}), calling({"a": {"b": 1}}), calling({"a": {}})],
    "whole numbers beside fractions": [
        calling({"a": 3, "b": [1, 2]}, minimum=0),
        calling({"a": 2.5, "b": [0.5, 7]}, minimum=0.5),
    ],
    "floats alone": [calling({"a": 3.0}, default=1.0), calling({"a": -2.0}, default=0.0)],
    "booleans and large numbers": [calling({"a": True, "b": 2**62 + 1}), calling({"a": False, "b": 0})],
    "text that looks like more": [
        calling({"a": '{"b": null}', "c": "[1]"}),
        calling({"a": "a\r\nb", "c": ""}),
    ],
}


@pytest.mark.parametrize("case", CALLS)
def test_arguments_and_schemas_keep_their_spelling(tokens_in, tmp_path, case):
    expected = tokens_in(save(tmp_path, SAVERS["lines"](CALLS[case])))
    for name, saver in SAVERS.items():
        assert tokens_in(save(tmp_path / name, saver(CALLS[case]))) == expected, name


def test_a_call_may_name_the_picture_beside_it_in_a_shard(tokens_in, media, tmp_path):
    row = calling({"path": "wide.png", "image": "wide.png"})
    row["messages"][0]["content"] = [{"type": "image", "image": "wide.png"}]
    shard = as_tar({"0.json": row, "0.png": (media / "wide.png").read_bytes()})
    assert tokens_in(save(tmp_path, {"a.tar": shard})) == tokens_in(
        save(tmp_path, SAVERS["lines"]([row])), media
    )


def chat(question="goat", answer="kite", **more):
    return {
        "messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}],
        **more,
    }


ASKED, ANSWERED = chat()["messages"]
SAID, PICTURE = {"type": "text", "text": "red"}, {"type": "image", "image": "wide.png"}
BOXES = {"ref": ["goat"], "bbox": [[1, 2, 10, 20.5]]}
# In a table, each row has an empty cell or a null for the keys of the others.
ROWS = {
    "weights": [chat(weight=2), chat(weight=0.5), chat()],
    "flags": [
        {"messages": [ASKED, ANSWERED | flag, ASKED, ANSWERED]}
        for flag in ({"loss": False}, {"loss": True}, {})
    ],
    "flags of rows": [chat(train=True), chat()],
    "template settings": [chat(chat_template_kwargs={"enable_thinking": False}), chat()],
    "boxes": [chat("<image><ref-object>", "<bbox>", images=["wide.png"], objects=BOXES), chat()],
    "system prompts": [chat(system="red"), chat(), chat(system="[1]")],
    "prompts as turns": [{"prompt": [ASKED], "completion": [ANSWERED]}] * 2,
    "a question as turns": [{"prompt": [ASKED], "answer": "kite"}] * 2,
    "an answer as turns": [{"prompt": "goat", "completion": [ANSWERED]}] * 2,
    "a question as parts": [{"prompt": [PICTURE, SAID], "response": "kite"}] * 2,
    "parts without types": [{"question": [{"image": "wide.png"}, {"text": "goat"}], "answer": "kite"}] * 2,
    "all as parts": [{"system": [SAID], "prompt": [SAID, PICTURE], "completion": [SAID]}] * 2,
    "answers that look like parts or turns": [
        {"prompt": "goat", "response": json.dumps(each)} for each in ([SAID], [ASKED, ANSWERED])
    ],
    "questions that look like lists": [
        {"prompt": json.dumps([each]), "response": "kite"}
        for each in ({"role": "cook"}, {"text": "a", "at": 1})
    ],
    "answers that look like lists": [
        {"prompt": "goat", "completion": each} for each in ("[1, 2]", '["a"]', "{}")
    ],
    "media as objects": [chat("<image>", image={"bytes": None, "path": "wide.png"})] * 2,
    "turns as columns": [{"conversations": {"from": ["human", "gpt"], "value": ["goat", "kite"]}}] * 2,
    "history": [
        {"query": "goat", "response": "kite", "history": history} for history in ([["red", "door"]], [])
    ],
    "pairs": [
        {"texts": [{"user": "goat", "assistant": "007"}], "images": names} for names in (["wide.png"], [])
    ],
    "tools in some rows": [calling({"a": 1}), chat()],
    "frames": [chat("<video>", videos=[["wide.png"] * 2]), chat()],
    "segments": [
        {"audio_filepath": "long.wav", "text": "7", **span}
        for span in ({"offset": 0.25, "duration": 0.25}, {})
    ],
}


@pytest.mark.parametrize("case", ROWS)
def test_other_layouts(tokens_in, media, tmp_path, case):
    expected = tokens_in(save(tmp_path, SAVERS["lines"](ROWS[case])), media)
    for name, saver in SAVERS.items():
        assert tokens_in(save(tmp_path / name, saver(ROWS[case])), media) == expected, name


def test_json_cells_keep_nulls_and_the_order_of_keys(tokens_in, tmp_path):
    rows = [calling({"a": None, "b": 1}), calling({"b": 1.0, "a": "x"})]
    expected = tokens_in(save(tmp_path, SAVERS["lines"](rows)))
    assert tokens_in(save(tmp_path, as_json_cells(rows))) == expected


def test_a_map_is_an_object_and_a_json_cell_may_be_bare_text(tmp_path):
    columns = {
        "map": pyarrow.array([[("a", 1)]] * 2, pyarrow.map_(pyarrow.string(), pyarrow.int64())),
        "json": pyarrow.array(["a goat", '{"a": 1'], pyarrow.json_()),
    }
    parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet")
    rows = open_rows(tmp_path / "a.parquet", "auto", "")
    assert rows.row(0) == {"map": {"a": 1}, "json": "a goat"}
    assert rows.row(1)["json"] == '{"a": 1'


def test_a_cell_of_turns_may_have_spaces_around_it_but_needs_its_commas(tmp_path):
    rows = [{"messages": f" {[ASKED, ANSWERED]} "}, {"messages": f"[{ASKED}\n {ANSWERED}]"}]
    first, second = outcomes(open_path(save(tmp_path, SAVERS["csv"]([row | {"id": 1} for row in rows]))))
    assert first == "user: goat | assistant: kite" and "write the cell as JSON" in second


def test_an_image_with_neither_bytes_nor_path_rejects_its_row(tmp_path):
    turns = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
    rows = [{"image": {"bytes": content, "path": None}, "messages": turns} for content in (picture(), None)]
    first, second = outcomes(open_path(save(tmp_path, {"a.parquet": as_parquet(rows)})))
    assert first == "user: [image]Q | assistant: A" and second.startswith("rejected: an image has no")
