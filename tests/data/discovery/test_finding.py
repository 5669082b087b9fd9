"""Which files a path, a pattern, a folder or a hub name stands for."""

import json

import pytest

from plait.core.errors import PlaitError
from plait.data.dataset import open_dataset
from plait.recipe import DataSettings, load_recipe
from tests.data.reading import contents, outcomes
from tests.data.saving import as_jsonl, as_parquet, as_tar, below, picture, save, saved_to_disk
from tests.support.data.opening import open_path

CARD = """---
configs:
- config_name: charts
  data_files:
  - {split: train, path: charts/train-*}
  - {split: validation, path: charts/held-*}
- config_name: maps
  data_files: maps/*.parquet
---
"""


def texts(*said):
    return [{"text": text} for text in said]


def read(dataset):
    return [outcome.removeprefix("document: ") for outcome in outcomes(dataset)]


def held_out(path):
    data = DataSettings(validation=path)
    return open_dataset(data.validation_sources, data, validation=True)


CARDED = {
    "README.md": CARD,
    "charts/train-0.parquet": as_parquet(texts("chart")),
    "charts/held-0.parquet": as_parquet(texts("held")),
    "maps/0.parquet": as_parquet(texts("map")),
}
SPLIT_FOLDERS = {
    "names": {"train.jsonl": as_jsonl(texts("learn")), "dev.jsonl": as_jsonl(texts("held"))},
    "folders": {"Train/a.jsonl": as_jsonl(texts("learn")), "val/a.jsonl": as_jsonl(texts("held"))},
    "training rows deeper": {
        "test.jsonl": as_jsonl(texts("held")),
        "train/a.jsonl": as_jsonl(texts("learn")),
    },
    "held rows deeper": {"train.jsonl": as_jsonl(texts("learn")), "val/a.jsonl": as_jsonl(texts("held"))},
    "shards": {
        "data/train-00000-of-00001.parquet": as_parquet(texts("learn")),
        "data/test-00000-of-00001.parquet": as_parquet(texts("held")),
    },
    "save_to_disk": {
        "dataset_dict.json": {"splits": ["train", "validation"]},
        **below("train", saved_to_disk(texts("learn"))),
        **below("validation", saved_to_disk(texts("held"))),
        "train/cache-0f.arrow": b"left by map",
    },
}


@pytest.mark.parametrize("folder", SPLIT_FOLDERS)
def test_held_out_rows_are_not_trained_on(tmp_path, folder):
    save(tmp_path, SPLIT_FOLDERS[folder])
    assert (read(open_path(tmp_path)), read(held_out(tmp_path))) == (["learn"], ["held"])
    with pytest.raises(PlaitError, match=r"has the splits .*Choose one with data\.path\.split"):
        open_path(tmp_path, split="other")


@pytest.mark.parametrize("folder", SPLIT_FOLDERS)
def test_the_split_all_takes_every_row(tmp_path, folder):
    save(tmp_path, SPLIT_FOLDERS[folder])
    assert sorted(read(open_path(tmp_path, split="all"))) == ["held", "learn"]


def test_a_card_names_subsets_and_their_splits(tmp_path):
    save(tmp_path, CARDED)
    assert read(open_path(tmp_path, subset="charts")) == ["chart"]
    assert read(open_path(tmp_path, subset="charts", split="validation")) == ["held"]
    assert read(open_path(tmp_path, subset="maps")) == ["map"]
    with pytest.raises(PlaitError, match="has the subsets 'charts', 'maps'"):
        open_path(tmp_path)


def test_a_split_of_one_file_is_refused(tmp_path):
    with pytest.raises(PlaitError, match="split chooses within a folder"):
        open_path(save(tmp_path, {"a.jsonl": as_jsonl(texts("a"))}), split="test")


@pytest.mark.parametrize("pattern", ["part-{08..10}.tar", "part-_OP_08..10_CL_.tar", "part-{0*,10}.tar"])
def test_braces_stand_for_shards(tmp_path, pattern):
    save(tmp_path, {f"part-{at:02}.tar": as_tar({"0.txt": str(at)}) for at in range(8, 12)})
    assert read(open_path(tmp_path / pattern)) == ["8", "9", "10"]


def test_a_missing_shard_is_not_passed_over(tmp_path):
    save(tmp_path, {f"{at}.tar": as_tar({"0.txt": "a"}) for at in (0, 2)})
    with pytest.raises(PlaitError, match=r"1\.tar does not exist"):
        open_path(tmp_path / "{0..2}.tar")


def test_folders_are_labels_where_there_is_no_text(tmp_path):
    save(
        tmp_path, {"train/goat/1.png": picture(1), "train/kite/2.JPG": picture(2), "test/x/3.png": picture()}
    )
    dataset = open_path(tmp_path, prompt="What?")
    assert outcomes(dataset) == [f"user: [image]What? | assistant: {label}" for label in ("goat", "kite")]
    assert contents(dataset.conversation(1).images) == [picture(2)]


@pytest.mark.parametrize(("above", "stray"), [("data/", {}), ("", {"preview.png": picture()})])
def test_held_out_pictures_are_not_trained_on(tmp_path, above, stray):
    names = ("train/goat/1.png", "train/kite/2.png", "test/door/3.png")
    save(tmp_path, {above + name: picture() for name in names} | stray)
    assert [each.rpartition(" ")[2] for each in outcomes(open_path(tmp_path))] == ["goat", "kite"]


def test_folders_with_a_list_of_transcripts_are_no_labels(tmp_path):
    save(tmp_path, {f"{at}/{at}{ending}": "A" for at in (19, 26) for ending in ("-0.flac", ".trans.txt")})
    with pytest.raises(PlaitError, match=r"'19/19\.trans\.txt' that share no media's name"):
        open_path(tmp_path)


def test_metadata_is_read_at_every_depth(tmp_path):
    save(tmp_path, {f"{name}/metadata.csv": f"file_name,text\na.png,{name}" for name in ("a", "b/c")})
    assert [each.rpartition(" ")[2] for each in outcomes(open_path(tmp_path))] == ["a", "b/c"]


COCO = {"images": [{"id": 9, "file_name": "a.png"}], "annotations": [{"image_id": 9, "caption": "A"}]}
DOWNLOADS = {
    "COCO": {
        "annotations/captions_train2017.json": COCO,
        "annotations/instances_train2017.json": COCO | {"annotations": [{"image_id": 9, "area": 4}]},
        "train2017/a.png": picture(),
    },
    "Flickr8k": {"captions.txt": "image,caption\na.png,A\n", "Images/a.png": picture()},
}


@pytest.mark.parametrize("name", DOWNLOADS)
def test_a_download_is_read_as_it_was_unpacked(tmp_path, name):
    save(tmp_path, DOWNLOADS[name])
    dataset = open_path(tmp_path)
    assert outcomes(dataset) == ["user: [image] | assistant: A"]
    assert contents(dataset.conversation(0).images) == [picture()]


def test_a_folder_of_markdown_is_text(tmp_path):
    save(tmp_path, {"a.md": "A", "README.md": "About"})
    assert read(open_path(tmp_path)) == ["A"]


def test_a_class_is_learned_by_its_name(tmp_path):
    features = {"label": {"_type": "ClassLabel", "names": ["goat", "kite"]}}
    rows = [{"image": {"bytes": picture()}, "label": label} for label in (1, -1)]
    first, second = outcomes(open_path(save(tmp_path, {"a.parquet": as_parquet(rows, features)})))
    assert (first, second) == (
        "user: [image] | assistant: kite",
        "rejected: the row has no caption, transcript or label",
    )


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("data/train.json", "path"),
        ("rows", "path"),
        ("here/rows", "path"),
        ("owner/set", "text"),
        ("https://example.invalid/a.json", "text"),
    ],
)
def test_only_what_cannot_be_a_file_is_looked_for_on_the_hub(tmp_path, text, meant):
    (tmp_path / "here").mkdir()
    settings = {"model": {"pretrained": "a/b"}, "data": {"path": text}, "output": "."}
    (source,) = load_recipe(save(tmp_path, {"recipe.json": settings})).data.sources
    assert source.path == (tmp_path / text if meant == "path" else text)


@pytest.mark.parametrize("name", ["gone.arrow", "a\0b", "\ud800"], ids=ascii)
def test_a_listed_file_that_is_absent_is_named(tmp_path, name):
    listings = {
        "state.json": json.dumps({"_data_files": [{"filename": name}]}),
        "dataset_info.json": json.dumps({"mine": {"file_name": name}}),
        "README.md": f"---\nconfigs:\n- {{config_name: mine, data_files: {json.dumps(name)}}}\n---",
    }
    for at, (file, text) in enumerate(listings.items()):
        save(tmp_path / str(at), {file: text})
        with pytest.raises(PlaitError, match=r"lacks|does not exist"):
            open_path(tmp_path / str(at), subset=None if file == "state.json" else "mine")
