"""Shards in a bucket are read as they are on a disk, once an epoch, and within the cache's bound."""

import gc
import json
import os
import random
import threading
import time
import weakref
from pathlib import Path
from unittest.mock import Mock

import pytest

from plait.core.errors import PlaitError
from plait.data.dataset import open_dataset
from plait.data.media.opening import open_media
from plait.data.remote import shard_manifests, storage
from plait.data.remote.shard_cache import local_copy
from plait.data.samples import SampleReader
from plait.recipe import DataSettings, SourceSettings
from tests.data.saving import as_jsonl, as_parquet, as_tar, gzipped, picture, save
from tests.data.test_samples import ColumnPreprocessor
from tests.support.data.servers import RCLONE, S3Server, wait_until

needs_s3 = pytest.mark.skipif(not RCLONE, reason="needs rclone, as an S3 server")


def shard(number, kind, rows=6, weight=100):
    """The pictures are never decoded, so any bytes can give them weight."""
    pairs = [
        (f"{number} {at}", picture() + random.Random(f"{number} {at}").randbytes(weight))
        for at in range(rows)
    ]
    if kind == "parquet":
        return as_parquet(
            [{"image": {"bytes": image}, "text": text} for text, image in pairs], row_group_size=2
        )
    members = {
        f"{text}.{end}": each for text, image in pairs for end, each in (("png", image), ("txt", text))
    }
    return as_tar(members) if kind == "tar" else gzipped(as_tar(members))


def shards(count, kind="tar", **options):
    return {f"{number:03}.{kind}": shard(number, kind, **options) for number in range(count)}


def opened(path, cache_gb=1.0, **source):
    data = DataSettings(SourceSettings(path, **source), cache_gb=cache_gb)
    return open_dataset(data.sources, data)


def content(dataset, index):
    row = dataset.conversation(index)
    with open_media(row.images[0]) as image:
        return row.turns, image.read()


def batches_of(dataset, size=5):
    return SampleReader(dataset, ColumnPreprocessor(), 9).batches(size, 3, shuffle=True)


def epoch(dataset):
    batches = batches_of(dataset)
    return [content(dataset, row) for step in range(batches.steps_per_epoch) for row in batches.indices(step)]


def copies():
    return list(Path(os.environ["PLAIT_CACHE"]).glob("shards/*/[0-9]*"))


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PLAIT_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def s3(tmp_path):
    (tmp_path / "set").mkdir()
    with S3Server(tmp_path) as server, server.in_use():
        yield server


@needs_s3
@pytest.mark.parametrize("count", [3, 12])
@pytest.mark.parametrize("kind", ["tar", "tar.gz", "parquet"])
def test_a_bucket_gives_the_batches_of_a_disk(tmp_path, s3, kind, count):
    save(tmp_path / "set", shards(count, kind))
    expected = epoch(opened(tmp_path / "set"))
    assert len(set(expected)) == 6 * count
    for path in (f"s3://set/{{000..{count - 1:03}}}.{kind}", f"s3://set/*.{kind}", "s3://set"):
        assert epoch(opened(path)) == expected
    assert opened("s3://set/").locate(7) == (f"s3://set/001.{kind}", 1)


@needs_s3
@pytest.mark.parametrize("kind", ["tar", "parquet"])
def test_an_epoch_reads_each_shard_once_through_a_cache_of_a_third_of_them(tmp_path, s3, kind):
    files = shards(30, kind, weight=30_000)
    save(
        tmp_path / "set",
        files | ({"sizes.json": json.dumps(dict.fromkeys(files, 6))} if kind == "tar" else {}),
    )
    total = sum(map(len, files.values()))
    assert len(set(epoch(opened("s3://set", cache_gb=total / 3e9)))) == 180
    assert total <= s3.sent <= 1.2 * total
    assert sum(file.stat().st_size for file in copies()) <= total / 3


@needs_s3
def test_shards_are_counted_once_and_again_when_they_change(tmp_path, s3):
    save(tmp_path / "set", shards(10, weight=30_000))
    assert len(opened("s3://set", cache_gb=1e-6)) == 60
    before = s3.sent
    assert len(opened("s3://set", cache_gb=1e-6)) == 60
    assert s3.sent - before < 30_000
    save(tmp_path / "set", {"004.tar": shard(4, "tar", rows=2)})
    with s3.in_use():
        assert len(opened("s3://set")) == 56


@needs_s3
def test_splits_tables_and_their_media_in_a_bucket(tmp_path, s3):
    rows = {f"{split}.jsonl": as_jsonl([{"image": "a b.png", "text": split}]) for split in ("train", "test")}
    save(tmp_path / "set", rows | {"a b.png": picture()})
    for split in (None, "test"):
        assert epoch(opened("s3://set", split=split)) == epoch(opened(tmp_path / "set", split=split))


@needs_s3
def test_the_next_window_is_fetched_before_its_turn(tmp_path, s3):
    files = shards(20)
    save(tmp_path / "set", files | {"sizes.json": json.dumps(dict.fromkeys(files, 6))})
    dataset = opened("s3://set")
    batches = batches_of(dataset, size=6)
    assert [len(batches.blocks_ahead(step, 20)) for step in (0, 3, 4, 8, 19)] == [8, 8, 16, 8, 4]
    for block in batches.blocks_ahead(4, 20):
        dataset.fetch_early(block.start)
    needed = {f"{row // 6:03}.tar" for step in range(16) for row in batches.indices(step)}
    wait_until(lambda: {file.name for file in copies()} == needed)


@needs_s3
@pytest.mark.parametrize(("room", "fetched"), [(30, 0), (50, 1)])
def test_fetching_ahead_leaves_room_for_every_source(tmp_path, s3, room, fetched):
    files = shards(20)
    save(tmp_path / "set", files | {"sizes.json": json.dumps(dict.fromkeys(files, 6))})
    sources = [SourceSettings(f"s3://set/0{tens}{{0..9}}.tar") for tens in (0, 1)]
    dataset = open_dataset(sources, DataSettings(sources[0], cache_gb=room * len(files["000.tar"]) / 1e9))
    dataset.fetch_early(0)
    wait_until(lambda: "plait-fetch" not in {thread.name for thread in threading.enumerate()})
    assert len(copies()) == fetched

    in_order = SampleReader(dataset, ColumnPreprocessor(), 9).batches(6, 3, shuffle=False)
    assert [row for step in range(20) for row in in_order.indices(step)] == list(range(120))
    assert [block.start // 6 for block in in_order.blocks_ahead(4, 20)] == list(range(16))


@needs_s3
def test_a_worker_that_served_an_earlier_run_sees_a_changed_shard(tmp_path, s3):
    save(tmp_path / "set", shards(1))
    dataset = opened("s3://set/000.tar")
    content(dataset, 0)
    save(tmp_path / "set", {"000.tar": shard(7, "tar", weight=9000)})
    dataset.arrive()
    assert content(dataset, 0) == content(opened(tmp_path / "set"), 0)


@pytest.mark.parametrize("lacking", ["rows/b.jsonl", "media/1.tar"])
def test_a_worker_needs_every_file_and_every_archive_of_media(tmp_path, lacking):
    save(tmp_path / "rows", {f"{name}.jsonl": as_jsonl([{"image": "0.png", "text": name}]) for name in "ab"})
    save(tmp_path / "media", {f"{at}.tar": as_tar({f"{at}.png": picture()}) for at in range(2)})
    dataset = opened(tmp_path / "rows", media_root=tmp_path / "media" / "{0..1}.tar")
    dataset.arrive()
    (tmp_path / lacking).unlink()
    with pytest.raises(PlaitError, match=f"{lacking} does not exist there"):
        dataset.arrive()


@needs_s3
def test_a_copy_in_use_is_never_dropped(tmp_path, s3):
    save(tmp_path / "set", shards(3))
    with local_copy("s3://set/000.tar", 1):
        for name in ("001", "002"):
            with local_copy(f"s3://set/{name}.tar", 1):
                assert sorted(file.stem for file in copies()) == ["000", name]


@pytest.mark.slow
@needs_s3
def test_an_outage_is_waited_out(tmp_path, s3):
    files = shards(10)
    save(tmp_path / "set", files | {"sizes.json": json.dumps(dict.fromkeys(files, 6))})
    dataset = opened("s3://set")
    s3.stop()
    restart = threading.Thread(target=lambda: (time.sleep(2), s3.serve()))
    restart.start()
    assert epoch(dataset) == epoch(opened(tmp_path / "set"))
    restart.join()


@needs_s3
def test_faults_of_the_store_are_named_and_reject_no_row(tmp_path, s3):
    save(
        tmp_path / "set", shards(2) | {"cut.tar": shard(2, "tar")[:1500], "cut.parquet": b"PAR1 and no more"}
    )
    for path, message in {
        "s3://set/{000..002}.tar": "s3://set/002.tar does not exist",
        "s3://set/*.tgz": "matches no file",
        "s3://set/other": "is no folder",
        "s3://set/cut.tar": "s3://set/cut.tar is a truncated or damaged tar",
        "s3://set/cut.parquet": "s3://set/cut.parquet is a truncated or damaged parquet",
    }.items():
        with pytest.raises(PlaitError, match=message):
            opened(path)
    s3.settings["AWS_SECRET_ACCESS_KEY"] = "wrong"
    with s3.in_use(), pytest.raises(PlaitError, match="credentials"):
        opened("s3://set/000.tar")


@needs_s3
@pytest.mark.slow
def test_a_server_that_stays_down_is_named(s3, monkeypatch):
    for module in (storage, shard_manifests):
        monkeypatch.setattr(module, "OPENING_PATIENCE_SECONDS", 2)
    s3.stop()
    with pytest.raises(PlaitError, match=f"could not be read for {storage.OPENING_PATIENCE_SECONDS:g} s"):
        opened("s3://set/000.tar")


def test_a_store_outlives_the_cache_that_a_fork_empties():
    store = weakref.ref(storage._store("s3://set/a"))
    type(store()).clear_instance_cache()
    gc.collect()
    assert store() is not None


@pytest.mark.parametrize("denial", [FileNotFoundError, PermissionError])
def test_a_denial_is_believed_at_once_only_before_the_run(monkeypatch, denial):
    monkeypatch.setattr(storage, "_store", lambda url: None)
    assert storage.ask("s3://set/a", Mock(side_effect=[denial, b"a"]), storage.PATIENCE_SECONDS) == b"a"
    with pytest.raises(storage.Absent):
        storage.ask("s3://set/a", Mock(side_effect=[denial, b"a"]), storage.OPENING_PATIENCE_SECONDS)


MANIFESTS = {
    "sizes.json": lambda sizes: sizes,
    "_info.json": lambda sizes: {
        "splits": {"train": {"filenames": [*sizes], "shard_lengths": [*sizes.values()]}}
    },
    "wids-meta.json": lambda sizes: {
        "shardlist": [{"url": f"x/{k}", "nsamples": v} for k, v in sizes.items()]
    },
}


@pytest.mark.parametrize("name", MANIFESTS)
def test_with_a_manifest_no_shard_is_opened_before_its_turn(tmp_path, name):
    files = shards(10)
    expected = epoch(opened(save(tmp_path / "plain", files).parent))
    manifest = {name: json.dumps(MANIFESTS[name](dict.fromkeys(files, 6)))}
    save(tmp_path / "set", dict.fromkeys(files, b"not yet") | manifest)
    datasets = [opened(tmp_path / "set" / pattern) for pattern in ("", "{000..009}.tar", "*.tar")]
    save(tmp_path / "set", files)
    assert [epoch(dataset) for dataset in datasets] == [expected] * 3


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (5, r"000.tar has 6 rows, where 5 were expected"),
        *((bad, "whole number") for bad in (-1, 1.5, None, [6])),
    ],
)
def test_a_wrong_manifest_is_named(tmp_path, rows, message):
    files = shards(10)
    save(tmp_path, files | {"sizes.json": json.dumps(dict.fromkeys(files, rows))})
    with pytest.raises(PlaitError, match=message):
        opened(tmp_path).conversation(0)


def test_a_shard_that_the_manifest_omits_is_still_read(tmp_path):
    files = shards(10)
    save(tmp_path / "set", files | {"sizes.json": json.dumps(dict.fromkeys([*files][1:], 6))})
    assert len(opened(tmp_path / "set")) == 60
