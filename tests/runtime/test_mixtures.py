"""Runs on weighted sources, documents and split rows equal one process's on the same samples."""

import json

import numpy as np
import pytest
import torch

from plait.data.dataset import open_dataset
from plait.data.samples import SampleReader
from plait.models.sources import open_model
from tests.support import reference
from tests.support.cases import ComposedCase
from tests.support.ranks import run_recipes
from tests.support.tiny import WORDS, read_lines

LAYOUTS = ["parallel.strategy=auto", "parallel.strategy=monolithic parallel.layout.backbone.pp=2"]


def save_documents(omni, file):
    """The last one's second picture fails only in decoding."""
    pictures = sorted(path.name for path in omni.glob("[0-9]*.png"))
    text = " ".join(WORDS * 2)
    rows = [
        {"texts": [text, None, text, None, "exit"], "images": [None, first, None, second, None]}
        for first, second in (pictures[:2], (pictures[2], "cut.png"))
    ]
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))


def reader_of(recipe):
    data = recipe.data
    preprocessor = open_model(recipe.model).preprocessor()
    return SampleReader(open_dataset(data.sources, data), preprocessor, data.max_length, data.overlong)


def first_step(recipe):
    """The samples of the first step, as the model's arguments."""
    source, reader = open_model(recipe.model), reader_of(recipe)
    arguments, drawn = [], {}
    for row in reader.batches(recipe.train.global_batch, recipe.train.seed, shuffle=True).indices(0):
        if reader.dataset.locate(row) == (str(recipe.data.sources[0].path), 1):
            continue
        for sample in reader.samples(row):
            items = {
                phase: list(map(torch.from_numpy, reader.payloads(row, [(phase, item) for item in listed])))
                for phase, listed in sample.items.items()
            }
            first = drawn.get(row, 0)
            drawn[row] = first + len(items["image_generator"])
            keys = ([recipe.train.seed, 0, row, place] for place in range(first, drawn[row]))
            arguments.append(
                {
                    "input_ids": torch.from_numpy(sample.input_ids)[None],
                    "labels": torch.from_numpy(sample.labels)[None],
                    "noise_seeds": [
                        int(np.random.SeedSequence(key).generate_state(1, np.uint64)[0]) for key in keys
                    ],
                    **source.forward_arguments(items),
                }
            )
    return arguments


def test_a_step_of_split_documents_and_chats_equals_one_process(omni, tmp_path):
    save_documents(omni, tmp_path / "documents.jsonl")
    sources = [
        {"path": str(tmp_path / "documents.jsonl"), "weight": 1, "images": "both", "media_root": str(omni)},
        {"path": str(omni / "one_of_each.jsonl"), "weight": 1, "supervise": "all"},
    ]
    settings = "data.max_length=24 data.overlong=split data.shuffle=true train.steps=1 train.global_batch=7"
    recipes = [
        ComposedCase(f"{layout} {settings}").recipe(
            omni, tmp_path / str(at), f"data.path={json.dumps(sources)}"
        )
        for at, layout in enumerate(LAYOUTS)
    ]
    run_recipes(2, [(recipe, {}) for recipe in recipes], tmp_path)

    samples, oracle = first_step(recipes[0]), reference.Composed(recipes[0])
    # A sample's first label is never predicted, which the oracle's count does not know.
    for sample in samples:
        sample["labels"][0, 0] = -100
    losses = oracle.losses(samples)
    losses["loss"].backward()
    norm = torch.nn.utils.clip_grad_norm_(oracle.model.parameters(), float("inf"))
    assert len(samples) > 7
    for recipe in recipes:
        (line,) = read_lines(recipe.output / "metrics.jsonl")
        assert line["samples"] == len(samples)
        for key, value in (losses | {"grad_norm": norm}).items():
            assert line[key] == pytest.approx(value.item(), rel=1e-4), key
        assert [each["row"] for each in read_lines(recipe.output / "rejected.jsonl")] == [1]
