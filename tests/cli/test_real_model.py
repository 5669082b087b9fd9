"""The example recipe, with SmolVLM's real weights, on real photographs."""

import json
from statistics import fmean

import pytest
import torch
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

from plait.core.sampler.batches import Batches
from tests.support import reference
from tests.support.checkout import ROOT
from tests.support.command import plait
from tests.support.data import coco
from tests.support.tiny import read_lines

pytestmark = pytest.mark.slow

NAME = "HuggingFaceTB/SmolVLM-256M-Instruct"
DATA = ROOT.parent / "shared" / "data"
PHOTO = DATA / "coco-mini" / "images" / "000000397133.jpg"
STEPS, BATCH = 6, 6


@pytest.fixture(params=["coco", "llama-factory"])
def rows_file(request, tmp_path):
    if not DATA.exists():
        pytest.skip("../shared is absent")
    try:
        AutoConfig.from_pretrained(NAME)
    except OSError:
        pytest.skip(f"{NAME} cannot be downloaded")
    if request.param == "llama-factory":
        return DATA / "formats" / "llama-factory" / "mllm_demo.json"
    return coco.save_as_messages(tmp_path / "coco.jsonl")


def test_smolvlm_trains_and_its_export_generates(rows_file, tmp_path):
    overrides = [f"data.path={rows_file}", f"output={tmp_path / 'run'}", f"train.steps={STEPS}"]
    overrides += [f"train.global_batch={BATCH}", "train.precision=fp32", "parallel.device_type=cpu"]
    overrides += ["parallel.devices=2"]
    result = plait("train", ROOT / "examples" / "smolvlm.yaml", *overrides, timeout=1800)
    assert result.returncode == 0, result.stderr
    losses = [line["loss"] for line in read_lines(tmp_path / "run" / "metrics.jsonl")]
    assert (tmp_path / "run" / "rejected.jsonl").read_text() == ""

    rows = read_lines(rows_file) if rows_file.suffix == ".jsonl" else json.loads(rows_file.read_text("utf-8"))
    base = AutoModelForImageTextToText.from_pretrained(NAME, dtype=torch.float32)
    processor = AutoProcessor.from_pretrained(NAME, do_image_splitting=False)
    first = [
        reference.encode(processor, rows[at], rows_file.parent)
        for at in Batches(len(rows), BATCH, 0, True).indices(0)
    ]
    with torch.no_grad():
        plain_loss = reference.mean_loss(base, first).item()
    assert losses[0] == pytest.approx(plain_loss, rel=1e-5)
    assert fmean(losses[-2:]) < 0.9 * fmean(losses[:2])

    model = AutoModelForImageTextToText.from_pretrained(tmp_path / "run" / "model")
    processor = AutoProcessor.from_pretrained(tmp_path / "run" / "model")
    torch.testing.assert_close(
        model.model.vision_model.state_dict(), base.model.vision_model.state_dict(), rtol=0, atol=0
    )
    question = [{"type": "image"}, {"type": "text", "text": coco.QUESTION}]
    prompt = processor.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True
    )
    inputs = processor(text=prompt, images=[Image.open(PHOTO)], return_tensors="pt")
    reply = model.generate(**inputs, max_new_tokens=30, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    answer = processor.decode(reply, skip_special_tokens=True)
    print(f"plain first loss {plain_loss:.6f}, losses {losses}, answer {answer!r}")
    assert "kitchen" in answer.lower()
