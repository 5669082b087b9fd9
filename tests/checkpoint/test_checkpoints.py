"""What a checkpoint holds, what may change around it, and what happens when it is damaged."""

import errno
import json
import math
import pickle
import shutil
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import plait
from plait.checkpoint import writing
from plait.checkpoint.chunks import boxes
from plait.core.errors import PlaitError
from plait.distributed import hardware
from plait.distributed.events import Finished, Started, Stepped, Warned
from plait.recipe import load_recipe
from plait.training.output.folder import Output
from plait.training.output.lock import locked
from plait.training.validation import Validator
from tests.support import tiny as support
from tests.support.checkout import ROOT
from tests.support.data.servers import wait_until
from tests.support.runs import assert_close_history, assert_same_run, history, train_here, weights
from tests.support.tiny import rows_to_validate_on

KEYS = [
    "train.optimizer=adamw",
    "train.lr=0.01",
    "train.global_batch=3",
    "train.steps=6",
    "checkpoint.every=2",
    "parallel.strategy=orchmllm",
    "parallel.microbatch_tokens=256",
]
FIXTURE = ROOT / "tests" / "fixtures" / "format-1"


@pytest.fixture(scope="module")
def recipe_at(tiny):
    return lambda output, *keys: load_recipe(support.recipe(tiny, output, "epoch", "tied"), [*KEYS, *keys])


@pytest.fixture(scope="module")
def whole(recipe_at, tmp_path_factory):
    output = tmp_path_factory.mktemp("whole")
    train_here(recipe_at(output, "checkpoint.keep=null"))
    return output


@pytest.fixture(scope="module")
def stopped_once(recipe_at, tmp_path_factory):
    output = tmp_path_factory.mktemp("stopped")
    train_here(recipe_at(output), last=3)
    return output


@pytest.fixture
def stopped(stopped_once, tmp_path):
    """With checkpoints of steps 2 and 3."""
    return shutil.copytree(stopped_once, tmp_path / "run")


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and ".plait-" not in str(path))
    return {path: path.read_bytes() for path in files}


def of_kind(kind, events):
    return [event for event in events if isinstance(event, kind)]


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(1, 4)), max_size=4), st.data())
def test_boxes_hold_a_run_of_a_region_in_reading_order(spans, data):
    region = tuple(slice(start, start + length) for start, length in spans)
    tensor = torch.arange(7 ** len(spans)).view([7] * len(spans))
    count = tensor[region].numel()
    start, stop = sorted(data.draw(st.tuples(st.integers(0, count), st.integers(0, count))))
    found = list(boxes(region, start, stop))
    numbers = [number for box in found for number in tensor[box].flatten().tolist()]
    assert numbers == tensor[region].flatten()[start:stop].tolist()
    assert len(found) <= max(1, 2 * len(spans) - 1)


def test_the_documented_format_gives_the_weights_without_plait(whole):
    folder = whole / "checkpoints" / "step-00000006"
    assert {path.suffix for path in folder.iterdir()} == {".json", ".safetensors"}
    assert json.loads((folder / "checkpoint.json").read_text())["format"] == 2
    index, trained = json.loads((folder / "index.json").read_text()), plait.load(whole / "model")
    assert index.keys() == dict(trained.named_parameters()).keys()
    for name, entry in index.items():
        tensor = torch.full(entry["shape"], math.nan)
        for rank, offsets, sizes in entry["chunks"]:
            spans = [slice(offset, offset + size) for offset, size in zip(offsets, sizes, strict=True)]
            key = f"{name}[{','.join(f'{span.start}:{span.stop}' for span in spans)}]"
            tensor[tuple(spans)] = load_file(folder / f"weights-{rank:05}.safetensors")[key]
        assert torch.equal(tensor, trained.get_parameter(name))


def test_a_checkpoint_of_format_1_resumes(tmp_path):
    """The fixture is never made anew. Its `expected.jsonl` is the unbroken run that it was cut from."""
    home = shutil.copytree(FIXTURE, tmp_path / "moved")
    (started,) = of_kind(Started, train_here(load_recipe(home / "recipe.yaml")))
    assert started.resumed_after == 3
    assert_close_history(history(home / "run"), support.read_lines(home / "expected.jsonl")[3:])
    exported = plait.export(home / "run", [f"model.pretrained={home / 'model'}"], step=3)
    assert plait.load(exported).config.model_type == "idefics3"


def test_free_keys_may_change_and_the_model_and_data_may_move(recipe_at, tiny, stopped, whole, tmp_path):
    moved = shutil.copytree(tiny, tmp_path / "moved")
    keys = f"model.pretrained={moved / 'tied'}", f"data.path={moved / 'epoch.jsonl'}", "data.workers=1"
    events = train_here(recipe_at(stopped, *keys, "checkpoint.background=false", "parallel.timeout_s=99"))
    assert [event.metrics.step for event in of_kind(Stepped, events)] == [4, 5, 6]
    assert history(stopped) == history(whole)
    assert weights(stopped / "model") == weights(whole / "model")


@pytest.mark.parametrize(
    ("key", "phrase"),
    [
        ("train.lr=0.02", "train.lr was 0.01 and is now 0.02"),
        ("train.lr.vision=0.02", "train.lr.vision"),
        ("train.global_batch=4", "train.global_batch"),
        ("train.seed=1", "train.seed"),
        ("train.optimizer=sgd", "train.optimizer"),
        ("data.shuffle=true", "data.shuffle"),
        ("data.max_length=100", "data.max_length"),
        ("data.prompt=Say", "data.prompt"),
        ("model.freeze=[vision]", "model.freeze"),
        ("model.processor.do_image_splitting=false", "model.processor.do_image_splitting"),
        ("train.steps=2", "gave 6 steps and now gives 2, but 3 are done"),
        ("data.path={tiny}/mixed.jsonl", "data.path had 14 rows and now has 9"),
        ("data.path=[{tiny}/epoch.jsonl,{tiny}/mixed.jsonl]", "data.path"),
        ("data.path={tmp}/reversed.jsonl", "data.path has other text than it had"),
        ("model.pretrained={tmp}/other", "has other weights than it had, as in model.text_model.norm.weight"),
        ("model.pretrained={tiny}/deep_tied", "the model"),
    ],
)
def test_any_other_change_is_named_and_refused(recipe_at, tiny, stopped, tmp_path, key, phrase):
    rows = (tiny / "epoch.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "reversed.jsonl").write_text("".join(reversed(rows)))
    file = shutil.copytree(tiny / "tied", tmp_path / "other") / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    tensors[next(name for name in tensors if name.endswith("text_model.norm.weight"))][3] += 0.01
    save_file(tensors, file)
    before = contents(stopped)
    with pytest.raises(PlaitError, match=r"cannot resume .* --restart") as refusal:
        train_here(recipe_at(stopped, key.format(tiny=tiny, tmp=tmp_path)))
    assert phrase in str(refusal.value)
    assert contents(stopped) == before


def test_a_finished_run_says_so_and_may_grow_where_its_rates_allow(recipe_at, whole, tmp_path):
    run = tmp_path / "run"
    train_here(recipe_at(run, "train.steps=4"))
    before = contents(run)
    assert train_here(recipe_at(run, "train.steps=4", "data.workers=1")) == [Finished(run)]
    with pytest.raises(PlaitError, match=r"finished run, in which train\.lr was 0\.01"):
        train_here(recipe_at(run, "train.steps=4", "train.lr=1"))
    assert contents(run) == before
    train_here(recipe_at(run))
    assert_same_run(run, whole)

    train_here(recipe_at(run, "train.lr_schedule=cosine"), restart=True, last=3)
    with pytest.raises(PlaitError, match="changes the rates of steps that are done"):
        train_here(recipe_at(run, "train.lr_schedule=cosine", "train.steps=9"))


def test_a_restart_keeps_the_old_run_until_the_new_one_is_whole(recipe_at, stopped, whole):
    old = {path.relative_to(stopped): content for path, content in contents(stopped).items()}
    train_here(recipe_at(stopped), restart=True, last=1)
    assert {name: (stopped / "replaced-run" / name).read_bytes() for name in old} == old
    assert Output(stopped).checkpoints.steps() == [1]
    train_here(recipe_at(stopped))
    assert_same_run(stopped, whole)
    assert not (stopped / "replaced-run").exists()


def test_a_requeued_job_resumes_though_its_command_says_restart(recipe_at, stopped, monkeypatch):
    def resumed_after(job, count, last):
        monkeypatch.setenv("SLURM_JOB_ID", job)
        monkeypatch.setenv("SLURM_RESTART_COUNT", count)
        return of_kind(Started, train_here(recipe_at(stopped), restart=True, last=last))[0].resumed_after

    assert [resumed_after(*each) for each in [("7", "0", 2), ("7", "1", 4), ("8", "0", 2)]] == [None, 2, None]


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[-9] ^= 1
    file.write_bytes(content)


def edit(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("name", "spoil", "phrase"),
    [
        ("weights-00000.safetensors", flip_a_bit, "fails its checksum"),
        ("exp_avg-00000.safetensors", lambda file: file.write_bytes(file.read_bytes()[:99]), "has 99 of its"),
        ("index.json", Path.unlink, "index.json is missing"),
        ("checkpoint.json", lambda file: file.write_bytes(pickle.dumps(print)), "is not JSON"),
        ("checkpoint.json", lambda file: file.write_text("[]"), "cannot be used"),
        (
            "checkpoint.json",
            lambda file: edit(file, lambda all_: all_["progress"].update(step=2)),
            "of step 2",
        ),
        (
            "checkpoint.json",
            lambda file: edit(file, lambda all_: all_["files"].update({"../x": {"size": 0, "crc32": 0}})),
            "lists other files",
        ),
        (
            "checkpoint.json",
            lambda file: edit(file, lambda all_: all_["updates"].update(backbone=1)),
            "checkpoint.json fails its checksum",
        ),
        ("checkpoint.json", lambda file: edit(file, lambda all_: all_.pop("crc32")), "fails its checksum"),
        ("checkpoint.json", lambda file: edit(file, lambda all_: all_["run"].update(stepz=1)), "stepz"),
    ],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(recipe_at, stopped, whole, name, spoil, phrase):
    spoil(stopped / "checkpoints" / "step-00000003" / name)
    with (stopped / "metrics.jsonl").open("a") as log:
        log.write('{"step": 4, "lo')
    events = train_here(recipe_at(stopped))
    assert phrase in of_kind(Warned, events)[0].text
    assert of_kind(Started, events)[0].resumed_after == 2
    assert (stopped / "damaged-checkpoints" / "step-00000003").is_dir()
    assert_same_run(stopped, whole)


def test_without_a_whole_checkpoint_or_with_a_newer_one_nothing_is_touched(recipe_at, stopped):
    for folder in (stopped / "checkpoints").iterdir():
        (folder / "index.json").unlink()
    before = contents(stopped)
    with pytest.raises(PlaitError, match=r"no checkpoint is whole.*00000003.*00000002.*--restart"):
        train_here(recipe_at(stopped))
    assert contents(stopped) == before
    edit(stopped / "checkpoints/step-00000003/checkpoint.json", lambda content: content.update(format=3))
    with pytest.raises(PlaitError, match=r"format 3.*upgrade plait"):
        train_here(recipe_at(stopped))
    edit(stopped / "checkpoints/step-00000003/checkpoint.json", lambda all_: all_.update(format=2, later=0))
    with pytest.raises(PlaitError, match="from a newer plait"):
        train_here(recipe_at(stopped))


def test_a_save_that_was_cut_short_is_dropped_with_a_warning(recipe_at, stopped, whole):
    (stopped / ".plait-partial" / "step-00000004").mkdir(parents=True)
    assert "step 4 was cut short" in of_kind(Warned, train_here(recipe_at(stopped)))[0].text
    assert_same_run(stopped, whole)


@pytest.mark.parametrize("name", ["replaced-run", "checkpoints/step-00000007"])
def test_folders_that_plait_did_not_write_are_left_alone(recipe_at, tmp_path, name):
    (tmp_path / name).mkdir(parents=True)
    with pytest.raises(PlaitError, match="not from a plait run"):
        train_here(recipe_at(tmp_path), restart=True)


def test_a_validation_that_is_cut_short_or_fails_is_made_up_for(recipe_at, tiny, tmp_path, monkeypatch):
    keys = f"data.validation={rows_to_validate_on(tiny / 'mixed.jsonl')}", "train.validate_every=3"
    train_here(recipe_at(tmp_path / "whole", *keys))
    with monkeypatch.context() as patch, pytest.raises(PlaitError, match="no good"):
        patch.setattr(Validator, "run", mock.Mock(side_effect=PlaitError("no good")))
        train_here(recipe_at(tmp_path / "run", *keys))
    assert Output(tmp_path / "run").checkpoints.steps() == [3, 2]
    train_here(recipe_at(tmp_path / "run", *keys), last=6)
    assert not (tmp_path / "run" / "model").exists()
    train_here(recipe_at(tmp_path / "run", *keys))
    assert_same_run(tmp_path / "run", tmp_path / "whole")


def test_a_failure_beside_a_save_leaves_that_save_alone(recipe_at, whole, tmp_path, monkeypatch):
    sync, record, written, failed = Output.sync_logs, Output.record, threading.Event(), threading.Event()

    def failing(output, event):
        if isinstance(event, Stepped) and event.metrics.step == 3 and written.wait(60):
            raise PlaitError("no good")
        record(output, event)

    monkeypatch.setattr(Output, "sync_logs", lambda output: (written.set(), failed.wait(60), sync(output)))
    monkeypatch.setattr(Output, "record", failing)
    with pytest.raises(PlaitError, match="no good"):
        train_here(recipe_at(tmp_path))
    failed.set()
    wait_until(Output(tmp_path).checkpoints.steps, 30)
    assert weights(tmp_path / "checkpoints/step-00000002") == weights(whole / "checkpoints/step-00000002")


def test_two_runs_cannot_share_an_output(recipe_at, stopped):
    with (
        locked(Output(stopped), 0, print),
        pytest.raises(PlaitError, match=r"in use by another run \(process"),
    ):
        train_here(recipe_at(stopped), restart=True)
    assert Output(stopped).checkpoints.steps() == [3, 2]


def test_a_save_is_of_its_own_step_though_training_goes_on(recipe_at, whole, tmp_path, monkeypatch):
    write, record, went_on = writing.write_file, Output.record, threading.Event()

    def late(path, blocks):
        assert went_on.wait(60)
        return write(path, blocks)

    def recorded(output, event):
        if isinstance(event, Stepped) and event.metrics.step == 3:
            assert output.checkpoints.steps() == []
            went_on.set()
        record(output, event)

    monkeypatch.setattr(writing, "write_file", late)
    monkeypatch.setattr(Output, "record", recorded)
    train_here(recipe_at(tmp_path, "checkpoint.keep=3"))
    assert weights(tmp_path / "checkpoints/step-00000002") == weights(whole / "checkpoints/step-00000002")


def test_a_host_without_room_for_a_copy_saves_without_one(recipe_at, whole, tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "free_host_memory", lambda: 9)
    assert "too little memory" in of_kind(Warned, train_here(recipe_at(tmp_path)))[0].text
    assert weights(tmp_path / "checkpoints/step-00000004") == weights(whole / "checkpoints/step-00000004")


def test_a_save_that_fails_prunes_nothing(recipe_at, stopped, monkeypatch):
    def full(path, blocks):
        path.write_bytes(b"some")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(writing, "write_file", full)
    with pytest.raises(PlaitError, match=r"checkpoint of step 4 .*No space left.*resume from step 3"):
        train_here(recipe_at(stopped, "checkpoint.keep=1"))
    assert Output(stopped).checkpoints.steps() == [3, 2]
    assert not list(stopped.glob(".plait-partial/step-*"))


def test_any_checkpoint_exports_as_a_run_that_ended_there(recipe_at, whole, stopped, tmp_path):
    assert weights(plait.export(whole, to=tmp_path / "new" / "last")) == weights(whole / "model")
    train_here(recipe_at(tmp_path / "short", "train.steps=2"))
    exported = plait.export(stopped, step=2)
    assert exported == stopped / "export-2"
    expected = tmp_path / "short" / "model"
    assert {path.name: content for path, content in contents(exported).items()} == {
        path.name: content for path, content in contents(expected).items()
    }
    assert plait.export(stopped / "checkpoints/step-00000003") == stopped / "export-3"


def test_an_export_refuses_what_would_be_wrong_or_lose_files(tiny, stopped, tmp_path):
    for arguments, options, phrase in [
        ([tmp_path], {}, "holds no checkpoint"),
        ([stopped], {"step": 5}, "its steps are 2, 3"),
        ([stopped], {"to": stopped}, "exists"),
        ([stopped], {"to": tiny / "epoch.jsonl" / "below"}, "cannot write"),
        ([stopped], {"to": stopped / "model"}, "the run itself writes"),
        ([stopped], {"to": stopped / "checkpoints" / "mine"}, "the run itself writes"),
        ([stopped, ["train.seed=1"]], {}, "train.seed"),
        ([stopped, [f"model.pretrained={tiny / 'odd'}"]], {}, "other weights"),
    ]:
        with pytest.raises(PlaitError, match=phrase):
            plait.export(*arguments, **options)
    flip_a_bit(stopped / "checkpoints/step-00000003/weights-00000.safetensors")
    with pytest.raises(PlaitError, match=r"fails its checksum.*--step"):
        plait.export(stopped)
    assert not list(stopped.glob("*export*"))
