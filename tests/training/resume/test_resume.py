"""A run that is stopped and resumed is the run that was not, under its own layout or any other."""

import pytest

from tests.support import reference
from tests.support.cases import EPOCH, SMALL, Case, ComposedCase, assert_equals_one_process
from tests.support.layouts import keys_of
from tests.support.ranks import once_each, run_recipes
from tests.support.runs import assert_same_run

ADAMW = f"{EPOCH} train.lr=0.01 train.optimizer=adamw"
# Over an epoch's end, with steps that leave the encoder alone and one that has no row.
LONG = f"{ADAMW} train.steps=8 train.lr_schedule=cosine train.warmup_steps=2 checkpoint.every=2"
MONOLITHIC = "parallel.strategy=monolithic"

SAME = {
    2: {
        "balanced, bf16": Case(f"{LONG} train.precision=bf16 data.shuffle=true", "epoch", "tied"),
        "planned": Case(f"{LONG} parallel.strategy=auto", "epoch", conditions={"searched": True}),
        "woven, with a generator": ComposedCase(
            f"{LONG} parallel.strategy=auto {SMALL} {keys_of(backbone='pp=2')}", "epoch"
        ),
        "sharded, partly frozen": ComposedCase(
            f"{LONG} {keys_of(backbone='sharding=full', audio='sharding=full')} model.freeze=[vision]",
            "epoch",
        ),
    },
    4: {
        "split and sharded": Case(f"{LONG} {MONOLITHIC} {keys_of(backbone='tp=2 sharding=full')}", "epoch"),
        "key heads copied": Case(f"{LONG} {MONOLITHIC} {keys_of(backbone='tp=4')}", "epoch", "tied"),
        "apart": ComposedCase(f"{LONG} parallel.strategy=disttrain", "epoch"),
        "sgd": Case(f"{LONG} train.optimizer=sgd {keys_of(backbone='pp=2 tp=2')}", "epoch", "deep"),
    },
    6: {"tied over three replicas": Case(f"{LONG} {keys_of(backbone='pp=2')}", "epoch", "deep_tied")},
}
# Each run's legs: the ranks, the step that it is stopped in, and the layout.
OTHER = {
    "a whole model": (
        Case(ADAMW, "epoch", "deep_tied"),
        [
            (2, 1, f"{MONOLITHIC} {keys_of(backbone='tp=2')}"),
            (2, 2, keys_of(backbone="sharding=full")),
            (2, 3, f"parallel.strategy=optimus {keys_of(backbone='pp=2')}"),
            (1, None, ""),
        ],
    ),
    "a composed model": (
        ComposedCase(f"{EPOCH} train.lr=0.5", "epoch"),
        [(2, 2, f"parallel.strategy=auto {keys_of(backbone='pp=2')}"), (1, None, "")],
    ),
    "many ranks": (
        # Untied, one number's first gradient is AdamW's epsilon, and its rounding becomes 1% of a step.
        Case(ADAMW, "epoch", "deep_tied"),
        [
            (6, 1, f"parallel.strategy=disttrain {keys_of(backbone='tp=2 pp=2', vision='tp=2')}"),
            (4, 2, f"{MONOLITHIC} {keys_of(backbone='tp=4')}"),
            (4, 3, f"{MONOLITHIC} {keys_of(backbone='tp=2 sharding=full')}"),
            (2, None, ""),
        ],
    ),
}


def _marked(names, quick):
    return [pytest.param(name, marks=[] if quick(name) else [pytest.mark.slow]) for name in names]


@pytest.fixture(scope="module")
def recipe_of(tiny, omni):
    return lambda case, *rest: case.recipe(omni if isinstance(case, ComposedCase) else tiny, *rest)


@pytest.fixture(scope="module")
def pairs(recipe_of, tmp_path_factory):
    @once_each
    def run(ranks):
        folder, jobs = tmp_path_factory.mktemp("resume"), []
        for name, case in SAME[ranks].items():
            whole, broken = (recipe_of(case, folder / name / kind) for kind in ("whole", "broken"))
            jobs += [
                (whole, case.conditions),
                *((broken, case.conditions | {"last": at}) for at in (3, 6, None)),
            ]
        run_recipes(ranks, jobs, folder)
        return folder

    return run


@pytest.mark.parametrize(
    "key",
    _marked([(ranks, name) for ranks in SAME for name in SAME[ranks]], lambda key: key[0] == 2),
    ids=str,
)
def test_under_the_same_layout_it_is_bit_identical(pairs, key):
    folder = pairs(key[0]) / key[1]
    assert_same_run(folder / "broken", folder / "whole")
    assert sorted(path.name for path in (folder / "broken/checkpoints").iterdir()) == [
        "step-00000006",
        "step-00000008",
    ]


@pytest.fixture(scope="module")
def relays(recipe_of, tmp_path_factory):
    @once_each
    def run(names):
        folder = tmp_path_factory.mktemp("relay")
        legs = [
            (ranks, recipe_of(OTHER[name][0], folder / name, *keys.split()), last)
            for name in names
            for ranks, last, keys in OTHER[name][1]
        ]
        for count in sorted({ranks for ranks, _, _ in legs}, reverse=True):
            jobs = [(recipe, {"last": last}) for ranks, recipe, last in legs if ranks == count]
            run_recipes(count, jobs, folder)
        return folder

    return run


@pytest.mark.parametrize("name", _marked(OTHER, lambda name: name != "many ranks"))
def test_under_other_layouts_it_equals_one_process(relays, recipe_of, name):
    together = ("many ranks",) if name == "many ranks" else ("a whole model", "a composed model")
    recipe = recipe_of(OTHER[name][0], relays(together) / name)
    assert_equals_one_process(recipe, reference.train(recipe))
