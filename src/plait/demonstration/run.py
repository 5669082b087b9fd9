"""Makes the data and the pieces, trains on two ranks, and evaluates the result."""

import random
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from PIL import Image

from plait.core.errors import PlaitError
from plait.core.parts import PHASE_NAMES
from plait.demonstration import conversations, pieces
from plait.demonstration.conversations import LabelledFile
from plait.demonstration.evaluation import evaluate
from plait.demonstration.images import DRAWING, TILE
from plait.distributed.events import Event, Stepped
from plait.launch import launcher
from plait.recipe import Recipe, load_recipe
from plait.reporting.page.writing import write_report
from plait.reporting.progress import TrainingDisplay
from plait.reporting.text import plain_console, printable

STEPS, BATCH, IMAGES, SOUNDS, HELD_OUT = 500, 20, 2400, 600, 100
_MARK = ".plait-demo"


def run_demo(folder: Path) -> None:
    console, rng = plain_console(), random.Random(0)
    console.print(f"Making {IMAGES:,} images, {SOUNDS} sounds and a small model in {folder}")
    try:
        recipe = _prepare(folder, rng)
        images = conversations.make_images(folder / "unseen", HELD_OUT, rng)
        sounds = conversations.make_sounds(folder / "unheard", HELD_OUT, rng)
    except OSError as error:
        raise PlaitError(f"cannot write the demo to {folder} ({error}); choose another with --to") from error
    steps: list[Stepped] = []
    with TrainingDisplay() as display:

        def listen(event: Event) -> None:
            display.show(event)
            if isinstance(event, Stepped):
                steps.append(event)

        launcher.train(recipe, listen, restart=True)
    evaluate(console, folder, images, sounds)
    round_robin = fmean(step.round_robin_idle_share or 0 for step in steps)
    balanced = fmean(step.idle_share or 0 for step in steps)
    console.print(
        f"Ranks wait for each other {balanced:.1%} of the time with balancing, against {round_robin:.1%} "
        "with round-robin (simulated from each step's costs)."
    )
    console.print(f"See where the time went: open {printable(str(write_report(folder)))}")


def _prepare(folder: Path, rng: random.Random) -> Recipe:
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()) and not (folder / _MARK).exists():
        raise PlaitError(f"{folder} holds files that the demo did not make; choose an empty folder with --to")
    (folder / _MARK).touch()
    shown = conversations.make_images(folder / "pictures", IMAGES, rng)
    shown += conversations.make_sounds(folder / "sounds", SOUNDS, rng)
    targets, untrained = conversations.make_targets(folder / "targets"), folder.resolve() / "untrained"
    conversations.write_conversations(folder / "train.jsonl", shown, targets, STEPS * BATCH, rng)
    _save_pieces(untrained, targets)
    model = {
        "backbone": str(untrained / "backbone"),
        "encoders": {
            "vision": {"pretrained": str(untrained / "vision"), "merge": 4},
            "audio": {"pretrained": str(untrained / "audio"), "merge": 8, "pad": False},
        },
        "generators": {"image": {"pretrained": str(untrained / "pipeline"), "queries": 2}},
    }
    return load_recipe(
        {
            "model": model,
            "data": {"path": str(folder / "train.jsonl"), "workers": 1},
            "train": {
                "steps": STEPS,
                "global_batch": BATCH,
                "lr": 2e-3,
                "warmup_steps": 20,
                "betas": [0.9, 0.95],
                "precision": "fp32",
            },
            # Every part whole on both ranks, which is where balancing can be shown.
            "parallel": {
                "device_type": "cpu",
                "devices": 2,
                "layout": {name: {"dp": 2} for name in PHASE_NAMES},
            },
            "output": str(folder),
        }
    )


def _save_pieces(folder: Path, targets: Sequence[LabelledFile]) -> None:
    block = {"hidden_size": 64, "intermediate_size": 192, "num_attention_heads": 4, "initializer_range": 0.06}
    pieces.save_backbone(folder / "backbone", conversations.WORDS, "llama", num_hidden_layers=2, **block)
    pieces.save_vit(folder / "vision", num_hidden_layers=2, image_size=TILE, patch_size=8, **block)
    pieces.save_whisper(folder / "audio", width=32, layers=1, heads=2, mel_bins=16)
    # A pipeline's VAE stays frozen, so it has to know these images before the run.
    vae = pieces.random_vae(channels=(16, 32, 32))
    pixels = np.stack([np.array(Image.open(target.path)) for target in targets])
    pieces.fit_vae(vae, torch.from_numpy(pixels).permute(0, 3, 1, 2), steps=600, batch=8)
    # Mostly heavy noise, under which only the request says what to draw.
    scheduler = {"beta_schedule": "linear", "beta_end": 0.04}
    pieces.save_pipeline(folder / "pipeline", vae, edge=DRAWING, channels=(64,), scheduler=scheduler)
