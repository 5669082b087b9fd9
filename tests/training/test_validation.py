"""Whatever the layout, `val_loss` is that of one process, and training goes as it would without it."""

from dataclasses import replace

import pytest

from tests.support import layouts, reference
from tests.support.cases import SMALL, Case, ComposedCase, assert_equals_one_process
from tests.support.ranks import once_each, run_recipes
from tests.support.tiny import read_lines, save_model

# Some steps have no row that counts. The validation rows fill several batches, and some are bad.
RUN = "train.global_batch=3 train.lr=0.5 train.validate_every=2"
BACKBONE = "parallel.layout.backbone"
QUICK = [
    Case(f"parallel.strategy=auto {SMALL} data.workers=1"),
    Case(f"parallel.strategy=monolithic {BACKBONE}.pp=2 parallel.schedule.lookahead=0", model="deep_tied"),
    Case(f"parallel.strategy=optimus {BACKBONE}.pp=2 {SMALL}", model="deep"),
    Case(f"{BACKBONE}.tp=2 parallel.layout.vision.sharding=full {SMALL}"),
    ComposedCase(f"{BACKBONE}.sharding=full {SMALL}"),
]
TABLE = {
    "quick": (2, QUICK),
    "4 ranks": (4, [*layouts.sample(4, 5), *layouts.woven_sample(4, 4)]),
    "6 ranks": (6, [*layouts.sample(6, 3), *layouts.woven_sample(6, 2)]),
}
ROWS = [
    pytest.param(name, index, marks=[pytest.mark.slow] * (name != "quick"))
    for name, (_, cases) in TABLE.items()
    for index in range(len(cases))
]


def validated(case, folder, output):
    # Clipped any harder, a norm's weights would move so little that the floats' spacing is 1e-4 of it.
    overrides = case.overrides.replace("train.grad_clip=0.2", "train.grad_clip=1")
    return replace(case, overrides=overrides, data="epoch").recipe(
        folder, output, *RUN.split(), f"data.validation={folder / 'bad_rows.jsonl'}"
    )


@pytest.fixture(scope="module")
def with_dropout(tiny, tmp_path_factory):
    """The same run with and without validation."""
    folder = tmp_path_factory.mktemp("dropout")
    save_model(folder / "model", dropout=0.3)
    case = Case("parallel.strategy=auto train.optimizer=adamw", model=folder / "model")
    checked = validated(case, tiny, folder / "checked")
    checked = replace(checked, train=replace(checked.train, lr=0.01))
    return checked, replace(checked, data=replace(checked.data, validation=None), output=folder / "plain")


@pytest.fixture(scope="module")
def runs(tiny, omni, with_dropout, tmp_path_factory):
    @once_each
    def run(name):
        folder, (ranks, cases) = tmp_path_factory.mktemp("validation"), TABLE[name]
        recipes = [
            validated(case, omni if isinstance(case, ComposedCase) else tiny, folder / str(index))
            for index, case in enumerate(cases)
        ]
        jobs = [*recipes, *with_dropout] if name == "quick" else recipes
        run_recipes(ranks, [(each, {}) for each in jobs], folder)
        return recipes

    return run


@pytest.mark.parametrize(("name", "index"), ROWS)
def test_equals_one_process(runs, name, index):
    recipe = runs(name)[index]
    print(TABLE[name][1][index])
    expected = reference.train(recipe)
    lines = read_lines(recipe.output / "metrics.jsonl")
    assert [line["step"] for line in lines if "val_loss" in line] == [*range(2, len(lines), 2), len(lines)]
    assert_equals_one_process(recipe, expected)


def test_a_bad_validation_row_is_reported_once(runs):
    lines = read_lines(runs("quick")[0].output / "rejected.jsonl")
    assert sorted(line["row"] for line in lines if line["file"].endswith("bad_rows.jsonl")) == [2, 4, 5]


def test_validation_has_no_dropout_and_leaves_training_as_it_was(runs, with_dropout):
    runs("quick")
    checked, plain = (read_lines(recipe.output / "metrics.jsonl") for recipe in with_dropout)
    assert [line["loss"] for line in checked] == [line["loss"] for line in plain]
    assert not any("val_loss" in line for line in plain)
    files = [sorted((recipe.output / "model").glob("*.safetensors")) for recipe in with_dropout]
    assert files[0]
    for left, right in zip(*files, strict=True):
        assert left.read_bytes() == right.read_bytes()
    recipe = with_dropout[0]
    trained = replace(recipe, model=replace(recipe.model, pretrained=str(recipe.output / "model")))
    expected = reference.validation_loss(reference.Native(trained), recipe.data.validation)
    assert checked[-1]["val_loss"] == pytest.approx(expected, rel=1e-4)
