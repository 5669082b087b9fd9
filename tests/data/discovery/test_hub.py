"""A hub name gives the files and splits that Hugging Face's `datasets` gives."""

import hashlib
import json
from pathlib import Path
from urllib.parse import quote

import pytest

from plait.core.errors import PlaitError
from plait.data.discovery.find import find_files
from plait.data.discovery.splits import Selection
from tests.data.reading import outcomes
from tests.data.saving import as_bytes, as_csv, as_jsonl, as_parquet, as_tar, picture
from tests.support.data.opening import open_path


def card(**config):
    return f"---\n{json.dumps({'configs': [{'config_name': 'default', **config}]})}\n---\n"


def split(name, path):
    return {"split": name, "path": path}


# Each has its card, the files of each split as `datasets` 5.2 lists them, and the files that it leaves out.
LAYOUTS = {
    "shards": (
        None,
        {
            "train": "data/train-00000-of-00002.parquet data/train-00001-of-00002.parquet",
            "test": "data/test-00000-of-00001.parquet",
            "train_sft": "data/train_sft-00000-of-00001-9f3a.parquet",
        },
        "train.parquet data/extra.parquet",
    ),
    "names": (
        None,
        {"train": "b/train_2.jsonl train.jsonl a.train.jsonl", "validation": "valid.jsonl dev.jsonl"},
        "extra.jsonl pretrain.jsonl TRAIN_3.jsonl",
    ),
    "folders outrank names": (
        None,
        {"train": "train/a.csv train/test_tubes.csv x/my_train/c.csv", "test": "test2017/train.csv"},
        "train.csv validation.csv",
    ),
    "no split is named": (None, {"train": "a.jsonl b/c.jsonl b/d/e.json contest.jsonl"}, "config.json"),
    "the commonest format": (None, {"train": "deep/a.parquet deep/b.parquet"}, "summary.json notes.txt"),
    "parquet wins a tie": (None, {"train": "a.parquet"}, "a.jsonl a.csv"),
    "hidden files": (None, {"train": "a.jsonl"}, ".b.jsonl .cache/c.jsonl __MACOSX/d.jsonl"),
    "tar shards": (None, {"train": "set-train-0.tar set-train-1.tar", "test": "set-test-0.tar"}, "info.json"),
    "text": (None, {"train": "wiki.train.txt", "test": "wiki.test.txt"}, ""),
    "two stars": (
        card(data_files=[split("train", "data/**/*.parquet")]),
        {"train": "data/a.parquet data/b/c.parquet"},
        "d.parquet data/__e/f.parquet",
    ),
    "two stars first": (card(data_files="**/*.parquet"), {"train": "a.parquet b/c.parquet"}, ""),
    "one star": (card(data_files="data/*.parquet"), {"train": "data/a.parquet"}, "data/b/c.parquet"),
    "listed files are for training": (
        card(data_files=["z.jsonl", "test.jsonl", "none-*.jsonl"]),
        {"train": "z.jsonl test.jsonl"},
        "train.jsonl",
    ),
    "the card's splits": (
        card(data_files=[split("train", ["b/*", "test-[01].jsonl"]), split("hard", "train.jsonl")]),
        {"train": "b/a.jsonl test-0.jsonl", "hard": "train.jsonl"},
        "test-2.jsonl",
    ),
    "listed files of two formats": (
        card(data_files=["a.jsonl", "b.parquet"]),
        {"train": "a.jsonl b.parquet"},
        "",
    ),
    "a folder": (
        card(data_dir="en"),
        {"train": "en/train.jsonl", "test": "en/test.jsonl"},
        "en/other.jsonl de/train.jsonl",
    ),
    "a folder and files": (card(data_dir="en", data_files="a*.jsonl"), {"train": "en/a.jsonl"}, "a.jsonl"),
    "a card without files": (card(), {"train": "train/a.jsonl", "validation": "val/a.jsonl"}, "b.jsonl"),
}


def files_of(layout):
    readme, splits, others = LAYOUTS[layout]
    savers = {".parquet": as_parquet, ".csv": as_csv, ".tar": lambda rows: as_tar({"0.txt": rows[0]["text"]})}
    names = " ".join([*splits.values(), others]).split()
    files = {name: savers.get(Path(name).suffix, as_jsonl)([{"text": name}]) for name in names}
    return files | ({"README.md": readme} if readme else {})


@pytest.fixture
def publish(server, tmp_path, monkeypatch):
    """Serves files as owner/set, through as much of the hub's interface as a download needs."""
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.partition("/{repo_id}")
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", "".join([server.url, *template[1:]]))

    def publish(files, revision="main"):
        commit, api, tree = hashlib.sha1(revision.encode()).hexdigest(), "api/datasets/owner/set", []
        for name, content in zip(files, map(as_bytes, files.values()), strict=True):
            headers = {"ETag": hashlib.sha1(content).hexdigest(), "X-Repo-Commit": commit}
            tree.append({"type": "file", "path": name, "size": len(content), "oid": headers["ETag"]})
            server.files[f"datasets/owner/set/resolve/{commit}/{name}"] = (
                lambda request, content=content, headers=headers: request.reply(200, content, headers)
            )
        about = json.dumps({"id": "owner/set", "sha": commit, "siblings": [{"rfilename": n} for n in files]})
        server.files |= {f"{api}/revision/{each}": about for each in (revision, quote(revision, safe=""))}
        server.files[f"{api}/tree/{commit}"] = json.dumps(tree)

    return publish


def found(name, split=None, subset=None):
    files = find_files(name, Selection("data.path", subset, split, for_validation=False))
    return " ".join(each.path.as_posix().partition("/snapshots/")[2].partition("/")[2] for each in files)


def fetched(server):
    return {name.split("/", 5)[-1] for name in server.asked if "/resolve/" in name}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_split_has_the_files_that_datasets_gives(publish, layout):
    publish(files_of(layout))
    splits = LAYOUTS[layout][1]
    assert found("owner/set") == splits["train"]
    assert {name: found("owner/set", name) for name in splits} == splits
    with pytest.raises(PlaitError, match="has the splits"):
        found("owner/set", "other")


def test_only_the_wanted_split_is_fetched(publish, server):
    publish(files_of("shards") | {"README.md": card(data_files=[split("train", "data/train-*")])})
    assert found("owner/set") == LAYOUTS["shards"][1]["train"]
    assert fetched(server) == {"README.md", *LAYOUTS["shards"][1]["train"].split()}


def test_media_that_the_listed_rows_name_are_fetched_too(publish, server):
    rows = as_jsonl([{"image": "images/a.png", "caption": "A"}])
    publish({"README.md": card(data_files="train-*"), "train-0.jsonl": rows, "images/a.png": picture()})
    assert open_path("owner/set").conversation(0).images[0].read_bytes() == picture()


@pytest.mark.parametrize(
    ("written", "revision"),
    [
        ("v2", "v2"),
        ("refs/pr/12", "refs/pr/12"),
        ("refs/convert/parquet", "refs/convert/parquet"),
        ("~parquet", "refs/convert/parquet"),
        ("my%2Fbranch", "my/branch"),
    ],
)
def test_a_revision_may_have_slashes(publish, written, revision):
    publish({f"en/{name}/0.parquet": as_parquet([{"text": name}]) for name in ("train", "test")}, revision)
    name = f"hf://datasets/owner/set@{written}"
    for inside in ("", "/en", "/en/", "/en/train/*.parquet", "/en/train/**/0.parquet"):
        assert found(name + inside) == "en/train/0.parquet"
    assert found(name, "test", "en") == "en/test/0.parquet"


def test_a_file_that_the_card_names_must_exist(publish):
    publish({"README.md": card(data_files=["a.jsonl", "b.jsonl"]), "a.jsonl": '{"text": "a"}'})
    with pytest.raises(PlaitError, match=r"owner/set lacks b\.jsonl"):
        found("owner/set")


def test_a_yaml_file_outranks_the_readme(publish):
    own = card(data_files="b.jsonl").strip("-\n")
    publish({"README.md": card(data_files="a.jsonl"), ".huggingface.yaml": own, "a.jsonl": "", "b.jsonl": ""})
    assert found("owner/set") == "b.jsonl"


CAPTION = [{"file_name": "a.png", "text": "A"}]
PICTURES = {"a.png": picture(), "b.png": picture(1)}
WITH_MEDIA = {
    "an image folder": {
        **{f"{top}/{name}": each for top in ("train", "test") for name, each in PICTURES.items()},
        "train/metadata.csv": as_csv(CAPTION),
        "test/metadata.csv": as_csv(CAPTION * 2),
    },
    "a table beside more pictures": {"rows.jsonl": as_jsonl([{"image": "a.png", "text": "A"}]), **PICTURES},
    "a table beside more archives": {
        "rows.jsonl": as_jsonl([{"image": "a.png", "text": "A"}]),
        **{f"{name[0]}.tar": as_tar({name: each}) for name, each in PICTURES.items()},
    },
    "pictures with their texts": {"a.png": picture(), "a.txt": "A"},
    "shards with their descriptions": {
        "0.tar": as_tar({"0.png": picture(), "0.txt": "A"}),
        "0.parquet": as_parquet([{"url": "a"}]),
        "0_stats.json": {},
    },
}


@pytest.mark.parametrize("layout", WITH_MEDIA)
def test_media_keep_their_text(publish, layout):
    publish(WITH_MEDIA[layout])
    assert outcomes(open_path("owner/set")) == ["user: [image] | assistant: A"]


def test_a_shard_that_opens_with_its_pictures_is_not_left_out(publish):
    members = {f"{at}.{kind}": "A" for kind in ("png", "txt") for at in range(9)}
    publish({"0.tar": as_tar(members), "1.tar": as_tar(dict(sorted(members.items()))), "notes.json": {}})
    assert found("owner/set") == "0.tar 1.tar"


def test_llamafactorys_list_of_files_is_followed(publish):
    entries = {name: {"file_name": f"{name}.jsonl"} for name in "ab"}
    publish({"dataset_info.json": entries, "a.jsonl": "", "b.jsonl": ""})
    assert found("owner/set", subset="b") == "b.jsonl"


def test_an_unknown_name_is_told_so(publish):
    with pytest.raises(PlaitError, match="owner/other is no file or folder here, and cannot be fetched"):
        open_path("owner/other")
