"""The demo's conversations: naming one to three images and sounds, and generating images on request."""

import json
import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from plait.demonstration.images import COLOURS, SHAPES, draw_neatly, draw_roughly
from plait.demonstration.sounds import KINDS, save_sound

QUESTION, REQUEST = "What is this?", "Draw a {}"
WORDS = (*COLOURS, *SHAPES, *KINDS, "What", "is", "this", "Draw", "a")
SUBJECTS = tuple(product(COLOURS, SHAPES))


@dataclass(frozen=True)
class LabelledFile:
    path: Path
    name: str

    @property
    def kind(self) -> str:
        return "audio" if self.path.suffix == ".wav" else "image"


def make_images(folder: Path, count: int, rng: random.Random) -> list[LabelledFile]:
    folder.mkdir(parents=True, exist_ok=True)
    examples = []
    for index, subject in enumerate(rng.choices(SUBJECTS, k=count)):
        examples.append(LabelledFile(folder / f"{index}.png", " ".join(subject)))
        draw_roughly(*subject, rng).save(examples[-1].path)
    return examples


def make_sounds(folder: Path, count: int, rng: random.Random) -> list[LabelledFile]:
    folder.mkdir(parents=True, exist_ok=True)
    examples = [LabelledFile(folder / f"{index}.wav", KINDS[index % len(KINDS)]) for index in range(count)]
    for example in examples:
        save_sound(example.path, example.name, rng)
    return examples


def make_targets(folder: Path) -> list[LabelledFile]:
    folder.mkdir(parents=True, exist_ok=True)
    examples = [LabelledFile(folder / f"{'-'.join(subject)}.png", " ".join(subject)) for subject in SUBJECTS]
    for example, subject in zip(examples, SUBJECTS, strict=True):
        draw_neatly(*subject).save(example.path)
    return examples


def write_conversations(
    file: Path, shown: Sequence[LabelledFile], targets: Sequence[LabelledFile], count: int, rng: random.Random
) -> None:
    def row() -> dict[str, Any]:
        if rng.random() < 0.5:
            media = [rng.choice(targets)]
            exchanges = [(REQUEST.format(media[0].name), f"{media[0].name}<image>")]
        else:
            media = rng.sample(shown, rng.choice((1, 1, 2, 3)))
            exchanges = [(f"<{example.kind}>{QUESTION}", example.name) for example in media]
        turns = [zip(("user", "assistant"), exchange, strict=True) for exchange in exchanges]
        content: dict[str, Any] = {
            "messages": [{"role": role, "content": text} for pair in turns for role, text in pair]
        }
        for example in media:
            content.setdefault(f"{example.kind}s", []).append(
                example.path.relative_to(file.parent).as_posix()
            )
        return content

    file.write_text("".join(json.dumps(row()) + "\n" for _ in range(count)), encoding="utf-8")
