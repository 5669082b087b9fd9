"""Numbers that are not finite, memory that runs out, and ranks that stall."""

import math
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from plait.core.errors import PlaitError, RankError
from plait.distributed.stalls import Status, verdict
from plait.models.inputs import TextInputs
from plait.parallel import parallelize
from plait.parallel.optimizer import ShardedOptimizer
from plait.parallel.stage_module import StageModule
from plait.recipe import load_recipe
from plait.training.output.folder import Output
from tests.support import tiny as support
from tests.support.ranks import run_recipes
from tests.support.runs import history, train_here, weights

KEYS = ["train.optimizer=adamw", "train.lr=0.01", "train.weight_decay=0.1", "train.global_batch=3"]


@pytest.fixture(scope="module")
def poisoned(tiny, tmp_path_factory):
    """A model for which the sign % is infinite. Of nine rows, that of number 4 has it."""
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("poisoned"), dirs_exist_ok=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "untied")
    file = folder / "untied" / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    embedding = next(name for name in tensors if "embed_tokens" in name)
    tensors[embedding][tokenizer("%", add_special_tokens=False)["input_ids"][-1]] = math.inf
    save_file(tensors, file)
    rows = (folder / "mixed.jsonl").read_text().splitlines(keepends=True)
    bad = [row.replace('"role": "user", "content": "', '"role": "user", "content": "%') for row in rows]
    (folder / "one_bad.jsonl").write_text("".join([*rows[:4], bad[4], *rows[5:]]))
    (folder / "without.jsonl").write_text("".join([*rows[:3], *rows[6:]]))
    (folder / "then_bad.jsonl").write_text("".join([*rows[:3], *bad, *rows]))
    return folder


def trained(output):
    """But for the key biases, whose gradient is rounding noise that AdamW scales up."""
    tensors = (each for file in output.glob("model/*.safetensors") for each in load_file(file).items())
    return {name: tensor for name, tensor in tensors if not name.endswith("k_proj.bias")}


def test_a_step_that_is_not_finite_is_skipped_on_every_rank_and_names_its_row(poisoned, tmp_path):
    layouts = [
        "layout.backbone.dp=2",
        "layout.backbone.pp=2",
        "layout.backbone.tp=2",
        "layout.backbone.sharding=full",
    ]
    recipes = {
        (data, layout): load_recipe(
            support.recipe(poisoned, tmp_path / data / layout, data), [*KEYS, f"parallel.{layout}"]
        )
        for data in ("one_bad", "without")
        for layout in layouts
    }
    run_recipes(2, [(recipe, {}) for recipe in recipes.values()], tmp_path)
    for layout in layouts:
        output = recipes["one_bad", layout].output
        first, skipped, last = history(output)
        assert (skipped["loss"], skipped["grad_norm"], skipped["nonfinite"]) == (None, None, "loss")
        assert skipped["nonfinite_rows"] == [{"file": str(poisoned / "one_bad.jsonl"), "row": 4}]
        assert "nonfinite" not in first | last
        # The stages are cut for each file's rows, so the order of sums may differ.
        torch.testing.assert_close(
            trained(output), trained(recipes["without", layout].output), atol=1e-4, rtol=0
        )


def test_a_gradient_that_is_not_finite_names_the_rows_of_its_step(tiny, tmp_path, monkeypatch):
    norm, calls = ShardedOptimizer.squared_norm, []

    def spoiled(optimizer, parts):
        calls.append(None)
        if len(calls) == 3:
            optimizer.buckets(parts)[0][1].gradients[0, 0] = math.nan
        return norm(optimizer, parts)

    train_here(load_recipe(support.recipe(tiny, tmp_path / "short"), [*KEYS, "train.steps=2"]))
    monkeypatch.setattr(ShardedOptimizer, "squared_norm", spoiled)
    train_here(load_recipe(support.recipe(tiny, tmp_path / "run"), KEYS))
    last = history(tmp_path / "run")[-1]
    assert last["loss"] > 0 and last["nonfinite"] == "gradient"
    assert [each["row"] for each in last["nonfinite_rows"]] == [6, 7, 8]
    assert weights(tmp_path / "run/model") == weights(tmp_path / "short/model")


def test_several_in_a_row_stop_the_run_and_displace_no_checkpoint(poisoned, tmp_path):
    recipe = support.recipe(poisoned, tmp_path, "then_bad")
    with pytest.raises(PlaitError, match=r"step 2 to step 4 .*max_nonfinite.*then_bad.jsonl, row 9"):
        train_here(load_recipe(recipe, [*KEYS, "checkpoint.every=1"]))
    assert Output(tmp_path).checkpoints.steps() == [1]
    train_here(load_recipe(recipe, [*KEYS, "train.max_nonfinite=4"]))
    assert [line["loss"] is None for line in history(tmp_path)] == [False, *[True] * 3, *[False] * 3]


def too_much(*_, **__):
    return torch.empty(2**60, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("part", "tokens", "pattern"),
    [
        (
            "Backbone",
            1,
            r"the backbone part, on one item of \d+ tokens, from .*one_row.jsonl, row 0.*data.max_length",
        ),
        ("Vision", 1, r"the vision part, on one item of 16 tokens.*layout.vision.*data.image.max_pixels"),
        ("Vision", 999, r"the vision part, on \d+ items .* the largest .*row 0.*parallel.microbatch_tokens"),
    ],
)
def test_running_out_of_memory_names_the_part_the_item_and_the_setting(
    tiny, tmp_path, monkeypatch, part, tokens, pattern
):
    run = StageModule.__call__

    def greedy(stage_module, inputs, *rest):
        is_backbone = isinstance(inputs, TextInputs)
        return too_much() if is_backbone == (part == "Backbone") else run(stage_module, inputs, *rest)

    monkeypatch.setattr(StageModule, "__call__", greedy)
    with pytest.raises(RankError, match=f"rank 0 ran out of memory in {pattern}"):
        train_here(
            load_recipe(support.recipe(tiny, tmp_path, "one_row"), [f"parallel.microbatch_tokens={tokens}"])
        )


def test_weights_that_do_not_fit_name_their_part(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(parallelize, "FlatParameters", too_much)
    with pytest.raises(RankError, match=r"weights of the vision part.*sharding: full.*layout\.vision"):
        train_here(load_recipe(support.recipe(tiny, tmp_path)))


def test_a_stall_is_blamed_on_the_ranks_that_wait_for_none():
    statuses = {
        0: Status(9, "is at `wait sum loss`", None, 60),
        1: Status(9, "is at `wait rows from 2 to 1`", [2], 60),
        2: Status(9, "waits for its data", [], 60),
    }
    assert verdict(statuses, [], 60).splitlines()[1:] == [
        "  rank 2 waits for its data",
        "  rank 0 is at `wait sum loss`, held up by rank 2",
        "  rank 1 is at `wait rows from 2 to 1`, held up by rank 2",
    ]
    for excuse in ({"still_s": 59}, {"untimed": True}):
        assert verdict(statuses | {2: statuses[2]._replace(**excuse)}, [], 60) is None
        assert "rank 2 does not answer" in verdict(statuses | {2: statuses[2]._replace(**excuse)}, [2], 60)
    many = verdict(dict.fromkeys(range(3072), statuses[0]), [1234], 60)
    assert "held up by rank 1234" in many and len(many.splitlines()) == 10
