"""A URL's secrets reach its server and nothing else, and files get the user's umask."""

import json
import os
import stat
import traceback
from base64 import b64encode

import pytest

import plait
from plait.distributed.events import Finished, Started
from plait.recipe import dump_recipe, load_recipe
from plait.reporting.rows import show_rows
from tests.data.conftest import server  # noqa: F401
from tests.support import command
from tests.support.runs import train_here
from tests.support.tiny import read_lines, recipe

KEYS = [
    "train.epochs=null",
    "train.steps=4",
    "train.lr=0.01",
    "train.global_batch=8",
    "data.max_rejected=0.5",
]
PLAN = ["parallel.strategy=orchmllm", "parallel.microbatch_tokens=256", "parallel.devices=1"]


@pytest.fixture
def path_signed(server, tiny):  # noqa: F811
    """Gives the override for rows that need a password. Two of them name a picture that is gone."""
    rows = read_lines(tiny / "no_image.jsonl") * 3
    question, answer = {"role": "user", "content": "<image>"}, rows[0]["messages"][1]
    for picture in ("gone.png", f"{server.url}/gone.png?sig=hush-row"):
        rows.append({"messages": [question, answer], "images": [picture]})

    def answer_rows(request):
        is_known = request.headers["Authorization"] == f"Basic {b64encode(b'alice:hush').decode()}"
        request.reply(200 if is_known else 401, "".join(json.dumps(row) + "\n" for row in rows))

    server.files["rows.jsonl"] = answer_rows
    url = server.url.replace("//", "//alice:hush@")
    return lambda signature: f"data.path={url}/rows.jsonl?X-Amz-Signature=hush-{signature}"


def leaks(folder):
    return [file for file in folder.rglob("*") if file.is_file() and b"hush" in file.read_bytes()]


def test_a_run_stores_no_secret_and_resumes_under_a_new_one(path_signed, tiny, tmp_path):
    def train(signature, **options):
        return train_here(
            load_recipe(recipe(tiny, tmp_path), [*KEYS, *PLAN, path_signed(signature)]), **options
        )

    events = train("first", last=2) + train("second")
    assert [each.resumed_after for each in events if isinstance(each, Started)] == [None, 2]
    assert Finished(tmp_path) in train("third")
    plait.report(tmp_path)
    assert len(read_lines(tmp_path / "rejected.jsonl")) == 2
    assert not leaks(tmp_path)
    assert "hush" not in repr([each for each in events if not isinstance(each, Started)])
    with pytest.raises(plait.PlaitError, match="stored without its secrets"):
        plait.check_data(tmp_path / "recipe.yaml")
    assert plait.export(tmp_path).is_dir()


def test_looking_at_the_data_shows_no_secret(path_signed, tiny, tmp_path, capsys):
    settings, keys = recipe(tiny, tmp_path), [*KEYS, path_signed("first")]
    report = json.dumps(plait.check_data(settings, keys))
    show_rows(load_recipe(settings, keys), None, as_json=True)
    for shown in (report, *capsys.readouterr()):
        assert "gone.png" in shown or "rows.jsonl" in shown
        assert "hush" not in shown


@pytest.mark.parametrize(
    "key", ["data.path", "data.validation", "data.paht", "data.shapes", "data.workers", "model.pretrained"]
)
def test_a_mistake_shows_no_secret(server, tiny, tmp_path, key):  # noqa: F811
    override = f"{key}={server.url.replace('//', '//a:hush@')}/absent.jsonl?sig=hush"
    run = plait.check_data if key != "data.shapes" else lambda *given: plait.plan(*given, cluster="h100:1")
    with pytest.raises(plait.PlaitError, match="REDACTED") as caught:
        run(recipe(tiny, tmp_path), [override])
    assert "hush" not in "".join(traceback.format_exception(caught.value))


def test_a_prompt_is_stored_as_it_was_written(tiny, tmp_path):
    prompt = "https://example.org/find?q=cats"
    assert prompt in dump_recipe(load_recipe(recipe(tiny, tmp_path), [f"data.prompt={prompt}"]))


@pytest.mark.slow
def test_the_command_and_its_trackers_keep_no_secret(path_signed, tiny, tmp_path):
    (file := tmp_path / "given.yaml").write_text(json.dumps(recipe(tiny, tmp_path / "run")))
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "no_proxy": "127.0.0.1"}
    folders = ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR", "PLAIT_CACHE")
    keys = [*KEYS, *PLAN, path_signed("first"), "monitor.trackers=[wandb, tensorboard]"]
    done = command.plait("train", file, *keys, fresh=True, **offline, **dict.fromkeys(folders, str(tmp_path)))
    assert done.returncode == 0, done.stderr
    assert list(tmp_path.glob("run/wandb/*/*.wandb"))
    # The cached download is the data itself, in which a row has a signature.
    assert [each.name for each in leaks(tmp_path)] == ["rows.jsonl"]
    assert "hush" not in done.stdout + done.stderr


@pytest.mark.parametrize("umask", [0o002, 0o077])
def test_every_file_gets_the_umask(tiny, tmp_path, umask):
    before = os.umask(umask)
    try:
        train_here(load_recipe(recipe(tiny, tmp_path / "run"), [*KEYS, *PLAN, "model.lora.rank=2"]))
        plait.export(tmp_path / "run")
    finally:
        os.umask(before)
    modes = {each: stat.S_IMODE(each.stat().st_mode) for each in tmp_path.rglob("*")}
    assert modes == {each: (0o777 if each.is_dir() else 0o666) & ~umask for each in modes}
