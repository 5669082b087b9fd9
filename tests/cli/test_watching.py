"""Traces, trackers, callbacks and the report, from one run on two ranks."""

import html
import json
import os
import re
import shutil
import subprocess
from unittest import mock

import numpy as np
import pytest

import plait
from plait.recipe import plain_recipe
from plait.reporting import trackers
from plait.reporting.page.advice import advise
from plait.reporting.page.findings import read_findings
from plait.training.output.trace import idle_shares
from tests.support.settings import SETTINGS
from tests.support.tiny import read_lines, recipe

CHROMIUM = shutil.which("chromium")
MARKUP = "<img src=x onerror=alert(1)>{{ 7 * 7 }}"
STEPS = 8


class Enough(Exception):
    pass


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    """Stopped by a callback and resumed. Gives its folder and the steps that the callbacks saw."""
    folder, seen = tmp_path_factory.mktemp("watched"), []
    bad = {
        "images": [f"</script>{MARKUP}.png"],
        "messages": read_lines(tiny / "mixed.jsonl")[0]["messages"][:2],
    }
    bad["messages"][0]["content"] = "goat"
    (folder / f"{MARKUP}.jsonl").write_text((tiny / "mixed.jsonl").read_text() + json.dumps(bad))
    settings = recipe(tiny, folder / MARKUP) | {"monitor": {"trackers": ["tensorboard", "wandb"]}}
    settings["data"] |= {"path": str(folder / f"{MARKUP}.jsonl"), "media_root": str(tiny)}
    keys = ["train.steps=5000", "train.lr=0.01", "train.lr_schedule=constant", "parallel.devices=2"]
    keys += ["parallel.strategy=orchmllm", "parallel.layout.backbone.dp=2", "monitor.profile_steps=[2]"]

    def stop(step):
        if step.step == 3:
            raise Enough

    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    offline |= {f"WANDB_{kind}_DIR": str(folder) for kind in ("CACHE", "CONFIG", "DATA")}
    with mock.patch.dict(os.environ, offline):
        with pytest.raises(Enough):
            plait.train(settings, keys, callbacks=[seen.append, stop])
        stopped = len(read_lines(folder / MARKUP / "metrics.jsonl"))
        plait.train(settings, [*keys, f"train.steps={stopped + STEPS}"], callbacks=[seen.append])
    return folder / MARKUP, seen, stopped


def test_a_callback_that_raises_stops_the_run_with_its_step_saved(run):
    output, seen, stopped = run
    lines = read_lines(output / "metrics.jsonl")
    assert [(each.step, each.loss) for each in seen] == [
        (each["step"], each["loss"]) for each in lines[:3] + lines[stopped:]
    ]
    assert (seen[0].total_steps, seen[-1].total_steps) == (5000, stopped + STEPS)


def test_tensorboard_has_each_step_once(run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    logged = EventAccumulator(str(run[0] / "tensorboard")).Reload().Scalars("loss")
    expected = {line["step"]: line["loss"] for line in read_lines(run[0] / "metrics.jsonl")}
    assert len(logged) == len(expected) and {each.step: each.value for each in logged} == pytest.approx(
        expected
    )


def test_wandb_goes_on_in_one_run(run):
    files = sorted(run[0].glob("wandb/offline-run-*/*.wandb"))
    assert len(files) == 2 and files[0].name == files[1].name
    assert repr(run[1][-1].loss).encode() in files[1].read_bytes()


def test_a_tracker_that_is_not_installed_is_named_at_once(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(trackers, "find_spec", lambda _: None)
    with pytest.raises(plait.PlaitError, match="pip install wandb"):
        plait.train(recipe(tiny, tmp_path / "run"), ["monitor.trackers=wandb"])
    assert not (tmp_path / "run").exists()


def test_the_profiler_records_its_window_on_each_rank(run):
    for rank in range(2):
        events = json.loads((run[0] / "profiler" / f"rank-{rank}.json").read_text())["traceEvents"]
        assert any("mm" in event["name"] for event in events)


def test_the_trace_has_the_same_passes_measured_and_predicted(run):
    trace = json.loads((run[0] / "trace.json").read_text())
    assert trace["plait"]["step"] == run[2] + STEPS - 1
    spans = [each for each in trace["traceEvents"] if each.get("cat") in ("vision", "backbone", "update")]
    for rank in range(2):
        predicted, measured = (
            [each for each in spans if (each["pid"], each["tid"]) == (rank, lane)] for lane in (0, 2)
        )
        assert measured and [each["args"] for each in measured] == [each["args"] for each in predicted]
    busy = sum(each["dur"] for each in spans if (each["pid"], each["tid"]) == (0, 2)) / 1e6
    assert 0 < busy < trace["plait"]["measured_s"] and 0 < sum(trace["plait"]["idle"].values()) < 1


def test_a_wait_beyond_the_shortest_is_put_down_to_imbalance():
    # Transfers, gradients, weights, data, computing and the whole step.
    seconds = np.array([[[0, 1, 0, 0.5, 8, 10]], [[0, 5, 0, 0.5, 4, 10]]])
    expected = {
        "imbalance": 0.2,
        "transfers": 0,
        "gradients": 0.1,
        "weights": 0,
        "data": 0.05,
        "between steps": 0.05,
    }
    assert idle_shares(seconds, pipelined=False) == pytest.approx(expected)


def simulated(folder, setting, *keys):
    shape = {"text": 1536, "supervised": 1536, "vision": [[2048, 512]]}
    lines = (json.dumps(shape | {"text": 200 + 53 * (row % 29), "supervised": 99}) for row in range(997))
    (folder / "shapes.jsonl").write_text("\n".join(lines))
    keys = [f"data.shapes={folder / 'shapes.jsonl'}", *(f"parallel.{key}" for key in keys)]
    plait.simulate(
        plain_recipe(SETTINGS[setting].recipe()), keys, cluster=SETTINGS[setting].cluster, to=folder
    )
    return folder


def test_the_advice_follows_the_largest_cause(tmp_path):
    keys = "strategy=monolithic", "layout.backbone.pp=16", "microbatch_tokens=8192"
    advice = advise(read_findings(simulated(tmp_path, "Everyday 8B, native", *keys)))
    assert "waiting for other stages" in advice and "parallel.strategy=auto" in advice


@pytest.mark.slow
def test_devices_without_a_part_are_pointed_out(tmp_path):
    keys = "strategy=disttrain", "layout.backbone.dp=8", "layout.backbone.pp=4", "layout.vision.dp=2"
    assert "no part to 30 of the 64" in advise(
        read_findings(simulated(tmp_path, "Everyday 8B, native", *keys))
    )


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "holds no metrics.jsonl"),
        ({"simulation.json": "[1"}, "simulation.json is damaged"),
        ({"metrics.jsonl": '{"step": 1}'}, "not as plait wrote them"),
        ({"metrics.jsonl": "", "trace.json": '{"plait": {"format_version": 2}}'}, "format version 2"),
    ],
)
def test_a_folder_that_cannot_be_reported_is_told_why(tmp_path, files, message):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(plait.PlaitError, match=message):
        plait.report(tmp_path)


def rendered(page, profile):
    """The page once its scripts have run, which must have written nothing to the console."""
    flags = "headless disable-gpu no-first-run disable-sync"
    flags += " disable-background-networking disable-component-update"
    flags += " no-sandbox" * (os.geteuid() == 0) + " enable-logging=stderr virtual-time-budget=20000 dump-dom"
    command = [CHROMIUM, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={profile}"]
    command += ["--host-resolver-rules=MAP * ~NOTFOUND", page.as_uri()]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0 and "CONSOLE" not in result.stderr, result.stderr
    return re.sub(r"<script>.*?</script>", "", result.stdout, flags=re.DOTALL)


@pytest.mark.skipif(not CHROMIUM, reason="needs chromium")
def test_a_runs_report_draws_offline_and_shows_markup_as_text(run, tmp_path):
    page = rendered(plait.report(run[0]), tmp_path)
    assert 'data-drawn="6"' in page and "rank 1, measured" in page and "rank 1, predicted" in page
    # In the title, the heading, the file's name and the reason.
    assert "<img" not in page and page.count(html.escape(MARKUP)) >= 4


@pytest.mark.slow
@pytest.mark.skipif(not CHROMIUM, reason="needs chromium")
def test_a_report_of_3072_ranks_draws(tmp_path):
    report = plait.report(simulated(tmp_path, "Optimus 197B", "layout.backbone.tp=8", "layout.backbone.pp=8"))
    page = rendered(report, tmp_path / "profile")
    assert 'data-drawn="4"' in page and "of 3,072 ranks" in page and report.stat().st_size < 10**7
