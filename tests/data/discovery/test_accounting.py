"""Each file is trained on, held out or named, and no file or row is in both training and validation."""

import os
import random
import re
from pathlib import Path

import pytest

from plait.core.errors import PlaitError
from plait.data import cache
from plait.data.dataset import open_datasets
from plait.data.discovery import row_splits
from plait.recipe import DataSettings, SourceSettings
from tests.data.discovery.test_hub import card, publish, split  # noqa: F401
from tests.data.reading import outcomes
from tests.data.remote.test_shards import needs_s3, own_cache, s3  # noqa: F401
from tests.data.saving import as_arrow, as_csv, as_jsonl, as_parquet, as_tar, gzipped, picture, save

SAVERS = {
    "jsonl": as_jsonl,
    "json": list,
    "jsonl.gz": lambda rows: gzipped(as_jsonl(rows)),
    "csv": as_csv,
    "parquet": lambda rows: as_parquet(rows, row_group_size=2),
    "arrow": as_arrow,
    "tar": lambda rows: as_tar({f"{at}.json": row for at, row in enumerate(rows)}),
}


def own_names(names):
    """Files of two rows each, whose text is the file's name."""
    return {
        name: SAVERS.get(Path(name).name.lstrip(".").partition(".")[2], as_jsonl)([{"text": name}] * 2)
        for name in names
    }


def opened(path, validation=None, **source):
    return open_datasets(DataSettings(SourceSettings(path, **source), validation=validation))


def said(dataset):
    return [outcome.rpartition(": ")[2] for outcome in outcomes(dataset)]


def files(dataset):
    return " ".join(dict.fromkeys(said(dataset)))


def unread(dataset, folder):
    return {each.file.removeprefix(f"{folder}/") for each in dataset.account.unread if each.rows is None}


@pytest.mark.parametrize(
    ("trained", "held_out", "named"),
    [
        ("train.jsonl", "held_out.jsonl", ""),
        ("train.jsonl", "Hold-Out.csv", "predictions.jsonl"),
        ("trainset.jsonl", "valset.jsonl", "testset.jsonl"),
        ("train.jsonl", "testA.jsonl testmini.jsonl", ""),
        ("trainval.jsonl", "test.jsonl", ""),
        ("cocotrain.jsonl", "cocoval.jsonl", "cocotest.jsonl"),
        ("trn.jsonl", "validate.jsonl", "tst.jsonl"),
        ("训练集.jsonl", "验证集.jsonl", "测试集.jsonl"),
        ("contest.jsonl interval.jsonl", "evals/a.jsonl", ""),
        ("qa.jsonl", "qa_test_v2.jsonl", ""),
        ("sft.jsonl", "mmmu_val_hard.jsonl", ""),
        ("coco_train_qa.jsonl", "gqa_test_hard.jsonl", ""),
        ("eval/train.jsonl", "eval/test.jsonl", ""),
        ("training/a.jsonl", "training/val.jsonl", ""),
        ("web_dev/train.jsonl", "web_dev/test.jsonl", ""),
        ("split=train/0.parquet", "split=test/0.parquet", ""),
        ("a.jsonl more/b.parquet more/c/d.csv", "more/c/dev.csv", "e.jsonl.zst .f.jsonl g.xlsx"),
        ("0.tar more/1.tar", "val/0.tar", "0.parquet"),
    ],
)
def test_names_tell_the_splits(tmp_path, trained, held_out, named):
    save(tmp_path, own_names(f"{trained} {held_out} {named}".split()))
    (alone,), (training, validation) = opened(tmp_path), opened(tmp_path, tmp_path)
    assert (files(alone), files(training), files(validation)) == (trained, trained, held_out)
    assert unread(alone, tmp_path) == {*held_out.split(), *named.split()}
    assert unread(training, tmp_path) == {*named.split()}


def test_plain_english_in_a_name_holds_nothing_out(tmp_path):
    names = (
        "blood_test_reports.jsonl football_stats.json maths.jsonl notice.csv web_dev_qa.jsonl more/b.jsonl"
    )
    save(tmp_path, own_names(names.split()))
    (dataset,) = opened(tmp_path)
    assert files(dataset) == names
    assert list(dataset.account.lines_of_read()) == [
        f"Read for data.path: 12 rows from 6 files in {tmp_path}/: {names.replace(' ', ', ')}"
    ]
    (warning,) = dataset.account.warnings()
    assert "'blood_test_reports.jsonl', 'web_dev_qa.jsonl'" in warning


@pytest.mark.parametrize(
    ("doubtful", "others"),
    [
        ("extra.jsonl", "train.jsonl"),
        ("raw/all.jsonl", "train.jsonl test.jsonl"),
        ("trainval.jsonl", "train.jsonl val.jsonl"),
        ("blood_test.jsonl", "maths.jsonl"),
        ("valid.jsonl", "invalid.jsonl"),
        ("llava_test_hard.jsonl", "llava_instruct.jsonl"),
    ],
)
def test_names_that_leave_it_open_stop_the_run(tmp_path, doubtful, others):
    save(tmp_path, own_names([doubtful, *others.split()]))
    with pytest.raises(PlaitError, match=rf"whether to train on '{doubtful}'.* in data\.path"):
        opened(tmp_path)
    assert doubtful in said(opened(tmp_path, split="all")[0])


@pytest.mark.parametrize("data", ["train.jsonl", "data/train.jsonl", "data/0.parquet"])
def test_files_that_hold_no_rows_are_only_named(tmp_path, data):
    others = {"counts.json": {"cats": 3}, "logs/loss.csv": "step,loss\n1,2\n", "metadata.json": {"text": "x"}}
    save(
        tmp_path,
        own_names([data]) | others | {"more/empty.jsonl": "", "README.md": "About", "notes.txt": "a"},
    )
    (dataset,) = opened(tmp_path)
    assert (files(dataset), unread(dataset, tmp_path)) == (data, {*others, "more/empty.jsonl", "notes.txt"})


def test_what_a_list_of_files_omits_is_named(tmp_path):
    listings = {
        "dataset_info.json": {"a": {"file_name": "a.jsonl"}},
        "README.md": card(data_files=[split("train", "a.jsonl")]),
    }
    for at, (name, listing) in enumerate(listings.items()):
        save(folder := tmp_path / str(at), own_names(["a.jsonl", "more/b.jsonl"]) | {name: listing})
        assert unread(opened(folder)[0], folder) == {"more/b.jsonl"}


def test_a_folder_that_a_pattern_passes_over_is_named(tmp_path):
    save(tmp_path / "set", own_names(["a.jsonl", "more/b.jsonl"]))
    assert unread(opened(tmp_path / "set" / "*")[0], tmp_path / "set") == {"more/"}


def test_a_wildcard_that_catches_several_splits_gives_one(tmp_path):
    save(tmp_path, own_names(["extra.jsonl", "train.jsonl", "val.jsonl"]))
    pattern = tmp_path / "*.jsonl"
    assert unread(opened(pattern)[0], tmp_path) == {"val.jsonl"}
    assert list(map(files, opened(pattern, pattern))) == ["extra.jsonl train.jsonl", "val.jsonl"]
    assert files(opened(tmp_path / "{train,val}.*")[0]) == "train.jsonl val.jsonl"
    assert len(opened(pattern, split="all")[0]) == 6


def test_a_set_that_is_all_held_out_is_trained_on_only_if_asked(tmp_path):
    save(tmp_path, own_names(["test.jsonl", "train.jsonl.zst"]))
    with pytest.raises(PlaitError, match=r"has the splits 'test'\. Choose one with data\.path\.split"):
        opened(tmp_path)
    assert (
        files(opened(tmp_path, split="test")[0]) == files(opened(tmp_path / "test.jsonl")[0]) == "test.jsonl"
    )


def test_the_split_of_a_coco_image_is_its_captions(tmp_path):
    images = [{"id": at, "file_name": "a.png", "split": name} for at, name in enumerate(["val", "train"])]
    captions = [{"image_id": at, "caption": str(at)} for at in range(2)]
    file = save(tmp_path, {"a.json": {"images": images, "annotations": captions}})
    assert list(map(said, opened(file, file))) == [["1"], ["0"]]


def pictures(names):
    return {name: picture(at) for at, name in enumerate(names.split())}


@pytest.mark.parametrize(
    ("trained", "others"),
    [
        ("train/cat/a.png train/dog/b.png", "test/cat/c.png pred/d.png"),
        ("seg_train/seg_train/cat/a.png seg_train/seg_train/dog/b.png", "seg_test/seg_test/cat/c.png"),
        ("cat/a.png dog/b.png", "test/c.png"),
        ("car/a.png train/b.png", ""),
        ("invalid/a.png valid/b.png", ""),
        ("Not_Valid/a.png Valid/b.png", "test/c.png"),
        ("train/invalid/a.png train/valid/b.png", "valid/invalid/c.png valid/valid/d.png"),
        ("bullet_train/a.png dog/b.png test_tube/c.png", ""),
        ("train/test/a.png train/train/b.png", "val/train/c.png"),
    ],
)
def test_folders_of_pictures_are_splits_or_labels(tmp_path, trained, others):
    save(tmp_path, pictures(f"{trained} {others}"))
    (dataset,) = opened(tmp_path)
    assert said(dataset) == [Path(name).parent.name for name in trained.split()]
    assert unread(dataset, tmp_path) == {*others.split()}


def test_pictures_in_a_folder_of_no_split_stop_the_run_unless_they_are_for_validation(tmp_path):
    save(tmp_path, pictures("train/cat/a.png train/dog/b.png mine/goat/c.png mine/kite/d.png"))
    with pytest.raises(PlaitError, match="whether to train on 'mine/goat', 'mine/kite'"):
        opened(tmp_path)
    assert list(map(said, opened(tmp_path, tmp_path / "mine"))) == [["cat", "dog"], ["goat", "kite"]]


def test_pictures_may_name_their_own_splits(tmp_path):
    save(tmp_path, pictures("train_1.png test_1.png") | {"train_1.txt": "cat", "test_1.txt": "dog"})
    assert list(map(said, opened(tmp_path, tmp_path))) == [["cat"], ["dog"]]


def test_pictures_that_no_metadata_file_covers_are_named(tmp_path):
    save(tmp_path, pictures("a/a.png b/b.png") | {"a/metadata.csv": "file_name,text\na.png,cat\n"})
    assert unread(opened(tmp_path)[0], tmp_path) == {"b/b.png"}


def test_pictures_beside_a_table_that_names_none_are_pointed_out(tmp_path):
    save(tmp_path, pictures("cat/a.png dog/b.png") | own_names(["more.jsonl"]))
    (warning,) = opened(tmp_path)[0].account.warnings()
    assert f"the 2 media in {tmp_path}, such as 'cat/a.png'" in warning
    save(tmp_path, {"captions.jsonl": as_jsonl([{"image": "cat/a.png", "text": "cat"}])})
    assert not list(opened(tmp_path)[0].account.warnings())


@pytest.mark.parametrize("line", ["dog/b", "images/dog/b.png 1"])
def test_a_list_of_held_out_pictures_stops_the_run(tmp_path, line):
    save(tmp_path, pictures("images/cat/a.png images/dog/b.png") | {"meta/test.txt": f"{line}\n"})
    with pytest.raises(PlaitError, match=r"test\.txt lists media that may be held out"):
        opened(tmp_path)
    assert said(opened(tmp_path, split="all")[0]) == ["cat", "dog"]


def test_a_damaged_file_further_down_stops_the_run(tmp_path):
    save(tmp_path, own_names(["a.jsonl"]) | {"more/b.json": '[{"text": "b"}, {"te'})
    with pytest.raises(PlaitError, match=r"b\.json"):
        opened(tmp_path)


def test_one_json_object_may_hold_a_list_for_each_split(tmp_path):
    file = save(tmp_path, {"a.json": {name: [{"text": name}] for name in ("test", "train", "val")}})
    training, validation = opened(file, file)
    assert (said(training), said(validation)) == (["train"], ["val"])
    assert list(training.account.warnings()) == [f"Not read (in the split 'test'): 1 row of {file}"]


@pytest.mark.parametrize("name", ["more", "rows"])
@pytest.mark.parametrize("row", [{"text": "b"}, {"Text": "b"}])
def test_a_second_list_of_rows_in_a_json_object_is_not_passed_over(tmp_path, monkeypatch, name, row):
    monkeypatch.setattr(cache, "LEAST_BYTES_TO_KEEP_INDEX", 0)
    about = {"licenses": [{"id": 1, "name": "free"}], "data": [{"id": 1, "text": "a"}]}
    assert said(opened(save(tmp_path, {"a.json": about}))[0]) == ["a"]
    file = save(tmp_path, {"b.json": about | {name: [row]}})
    with pytest.raises(PlaitError, match=f"in the splits 'data', '{name}'"):
        opened(file)
    assert [said(opened(file, split=each)[0]) for each in ("data", "all")] == [["a"], ["a", "b"]]


def test_a_json_objects_lists_are_held_out_by_the_words_that_files_are(tmp_path):
    file = save(tmp_path, {"a.json": {name: [{"text": name}] for name in ("data", "holdout", "test_hard")}})
    assert list(map(said, opened(file, file))) == [["data"], ["holdout"]]


@pytest.mark.parametrize("ending", ["csv", "parquet"])
def test_a_column_that_looks_like_the_split_stops_the_run(tmp_path, ending):
    rows = [{"text": "a", "Subset": "train"}] * 500
    assert len(opened(save(tmp_path, {f"a.{ending}": SAVERS[ending](rows)}))[0]) == 500
    file = save(tmp_path, {f"b.{ending}": SAVERS[ending]([*rows, {"text": "b", "Subset": "test"}])})
    with pytest.raises(PlaitError, match=r"data\.columns: \{split: subset\}"):
        opened(file)
    assert [len(opened(file, columns={"split": each})[0]) for each in ("subset", None)] == [500, 501]


@pytest.mark.parametrize("ending", ["jsonl", "parquet"])
def test_the_split_may_lie_inside_a_column(tmp_path, ending):
    rows = [{"text": name, "meta": {"split": name}} for name in ("test", "train")]
    file = save(tmp_path, {f"a.{ending}": SAVERS[ending](rows)})
    assert said(opened(file, columns={"split": "meta.split"})[0]) == ["train"]


MARKED = [
    {"text": str(at), "Split": name}
    for at, name in enumerate(["test", "train", "val", "Train ", None, "restval", "test"])
]


def check_marked(path):
    (alone,), (training, validation) = opened(path), opened(path, path)
    assert (said(alone), said(training), said(validation)) == (["1", "3", "4", "5"],) * 2 + (["2"],)
    assert [alone.locate(at)[1] for at in range(4)] == [1, 3, 4, 5]
    assert [(each.reason, each.rows) for each in training.account.unread] == [("in the split 'test'", 2)]
    assert said(opened(path, split="test")[0]) == ["0", "6"]
    assert said(opened(path, path, split="all")[0]) == ["0", "1", "3", "4", "5", "6"]
    assert len(opened(path, columns={"split": None})[0]) == 7


@pytest.mark.parametrize("ending", SAVERS)
def test_a_split_column_is_obeyed(tmp_path, ending):
    check_marked(save(tmp_path / "set", {f"rows.{ending}": SAVERS[ending](MARKED)}))
    check_marked(tmp_path / "set")


@needs_s3
@pytest.mark.parametrize("ending", ["jsonl", "parquet", "tar"])
def test_a_split_column_is_obeyed_in_a_bucket(tmp_path, s3, ending):  # noqa: F811
    save(tmp_path / "set", {f"rows.{ending}": SAVERS[ending](MARKED)})
    check_marked("s3://set")


def test_a_split_column_may_have_another_name_or_hold_classes(tmp_path):
    rows = [{"text": "a", "part": 1}, {"text": "b", "part": 0}]
    features = {"part": {"_type": "ClassLabel", "names": ["train", "test"]}}
    file = save(tmp_path, {"a.parquet": as_parquet(rows, features)})
    assert said(opened(file, columns={"split": "part"})[0]) == ["b"]


@pytest.mark.parametrize("names", [("test",), ("easy", "hard"), ("train", "fold"), (0, 1)])
def test_a_column_that_shows_no_rows_to_be_for_training_stops_the_run(tmp_path, names):
    file = save(tmp_path, {"a.jsonl": as_jsonl([{"text": f"in {name}", "split": name} for name in names])})
    with pytest.raises(PlaitError, match=r"are in the splits .*data\.path\.split"):
        opened(file)
    assert said(opened(file, split=str(names[-1]))[0]) == [f"in {names[-1]}"]


def test_one_held_out_row_among_thousands_is_not_trained_on(tmp_path, monkeypatch):
    rows = [{"text": "learn"}] * 1777 + [{"text": "held", "split": "test"}] + [{"text": "learn"}] * 1000
    file = save(tmp_path, {"a.jsonl": as_jsonl(rows)})
    assert said(opened(file)[0]) == ["learn"] * 2777
    monkeypatch.setattr(row_splits, "LEAST_BYTES_TO_KEEP_INDEX", 0)
    assert outcomes(opened(file)[0])[1777].startswith("rejected: the row is in the split 'test'")


def test_one_metadata_file_or_archive_may_hold_the_folders_of_two_splits(tmp_path):
    names = {"train/a.png": "cat", "test/b.png": "dog"}
    media = pictures(" ".join(names))
    save(
        tmp_path / "a",
        media | {"metadata.csv": as_csv([{"file_name": k, "text": v} for k, v in names.items()])},
    )
    save(tmp_path / "b", {"0.tar": as_tar(media | {k.replace("png", "txt"): v for k, v in names.items()})})
    for folder in (tmp_path / "a", tmp_path / "b"):
        assert list(map(said, opened(folder, folder))) == [["cat"], ["dog"]]


@pytest.mark.parametrize("path", ["set", "set/*.jsonl", "set/{train,mine}.jsonl"])
@pytest.mark.parametrize("name", ["set/mine.jsonl", "set/../set/mine.jsonl", "link.jsonl", "linked/m*"])
def test_a_validation_file_leaves_the_training_files(tmp_path, path, name):
    save(tmp_path / "set", own_names(["train.jsonl", "mine.jsonl"]))
    (tmp_path / "link.jsonl").symlink_to("set/mine.jsonl")
    (tmp_path / "linked").symlink_to("set")
    training, validation = opened(tmp_path / path, tmp_path / name)
    assert (files(training), files(validation), training.account.unread) == ("train.jsonl", "mine.jsonl", [])


@pytest.mark.parametrize("name", ["", "train.jsonl"])
def test_a_set_of_one_split_cannot_serve_both(tmp_path, name):
    save(tmp_path, own_names(["train.jsonl"]))
    with pytest.raises(PlaitError, match=r"data\.validation takes every row of"):
        opened(tmp_path / name, tmp_path)


def test_a_copy_of_a_validation_row_is_rejected_in_any_container(tmp_path):
    one, other = picture(1, file_format="BMP"), picture(2, file_format="BMP")
    rows = [
        {"image": name, "text": text} for name, text in (("a.bmp", "cat"), ("b.bmp", "cat"), ("a.bmp", "pet"))
    ]
    training = save(tmp_path, {"a.jsonl": as_jsonl(rows), "a.bmp": one, "b.bmp": other, "copy.bmp": one})
    copies = {
        "v.csv": as_csv([{"image": "copy.bmp", "text": "cat"}]),
        "v.parquet": as_parquet([{"image": {"bytes": one}, "text": "cat"}]),
        "v.tar": as_tar({"0.bmp": one, "0.txt": "cat"}),
    }
    for name, content in copies.items():
        first, *rest = outcomes(opened(training, save(tmp_path, {name: content}))[0])
        assert first.startswith(f"rejected: the row is also in data.validation, as row 0 of '{name}'")
        assert rest == ["user: [image] | assistant: cat", "user: [image] | assistant: pet"]


def test_a_hub_set_names_the_files_that_were_never_fetched(publish, server):  # noqa: F811
    names = ["train.parquet", "test.parquet", "extra.parquet"]
    publish(own_names(names) | {"README.md": card(data_files=[split("train", names[0])])})
    (dataset,) = opened("owner/set")
    assert {Path(each.file).name for each in dataset.account.unread} == {*names[1:]}
    assert not any(name.endswith("extra.parquet") for name in server.asked)


@pytest.mark.parametrize(
    "names", ["Train.jsonl Test.jsonl", "trainset.jsonl valset.jsonl", "train.csv heldout.csv"]
)
def test_a_hub_set_holds_out_what_datasets_does_not_know(publish, names):  # noqa: F811
    publish(own_names(names.split()))
    assert list(map(files, opened("owner/set", "owner/set"))) == names.split()


@needs_s3
def test_a_shard_that_a_buckets_manifest_omits_is_read(tmp_path, s3):  # noqa: F811
    save(tmp_path / "set", own_names(["0.tar", "1.tar", "a.jsonl"]) | {"sizes.json": {"1.tar": 2}})
    (dataset,) = opened("s3://set")
    assert (files(dataset), unread(dataset, "s3://set")) == ("1.tar 0.tar", {"a.jsonl", "sizes.json"})


_FOLDERS = ("", "", "", "", "data/", "train/", "val/", "more/deep/", "web_dev/", "__old/")
_FOR_TRAINING = (
    "a",
    "b",
    "maths",
    "train",
    "train-01",
    "trainset",
    "qa_train",
    "blood_test_reports",
    "state",
)
_HELD_OUT = ("val", "valset", "test", "testA", "held_out", "dev-01", "Validation", "eval")
_ENDINGS = (*SAVERS, "jsonl", "jsonl", "parquet", "jsonl.zst", "xlsx")
_REFUSALS = re.compile(
    "leave it open|has the splits|takes every row|holds no JSON|is no folder|state.json cannot be read"
)


def check_random_set(seed, folder, location):
    """Gives whether it was read, and not refused."""
    draw = random.Random(seed)
    stems = draw.sample(_FOR_TRAINING, draw.randint(1, 3)) + draw.sample(_HELD_OUT, draw.randint(0, 2))
    held = {f"{draw.choice(_FOLDERS)}{stem}.{draw.choice(_ENDINGS)}": stem in _HELD_OUT for stem in stems}
    path = location(own_names(held))
    one = f"{path}/{draw.choice(list(held))}"
    try:
        training, *others = opened(path, draw.choice([None, path, type(path)(one)]))
    except PlaitError as error:
        if not _REFUSALS.search(str(error)):
            raise
        return False
    trained, validated = {*said(training)}, {name for each in others for name in said(each)}
    named = {
        name.split(folder, 1)[1].split("/", folder == "/snapshots/")[-1] for name in unread(training, "?")
    }
    assert sorted([*trained, *validated, *named]) == sorted(held), seed
    assert not any(map(held.get, trained)), seed
    assert sum(each.rows for each in training.account.read) == 2 * len(trained | validated), seed
    return True


def test_files_in_are_trained_on_or_held_out_or_named(tmp_path):
    def check(seed):
        folder = tmp_path / str(seed)
        return check_random_set(seed, f"{folder}{os.sep}", lambda saved: save(folder, saved) and folder)

    assert sum(map(check, range(200))) > 80


@needs_s3
def test_files_in_a_bucket_are_trained_on_or_held_out_or_named(tmp_path, s3):  # noqa: F811
    def check(seed):
        url = f"s3://set/{seed}"
        return check_random_set(
            seed, f"{url}/", lambda saved: save(tmp_path / "set" / str(seed), saved) and url
        )

    assert sum(map(check, range(16))) > 6


def test_files_on_the_hub_are_trained_on_or_held_out_or_named(publish):  # noqa: F811
    def check(seed):
        name = f"hf://datasets/owner/set@v{seed}"
        return check_random_set(seed, "/snapshots/", lambda saved: publish(saved, f"v{seed}") or name)

    assert sum(map(check, range(40))) > 12
