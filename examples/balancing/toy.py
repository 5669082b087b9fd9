"""What both examples train: a small Qwen2-VL, on random samples of very different lengths."""

import argparse
import json
import random
import time
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import Qwen2VLConfig, Qwen2VLForConditionalGeneration

PER_RANK, LEARNING_RATE = 4, 0.05
IMAGE, VOCABULARY = 1, 1000


def options():
    parser = argparse.ArgumentParser()
    parser.add_argument("--balance", action="store_true")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument(
        "--shapes", type=Path, help="JSON: each sample's text tokens, and its pictures' tokens"
    )
    parser.add_argument("--save", type=Path, help="for the weights and the seconds")
    return parser.parse_args()


def model():
    torch.manual_seed(0)
    text = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4, "vocab_size": VOCABULARY}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 4, "bos_token_id": None, "eos_token_id": None}
    text |= {"rope_parameters": {"rope_type": "default", "mrope_section": [8, 12, 12]}, "use_cache": False}
    vision = {"embed_dim": 128, "hidden_size": 256, "depth": 2, "num_heads": 2, "patch_size": 4}
    config = Qwen2VLConfig(text_config=text, vision_config=vision, image_token_id=IMAGE)
    return Qwen2VLForConditionalGeneration(config)


def samples(chosen):
    rng, count = random.Random(0), chosen.steps * PER_RANK * dist.get_world_size()
    drawn = [
        (8 + int(rng.lognormvariate(3.5, 1)), [1 + int(rng.lognormvariate(3.5, 1))] * (rng.random() < 0.7))
        for _ in range(count)
    ]
    return [
        _sample(*shape)
        for shape in (json.loads(chosen.shapes.read_text()) if chosen.shapes else drawn)[:count]
    ]


def _sample(text, pictures):
    # A token of text parts each picture from the one before.
    opening = [token for rows in pictures for token in [2, *[IMAGE] * rows]]
    input_ids = torch.cat([torch.tensor([*opening, 2]), torch.randint(3, VOCABULARY, (text,))])
    return {
        "input_ids": input_ids,
        "labels": input_ids.masked_fill(input_ids < 3, -100),
        "pixel_values": torch.randn(4 * sum(pictures), 3 * 2 * 4 * 4),
        "image_grid_thw": torch.tensor([[1, 2, 2 * rows] for rows in pictures], dtype=torch.long).view(-1, 3),
    }


def length(sample):
    """A patch costs the encoder about an eighth of what a token costs the backbone."""
    return len(sample["input_ids"]) + len(sample["pixel_values"]) // 8


def collate(rows):
    batch = {
        key: torch.nn.utils.rnn.pad_sequence(
            [row[key] for row in rows], batch_first=True, padding_value=value
        )
        for key, value in (("input_ids", 0), ("labels", -100))
    }
    if any(len(row["pixel_values"]) for row in rows):
        batch |= {key: torch.cat([row[key] for row in rows]) for key in ("pixel_values", "image_grid_thw")}
    return batch | {"mm_token_type_ids": (batch["input_ids"] == IMAGE).long()}


def finish(trained, began, chosen):
    if dist.get_rank() == 0:
        print(f"{chosen.steps} steps took {(seconds := time.perf_counter() - began):.1f} s")
        if chosen.save:
            torch.save({"weights": trained.state_dict(), "seconds": seconds}, chosen.save)
    dist.destroy_process_group()
