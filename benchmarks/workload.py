"""The work that plait and Trainer are both given: a model of SmolVLM's shape, and seeded conversations."""

import json
import string
from itertools import islice, product
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.random_smolvlm import save_random_model
from plait.recipe import Recipe, load_recipe

BATCH = 16
# A part's layout that leaves the planner no choice.
WHOLE = {"recompute": "none", "sharding": "optimizer"}
MOST_IMAGES = 4
# Of a question, and of an answer: log-normal, one token a word.
MEDIAN_WORDS, SIGMA, MOST_WORDS = 64, 1.0, 1024

WORDS = ["".join(letters) for letters in islice(product(string.ascii_lowercase, repeat=4), 24_000)]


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


def sentence(rng: np.random.Generator, words: list[str], median: int) -> str:
    length = int(np.clip(rng.lognormal(np.log(median), SIGMA), 1, MOST_WORDS))
    return " ".join(words[index] for index in rng.integers(len(words), size=length))


def save_rows(file: Path, count: int, seed: int) -> None:
    rng = np.random.default_rng(seed)

    with file.open("w") as lines:
        for row in range(count):
            images = [f"{row}-{index}.jpg" for index in range(rng.integers(MOST_IMAGES + 1))]
            for name in images:
                coarse = Image.fromarray(rng.integers(256, size=(12, 16, 3), dtype=np.uint8))
                coarse.resize((320, 240)).save(file.parent / name)
            messages = [
                {"role": "user", "content": "<image>" * len(images) + sentence(rng, WORDS, MEDIAN_WORDS)},
                {"role": "assistant", "content": sentence(rng, WORDS, MEDIAN_WORDS)},
            ]
            lines.write(json.dumps({"messages": messages, "images": images}) + "\n")
