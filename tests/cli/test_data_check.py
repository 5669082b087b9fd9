import json

import pytest
import yaml
from typer.testing import CliRunner

import plait
from plait.cli.main import app
from plait.data.shapes_file import read_shapes
from plait.reporting.tally import cause_of
from tests.support.tiny import read_lines, recipe


@pytest.fixture
def file(tiny, tmp_path):
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe(tiny, tmp_path / "run", data="bad_rows")))
    return tmp_path / "recipe.yaml"


def run(*arguments):
    return CliRunner().invoke(app, ["data", *map(str, arguments)], catch_exceptions=False)


def test_the_report_names_each_bad_row_and_shows_each_part(file, tiny):
    result = run("check", file, f"data.validation={tiny / 'two_rows.jsonl'}")
    assert result.stdout.startswith(f"Read for data.path: 7 rows from {tiny / 'bad_rows.jsonl'}\n")
    assert "data.path: 7 rows, 4 accepted, 3 rejected" in result.stdout
    assert "data.validation: 2 rows, 2 accepted, 0 rejected" in result.stdout
    for phrase in (
        "row 2: the image",
        "cut.png",
        "row 4",
        "absent.png",
        "row 5",
        "\nvision: ",
        "\nbackbone: ",
        "round-robin",
    ):
        assert phrase in result.stdout


def test_a_terminal_gets_a_progress_bar_beside_the_json(file, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    result = run("check", file, "--json")
    assert "7/7" in result.stderr
    assert json.loads(result.stdout)["rows"] == 7


def test_workers_find_what_one_process_finds(file):
    assert json.loads(run("check", file, "data.workers=2", "--json").stdout) == plait.check_data(file)


@pytest.mark.parametrize("name", ["shapes.jsonl", "new/shapes.jsonl.gz"])
def test_the_shapes_are_those_of_the_rows_shown(file, tmp_path, name):
    overrides = [
        "data.max_length=60",
        "data.overlong=split",
        f"data.path={{path: {rows_of(file)}, supervise: all}}",
    ]
    plait.check_data(file, shapes=tmp_path / name)
    report = plait.check_data(file, overrides, shapes=tmp_path / name)
    shown = [json.loads(line) for line in run("show", file, *overrides, "--json").stdout.splitlines()]
    shapes = read_shapes(tmp_path / name)
    assert [shape.tokens for shape in shapes] == [len(line["input_ids"]) for line in shown]
    assert [shape.supervised for shape in shapes] == [
        sum(label != -100 for label in line["labels"]) for line in shown
    ]
    assert (
        sum(not shape.continues for shape in shapes) == report["accepted"] < report["samples"] == len(shapes)
    )
    backbone = report["lengths"]["backbone"]
    assert backbone["tokens"] == sum(shape.tokens for shape in shapes)
    for each in backbone["histogram"]:
        assert each["samples"] == sum(each["from"] <= shape.tokens <= each["to"] for shape in shapes)


def test_a_simulation_from_the_shapes_equals_one_from_the_rows(file, tmp_path):
    overrides = [
        "data.max_length=60",
        "data.overlong=split",
        "train.global_batch=4",
        "parallel.strategy=orchmllm",
        "train.precision=bf16",
    ]
    overrides.append(f"data.path={{path: {rows_of(file).replace('bad_rows', 'mixed')}, supervise: all}}")
    plait.check_data(file, overrides, shapes=tmp_path / "shapes")
    listed = plait.simulate(file, [*overrides, f"data.shapes={tmp_path / 'shapes'}"], cluster="h100:2")
    assert listed == plait.simulate(file, overrides, cluster="h100:2")


def rows_of(file):
    return yaml.safe_load(file.read_text())["data"]["path"]


def test_the_shapes_and_the_rejected_share_follow_the_weights(file, tiny, tmp_path):
    row = read_lines(tiny / "no_image.jsonl")[0]
    rows = [row | {"images": [f"{number}.png"]} for number in range(5)] + [row] * 5
    (tmp_path / "half.jsonl").write_text("".join(json.dumps(each) + "\n" for each in rows))
    (tmp_path / "long.jsonl").write_text((tiny / "one_row.jsonl").read_text() * 30)
    sources = [
        {"path": str(tmp_path / "half.jsonl"), "weight": 3},
        {"path": str(tmp_path / "long.jsonl"), "weight": 1},
    ]
    report = plait.check_data(
        file, [f"data.path={json.dumps(sources)}", f"data.media_root={tiny}"], shapes=tmp_path / "s"
    )
    assert [(each["share"], each["rejected"]) for each in report["sources"]] == [(0.75, 5), (0.25, 0)]
    assert report["rejected_share"] == 0.375
    assert [bool(shape.items) for shape in read_shapes(tmp_path / "s")] == [False] * 15 + [True] * 10
    ((count, examples),) = [(cause["rows"], cause["examples"]) for cause in report["causes"]]
    assert (count, [example["row"] for example in examples]) == (5, [0, 1, 2])


def test_one_picture_among_texts_is_an_imbalance_that_balancing_removes(file, tiny):
    report = plait.check_data(file, [f"data.path={tiny / 'one_image.jsonl'}", "parallel.devices=2"])
    (vision,) = [each for each in report["imbalance"] if each["part"] == "vision"]
    assert (vision["ranks"], vision["dealt"]) == (2, 2.0)
    assert 1 <= vision["balanced"] < 1.4


def test_with_every_row_rejected_it_fails_and_writes_no_shapes(file, tmp_path):
    with pytest.raises(plait.PlaitError, match=r"every row is rejected.*data\.max_length"):
        run("check", file, "data.max_length=2", "--shapes", tmp_path / "shapes")
    assert [path.name for path in tmp_path.iterdir()] == [file.name]


def test_the_shapes_replace_no_other_kind_of_file(file):
    before = file.read_text()
    with pytest.raises(plait.PlaitError, match="is not a shapes file"):
        plait.check_data(file, shapes=file)
    assert file.read_text() == before


def test_a_cause_is_a_reason_without_its_particulars():
    assert cause_of("the row's image \"it's.png\" or 'b\\'.png' has 1,200 MP3 frames of UTF-8") == (
        "the row's image … or … has N MP3 frames of UTF-8"
    )
