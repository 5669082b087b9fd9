"""`plait train`, as a user runs it."""

import subprocess
import sys

import pytest
import yaml
from safetensors import safe_open
from transformers import AutoConfig

from plait.recipe import load_recipe
from tests.support import reference
from tests.support import tiny as support
from tests.support.cases import assert_equals_one_process
from tests.support.command import assert_one_clear_message, plait
from tests.support.ranks import ENVIRONMENT, torchrun

ADAMW = ["train.optimizer=adamw", "train.lr=0.01", "train.global_batch=4", "data.workers=2"]


@pytest.fixture
def recipe(tiny, tmp_path):
    file = tmp_path / "a recipe.yaml"
    file.write_text(yaml.safe_dump(support.recipe(tiny, tmp_path / "run")))
    return file


def test_a_run_exports_a_stock_model_and_replays_from_its_recipe(recipe, tiny, tmp_path):
    keys = *ADAMW, "parallel.devices=2", "train.epochs=3", "data.shuffle=true"
    result = plait("train", recipe, *keys, fresh=True)
    assert (result.returncode, result.stderr) == (0, "")
    run = tmp_path / "run"
    assert {path.name for path in run.glob("[!.]*")} == {
        "checkpoints",
        "model",
        "metrics.jsonl",
        "rejected.jsonl",
        "recipe.yaml",
        "trace.json",
    }
    metrics = support.read_lines(run / "metrics.jsonl")
    assert [line["samples"] for line in metrics] == [4, 4, 1] * 3
    assert metrics[-2]["loss"] < metrics[0]["loss"]
    assert all(0 < line["mfu"] < 1 and 0 <= line["data_wait_s"] < line["step_s"] for line in metrics)
    base, trained = (
        safe_open(folder / "model.safetensors", "pt") for folder in (tiny / "untied", run / "model")
    )
    assert trained.keys() == base.keys()
    base, trained = (AutoConfig.from_pretrained(folder) for folder in (tiny / "untied", run / "model"))
    for config in (base, trained):
        config.name_or_path, config.text_config.dtype, config.vision_config.dtype = "", None, None
    assert trained.to_dict() == base.to_dict()
    # One is a strategy of its own, one is detected for each file, and two follow the device at hand.
    left = [line.strip() for line in (run / "recipe.yaml").read_text().splitlines() if ": auto" in line]
    assert set(left) <= {"strategy: auto", "format: auto", "attention: auto", "memory_check: auto"}

    weights = (run / "model/model.safetensors").read_bytes()
    again = plait("train", run / "recipe.yaml")
    assert again.returncode == 0 and "finished run" in again.stdout and "--restart" in again.stdout
    assert plait("export", run, "--step", 9, "--to", tmp_path / "export").returncode == 0
    assert (tmp_path / "export/model.safetensors").read_bytes() == weights
    assert plait("train", run / "recipe.yaml", "--restart").returncode == 0
    assert [line["loss"] for line in support.read_lines(run / "metrics.jsonl")] == [
        line["loss"] for line in metrics
    ]
    assert (run / "model/model.safetensors").read_bytes() == weights


def test_a_failed_restart_keeps_the_old_run_and_a_replay_can_change_strategy(recipe, tmp_path):
    scratch, run = tmp_path / "temp földer", tmp_path / "run"
    scratch.mkdir()
    keys = ["parallel.devices=2", "parallel.strategy=orchmllm", "parallel.layout.vision.tp=1"]
    assert plait("train", recipe, *keys, TMPDIR=str(scratch)).returncode == 0
    replay = load_recipe(run / "recipe.yaml", ["parallel.strategy=monolithic"])
    assert replay.parallel.with_preset().schedule.balance == ()
    assert_one_clear_message(
        plait("train", recipe, "--restart", f"model.pretrained={run / 'model'}"), "starts from"
    )

    old = {path.relative_to(run): path.read_bytes() for path in run.rglob("[!.]*.*")}
    assert plait("train", recipe, "--restart", "parallel.devices=1", "data.max_length=2").returncode == 2
    assert all((run / "replaced-run" / name).read_bytes() == content for name, content in old.items())
    assert not (run / "model").exists()


def test_it_joins_torchrun(recipe):
    result = torchrun(2, "-m", "plait", "train", recipe, "data.workers=1")
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("2 x cpu") == 1
    assert_equals_one_process(load_recipe(recipe), reference.train(load_recipe(recipe)))


@pytest.mark.slow
def test_under_torchrun_a_mistake_is_printed_once(recipe):
    result = torchrun(2, "-m", "plait", "train", recipe, "parallel.devices=3")
    assert result.returncode != 0
    assert result.stderr.count("plait: parallel.devices is 3, but 2 ranks were started") == 1


@pytest.mark.slow
def test_a_script_needs_no_main_guard_and_devices_are_chosen(recipe, tmp_path):
    script = tmp_path / "script.py"
    script.write_text("import sys, plait\nprint(plait.train(sys.argv[1], ['data.workers=1']))")
    result = subprocess.run([sys.executable, script, recipe], env=ENVIRONMENT, capture_output=True, text=True)
    assert result.stdout.splitlines()[-1] == str(tmp_path / "run" / "model"), result.stderr
    assert_equals_one_process(load_recipe(recipe), reference.train(load_recipe(recipe)))


@pytest.mark.parametrize(
    ("override", "phrases"),
    [
        ("train.global_bach=2", ["train.global_bach", "global_batch"]),
        ("data.path=absent.json", ["absent.json"]),
        ("data.max_length=2", ["all 9 rows", "data.max_length"]),
        ("train.lr=1e30", ["step 2", "train.lr"]),
    ],
)
def test_a_mistake_exits_2_with_one_message(recipe, override, phrases):
    result = plait("train", recipe, "parallel.devices=2", "train.steps=3", override)
    assert_one_clear_message(result, *phrases)
    assert not (recipe.parent / "run" / "model").exists()


def test_files_that_plait_did_not_write_are_never_replaced(recipe, tmp_path):
    (tmp_path / "run" / "model").mkdir(parents=True)
    assert_one_clear_message(plait("train", recipe, "--restart"), "not from a plait run")
    assert_one_clear_message(plait("train", recipe, f"output={recipe}"), "cannot write")
