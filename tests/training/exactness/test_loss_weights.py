"""Weighted turns give the loss and gradient of a plain computation, in every layout."""

import json
from dataclasses import replace

import pytest
import torch

import plait
from tests.support import reference
from tests.support.cases import SMALL, Case, ComposedCase, assert_equals_one_process
from tests.support.ranks import run_recipes
from tests.support.runs import train_here
from tests.support.tiny import read_lines, rows_to_validate_on

_BACKBONE = "parallel.strategy=monolithic parallel.layout.backbone"
LAYOUTS = {
    "one rank": (1, SMALL),
    "pipeline": (2, f"{SMALL} {_BACKBONE}.pp=2"),
    "tensor parallel": (2, f"{_BACKBONE}.tp=2"),
    "fully sharded": (2, f"{_BACKBONE}.sharding=full"),
    "compiled": (2, f"{_BACKBONE}.tp=2 parallel.compile=true data.validation=null"),
}
DRAWING_WEIGHTS = (0.5, 0, 3)


class Weighted(reference.Native):
    """Takes each answer's weight from the row itself, and the tokens from the stock processor."""

    def encode(self, row, step, index):
        if (inputs := super().encode(row, step, index)) is None:
            return None
        learned = (inputs["labels"][0] != -100).int()
        answer = (learned.diff(prepend=learned.new_zeros(1)) == 1).cumsum(0)
        written = [turn.get("weight", 1) for turn in row["messages"] if turn["role"] == "assistant"]
        weights = torch.tensor([0.0, *written])[answer] * row.get("loss_scale", 1)
        return {**inputs, "labels": inputs["labels"].where(weights > 0, -100), "weights": weights}

    def losses(self, samples):
        total = 0
        for sample in samples:
            logits = self.model(**{key: sample[key] for key in sample.keys() - {"weights", "labels"}}).logits
            each = torch.nn.functional.cross_entropy(
                logits[0, :-1], sample["labels"][0, 1:], reduction="none"
            )
            total += each @ sample["weights"][1:]
        return {"loss": total / sum(int((sample["labels"] != -100).sum()) for sample in samples)}


def weighted_rows(tiny):
    """Some are plain, and the last fails only in decoding."""
    rows = read_lines(tiny / "mixed.jsonl")
    for at, row in enumerate(rows):
        if at % 3 < 2:
            row["messages"][-1]["weight"] = (0.25, 3)[at % 3]
            row["messages"] += [
                {"role": "user", "content": "left"},
                {"role": "assistant", "content": "exit door", "weight": at % 2},
            ]
        if at % 4 == 1:
            row["loss_scale"] = 1.5
    broken = [{"role": "user", "content": "<image>"}, {"role": "assistant", "content": "goat", "weight": 9}]
    return [*rows, {"messages": broken, "images": ["cut.png"]}]


def write(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


@pytest.fixture(scope="module")
def runs(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights")
    for picture in tiny.glob("*.png"):
        (folder / picture.name).symlink_to(picture)
    rows = write(folder / "rows.jsonl", weighted_rows(tiny))
    recipes = {
        name: Case(f"data.path={rows} data.validation={rows_to_validate_on(rows)} {overrides}").recipe(
            tiny, folder / name
        )
        for name, (_, overrides) in LAYOUTS.items()
    }
    for ranks in (1, 2):
        names = [name for name in LAYOUTS if LAYOUTS[name][0] == ranks]
        run_recipes(
            ranks,
            [(recipes[name], {"compiled": "graphs"} if name == "compiled" else {}) for name in names],
            folder,
        )
    return recipes


@pytest.mark.parametrize("layout", LAYOUTS)
def test_weighted_turns_give_a_plain_computations_gradient(runs, layout, monkeypatch):
    monkeypatch.setattr(reference, "oracle_of", Weighted)
    assert_equals_one_process(runs[layout], expected := reference.train(runs[layout]))
    assert "val_loss" in expected[2][0] or layout == "compiled"
    assert "cut.png" in read_lines(runs[layout].output / "rejected.jsonl")[0]["reason"]


@pytest.mark.slow
def test_verify_knows_the_weights(runs, tmp_path):
    verdict = plait.verify(replace(runs["pipeline"], output=tmp_path), ["parallel.devices=2"])
    assert verdict["passed"], verdict


def test_a_drawing_has_the_weight_of_its_answer(omni, tmp_path):
    picture = str(next(omni.glob("[0-9]*.png")))
    turns = [
        turn
        for weight in DRAWING_WEIGHTS
        for turn in (
            {"role": "user", "content": "goat"},
            {"role": "assistant", "content": "<image>", "weight": weight},
        )
    ]
    row = {"messages": turns, "images": [picture] * len(DRAWING_WEIGHTS)}
    recipe = ComposedCase().recipe(
        omni, tmp_path / "run", f"data.path={write(tmp_path / 'rows.jsonl', [row])}"
    )
    train_here(recipe)
    oracle = reference.Composed(recipe)
    inputs = oracle.encode(row, 0, 0)
    each = [
        oracle.model(**inputs, target_weights=only).generator_loss.item() for only in torch.eye(3).tolist()
    ]
    (line,) = read_lines(recipe.output / "metrics.jsonl")
    expected = sum(loss * weight for loss, weight in zip(each, DRAWING_WEIGHTS, strict=True))
    assert line["generator_loss"] == pytest.approx(expected, rel=1e-4)
    draws = inputs["input_ids"] == oracle.model.config.token_ids["draw"][0]
    assert (inputs["labels"][draws] != -100).tolist() == [True, False, True]
