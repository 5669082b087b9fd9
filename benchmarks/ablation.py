"""OrchMLLM's ablation: no balancing, the backbone's alone, and every phase's, on the same rows.

A row holds pictures, speech, a drawing or text alone, so no one split is even in every phase.
"""

import argparse
import json
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import soundfile
from PIL import Image

import plait
from benchmarks.figures import spread
from benchmarks.workload import BATCH
from plait.demonstration import pieces
from tests.support.running import WHOLE, WORDS, sentence

BALANCED = {"no balancing": [], "backbone only": ["backbone"], "every phase": None}
MIXES = {
    "text, pictures, speech": {"pictures": 0.4, "speech": 0.35, "text": 0.25},
    "with drawing": {"pictures": 0.35, "speech": 0.3, "drawing": 0.15, "text": 0.2},
}
TILE, RATE = 128, 16_000
MEDIAN_SECONDS, MEDIAN_WORDS = 6, 32
WARMUP_STEPS, LOOKAHEAD = 2, 2


def save_pieces(folder: Path) -> None:
    blocks = {"hidden_size": 256, "num_attention_heads": 4}
    pieces.save_backbone(
        folder / "backbone", WORDS[:2000], num_hidden_layers=6, intermediate_size=704, **blocks
    )
    pieces.save_vit(folder / "vision", num_hidden_layers=6, intermediate_size=1024, image_size=TILE, **blocks)
    pieces.save_whisper(folder / "audio", width=256, layers=4, heads=4, mel_bins=80)
    pieces.save_pipeline(folder / "pipeline", pieces.random_vae((16, 32, 64)), edge=64, channels=(64, 128))


def save_rows(file: Path, mix: dict[str, float], count: int, seed: int) -> None:
    rng = np.random.default_rng(seed)

    def picture(name: str) -> str:
        coarse = Image.fromarray(rng.integers(256, size=(12, 16, 3), dtype=np.uint8))
        coarse.resize(rng.integers(TILE, 3 * TILE, 2).tolist()).save(file.parent / name)
        return name

    rows = []
    for row, kind in enumerate(rng.choice(list(mix), count, p=list(mix.values()))):
        question, answer = (sentence(rng, WORDS[:2000], MEDIAN_WORDS) for _ in range(2))
        media = {}
        if kind == "pictures":
            media["images"] = [picture(f"{row}-{index}.jpg") for index in range(rng.integers(1, 4))]
        elif kind == "speech":
            seconds = min(rng.lognormal(np.log(MEDIAN_SECONDS), 0.8), 60)
            soundfile.write(file.parent / f"{row}.wav", rng.uniform(-0.5, 0.5, int(seconds * RATE)), RATE)
            media["audios"] = [f"{row}.wav"]
        elif kind == "drawing":
            answer, media["images"] = "<image>", [picture(f"{row}.jpg")]
        messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        rows.append(json.dumps({"messages": messages, **media}) + "\n")
    file.write_text("".join(rows))


def speed(folder: Path, drawing: bool, balance: list[str] | None, options: argparse.Namespace) -> float:
    """Samples per second over one epoch. The run goes on beyond it, so that the epoch pays for decoding."""
    recipe = {
        "model": {
            "backbone": str(folder / "backbone"),
            "encoders": {
                "vision": str(folder / "vision"),
                "audio": {"pretrained": str(folder / "audio"), "pad": False},
            },
            "generators": {
                "image": {"pretrained": str(folder / "pipeline"), "queries": 16} if drawing else None
            },
        },
        "data": {"path": str(folder / "rows.jsonl"), "shuffle": False},
        "train": {
            "steps": WARMUP_STEPS + options.steps + LOOKAHEAD,
            "global_batch": BATCH,
            "precision": "fp32",
        },
        "parallel": {
            "devices": options.ranks,
            "microbatch_tokens": 1024,
            "layout": dict.fromkeys(("vision", "audio", "backbone"), WHOLE),
            "schedule": {"balance": balance, "lookahead": LOOKAHEAD},
        },
        "output": str(folder / "run"),
    }
    with redirect_stdout(sys.stderr):
        metrics = plait.train(recipe, restart=True).with_name("metrics.jsonl")
    timed = [json.loads(line) for line in metrics.read_text().splitlines()[WARMUP_STEPS:-LOOKAHEAD]]
    return sum(line["samples"] for line in timed) / sum(line["step_s"] for line in timed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--steps", type=int, default=12, help="timed steps a run")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    lines = ["| rows | balanced | samples/s | times no balancing |", "|---|---|---|---|"]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        save_pieces(folder)
        for title, mix in MIXES.items():
            save_rows(folder / "rows.jsonl", mix, options.steps * BATCH, options.seed)
            rounds = [
                [speed(folder, "drawing" in mix, balance, options) for balance in BALANCED.values()]
                for _ in range(options.repeats)
            ]
            for index, name in enumerate(BALANCED):
                speeds, ratios = [each[index] for each in rounds], [each[index] / each[0] for each in rounds]
                lines.append(f"| {title} | {name} | {spread(speeds)} | {spread(ratios)} |")
    print(f"Measured on {options.ranks} ranks in fp32: median (least to most)\n", *lines, sep="\n")


if __name__ == "__main__":
    main()
