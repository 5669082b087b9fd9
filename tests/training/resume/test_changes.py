"""Data and models that change under a run, or between its stop and its resumption."""

import errno
import json
import os
import shutil
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from PIL import Image
from safetensors.torch import load_file, save_file

import plait
from plait.core.errors import PlaitError
from plait.data.files.raw import Version
from plait.data.fingerprints import file_checksum
from plait.distributed.events import Finished
from plait.loader import fingerprinting
from plait.recipe import load_recipe
from plait.reporting.progress import TrainingDisplay
from plait.training.output.folder import Output
from plait.training.resume.stored_run import load_resuming
from tests.data.saving import as_tar, save
from tests.support.checkout import ROOT
from tests.support.data.servers import RCLONE, S3Server
from tests.support.runs import assert_same_run, history, train_here
from tests.support.tiny import WORDS, read_lines

MODEL = ROOT / "tests" / "fixtures" / "format-1" / "model"
RECIPE = """
model: {pretrained: model}
data: {path: rows.jsonl, workers: 0, shuffle: false}
train: {steps: 6, global_batch: 4, lr: 0.01, precision: fp32}
parallel: {devices: 1, device_type: cpu, strategy: orchmllm, microbatch_tokens: 256, schedule: {lookahead: 0}}
output: run
"""


def row(number, image=None):
    question, answer = WORDS[number % 8], WORDS[number // 8 % 8]
    turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return {"messages": turns, "images": [image] * bool(image)}


def write(file, rows):
    file.write_text("".join(json.dumps(each) + "\n" for each in rows))


def paint(file, red):
    file.parent.mkdir(exist_ok=True)
    Image.new("RGB", (16, 16), (red, 0, 0)).save(file)


def prepare(home):
    """Of 24 rows, one in four has an image."""
    shutil.copytree(MODEL, home / "model")
    (home / "recipe.yaml").write_text(RECIPE)
    write(home / "rows.jsonl", [row(at, None if at % 4 else f"pics/{at}.bmp") for at in range(24)])
    for at in range(0, 24, 4):
        paint(home / f"pics/{at}.bmp", at)
    return home


def train(home, *keys, **options):
    return train_here(load_recipe(home / "recipe.yaml", keys), **options)


def after(step, change):
    return lambda done: done == step and change()


def replace_in(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new, 1))


@pytest.fixture
def home(tmp_path):
    return prepare(tmp_path)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    train(home := prepare(tmp_path_factory.mktemp("whole")))
    return home


@pytest.fixture(scope="module")
def stopped_once(tmp_path_factory):
    train(home := prepare(tmp_path_factory.mktemp("stopped")), last=2)
    return home


@pytest.fixture
def stopped(stopped_once, tmp_path):
    return shutil.copytree(stopped_once, tmp_path / "moved")


@pytest.fixture
def as_if_large(monkeypatch):
    """Only the first and the last row, which have no image, get a fingerprint."""
    monkeypatch.setattr(fingerprinting, "_MOST_ROWS", 0)
    monkeypatch.setattr(fingerprinting, "_TYPICAL_ROWS", 2)


def test_one_image_that_vanishes_stops_the_run_with_nothing_skipped(home, whole):
    with pytest.raises(PlaitError, match=r"vanished .* row 16: .*16\.bmp.* Step 4 is saved"):
        train(home, on_step=after(2, (home / "pics/16.bmp").unlink))
    with pytest.raises(PlaitError, match=r"cannot resume .* lacks media .* row 16"):
        train(home)
    paint(home / "pics/16.bmp", 16)
    train(home)
    assert_same_run(home / "run", whole / "run")


def test_media_without_a_fingerprint_are_missed_too(home, as_if_large):
    write(home / "rows.jsonl", [row(at, f"pics/{at - 1}.bmp" if at % 4 == 1 else None) for at in range(24)])
    with pytest.raises(PlaitError, match=r"vanished .* Step 2 is saved"):
        train(home, on_step=after(2, lambda: shutil.rmtree(home / "pics")))
    with pytest.raises(PlaitError, match=r"lacks media .*allow_changes"):
        train(home)
    train(home, "data.allow_changes=true", "data.max_rejected=0.5")
    assert [each["row"] for each in read_lines(home / "run/rejected.jsonl")] == [9, 13, 17, 21]


def test_urls_that_expire_stop_the_run_though_the_cache_has_some(home, whole, tmp_path, monkeypatch):
    monkeypatch.setenv("PLAIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("plait.training.main.try_sources", lambda *_: None)
    monkeypatch.setattr("plait.training.planning._TYPICAL_ROWS", 1)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=home)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        root = f"data.media_root=http://127.0.0.1:{server.server_port}"
        try:
            with pytest.raises(PlaitError, match=r"vanished .* answered 404.* Step 2 is saved"):
                train(home, root, on_step=after(2, lambda: (home / "pics").rename(home / "gone")))
            with pytest.raises(PlaitError, match="lacks media"):
                train(home, root)
            (home / "gone").rename(home / "pics")
            train(home, root)
        finally:
            server.shutdown()
    assert_same_run(home / "run", whole / "run")


def test_an_image_that_is_spoiled_after_its_first_epoch_stops_the_run(home):
    file = home / "pics/0.bmp"
    with pytest.raises(PlaitError, match=r"vanished or changed .* row 0: .* Step 6 is saved"):
        train(home, "train.steps=8", on_step=after(3, lambda: file.write_bytes(bytes(file.stat().st_size))))


def test_a_file_that_is_edited_in_place_stops_the_run_and_one_that_is_touched_does_not(home, whole):
    file = home / "rows.jsonl"
    original = file.read_text()
    with pytest.raises(PlaitError, match=r"rows\.jsonl has changed .* Step 3 is saved"):
        train(home, on_step=after(3, lambda: replace_in(file, "goat", "kite")))
    file.write_text(original)
    train(home, on_step=after(4, lambda: os.utime(file, (0, 0))))
    assert_same_run(home / "run", whole / "run")


def shard(number, first=0):
    return as_tar({f"{at}.json": json.dumps(row(first + 4 * number + at)) for at in range(4)})


def save_shards(folder):
    """So many that they are opened only when needed. Each has one step's rows."""
    shards = {f"{number:02}.tar": shard(number) for number in range(12)}
    save(folder, shards | {"sizes.json": json.dumps(dict.fromkeys(shards, 4))})


@pytest.mark.parametrize("fingerprinted", [64, 1])
def test_a_shard_that_changes_before_it_is_first_read_stops_the_run(home, monkeypatch, fingerprinted):
    monkeypatch.setattr(fingerprinting, "_MOST_UNOPENED_FILES", fingerprinted)
    save_shards(home / "set")
    key, file = f"data.path={home / 'set'}", home / "set/04.tar"
    with pytest.raises(PlaitError, match=r"04\.tar has changed .* Step 4 is saved"):
        train(home, key, on_step=after(1, lambda: file.write_bytes(shard(4, first=1))))
    file.write_bytes(shard(4))
    train(home, key)
    assert [line["samples"] for line in history(home / "run")] == [4] * 6


@pytest.mark.slow
@pytest.mark.skipif(not RCLONE, reason="needs rclone, as an S3 server")
def test_a_shard_that_changes_in_a_bucket_stops_the_run_and_is_refused_on_resuming(home, monkeypatch):
    save_shards(home / "buckets/set")
    key, file = "data.path=s3://set", home / "buckets/set/04.tar"
    with S3Server(home / "buckets") as s3:
        for name, value in (s3.settings | {"PLAIT_CACHE": str(home / "cache")}).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr("s3fs.S3FileSystem.cachable", False)
        with pytest.raises(PlaitError, match=r"s3://set/04\.tar has changed .* Step 4 is saved"):
            train(home, key, on_step=after(1, lambda: file.write_bytes(shard(4, first=1))))
        with pytest.raises(PlaitError, match=r"cannot resume .* s3://set/04\.tar"):
            train(home, key)
        file.write_bytes(shard(4))
        train(home, key)
    assert [line["samples"] for line in history(home / "run")] == [4] * 6
    assert train(home, f"data.path={home / 'buckets/set'}") == [Finished(home / "run")]


def test_a_caption_that_is_edited_stops_the_run(home):
    for at in range(24):
        paint(home / f"set/{at:02}.png", at)
        (home / f"set/{at:02}.txt").write_text("goat")
    os.utime(home / "set/01.txt", (2**32, 2**32))
    key, file = f"data.path={home / 'set'}", home / "set/13.txt"
    with pytest.raises(PlaitError, match=r"13\.txt has changed .* Step 3 is saved"):
        train(home, key, on_step=after(1, lambda: file.write_text("kite")))
    with pytest.raises(PlaitError, match=r"cannot resume .* other text .* row 13"):
        train(home, key)
    file.write_text("goat")
    train(home, key)
    assert [line["samples"] for line in history(home / "run")] == [4] * 6


def test_rejections_still_count_and_are_listed_once_after_a_move(home, tmp_path_factory, monkeypatch):
    monkeypatch.setattr("plait.training.main.try_sources", lambda *_: None)
    write(home / "rows.jsonl", [row(at, "gone.png" if at % 4 == 0 else None) for at in range(24)])
    train(home, "train.steps=12", last=3)
    moved = shutil.copytree(home, tmp_path_factory.mktemp("elsewhere") / "moved")
    with pytest.raises(PlaitError, match=r"6 of 24 rows were rejected .* --restart"):
        train(moved, "train.steps=12")
    train(moved, "train.steps=12", "data.max_rejected=0.3")
    assert [each["row"] for each in read_lines(moved / "run/rejected.jsonl")] == list(range(0, 24, 4))


def test_a_failing_disk_is_no_fault_of_a_row(home):
    with pytest.raises(PlaitError, match="Input/output error"), Version.of(home / "rows.jsonl").reading():
        raise OSError(errno.EIO, "Input/output error")


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("change", ["mv pics gone", "sed -i s/goat/kite/ rows.jsonl", "mv rows.jsonl gone"])
def test_several_ranks_save_and_stop_together(home, tmp_path, change, workers):
    keys = [
        "parallel.devices=2",
        f"data.workers={workers}",
        "train.steps=60",
        "parallel.schedule.lookahead=2",
    ]
    shutil.copytree(home, original := tmp_path / "original")

    def spoil(step):
        if step.step == 2:
            subprocess.run(change.split(), cwd=home, check=True)

    with pytest.raises(PlaitError, match=r"Step \d+ is saved"):
        plait.train(home / "recipe.yaml", keys, callbacks=[spoil])
    assert Output(home / "run").checkpoints.steps() == [len(history(home / "run"))]
    shutil.copytree(original, home, dirs_exist_ok=True)
    plait.train(home / "recipe.yaml", keys)
    assert [line["samples"] for line in history(home / "run")] == [4] * 60


def test_a_run_that_rejects_most_rows_fails_before_it_trains(home):
    write(home / "rows.jsonl", [*(row(at, f"gone{at}.png") for at in range(100)), row(0)])
    with pytest.raises(PlaitError, match=r"99% of the rows .* main cause \(100 of 100\) .*does not exist"):
        train(home)
    assert not history(home / "run") and len(read_lines(home / "run/rejected.jsonl")) == 100


def test_a_share_just_past_the_limit_is_counted_exactly_before_training(home):
    write(home / "rows.jsonl", [row(at, "gone.png" if at % 25 < 2 else None) for at in range(400)])
    with pytest.raises(PlaitError, match=r"data\.path: 8% of the rows"):
        train(home)


def test_a_run_past_the_limit_saves_and_forgets_rejections_that_are_then_mended(home):
    rows = [row(at, "late.bmp" if 20 <= at < 28 else None) for at in range(2000)]
    write(home / "rows.jsonl", rows)
    with pytest.raises(PlaitError, match=r"8 of 28 rows were rejected \(28\.6%\).* Step 1 is saved"):
        train(home, "train.global_batch=14", "train.steps=2")
    assert len(read_lines(home / "run/rejected.jsonl")) == 8
    paint(home / "late.bmp", 0)
    train(home, "train.global_batch=14", "train.steps=2")
    assert [line["samples"] for line in history(home / "run")] == [14, 14]
    assert not read_lines(home / "run/rejected.jsonl")


def test_the_last_line_has_the_share_of_the_whole_run(home, capsys):
    (home / "pics/0.bmp").unlink()
    train(home, last=2)
    with TrainingDisplay() as display:
        for event in train(home):
            display.show(event)
    last = capsys.readouterr().out.splitlines()[-1]
    assert last.startswith("Rejected 4.17% of the rows drawn (1 of 24).") and "0.bmp' does not exist" in last


def negate(home):
    tensors = {name: each.clone() for name, each in load_file(home / "model/model.safetensors").items()}
    tensors[next(name for name in tensors if "connector" in name)].neg_()
    save_file(tensors, home / "model/model.safetensors")


def editing(name, old, new):
    return lambda home: replace_in(home / name, old, new)


CHANGES = {
    "another config.json": editing("model/config.json", '"rope_theta": ', '"rope_theta": 1'),
    "another chat_template.jinja": editing("model/chat_template.jinja", "{%", " {%"),
    "another processor_config.json": editing("model/processor_config.json", "0.5", "0.4"),
    "another tokenizer.json": editing("model/tokenizer.json", '"lstrip": false', '"lstrip": true'),
    "other weights": negate,
    "other media than it had, as in .* row 20": lambda home: paint(home / "pics/20.bmp", 200),
    "other text than it had, as in .* row 4": editing("rows.jsonl", "pics/4.", "pics/8."),
    "other text than it had, as in .* row 1": editing("rows.jsonl", '"kite"', '"ki te"'),
    "had 24 rows and now has 3": lambda home: write(home / "rows.jsonl", map(row, range(3))),
}


@pytest.mark.parametrize("phrase", CHANGES)
def test_a_change_is_refused_whether_or_not_the_run_has_finished(stopped, whole, tmp_path, phrase):
    finished = shutil.copytree(whole, tmp_path / "finished")
    shutil.rmtree(finished / "run" / "checkpoints")
    for home, opening in ((stopped, "cannot resume"), (finished, "holds a finished run")):
        CHANGES[phrase](home)
        with pytest.raises(PlaitError, match=f"{opening}.*{phrase}"):
            train(home)


def test_an_export_refuses_another_template(stopped):
    CHANGES["another chat_template.jinja"](stopped)
    with pytest.raises(PlaitError, match=r"cannot export .* chat_template\.jinja"):
        plait.export(stopped / "run", [f"model.pretrained={stopped / 'model'}"])


def test_files_that_are_only_saved_anew_are_no_change(stopped, whole):
    config = json.loads((stopped / "model/config.json").read_text()) | {"transformers_version": "9"}
    (stopped / "model/config.json").write_text(json.dumps(dict(reversed(config.items()))))
    (stopped / "rows.json").write_text(json.dumps(read_lines(stopped / "rows.jsonl"), indent=2))
    train(stopped, f"data.path={stopped / 'rows.json'}")
    assert_same_run(stopped / "run", whole / "run")
    assert train(stopped) == [Finished(stopped / "run")]


def test_any_edit_to_a_large_file_is_refused(home, as_if_large):
    train(home, last=1)
    replace_in(home / "rows.jsonl", "cello", "hello")
    with pytest.raises(PlaitError, match=r"other content than it had, in .*rows\.jsonl"):
        train(home)


def test_a_sampled_checksum_covers_the_size_and_both_ends(tmp_path):
    found = set()
    for content in (bytes(2**21), bytes(2**21 + 1), b"a" + bytes(2**21 - 1), bytes(2**21 - 1) + b"a"):
        (tmp_path / "shard").write_bytes(content)
        found.add(file_checksum(tmp_path / "shard", whole=False))
    assert len(found) == 4


def test_a_finished_run_is_not_judged_by_its_edited_recipe(whole, tmp_path):
    run = shutil.copytree(whole / "run", tmp_path / "run")
    replace_in(run / "recipe.yaml", "lr: 0.01", "lr: 0.5")
    with pytest.raises(PlaitError, match=r"finished run, in which train\.lr was 0\.01 and is now 0\.5"):
        train_here(load_recipe(run / "recipe.yaml", [f"output={run}"]))


def test_keys_that_are_left_out_keep_the_runs_values(home):
    keys = {
        "model.processor.do_image_splitting": False,
        "data.video.fps": 3.0,
        "data.max_rejected": 0.2,
        "data.supervise": "last",
        "train.seed": 5,
        "train.warmup_steps": 2,
        "checkpoint.keep": None,
    }
    given = [f"{key}={json.dumps(value)}".replace("data.sup", "data.path.sup") for key, value in keys.items()]
    train(home, *given, "parallel.timeout_s=99", "data.allow_changes=true", last=1)
    recipe, kept = load_resuming(home / "recipe.yaml", [])
    assert keys.items() <= kept.items()
    assert recipe == load_recipe(home / "recipe.yaml", given)
    recipe, _ = load_resuming(home / "recipe.yaml", ["train.seed=0", "train.warmup_ratio=0.5"])
    assert (recipe.train.seed, recipe.train.warmup_ratio) == (0, 0.5)


@pytest.mark.parametrize(("began", "resumed"), [("[{}]", "{}"), ("{}", "[{}]")])
def test_a_list_of_one_source_keeps_that_sources_keys(home, began, resumed):
    file = home / "rows.jsonl"
    train(home, "data.path=" + began.format(f"{{path: {file}, supervise: last}}"), last=1)
    recipe, _ = load_resuming(home / "recipe.yaml", ["data.path=" + resumed.format(file)])
    assert [source.supervise for source in recipe.data.sources] == ["last"]
