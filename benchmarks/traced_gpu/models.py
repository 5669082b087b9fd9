"""Folders of Qwen2-VL models whose weights file is a header and a hole."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from benchmarks.random_qwen import TEXT, VISION, save_qwen_processor
from tests.support.running import WORDS


class Dimensions(NamedTuple):
    text: Mapping[str, Any]
    vision: Mapping[str, Any]
    tied: bool


_WIDER = {
    "hidden_size": 3584,
    "intermediate_size": 18_944,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
}
MODELS = {
    "2b": Dimensions(TEXT, VISION, tied=True),
    "7b": Dimensions({**TEXT, **_WIDER, "vocab_size": 152_064}, VISION, tied=False),
}


def save_hollow_qwen(folder: Path, dimensions: Dimensions) -> None:
    config = save_qwen_processor(folder, WORDS, *dimensions)
    config.dtype = torch.bfloat16
    config.save_pretrained(folder)
    with torch.device("meta"):
        model = transformers.Qwen2VLForConditionalGeneration(config).bfloat16()
    entries, end = {}, 0
    for name, weight in model.named_parameters():
        entries[name] = {"dtype": "BF16", "shape": weight.shape, "data_offsets": (end, end + weight.nbytes)}
        end += weight.nbytes
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + end)
