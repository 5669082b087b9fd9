"""The exactness tables on GPUs, for the stages of `make gpu`. Nothing here downloads."""

from dataclasses import dataclass, replace
from functools import cache, partial
from subprocess import TimeoutExpired

import pytest
import torch
from torch._dynamo.utils import counters

import plait
from plait.executor.executor import Executor
from plait.parallel.compiled_blocks import WARM_UP_STEPS, CompiledBlocks
from plait.planner.cluster_file import open_cluster
from plait.training.main import train_rank
from tests.support import layouts, reference
from tests.support.cases import CASES, COMPOSED_CASES, Case, ComposedCase, assert_equals_one_process
from tests.support.gpu import DEVICE, TINY, few_if_tiny, needs_device
from tests.support.models.backbones import backbone, stem_of
from tests.support.models.families import save_family
from tests.support.omni import HAS_LIBRARIES
from tests.support.ranks import run_recipes
from tests.training.exactness import test_exact_compiled as compiled_tables

pytestmark = [pytest.mark.cuda, needs_device]

ON_DEVICE = f"parallel.device_type={DEVICE}"
BF16 = "train.precision=bf16"
NATIVE = CASES | {
    "Qwen2-VL": Case(model="qwen2_vl"),
    "bf16": Case(BF16),
    "bf16, tied": Case(BF16, model="tied"),
    "bf16, Qwen2-VL": Case(BF16, model="qwen2_vl"),
}
COMPOSED = {
    f"composed, {name}": case for name, case in (COMPOSED_CASES | {"bf16": ComposedCase(BF16)}).items()
}
COMPILED = {
    "bf16, Qwen2-VL": NATIVE["bf16, Qwen2-VL"],
    "bf16": NATIVE["bf16"],
    "selective recomputation": compiled_tables.LAYOUTS["selective recomputation"],
    "LoRA": compiled_tables.MORE["LoRA"],
    "composed": ComposedCase(),
}
COMPILED_LAYOUTS = {name: case for name, case in compiled_tables.LAYOUTS.items() if name not in COMPILED}
REPLICATED = {
    name: NATIVE[name]
    for name in ("balanced", "one sample", "staggered buckets", "an epoch of adamw", "bf16, Qwen2-VL")
}
RANKS_AT_HAND = max(1, min(torch.cuda.device_count(), 4))


@dataclass(eq=False)
class Launch:
    """Cases that one set of ranks runs in turn. Several launches run side by side."""

    ranks: int
    cases: list[Case]


def rows(cases, ranks, per_launch):
    names = few_if_tiny(cases)
    runnable = [name for name in names if HAS_LIBRARIES or type(cases[name]) is Case]
    for start in range(0, len(runnable), per_launch):
        own = runnable[start : start + per_launch]
        launch = Launch(ranks, [cases[name] for name in own])
        for index, name in enumerate(own):
            yield pytest.param(launch, index, id=name, marks=pytest.mark.xdist_group(f"{ranks}-{start}"))
    lacking = pytest.mark.skip(reason="needs diffusers, soundfile, soxr and av")
    yield from (pytest.param(None, None, id=name, marks=lacking) for name in names if name not in runnable)


def changed(cases, overrides, **conditions):
    return {
        name: replace(
            case, overrides=f"{case.overrides} {overrides}", conditions=case.conditions | conditions
        )
        for name, case in cases.items()
    }


def compiled(cases):
    return changed(cases, "parallel.compile=true", compiled="kernels")


def over_nccl(cases, timeout_s=60):
    """A hang must end within the stage."""
    # The other conditions stand in for a GPU, or name actions that a plan for GPUs need not have.
    plain = {
        name: replace(case, conditions={"held_tokens": case.conditions.get("held_tokens")})
        for name, case in cases.items()
    }
    return changed(plain, f"parallel.timeout_s={timeout_s}")


def chosen(ranks):
    return {f"{ranks} ranks, chosen {index}": case for index, case in enumerate(layouts.CHOSEN[ranks])}


def each_of(*tables):
    return pytest.mark.parametrize(("launch", "index"), [row for table in tables for row in table])


@pytest.fixture(scope="module")
def tiny(tiny):
    # With heads as wide as the released one's, which take the flash kernel.
    save_family(tiny / "qwen2_vl", "qwen2_vl", vision={"embed_dim": 160, "initializer_range": 0.04})
    return tiny


@pytest.fixture(scope="module")
def assert_exact(request, tiny, tmp_path_factory):
    @cache
    def run(launch):
        folder, jobs = tmp_path_factory.mktemp("cuda"), []
        for at, case in enumerate(launch.cases):
            models = tiny if type(case) is Case else request.getfixturevalue("omni")
            jobs.append((case.recipe(models, folder / str(at), ON_DEVICE), case.conditions))
        recipes = [recipe for recipe, _ in jobs]
        # Returned, so that it is cached, or each row would start the ranks again.
        try:
            run_recipes(launch.ranks, jobs, folder)
        except (AssertionError, TimeoutExpired) as failure:
            return recipes, failure
        return recipes, None

    def check(launch, index):
        (recipes, failure), case = run(launch), launch.cases[index]
        print(case)
        # A case after which another began is not the one that failed.
        if failure and not any(later.output.exists() for later in recipes[index + 1 :]):
            raise failure
        assert_equals_one_process(recipes[index], reference.train(recipes[index]))

    return check


@each_of(rows(NATIVE | COMPOSED, RANKS_AT_HAND, per_launch=13))
def test_equals_one_process(assert_exact, launch, index):
    assert_exact(launch, index)


@each_of(rows(compiled(COMPILED), 1, per_launch=1))
def test_compiled_blocks_equal_one_process(assert_exact, launch, index):
    assert_exact(launch, index)


@each_of(rows(over_nccl(REPLICATED | chosen(2)), 2, per_launch=6))
def test_layouts_on_2_ranks_equal_one_process(assert_exact, launch, index):
    assert_exact(launch, index)


@each_of(rows(over_nccl(chosen(4) | REPLICATED), 4, per_launch=7))
def test_layouts_on_4_ranks_equal_one_process(assert_exact, launch, index):
    assert_exact(launch, index)


@each_of(rows(compiled(over_nccl(COMPILED_LAYOUTS, timeout_s=180)), 2, per_launch=1))
def test_compiled_layouts_equal_one_process(assert_exact, launch, index):
    assert_exact(launch, index)


@each_of(*(rows(over_nccl(chosen(ranks)), ranks, per_launch=1) for ranks in few_if_tiny([3, 6])))
def test_uneven_layouts_equal_one_process(assert_exact, launch, index):
    assert_exact(launch, index)


def test_a_profile_measures_the_blocks_and_the_planner_takes_it(tiny, tmp_path):
    recipe = NATIVE["bf16"].recipe(tiny, tmp_path / "run", ON_DEVICE, *["parallel.devices=1"] * TINY)
    file = plait.profile(recipe, to=tmp_path / "cluster.json")
    assert len(open_cluster(file).gpu.measured) == 2 and plait.plan(recipe, cluster=file)["fits"]


def test_a_block_of_a_real_width_is_compiled_once_for_all_lengths():
    sizes = {"hidden_size": 48 if TINY else 1536, "num_attention_heads": 12, "num_key_value_heads": 12}
    part, blocks = backbone(DEVICE, torch.bfloat16, intermediate_size=512, **sizes), CompiledBlocks()
    torch.compiler.reset()
    counters.clear()
    for lengths in few_if_tiny([[300, 700], [3500], [3000, 2000], [4000] * 4], 2):
        state = part.run_block(0, partial(blocks, part.blocks[0].forward), stem_of(part, lengths, DEVICE))
        state.hidden.sum().backward()
    assert counters["stats"]["unique_graphs"] == 1


@pytest.fixture
def assert_never_waits(request, tmp_path, monkeypatch):
    def set_mode(mode):
        if not TINY:
            torch.cuda.set_sync_debug_mode(mode)

    def check(case, warm_up):
        run, steps = Executor.run, []

        def strictly(*arguments, **options):
            set_mode("error" if len(steps) >= warm_up else "default")
            try:
                steps.append(run(*arguments, **options))
            finally:
                set_mode("default")
            return steps[-1]

        monkeypatch.setattr(Executor, "run", strictly)
        monkeypatch.setenv("RANK", "0")
        monkeypatch.setenv("WORLD_SIZE", "1")
        keys = f"{ON_DEVICE} {BF16} train.optimizer=adamw train.lr=1e-3 train.grad_clip=1"
        models = request.getfixturevalue("tiny" if type(case) is Case else "omni")
        recipe = case.recipe(models, tmp_path / "run", *keys.split(), f"train.steps={warm_up + 2}")
        train_rank(recipe, lambda event: None, restart=False, rendezvous=tmp_path / "rendezvous")
        assert len(steps) == warm_up + 2

    return check


@pytest.mark.parametrize("case", few_if_tiny([Case(), NATIVE["Qwen2-VL"], ComposedCase()]))
def test_a_step_never_waits_for_the_device(assert_never_waits, case):
    # The first step sets the libraries up.
    assert_never_waits(replace(case, overrides="parallel.compile=false"), warm_up=1)


def test_a_compiled_step_never_waits_for_the_device(assert_never_waits):
    assert_never_waits(Case("parallel.compile=true", model="qwen2_vl"), WARM_UP_STEPS)
