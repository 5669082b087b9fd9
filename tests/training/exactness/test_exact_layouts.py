"""Whatever the layout, a run gives the loss and gradients of one process."""

import pytest

from tests.support import layouts, reference
from tests.support.cases import SMALL, ComposedCase, assert_as_close_as_stock_bf16, assert_equals_one_process
from tests.support.models.families import FAMILIES, save_family
from tests.support.ranks import once_each, run_recipes

# Ranks, with the numbers of seeded layouts that have a fixed order, and of those that are woven.
SEEDED = {2: (8, 6), 3: (6, 2), 4: (12, 8), 6: (12, 2), 8: (14, 4)}
QUICK = [(2, "chosen"), (4, "chosen")]
TABLE = {
    (ranks, "chosen"): cases for ranks, cases in layouts.CHOSEN.items() if (ranks, "chosen") in QUICK
} | {
    (ranks, "seeded"): [
        *layouts.sample(ranks, fixed),
        *layouts.woven_sample(ranks, woven),
        *layouts.CHOSEN[ranks] * ((ranks, "chosen") not in QUICK),
    ]
    for ranks, (fixed, woven) in SEEDED.items()
}
TABLE |= {(ranks, "families"): layouts.family_rows(ranks) for ranks in (2, 4, 8)}
ROWS = [
    pytest.param(
        key, index, id=f"{key[0]} ranks, {key[1]} {index}", marks=[pytest.mark.slow] * (key not in QUICK)
    )
    for key, cases in TABLE.items()
    for index in range(len(cases))
]


@pytest.fixture(scope="module")
def runs(tiny, omni, released, tmp_path_factory):
    @once_each
    def run(key):
        folder, cases = tmp_path_factory.mktemp("layouts"), TABLE[key]
        models = {ComposedCase: omni, layouts.FamilyCase: released}
        recipes = [
            case.recipe(models.get(type(case), tiny), folder / str(at)) for at, case in enumerate(cases)
        ]
        jobs = [(recipe, case.conditions) for recipe, case in zip(recipes, cases, strict=True)]
        run_recipes(key[0], jobs, folder, fresh=key == (4, "seeded"))
        return recipes

    return run


@pytest.mark.parametrize(("key", "index"), ROWS)
def test_equals_one_process(runs, key, index):
    print(TABLE[key][index])
    recipe = runs(key)[index]
    assert_equals_one_process(recipe, reference.train(recipe))


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_in_bf16_is_as_close_as_the_stock_model(family, released, tmp_path):
    """A tower's errors all follow from a few rounded gradients, so their ratio needs several draws."""
    encoder, data = layouts.medium_of(family)
    cut = layouts.keys_of(backbone="dp=1 pp=2", **{encoder: "dp=1 pp=2"})
    keys = (
        f"{cut} {SMALL} parallel.strategy=disttrain parallel.schedule.stage_split=even train.precision=bf16"
    )
    models = [save_family(tmp_path / f"model {draw}", family, draw=draw) for draw in range(4)]
    recipes = [
        layouts.FamilyCase(keys, data, str(model)).recipe(released, tmp_path / str(at))
        for at, model in enumerate(models)
    ]
    run_recipes(4, [(recipe, {}) for recipe in recipes], tmp_path)
    assert_as_close_as_stock_bf16([(recipe, reference.train(recipe)) for recipe in recipes])
