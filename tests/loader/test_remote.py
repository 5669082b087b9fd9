"""Training from a Dask cluster or a bucket equals training from the disk, bit for bit, through faults."""

import json
import os
import subprocess
import time

import pytest

from tests.data.saving import as_tar, save
from tests.support.command import assert_one_clear_message, plait
from tests.support.data.servers import RCLONE, DaskCluster, S3Server, closed_port
from tests.support.running import WHOLE, Running
from tests.support.tiny import read_lines, recipe

SHARDS, STEPS = 24, 42
needs_s3 = pytest.mark.skipif(not RCLONE, reason="needs rclone, as an S3 server")


@pytest.fixture(scope="module")
def home(tiny, tmp_path_factory):
    """Shards of good rows and of rows that fail early and late, a recipe, and its run from the disk."""
    folder, files = tmp_path_factory.mktemp("remote"), {}
    rows = [row for name in ("mixed", "bad_rows") for row in read_lines(tiny / f"{name}.jsonl")]
    rows = [row for row in rows if "absent.png" not in row.get("images", ())]
    for number in range(SHARDS):
        members = {}
        for at in range(7):
            row = rows[(7 * number + at) % len(rows)]
            members[f"{at}.json"] = json.dumps({"messages": row["messages"]})
            members |= {
                f"{at}.{n}.png": (tiny / name).read_bytes() for n, name in enumerate(row.get("images", ()))
            }
        files[f"{number:02}.tar"] = as_tar(members)
    save(folder / "set", files | {"sizes.json": json.dumps(dict.fromkeys(files, 7))})
    settings = recipe(tiny, folder / "local")
    settings["data"] = {"path": str(folder / "set"), "workers": 1, "max_rejected": 0.5}
    settings["train"] = {"global_batch": 4, "steps": STEPS, "lr": 1e-3, "precision": "fp32"}
    whole = dict.fromkeys(("vision", "backbone"), WHOLE)
    settings["parallel"] |= {"devices": 2, "strategy": "orchmllm", "microbatch_tokens": 256, "layout": whole}
    (folder / "recipe.json").write_text(json.dumps(settings))
    # A profile that another test has left would change the schedule, and so the rounding.
    result = plait("train", folder / "recipe.json", PLAIT_CACHE=str(folder / "cache"))
    assert result.returncode == 0, result.stderr
    return folder


def outcome(run):
    metrics = [
        (line["loss"], line["grad_norm"], line["samples"]) for line in read_lines(run / "metrics.jsonl")
    ]
    rejected = [
        (os.path.split(line["file"])[1], line["row"], line["reason"])
        for line in read_lines(run / "rejected.jsonl")
    ]
    assert len(metrics) == STEPS
    assert rejected
    return metrics, rejected, (run / "model" / "model.safetensors").read_bytes()


def train(home, run, overrides, environment, fault=None):
    """The fault strikes after the third step."""

    def steps():
        return (run / "metrics.jsonl").read_text().count("\n") if (run / "metrics.jsonl").exists() else 0

    environment = {"PLAIT_CACHE": str(run.parent / "cache")} | environment
    keys = f"output={run}", *overrides
    with Running.train(home / "recipe.json", *keys, fresh=False, **environment) as running:
        if fault:
            running.until(lambda: steps() >= 3, 300)
            assert 3 <= steps() < STEPS - 8, running.errors
            fault()
        return subprocess.CompletedProcess([], running.end(300), "", running.errors)


def assert_equals_local(home, run, result):
    assert (result.returncode, result.stderr) == (0, "")
    assert outcome(run) == outcome(home / "local")


@pytest.mark.slow
@pytest.mark.parametrize("tls", [False, True], ids=["tcp", "tls"])
def test_a_cluster_that_loses_a_worker(home, tmp_path, tls):
    with DaskCluster(tmp_path, tls=tls) as dask:
        first, _ = dask.add_worker(), dask.add_worker()
        result = train(home, tmp_path / "run", [f"data.scheduler={dask.address}"], dask.settings, first.kill)
    assert_equals_local(home, tmp_path / "run", result)


@needs_s3
@pytest.mark.slow
def test_a_bucket_whose_server_restarts(home, tmp_path):
    total = sum(file.stat().st_size for file in (home / "set").iterdir())
    with S3Server(home) as s3:

        def restart():
            s3.stop()
            time.sleep(3)
            s3.serve()

        # Too small to fetch ahead, so the run needs the server while it is down.
        overrides = ["data.path=s3://set/{00..23}.tar", f"data.cache_gb={0.8 * total / 1e9:f}"]
        result = train(
            home, tmp_path / "run", overrides, s3.settings | {"PLAIT_CACHE": str(tmp_path)}, restart
        )
    assert_equals_local(home, tmp_path / "run", result)
    print(f"The epoch read {s3.sent / total:.2f} times the shards' bytes.")
    assert s3.sent <= 1.2 * total


@needs_s3
@pytest.mark.slow
def test_two_machines_of_a_cluster_fetch_each_shard_once_between_them(home, tmp_path):
    with S3Server(home) as s3, DaskCluster(tmp_path) as dask:
        for host in ("127.0.0.1", "127.0.0.2"):
            dask.add_worker(host, PLAIT_CACHE=str(tmp_path / host), **s3.settings)
        overrides = ["data.path=s3://set", f"data.scheduler={dask.address}"]
        result = train(
            home, tmp_path / "run", overrides, s3.settings | {"PLAIT_CACHE": str(tmp_path / "ranks")}
        )
    assert_equals_local(home, tmp_path / "run", result)
    fetched = [file.parts[-4] for file in tmp_path.glob("*/shards/*/*.tar")]
    assert set(fetched) == {"127.0.0.1", "127.0.0.2"}
    assert SHARDS <= len(fetched) <= 1.2 * SHARDS


@pytest.mark.slow
def test_losing_every_worker_stops_the_run(home, tmp_path):
    with DaskCluster(tmp_path) as dask:
        worker, lost = dask.add_worker(), []

        def lose():
            worker.kill()
            lost.append(time.monotonic())

        result = train(home, tmp_path / "run", [f"data.scheduler={dask.address}"], {}, lose)
    print(f"The run stopped {time.monotonic() - lost[0]:.0f} s after the loss.")
    assert_one_clear_message(result, dask.address, "no usable worker")


@pytest.mark.slow
def test_a_wrong_address_stops_the_run(home, tmp_path):
    with closed_port() as port:
        result = train(home, tmp_path / "run", [f"data.scheduler=127.0.0.1:{port}"], {})
    assert_one_clear_message(result, f"127.0.0.1:{port} cannot be reached")


@pytest.mark.slow
def test_data_check_on_a_cluster(home, tmp_path):
    command = "data", "check", home / "recipe.json", "--json"
    with DaskCluster(tmp_path) as dask:
        dask.add_worker()
        remote = plait(*command, f"data.scheduler={dask.address}")
        assert dask.tasks_run() == 1
    assert json.loads(remote.stdout) == json.loads(plait(*command).stdout)
