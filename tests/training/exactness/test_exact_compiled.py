"""In every layout all blocks are compiled, and a run still gives the gradients of one process."""

import shutil
from dataclasses import replace

import pytest

from tests.support import reference
from tests.support.cases import CASES, SMALL, Case, ComposedCase, assert_equals_one_process
from tests.support.layouts import FamilyCase, keys_of, medium_of
from tests.support.models.families import FAMILIES
from tests.support.ranks import once_each, run_recipes
from tests.support.tiny import rows_to_validate_on

MONOLITHIC = "parallel.strategy=monolithic"
BUBBLES = f"parallel.strategy=auto parallel.schedule.overlap=false {SMALL}"
IN_GAPS = {"performs": ["of forward vision", "of backward vision", "in gaps"]}
BOTH = ("backbone", "vision")


def both(keys):
    return keys_of(**dict.fromkeys(BOTH, keys))


LAYOUTS = {
    "tp": Case(both("tp=2")),
    "pp, with split backward passes": Case(
        f"{BUBBLES} {keys_of(backbone='pp=2')}", model="deep", conditions={"performs": ["for the weights"]}
    ),
    "FSDP2": Case(both("sharding=full"), model="tied"),
    "selective recomputation": Case(both("recompute=selective")),
    "slices in the gaps of tp": Case(f"{BUBBLES} {keys_of(backbone='tp=2')}", conditions=IN_GAPS),
}
MORE = {
    "flat": Case(SMALL),
    "staggered": CASES["staggered buckets"],
    "bf16": Case("train.precision=bf16"),
    "recomputed in a pipeline": Case(f"{SMALL} {MONOLITHIC} {keys_of(backbone='pp=2 recompute=full')}"),
    "tp without sequence parallelism": Case(both("tp=2 sequence_parallel=false")),
    "tp over symmetric memory": Case(both("tp=2"), conditions={"symmetric": True}),
    "only the projector learns, with tp": Case(f"{both('tp=2')} model.freeze=[vision,backbone]"),
    "FSDP2 in bf16, selective": Case(f"{both('sharding=full recompute=selective')} train.precision=bf16"),
    "recomputed slices in recomputed gaps": Case(
        f"{BUBBLES} {keys_of(backbone='tp=2 recompute=selective', vision='recompute=full')}",
        conditions=IN_GAPS,
    ),
    "LoRA": Case("model.lora.rank=2"),
    "LoRA, with tp, selective": Case(f"model.lora.rank=2 {keys_of(backbone='tp=2 recompute=selective')}"),
    "validation, with tp": Case(both("tp=2")),
    "validation, with LoRA and FSDP2": Case(f"model.lora.rank=2 {keys_of(backbone='sharding=full')}"),
    "composed": ComposedCase(),
    "new tokens, with tp": ComposedCase(f"model.freeze=[backbone] {keys_of(backbone='tp=2')}"),
    "composed, selective": ComposedCase(
        keys_of(audio="recompute=selective", image_generator="recompute=selective"), "only_drawing"
    ),
}
ON_FOUR = {
    "tp and FSDP2, selective": Case(
        f"{MONOLITHIC} {keys_of(backbone='tp=2 sharding=full recompute=selective')}"
    ),
    "tp and pp, with slices": Case(
        f"{BUBBLES} {keys_of(backbone='tp=2 pp=2')}",
        model="deep",
        conditions={"performs": ["in gaps", "for the weights"]},
    ),
}


def family_cases(name):
    encoder, data = medium_of(name)
    split = keys_of(**dict.fromkeys(("backbone", encoder), "tp=2 recompute=selective"))
    return {
        f"{name}, with tp, selective": FamilyCase(split, data, name),
        f"{name}, with pp and slices": FamilyCase(f"{BUBBLES} {keys_of(backbone='pp=2')}", data, name),
    }


# Each is one set of ranks: their number, whether Inductor makes kernels, and their cases.
GROUPS = {
    "quick": (2, False, {name: LAYOUTS[name] for name in ("tp", "pp, with split backward passes")}),
    "families": (2, False, {key: case for name in FAMILIES for key, case in family_cases(name).items()}),
    "kernels": (2, True, LAYOUTS),
    "more kernels": (2, True, MORE),
    "kernels on four": (4, True, ON_FOUR),
}
ROWS = [
    pytest.param(group, name, id=f"{group}: {name}", marks=[pytest.mark.slow] * (group != "quick"))
    for group, (_, _, cases) in GROUPS.items()
    for name in cases
]


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    fixtures = {Case: "tiny", ComposedCase: "omni", FamilyCase: "released"}

    @once_each
    def run(group):
        (ranks, kernels, cases), folder = GROUPS[group], tmp_path_factory.mktemp("compiled")
        if kernels and not shutil.which("g++"):
            pytest.skip("needs a C++ compiler")
        recipes = {
            name: case.recipe(
                request.getfixturevalue(fixtures[type(case)]), folder / str(at), "parallel.compile=true"
            )
            for at, (name, case) in enumerate(cases.items())
        }
        for name in (each for each in recipes if each.startswith("validation")):
            data = recipes[name].data
            recipes[name] = replace(
                recipes[name], data=replace(data, validation=rows_to_validate_on(data.path))
            )
        watched = {"compiled": "kernels" if kernels else "graphs"}
        run_recipes(ranks, [(recipes[name], cases[name].conditions | watched) for name in cases], folder)
        return recipes

    return run


@pytest.mark.parametrize(("group", "name"), ROWS)
def test_equals_one_process(runs, group, name):
    recipe = runs(group)[name]
    assert_equals_one_process(recipe, reference.train(recipe))
