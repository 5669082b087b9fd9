"""The stages example, with real weights, on real photographs and speech."""

import json
import tarfile
from statistics import fmean

import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

import plait as api
from plait.core.sampler.batches import Batches
from tests.support import reference
from tests.support.checkout import ROOT
from tests.support.command import plait
from tests.support.data import coco
from tests.support.tiny import read_lines

pytestmark = pytest.mark.slow

DATA = ROOT.parent / "shared" / "data"
DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
BATCH = 8


@pytest.fixture
def rows_file(tmp_path):
    if not DATA.exists():
        pytest.skip("../shared is absent")
    file = coco.save_as_messages(tmp_path / "rows.jsonl")
    with tarfile.open(DATA / "fsdd" / "fsdd-600.tar") as tar, file.open("a") as lines:
        for member in tar.getmembers()[::5]:
            clip = tmp_path / member.name.rpartition("/")[2]
            clip.write_bytes(tar.extractfile(member).read())
            turns = {"user": "<audio>Which digit is said?", "assistant": DIGITS[int(clip.name[0])]}
            messages = [{"role": role, "content": text} for role, text in turns.items()]
            lines.write(json.dumps({"messages": messages, "audios": [str(clip)]}) + "\n")
    return file


def train(rows_file, output, *overrides):
    common = [
        f"data.path={rows_file}",
        f"output={output}",
        "train.precision=fp32",
        "parallel.device_type=cpu",
    ]
    quick = "parallel.devices=2", "model.encoders.audio.pad=false"
    result = plait("train", ROOT / "examples" / "stages.yaml", *common, *quick, *overrides)
    assert result.returncode == 0, result.stderr
    assert (output / "rejected.jsonl").read_text() == ""
    return [line["loss"] for line in read_lines(output / "metrics.jsonl")]


def test_projectors_learn_and_a_second_stage_goes_on_from_them(rows_file, tmp_path):
    try:
        released = load_file(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors"))
    except OSError:
        pytest.skip("SmolLM2 cannot be downloaded")
    first = train(rows_file, tmp_path / "first")
    model = api.load(tmp_path / "first")
    for name, weight in released.items():
        assert torch.equal(model.backbone.get_parameter(name)[: len(weight)], weight.float()), name

    later = [f"model.pretrained={tmp_path}/first/model", "model.freeze=[vision, audio]"]
    second = train(rows_file, tmp_path / "second", *later, "train.lr.backbone=5e-5", "train.lr.default=2e-4")
    rows = read_lines(rows_file)
    with torch.no_grad():
        batch = [model.prepare(rows[at]) for at in Batches(len(rows), BATCH, 0, True).indices(0)]
        plain_loss = reference.mean_loss(model, batch).item()
    said = api.generate(tmp_path / "second", "Which digit is said?", audios=rows[-1]["audios"])
    print(f"stage 1 {first}\nstage 2 {second}\nplain first loss of stage 2 {plain_loss}, answer {said!r}")
    assert second[0] == pytest.approx(plain_loss, rel=1e-4)
    # Both stages draw the same batches, and batches differ more than steps do.
    assert second[0] < 0.9 * first[0]
    assert fmean(second[-4:]) < 0.9 * fmean(first[-4:])
    assert said in DIGITS
