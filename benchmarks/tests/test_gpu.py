"""The stages of `make gpu`, at a tiny size on the CPU, and what they make of their results."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

from benchmarks.gpu import speed as gpu_speed
from benchmarks.gpu import stages as gpu
from benchmarks.gpu.kernel_times import kernel_table
from benchmarks.measured.versus_trainer import GPU_SEARCH, NO_LIGER, Bench, DoesNotFitError, RunFailedError
from tests.support import gpu as test_device
from tests.support.checkout import ROOT

TOGETHER = ["trainer-kernels", "trainer-batches", "trainer-compiled-liger", "step-eager"]
# The other stages that run tests differ from this one only in their tests, so they share one pytest.
WHOLE_TEST_STAGE = "nccl-2"


def make_gpu(stages, results, *more):
    command = [
        "make",
        "-s",
        "gpu",
        f"PYTHON={sys.executable}",
        f"STAGE={stages}",
        f"RESULTS={results}",
        *more,
    ]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=1200)


def run_tiny(stages, results):
    ended = make_gpu(stages, results, "TINY=1")
    assert ended.returncode == 0, ended.stdout[-6000:] + ended.stderr[-3000:]
    return ended.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    "stage", [WHOLE_TEST_STAGE, *(stage for stage in gpu.STAGES if stage not in (*TOGETHER, *gpu.TESTS))]
)
def test_a_stage_passes_at_a_tiny_size(stage, tmp_path):
    assert f"{stage}: passed at a tiny size on the CPU" in run_tiny(stage, tmp_path)


@pytest.mark.slow
def test_the_other_stages_tests_pass_at_a_tiny_size(tmp_path):
    tests = [test for stage, own in gpu.TESTS.items() if stage != WHOLE_TEST_STAGE for test in own]
    assert gpu.run_tests(tests, gpu.Setting(tmp_path, tmp_path, tiny=True)) is gpu.Outcome.PASSED
    cases = ElementTree.parse(tmp_path / "tests.xml").iter("testcase")
    ran = " ".join(
        f"{each.get('classname')}.{each.get('name')}" for each in cases if each.find("skipped") is None
    )
    assert all(Path(test.rpartition("::")[2]).stem in ran for test in tests), ran


@pytest.mark.slow
def test_plait_is_set_beside_trainers_best(tmp_path):
    printed = run_tiny(" ".join(TOGETHER), tmp_path)
    runs = {file.stem: json.loads(file.read_text())["runs"] for file in (tmp_path / "tiny").glob("*.json")}
    speeds = [run["speed"] for run in runs["trainer-kernels"] + runs["trainer-batches"]]
    (ours,) = runs["step-eager"]
    assert len(speeds) == 5 and all(speeds)
    assert f"| plait, compile=false | {ours['speed']:#.3g} | {ours['speed'] / max(speeds):.2f} |" in printed
    assert NO_LIGER in printed and "trainer-compiled-liger: not run" in printed
    assert "aten::mm" in (tmp_path / "tiny" / "step-eager-kernels.md").read_text()


@pytest.mark.parametrize(
    ("stage", "message"), [("nccl", "no stage is called nccl; choose from step, "), ("", "finds no GPU")]
)
def test_an_unknown_stage_or_a_missing_gpu_is_an_error(stage, message, tmp_path):
    ended = make_gpu(stage, tmp_path)
    assert ended.returncode and message in ended.stderr and not ended.stdout


def test_a_stage_whose_tests_all_skip_fails(tmp_path):
    (file := tmp_path / "test_it.py").write_text("import pytest\ndef test_it(): pytest.skip()")
    assert gpu.run_tests([str(file)], gpu.Setting(tmp_path, tmp_path, tiny=True)) is gpu.Outcome.FAILED


def test_every_gpu_test_has_one_stage():
    files = [str(file.relative_to(ROOT)) for file in ROOT.glob("tests/**/test_cuda*.py")]
    expected = [file for file in files if file != gpu.CUDA_TESTS]
    names = re.findall(r"(?m)^def (test_\w+)", (ROOT / gpu.CUDA_TESTS).read_text())
    expected += [f"{gpu.CUDA_TESTS}::{name}" for name in names]
    assert sorted(test for tests in gpu.TESTS.values() for test in tests) == sorted(expected)
    assert {"attention", *gpu.TESTS, *gpu_speed.PLAIT_STAGES, *gpu_speed.TRAINER_STAGES} == gpu.STAGES.keys()


@pytest.fixture
def searching(tmp_path, monkeypatch):
    """The stages of the comparison, with each run's speed from a function of its contender."""

    def search(speed_of, stages, *, liger=True, ours=(20.0, 0.41)):
        def run(_, contender):
            speed, mfu = ours
            return {"gpu_bytes": 0} | (
                {"speed": speed_of(contender)} if "peer" in contender else {"speed": speed, "mfu": mfu}
            )

        monkeypatch.setattr(Bench, "run", run)
        monkeypatch.setattr(Bench, "save_work", lambda *_: None)
        monkeypatch.setattr(Bench, "has_liger", liger)
        monkeypatch.setattr(gpu_speed, "kernel_table", lambda *_: [])
        (tmp_path / "log.txt").touch()
        # Each as if on a machine of its own, with only the folder between them.
        return [gpu.STAGES[stage](gpu.Setting(tmp_path, tmp_path, tiny=True)) for stage in stages]

    return search


ALL = ["step", *gpu_speed.TRAINER_STAGES]


def test_each_stage_goes_on_from_the_quickest_run_so_far(searching, tmp_path):
    def speed_of(contender):
        if contender["batch"] == 8:
            raise DoesNotFitError
        return 1 + (contender["attention"] == "flash") + bool(contender["liger"]) + contender["batch"]

    assert set(searching(speed_of, ALL)) == {gpu.Outcome.PASSED}
    (run,) = json.loads((tmp_path / "trainer-compiled-liger.json").read_text())["runs"]
    best = {"attention": "flash", "batch": 4, "recompute": False, **GPU_SEARCH["compiled-liger"][0]}
    assert best.items() <= run["contender"].items()


@pytest.mark.parametrize(
    ("stages", "options", "verdicts"),
    [
        (ALL, {}, ["0.40 is met", "best is met"]),
        (ALL, {"ours": (19.9, 0.399)}, ["0.40 is missed", "best is missed"]),
        (ALL, {"liger": False}, ["best is open", "a run with Liger"]),
        (ALL[:3], {}, ["best is open", "`trainer-compiled`"]),
        (ALL[1:], {}, ["need the result of the stage `step`"]),
    ],
)
def test_the_target_is_met_only_against_trainer_at_its_best(searching, capsys, stages, options, verdicts):
    searching(lambda _: 10.0, stages, **options)
    last = capsys.readouterr().out.rpartition("Measured")[2]
    assert all(verdict in last for verdict in verdicts), last


def test_a_run_that_crashes_fails_its_stage_and_leaves_the_target_open(searching, capsys):
    def speed_of(contender):
        if contender["attention"] == "cuDNN":
            raise RunFailedError("its log")
        return 1.0

    assert searching(speed_of, ALL).count(gpu.Outcome.FAILED) == 1
    printed = capsys.readouterr().out
    assert "its log" in printed and printed.endswith("still lacks the stage `trainer-kernels`.\n")


def test_results_from_another_device_are_not_compared(searching, tmp_path, capsys):
    searching(lambda _: 10.0, ["trainer-kernels"])
    file = tmp_path / "trainer-kernels.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"label": "another GPU"}))
    capsys.readouterr()
    searching(None, ["step"])
    printed = capsys.readouterr().out
    assert "is left out, since it is of another GPU" in printed and "| Trainer" not in printed


def test_the_table_counts_what_ran_on_the_gpu(tmp_path):
    events = [("kernel", "add", 1000), ("cuda_runtime", "launch", 9), *[("kernel", "gemm", 2000)] * 2]
    trace = [{"ph": "M"}, *(dict(zip(("cat", "name", "dur"), each, strict=True)) for each in events)]
    (file := tmp_path / "trace.json").write_text(json.dumps({"traceEvents": trace}))
    total, *_, first, second = kernel_table(file, "cuda")
    assert "3 kernels and copies in 0.005 s" in total
    assert (first, second) == ("| 4.00 | 2 | `gemm` |", "| 1.00 | 1 | `add` |")


@pytest.mark.parametrize(("gpus", "device", "host"), [(1, "0", "rank-3"), (2, "1", "rank-3"), (4, "3", None)])
def test_ranks_pass_for_hosts_only_where_they_share_a_gpu(gpus, device, host, monkeypatch):
    environment = {"LOCAL_RANK": "3", "WORLD_SIZE": "4", "NCCL_SOCKET_IFNAME": "eth0"}
    monkeypatch.setattr(test_device, "os", SimpleNamespace(environ=environment))
    monkeypatch.setattr(test_device.torch.cuda, "device_count", lambda: gpus)
    test_device.share_gpus()
    assert (environment["LOCAL_RANK"], environment.get("NCCL_HOSTID")) == (device, host)
    assert environment["NCCL_SOCKET_IFNAME"] == "lo"
