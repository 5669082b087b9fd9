"""What a row says about learning is what its samples learn, in every layout and container."""

import json
from itertools import groupby

import pytest

from plait.core.errors import RowError
from plait.core.sample.preprocessor import UNSUPERVISED
from plait.data.dataset import open_dataset
from plait.data.samples import SampleReader
from plait.models.registry import open_model
from plait.recipe import load_recipe
from plait.reporting.rows import show_rows
from tests.data.saving import as_arrow, as_csv, as_jsonl, as_parquet, as_tar, picture, save

END = "<end_of_utterance>"
BOTH = [(f"goat{END}", 1), (f"kite{END}", 1)]
LAST = BOTH[1:]


def chat(first=(), asking=(), **row):
    """Two exchanges. `first` has more keys for the first answer, and `asking` for the first question."""
    turns = [
        {"role": "user", "content": "red", **dict(asking)},
        {"role": "assistant", "content": "goat", **dict(first)},
        {"role": "user", "content": "door"},
        {"role": "assistant", "content": "kite"},
    ]
    return {"messages": turns, **row}


def answer(content, **marks):
    return {
        "messages": [{"role": "user", "content": "red"}, {"role": "assistant", "content": content, **marks}]
    }


def text(words, **marks):
    return {"type": "text", "text": words, **marks}


def detail(first, last, **marks):
    return {"begin_offset": first, "end_offset": last, **marks}


def recipe_of(tiny, path, *overrides, **source):
    model, data = {"pretrained": str(tiny / "untied")}, {"path": {"path": str(path), **source}}
    return load_recipe({"model": model, "data": data, "output": "."}, overrides)


@pytest.fixture(scope="module")
def preprocessor(tiny):
    return open_model(recipe_of(tiny, ".").model).preprocessor()


@pytest.fixture
def learned(tiny, preprocessor, tmp_path):
    """Each run of learned tokens in a file's last row, with its weight."""

    def read(row, *overrides, files=None, **source):
        files = files or {"rows.jsonl": as_jsonl([row])}
        save(tmp_path, {"a.png": picture(), **files})
        data = recipe_of(tiny, tmp_path / next(iter(files)), *overrides, **source).data
        reader = SampleReader.of(open_dataset(data.sources, data), preprocessor, data)
        return [run for sample in reader.samples(len(reader.dataset) - 1) for run in runs(sample)]

    def runs(sample):
        def weight(at):
            return (sample.labels[at] != UNSUPERVISED) * (1 if sample.weights is None else sample.weights[at])

        for each, run in groupby(range(len(sample.labels)), weight):
            if each:
                yield preprocessor.decode(sample.labels[list(run)]).strip(), each

    return read


SWITCHES = ("loss", "train", "training", "trainable", "has_loss", "loss_mask", "step_loss_mask", "Train")
WEIGHTS = ("weight", "loss_weight", "loss_scale", "lossWeight")


@pytest.mark.parametrize("key", SWITCHES + WEIGHTS)
def test_every_spelling_of_true_and_false_is_obeyed(learned, key):
    for value in (False, 0, 0.0, "false", "False", "FALSE", " no", "0", "0.0"):
        assert learned(chat({key: value})) == LAST, value
    for value in (True, 1, 1.0, "true", "True", "yes", "1", None, ""):
        assert learned(chat({key: value})) == BOTH, value


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (chat({"masked": True}), LAST),
        (chat({"masked": "False"}), BOTH),
        (chat({"weight": 0.5}), [(f"goat{END}", 0.5), *LAST]),
        (chat({"loss": True, "loss_scale": "2"}), [(f"goat{END}", 2), *LAST]),
        (chat({"loss": False, "loss_scale": 2}), LAST),
        (chat({"weight": 0.5}, loss_weight=3), [(f"goat{END}", 1.5), (f"kite{END}", 3)]),
        (chat(asking={"loss_weight": 0.0}), BOTH),
        (chat(asking={"step_loss_mask": 1}), BOTH),
        (chat(asking={"train": True}), [(f"red{END}", 1), *BOTH]),
        (chat(loss_mask=[0, 0, 0, 1]), LAST),
        (chat(loss_mask="[False, True]"), LAST),
        (chat(loss_weights=[None, 2]), [BOTH[0], (f"kite{END}", 2)]),
        (chat(loss_scale="last_round"), LAST),
        (chat(loss_scale="default"), BOTH),
        (chat(mask="User"), BOTH),
        (chat(attention_mask=[1] * 9, label="no"), BOTH),
        (chat(mask="Assistant"), [(f"red{END}", 1), (f"door{END}", 1)]),
        (chat({"constraints": 2}, mask="masks/7.dat", hearing_loss=True, train_id=7), BOTH),
        (answer([text("goat ", train=False), text("kite")]), LAST),
        (answer([text("goat", loss_weight=2), text(" kite", loss=0)], weight=2), [("goat", 4), (END, 2)]),
        (answer([text("goat", weight=2)]), [(f"goat{END}", 2)]),
        (
            answer([text("goat ", train=False), text("goat "), text("kite", train=False)]),
            [("goat", 1), (END, 1)],
        ),
        (answer("goat kite", train_detail=[detail(0, 4, train=False), detail(5, 8, train=True)]), LAST),
        (answer("goat kite", training_detail=[detail(5, 8, train="true")]), LAST),
        (
            {
                "texts": [
                    {"user": "red", "assistant": "goat", "loss": 0},
                    {"user": "door", "assistant": "kite"},
                ]
            },
            LAST,
        ),
        ({"conversation": [{"input": "red", "output": "goat", "weight": 2}]}, [(f"goat{END}", 2)]),
        ({"history": [["red", "goat"]], "query": "door", "response": "kite", "loss_mask": [0, 1]}, LAST),
    ],
)
def test_marks_on_turns_parts_and_rows(learned, row, expected):
    assert learned(row) == expected


@pytest.mark.parametrize(
    "row",
    [
        chat(),
        {"texts": [{"user": "red", "assistant": "goat"}]},
        {"instruction": "red", "output": "goat"},
        {"text": "red goat"},
        {"image": "a.png", "caption": "goat"},
        {"texts": ["red", None, "goat"], "images": [None, "a.png", None]},
        {"text_list": ["red", "goat"], "image_info": []},
    ],
)
def test_a_row_of_any_layout_has_a_weight(learned, row):
    assert learned(row | {"loss_weight": 0.25}) == [(words, 0.25) for words, _ in learned(row)]
    with pytest.raises(RowError, match="marked as not to be learned"):
        learned(row | {"train": "false"})
    with pytest.raises(RowError, match="'loss_mask'"):
        learned(row | {"loss_mask": [1] * 9})


def test_a_turns_notes_may_agree_with_the_default_or_be_left_out(learned):
    assert (
        learned(chat({"metadata": {"loss": True, "training_run": 7}}, {"metadata": {"loss": False}})) == BOTH
    )
    assert learned(chat({"metadata": {"loss": 2.3}}), columns={"messages.metadata": None}) == BOTH


def test_a_weight_beside_a_caption_must_be_explained(learned):
    row = {"image": "a.png", "caption": "goat", "weight": 40}
    with pytest.raises(RowError, match="say which in data"):
        learned(row)
    assert learned(row, columns={"weight": None}) == [(f"goat{END}", 1)]
    assert learned(row, columns={"loss_weight": "weight"}) == [(f"goat{END}", 40)]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (chat({"loss": "maybe"}), "turn 2: 'loss' is 'maybe', not true or false"),
        (chat({"train": 0.5}), "not true or false"),
        *(
            (chat({"weight": each}), "not a weight")
            for each in (-1, "nan", "inf", 1e39, 10**400, [1], "heavy")
        ),
        (chat({"loss": True, "train": False}), "disagree"),
        (chat({"weight": 2, "loss_scale": 3}), "disagree"),
        (chat({"mask": 1}), "'mask' seems to say what is learned"),
        (chat({"use_for_training": False}), "seems to say"),
        (chat({"metadata": {"loss": False}}), "'metadata.loss' seems to say"),
        (chat({"Meta": '{"weight": 0.5}'}), "'meta.weight' seems to say"),
        (chat({"label": False}), "bad answer"),
        (chat({"label": "False"}), "bad answer"),
        (chat(label="false"), "bad answer.*data.columns"),
        *((chat(**{key: [0, 1]}), "seems to say") for key in ("weights", "masks", "is_train", "loss_flags")),
        *((chat(**{key: [3]}), "seems to say") for key in ("train_turns", "masked_turns", "ignore_turns")),
        (chat(calc_loss=False), "seems to say"),
        (chat({"tool_calls": [{"function": {"name": "zoom"}, "loss": False}]}), "give it to its turn"),
        (chat(train_on_inputs=True), "seems to say.*data.columns"),
        (chat(loss=2.31), "not true or false.*data.columns"),
        (chat(loss_scale="react"), "not a weight"),
        (chat(mask=[0, 0, 0, 1]), "whether 1 is learned"),
        (chat(loss_mask=[0, 1, 1]), r"each turn \(4\) or each answer \(2\)"),
        (chat(loss_mask=[0, 0]), "every answer is marked"),
        (answer([text("goat", train=False), text("kite", train=False)]), "every answer is marked"),
        (answer([text("goat", loss_span=[0, 2])]), "seems to say"),
        (answer([text("goat"), {"type": "image", "image": "a.png", "train": False}]), "only a part of text"),
        (answer("goat", train_detail=[detail(0, 2, train=True), detail(2, 3, train=False)]), "overlap"),
        (answer("goat", train_detail=[detail(0, 9, train=True)]), "outside"),
        (answer("goat", train_detail=[detail(0, 3)]), "needs"),
    ],
)
def test_a_mark_that_is_not_understood_rejects_the_row(learned, row, reason):
    with pytest.raises(RowError, match=reason):
        learned(row)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("rows.json", json.dumps),
        ("rows.csv", as_csv),
        ("rows.parquet", as_parquet),
        ("rows.arrow", as_arrow),
        ("rows.tar", lambda rows: as_tar({f"{at}.json": row for at, row in enumerate(rows)})),
    ],
)
def test_the_container_changes_no_mark(learned, name, write):
    """A table gives each row and turn the keys of all the others, as nulls or empty cells."""
    rows = [chat({"loss": False}, train=True, weight=0.5), chat({"weight": 2.0}, loss_mask=[1, 0]), chat()]
    expected = [[(f"kite{END}", 0.5)], [(f"goat{END}", 2)], BOTH]
    for at, wanted in enumerate(expected):
        assert learned(None, files={f"{at}{name}": write([*rows, rows[at]])}) == wanted


def test_supervise_last_learns_only_the_last_answer(learned):
    assert learned(chat(), supervise="last") == LAST
    assert learned(chat({"weight": 1}, {"train": True}, weight=2), supervise="last") == [(f"kite{END}", 2)]
    with pytest.raises(RowError, match="every answer is marked"):
        learned(chat(loss_mask=[1, 0]), supervise="last")
    with pytest.raises(RowError, match="no answers"):
        learned({"text": "goat"}, supervise="last")


def test_marks_outrank_supervise_all(learned):
    row = chat({"loss": False}, {"content": [text("red ", loss=False), text("cello")]})
    words = "".join(words for words, _ in learned(row, supervise="all"))
    assert [word for word in ("red", "cello", "goat", "door", "kite") if word in words] == [
        "cello",
        "door",
        "kite",
    ]


def test_a_long_row_is_cut_after_masked_answers_too(learned):
    turns = [*chat({"loss": False})["messages"], *chat({"weight": 3})["messages"]]
    whole = learned({"messages": turns})
    assert whole == [*LAST, (f"goat{END}", 3), *LAST]
    for length in range(20, 60, 3):
        assert learned({"messages": turns}, "data.overlong=split", f"data.max_length={length}") == whole


def test_data_show_gives_the_weights(tiny, tmp_path, capsys):
    save(tmp_path, {"rows.jsonl": as_jsonl([chat({"weight": 0.1}), chat({"weight": 0})])})
    recipe = recipe_of(tiny, tmp_path / "rows.jsonl")
    show_rows(recipe, None, as_json=False)
    shown = capsys.readouterr().out
    assert shown.count(f"goat{END}]]*0.1") == shown.count(f"goat{END}]]") == 1
    show_rows(recipe, None, as_json=True)
    weighted, masked = map(json.loads, capsys.readouterr().out.splitlines())
    assert [each for each, _ in groupby(weighted["weights"])] == [0, 0.1, 0, 1, 0]
    assert "weights" not in masked
