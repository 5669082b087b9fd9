"""Whatever the layout, a run gives the loss and gradients of one process."""

from functools import cache

import pytest

from tests.support import layouts, reference
from tests.support.cases import ComposedCase, assert_equals_one_process, table_of
from tests.support.ranks import run_recipes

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
    @cache
    def run(key):
        folder, cases = tmp_path_factory.mktemp("layouts"), TABLE[key]
        models = {ComposedCase: omni, layouts.FamilyCase: released}
        recipes = [
            case.recipe(models.get(type(case), tiny), folder / str(at)) for at, case in enumerate(cases)
        ]
        jobs = [(recipe, case.conditions) for recipe, case in zip(recipes, cases, strict=True)]
        # Returned, so that it is cached, or each row would start the ranks again.
        try:
            run_recipes(key[0], jobs, folder)
        except AssertionError as failure:
            return recipes, failure
        return recipes, None

    return run


@pytest.mark.parametrize(("key", "index"), ROWS)
def test_equals_one_process(runs, key, index, record_property):
    recipes, failure = runs(key)
    recipe = recipes[index]
    print(TABLE[key][index])
    if failure:
        raise failure
    # In bf16 the unmodified classes of the families are themselves off by several hundredths.
    rounding = 0.1 if key[1] == "families" else 0.08
    tolerance = rounding if recipe.train.precision == "bf16" else 1e-4
    table = table_of("released families" if key[1] == "families" else "layouts", recipe)
    record_property(table, assert_equals_one_process(recipe, reference.train(recipe), tolerance))
