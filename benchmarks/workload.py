"""The work that plait and its peers are given: a model, and seeded conversations."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import transformers
from PIL import Image

from benchmarks.random_qwen import PIXELS_PER_TOKEN, save_random_qwen
from plait.recipe import Recipe, load_recipe
from tests.support.models.random_smolvlm import save_random_model
from tests.support.running import WORDS, sentence

BATCH, WARMUP_STEPS, LEARNING_RATE, LORA_RANK = 16, 1, 1e-4, 16
MOST_IMAGES = 4
# The median length of a question, and of an answer.
MEDIAN_WORDS = 64


def save_model(folder: Path, **text: int) -> None:
    """63M parameters, with SmolVLM-256M's vocabulary, head width, grouping, patch size and merging."""
    save_random_model(
        folder,
        words=WORDS,
        text={
            "vocab_size": 49_280,
            "hidden_size": 384,
            "intermediate_size": 1024,
            "num_hidden_layers": 8,
            "num_attention_heads": 6,
            "num_key_value_heads": 2,
            "max_position_embeddings": 8192,
            **text,
        },
        vision={
            "hidden_size": 384,
            "intermediate_size": 1536,
            "num_hidden_layers": 6,
            "num_attention_heads": 6,
            "image_size": 256,
            "patch_size": 16,
        },
        merge=4,
        image_processor={"do_image_splitting": False, "size": {"longest_edge": 256}},
    )


def recipe_of(folder: Path, steps: int, batch: int, keys: str = "") -> Recipe:
    """For the `model` and `rows.jsonl` in that folder. `keys` are overrides under `parallel`."""
    recipe = {
        "model": {"pretrained": str(folder / "model")},
        "data": {"path": str(folder / "rows.jsonl"), "shuffle": False, "workers": 1},
        "train": {"steps": steps, "global_batch": batch, "precision": "fp32"},
        "parallel": {"device_type": "cpu"},
        "output": str(folder / "run"),
    }
    return load_recipe(recipe, [f"parallel.{key}" for key in keys.split()])


def save_rows(file: Path, count: int, seed: int, *, native: bool = False, words: list[str] = WORDS) -> None:
    """A `native` row has up to two pictures, each of a log-normal 256 to 2,048 tokens."""
    rng = np.random.default_rng(seed)

    def size() -> tuple[int, int]:
        if not native:
            return 320, 240
        pixels = np.clip(rng.lognormal(6, 0.7), 256, 2048) * PIXELS_PER_TOKEN
        return round((pixels * 4 / 3) ** 0.5), round((pixels * 3 / 4) ** 0.5)

    with file.open("w") as lines:
        for row in range(count):
            shown = rng.choice([0, 1, 1, 2]) if native else rng.integers(MOST_IMAGES + 1)
            images = [f"{row}-{index}.jpg" for index in range(shown)]
            for name in images:
                coarse = Image.fromarray(rng.integers(256, size=(12, 16, 3), dtype=np.uint8))
                coarse.resize(size()).save(file.parent / name)
            messages = [
                {"role": "user", "content": "<image>" * len(images) + sentence(rng, words, MEDIAN_WORDS)},
                {"role": "assistant", "content": sentence(rng, words, MEDIAN_WORDS)},
            ]
            lines.write(json.dumps({"messages": messages, "images": images}) + "\n")


def save_smolvlm(folder: Path) -> None:
    """The released weights. Split into 13 tiles, a picture would take a CPU's core a minute."""
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    transformers.AutoModelForImageTextToText.from_pretrained(name).save_pretrained(folder)
    transformers.AutoProcessor.from_pretrained(name, do_image_splitting=False).save_pretrained(folder)


class Work(NamedTuple):
    save_model: Callable[[Path], None]
    save_rows: Callable[[Path, int, int], None]
    batch: int


WORKS = {
    "small": Work(save_model, save_rows, BATCH),
    "smolvlm": Work(save_smolvlm, save_rows, 4),
    "qwen": Work(partial(save_random_qwen, words=WORDS), partial(save_rows, native=True), 64),
}
