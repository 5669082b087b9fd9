"""SmolVLM2's real weights, with LoRA, on LLaMA-Factory's videos."""

import json

import numpy as np
import peft
import pytest
import torch
import transformers

import plait
from tests.support import reference
from tests.support.checkout import ROOT
from tests.support.command import plait as run_plait
from tests.support.data.videos import decoded
from tests.support.tiny import read_lines

pytestmark = pytest.mark.slow

NAME = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
ROWS = ROOT.parent / "shared" / "data" / "formats" / "llama-factory" / "mllm_video_demo.json"
FPS, FRAMES = 1, 2


def by_the_stock_processor(row):
    """It chooses the frames, too."""
    import av

    processor, file = transformers.AutoProcessor.from_pretrained(NAME), ROWS.parent / row["videos"][0]
    with av.open(str(file)) as container:
        rate = float(container.streams.video[0].average_rate)
    frames, (question, answer) = decoded(file), (turn["content"] for turn in row["messages"])
    asked = [{"type": "video"}, {"type": "text", "text": question.removeprefix("<video>")}]
    turns = [
        {"role": "user", "content": asked},
        {"role": "assistant", "content": [{"type": "text", "text": answer}]},
    ]
    metadata = transformers.video_utils.VideoMetadata(len(frames), rate, duration=len(frames) / rate)
    metadata.frames_indices = processor.video_processor.sample_frames(metadata, num_frames=FRAMES, fps=FPS)

    def encode(turns, **options):
        return processor(
            text=processor.apply_chat_template(turns, **options),
            videos=[np.stack([frames[number] for number in metadata.frames_indices])],
            video_metadata=[metadata],
            do_sample_frames=False,
            return_tensors="pt",
        )

    inputs, start = encode(turns), encode(turns[:1], add_generation_prompt=True)["input_ids"].shape[1]
    inputs["labels"] = torch.full_like(inputs["input_ids"], -100)
    inputs["labels"][0, start:-1] = inputs["input_ids"][0, start:-1]  # A newline follows the end token.
    return inputs


@torch.no_grad()
def test_smolvlm2_learns_videos_with_lora(tmp_path):
    if not ROWS.exists():
        pytest.skip("../shared is absent")
    try:
        base = plait.load(NAME)
    except plait.PlaitError:
        pytest.skip(f"{NAME} cannot be downloaded")
    video = {"fps": FPS, "max_frames": FRAMES}
    recipe = {
        "model": {"pretrained": NAME, "lora": {"rank": 8}},
        "data": {"path": str(ROWS), "video": video},
        "train": {"steps": 3, "global_batch": 3, "lr": 5e-4, "precision": "fp32"},
        "parallel": {"device_type": "cpu", "devices": 2, "strategy": "orchmllm"},
        "output": str(tmp_path / "run"),
    }
    (tmp_path / "recipe.json").write_text(json.dumps(recipe))
    result = run_plait("train", tmp_path / "recipe.json", timeout=1800)
    assert result.returncode == 0, result.stderr
    losses = [line["loss"] for line in read_lines(tmp_path / "run" / "metrics.jsonl")]
    assert (tmp_path / "run" / "rejected.jsonl").read_text() == ""
    assert losses[-1] < 0.9 * losses[0]

    def stock(name):
        return transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)

    rows, plain = json.loads(ROWS.read_text()), stock(NAME)
    samples = [base.prepare(row, ROWS.parent, video=video) for row in rows]
    plain_loss = reference.mean_loss(plain, samples).item()
    print(f"plain first loss {plain_loss:.6f}, losses {losses}")
    assert losses[0] == pytest.approx(plain_loss, rel=1e-5)
    theirs = list(map(by_the_stock_processor, rows))
    for ours, known in zip(samples, theirs, strict=True):
        assert ours["labels"].tolist() == known["labels"].tolist()
        assert ours["input_ids"].tolist() == known["input_ids"].tolist()
    # Its frames are resized by torchvision, and plait's by Pillow.
    print(f"through the stock processor {(loss := reference.mean_loss(plain, theirs).item()):.6f}")
    assert losses[0] == pytest.approx(loss, rel=1e-3)

    before = plain(**samples[0]).logits
    trained = peft.PeftModel.from_pretrained(plain, tmp_path / "run" / "adapter")(**samples[0]).logits
    merged = stock(tmp_path / "run" / "model")(**samples[0]).logits
    error, change = ((each - trained).norm() / trained.norm() for each in (merged, before))
    print(f"the merged logits differ by {error:.1e}, and the base's by {change:.1e}")
    assert error < 1e-4 < 1e-2 < change
