"""Whatever the layout, a run gives the loss and gradients of one process."""

import pytest

from tests.support import layouts, reference
from tests.support.cases import ComposedCase, assert_equals_one_process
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
