"""Runs on weighted sources, documents and split rows equal one process's on the same samples."""

import json
from itertools import chain
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from plait.data.dataset import open_dataset
from plait.data.samples import SampleReader
from plait.models.registry import open_model
from plait.recipe import load_recipe
from tests.support import reference
from tests.support.cases import Case, ComposedCase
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
                    **source.forward_arguments(sample, items),
                }
            )
    return arguments


def mixed_recipes(omni, folder):
    save_documents(omni, folder / "documents.jsonl")
    sources = [
        {"path": str(folder / "documents.jsonl"), "weight": 1, "images": "both", "media_root": str(omni)},
        {"path": str(omni / "one_of_each.jsonl"), "weight": 1, "supervise": "all"},
    ]
    settings = "data.max_length=24 data.overlong=split data.shuffle=true train.steps=1 train.global_batch=7"
    return [
        ComposedCase(f"{layout} {settings}").recipe(
            omni, folder / str(at), f"data.path={json.dumps(sources)}"
        )
        for at, layout in enumerate(LAYOUTS)
    ]


def pretraining_recipe(tiny, folder):
    picture = str(tiny / read_lines(tiny / "one_row.jsonl")[0]["images"][0])
    rows = [
        {"texts": ["goat kite", None, "red door left"], "images": [None, picture, None]},
        {"texts": ["cello four exit goat"], "images": [None]},
        {"texts": [None, "door", None], "images": [picture, None, picture]},
    ]
    (folder / "pages.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return Case().recipe(tiny, folder / "pretraining", f"data.path={folder / 'pages.jsonl'}")


@pytest.fixture(scope="module")
def runs(tiny, omni, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixtures")
    mixed, pretraining = mixed_recipes(omni, folder), pretraining_recipe(tiny, folder)
    run_recipes(2, [(recipe, {}) for recipe in (*mixed, pretraining)], folder)
    return SimpleNamespace(mixed=mixed, pretraining=pretraining)


def test_documents_have_the_stock_models_loss_on_all_their_text(runs):
    oracle, samples = reference.Native(runs.pretraining), []
    tokenizer = oracle.processor.tokenizer
    for row in read_lines(runs.pretraining.data.path):
        text = "".join(each or "<image>" for each in row["texts"])
        images = [Image.open(each) for each in row["images"] if each]
        inputs = oracle.processor(
            text=f"<|start|>{text}<end_of_utterance>", images=images or None, return_tensors="pt"
        )
        words = tokenizer([each for each in row["texts"] if each], add_special_tokens=False)["input_ids"]
        learned = torch.tensor([*chain(*words), tokenizer.eos_token_id])
        ids = inputs["input_ids"]
        samples.append({**inputs, "labels": ids.where(torch.isin(ids, learned), -100)})
    (line,) = read_lines(runs.pretraining.output / "metrics.jsonl")
    assert line["supervised_tokens"] == sum(int((each["labels"] != -100).sum()) for each in samples)
    assert line["loss"] == pytest.approx(oracle.losses(samples)["loss"].item(), rel=1e-5)


def test_a_mixture_is_kept_in_the_recipe_that_replays_it(runs):
    assert load_recipe(runs.mixed[0].output / "recipe.yaml").data == runs.mixed[0].data


def test_a_step_of_split_documents_and_chats_equals_one_process(runs):
    recipes = runs.mixed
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
