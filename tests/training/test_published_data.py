"""Data sets as other projects publish them train without being converted, or are told why not."""

import json
import math
import re
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
import yaml
from typer.testing import CliRunner

from plait.cli.main import app
from plait.core.errors import PlaitError
from tests.support import omni as pieces
from tests.support.cases import ComposedCase
from tests.support.checkout import ROOT
from tests.support.data import coco
from tests.support.ranks import run_recipes
from tests.support.tiny import read_lines, recipe

DATA = ROOT.parent / "shared" / "data"
pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason=f"needs {DATA}")

# How many of each set's rows train, and how many name images that are not included.
TRAINED = {
    "coco-mini": (165, 0),
    "formats/llama-factory/mllm_demo.json": (6, 0),
    "formats/llama-factory/mllm_audio_demo.json": (3, 0),
    "formats/llama-factory/mllm_video_demo.json": (3, 0),
    "formats/llama-factory/mllm_video_audio_demo.json": (3, 0),
    "formats/llava/llava_test_CQM-A.json": (8, 12),
    "formats/ms-swift/chatml.jsonl": (3, 0),
    "formats/ms-swift/conversations.jsonl": (3, 0),
    "formats/ms-swift/sharegpt.jsonl": (3, 0),
    "formats/ms-swift/multi_modal_1.jsonl": (3, 0),
    "formats/ms-swift/multi_modal_2.jsonl": (3, 0),
    "formats/ms-swift/multi_modal_3.jsonl": (3, 0),
    "formats/webdataset/sample.tgz": (90, 0),
    "formats/webdataset/compressed.tar": (3, 0),
    # These two have no text, and are given captions.
    "formats/exif-orientation": (8, 0),
    "formats/hf-datasets": (6, 0),
}
REFUSED = {
    "formats/exif-orientation": "no text to learn",
    "formats/hf-datasets": "no text to learn",
    "formats/llava/coco2014_val_gpt4_qa_30x3.jsonl": r"COCO_val2014_\d+\.jpg' does not exist.*media_root",
    "formats/llava/qa90_questions.jsonl": "only the questions or only the answers",
    "formats/llava/qa90_gpt4_answer.jsonl": "only the questions or only the answers",
    "formats/webdataset/mpdata.tar": "'mp'",
}
MEDIA_KEYS = {".jpg": "image", ".png": "image", ".mp3": "audio", ".wav": "audio", ".opus": "audio"}


@pytest.fixture(scope="module")
def picture_url():
    handler = partial(SimpleHTTPRequestHandler, directory=DATA / "formats" / "hf-datasets")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/test_image_rgb.jpg"
        server.shutdown()


def at_hand(name, folder, picture_url):
    """The set itself, or a copy whose remote images are on loopback, or captions for a folder of media."""
    path, copy = DATA / name, folder / f"{name.replace('/', '_')}.jsonl"
    if "multi_modal" in name:
        copy.write_text(re.sub(r'https?://[^"<]+', picture_url, path.read_text()))
    elif name in REFUSED:
        files = (file for file in sorted(path.iterdir()) if file.suffix in MEDIA_KEYS)
        copy.write_text(
            "".join(f'{{"{MEDIA_KEYS[file.suffix]}": "{file}", "text": "goat"}}\n' for file in files)
        )
    return copy if copy.exists() else path


@pytest.fixture(scope="module")
def outputs(omni, picture_url, tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    # One set lacks most of its images.
    case = ComposedCase("train.global_batch=64 train.lr=0.1 data.max_rejected=0.7", model={"generator": None})
    recipes = {
        name: case.recipe(omni, folder / str(at), f"data.path={at_hand(name, folder, picture_url)}")
        for at, name in enumerate(TRAINED)
    }
    run_recipes(1, [(each, {}) for each in recipes.values()], folder)
    return {name: each.output for name, each in recipes.items()}


@pytest.mark.slow
@pytest.mark.parametrize("name", TRAINED)
def test_an_epoch_trains(outputs, name):
    lines, rejected = (read_lines(outputs[name] / f"{file}.jsonl") for file in ("metrics", "rejected"))
    assert (sum(line["samples"] for line in lines), len(rejected)) == TRAINED[name]
    assert all(math.isfinite(line["loss"]) and line["grad_norm"] > 0 for line in lines)
    assert all("does not exist" in each["reason"] for each in rejected)


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_train_is_told_why(omni, tmp_path, name):
    data = {"path": str(DATA / name), "workers": 0}
    settings = {"model": pieces.model(omni, generator=None), "data": data, "output": "run"}
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(settings))
    with pytest.raises(PlaitError, match=REFUSED[name]):
        CliRunner().invoke(app, ["data", "check", str(tmp_path / "recipe.yaml")], catch_exceptions=False)


def test_coco_as_it_is_gives_the_tokens_of_its_conversations(tiny, tmp_path):
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe(tiny, tmp_path / "run")))

    def shown(*overrides):
        command = ["data", "show", str(tmp_path / "recipe.yaml"), *overrides, "--json", "--rows=20"]
        lines = map(json.loads, CliRunner().invoke(app, command, catch_exceptions=False).stdout.splitlines())
        return [(line["row"], line["input_ids"], line["labels"]) for line in lines]

    expected = shown(f"data.path={coco.save_as_messages(tmp_path / 'rows.jsonl', tidy=str)}")
    assert len(expected) == 20
    assert shown(f"data.path={coco.FOLDER}", f"data.prompt={coco.QUESTION}") == expected


def test_no_set_is_left_out():
    files = (file for file in DATA.glob("formats/*/*") if file.suffix in (".json", ".jsonl", ".tar", ".tgz"))
    assert {file.relative_to(DATA).as_posix() for file in files} <= {*TRAINED, *REFUSED}
