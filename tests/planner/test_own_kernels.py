"""The planner prices what plait runs, compiles when that pays, and prefers a plain plan."""

from dataclasses import replace

import pytest

from plait.core.errors import PlaitError
from plait.core.shapes import BatchShape, SampleShape
from plait.cost.cluster import CPU_CORE, named_cluster
from plait.cost.memory import usable_bytes
from plait.planner.compiling import compile_seconds
from plait.planner.prediction import predict
from plait.planner.search.best_first import AS_GOOD, EFFORT
from plait.planner.settle import best_effort, ranked_plans
from plait.planner.small_batch import small_batch_warning
from plait.planner.workload import Workload
from plait.schedule.compiler import compile_all
from plait.simulator.memory import peak_bytes
from tests.support.settings import Setting, encoder, llama

SMALL = Setting(
    llama(28, 1536, 8960, 12, 2), encoder(32, 1280, 5120), "h100:1", 32, "native", kernels="plait"
)
PLAIN = (
    "strategy=orchmllm layout.backbone.recompute=none layout.vision.recompute=none "
    "layout.backbone.sharding=optimizer layout.vision.sharding=optimizer"
)
LITTLE = EFFORT / 20


def predicted(keys, setting=SMALL, tokens=4096):
    recipe, sizes, cluster, workload = setting.problem(None, f"{PLAIN} microbatch_tokens={tokens} {keys}")
    return predict(recipe, sizes, cluster, workload.batches)


def test_eager_blocks_take_longer_and_keep_more_and_a_quicker_attention_kernel_counts():
    eager, compiled, hopper = map(predicted, ("compile=false", "compile=true", "compile=true attention=fa3"))
    assert eager.step_s > 1.1 * compiled.step_s and compiled.step_s > 1.03 * hopper.step_s
    assert eager.peak_bytes > compiled.peak_bytes == hopper.peak_bytes


def test_fused_kernels_are_the_same_whatever_plait_would_run():
    fused = replace(SMALL, kernels="megatron")
    assert predicted("compile=false", fused).step_s == predicted("compile=true attention=fa3", fused).step_s
    with pytest.raises(PlaitError, match="the cluster is of CPUs"):
        CPU_CORE.with_kernels("megatron")


def test_small_passes_wait_for_the_host():
    def seconds(tokens, slower):
        recipe, sizes, cluster, workload = SMALL.problem(
            None, f"{PLAIN} microbatch_tokens={tokens} compile=false"
        )
        kernels = cluster.gpu.kernels
        kernels = replace(kernels, host=kernels.host._replace(kernel=slower * kernels.host.kernel))
        cluster = replace(cluster, gpu=replace(cluster.gpu, kernels=kernels))
        return predict(recipe, sizes, cluster, workload.batches).step_s

    assert seconds(256, 1) > 1.2 * seconds(256, 0)
    assert seconds(16384, 1) == pytest.approx(seconds(16384, 0), rel=0.02)


def test_an_encoder_gets_the_memory_that_each_steps_longest_sample_leaves():
    prediction, cluster = predicted(""), named_cluster(SMALL.cluster)
    pictures = [SampleShape(3800, 50, {"vision": [(1024, 4)] * 64})]
    short, long = (BatchShape.of([*pictures, *more]) for more in ([], [replace(pictures[0], text=9000)]))
    assert prediction.plan.held_tokens("vision", long) < 0.7 * prediction.plan.held_tokens("vision", short)
    for batch in (short, long):
        peak = peak_bytes(0, compile_all(batch, prediction.plan)[0], batch, prediction.plan, "cuda")
        assert 0.85 < peak / usable_bytes(cluster.gpu.memory) <= 1


def test_auto_compiles_from_the_step_at_which_it_has_paid():
    recipe, sizes, cluster, workload = SMALL.problem(None, f"{PLAIN} microbatch_tokens=4096")
    even = compile_seconds(sizes) / (predicted("compile=false").step_s - predicted("compile=true").step_s)

    def compiles(steps):
        return best_effort(recipe, sizes, cluster, workload, LITTLE, steps).recipe.parallel.compile

    assert 10 < even < 500
    assert [compiles(steps) for steps in (int(even), int(even) + 1, None)] == [False, True, True]


@pytest.mark.parametrize("asked", [True, False])
def test_compile_is_as_it_was_given_however_long_the_run(asked):
    problem = SMALL.problem(None, f"{PLAIN} microbatch_tokens=4096 compile={str(asked).lower()}")
    assert {best_effort(*problem, LITTLE, steps).recipe.parallel.compile for steps in (1, 10**6)} == {asked}


@pytest.mark.parametrize("kernels", ["plait", "megatron"])
def test_no_plan_as_good_as_the_chosen_one_is_plainer(kernels):
    setting = replace(SMALL, cluster="h100:2", batch=128, kernels=kernels)
    chosen, *others = ranked_plans(*setting.problem(None), LITTLE)
    fitting = [each for each in (chosen, *others) if each.fits]
    slowest = AS_GOOD * min(each.prediction.step_s for each in fitting)
    assert chosen.fits and chosen.prediction.step_s <= slowest
    assert chosen.choice.techniques == 0, chosen.choice
    assert any(each.choice.techniques for each in fitting)


@pytest.mark.parametrize("longest", [9000, 11000])
def test_it_does_not_recompute_where_a_plain_plan_fits_and_is_as_good(longest):
    recipe, sizes, cluster, _ = SMALL.problem(None)
    usual = [SampleShape(300 + 10 * at, 50, {"vision": [(1600, 400)]}) for at in range(62)]
    extremes = [SampleShape(longest, 50), SampleShape(50, 50, {"vision": [(10_000, 2500)]})]
    workload = Workload.of([*usual, *extremes], 64)
    chosen = ranked_plans(recipe, sizes, cluster, workload, LITTLE)[0]
    plain = best_effort(SMALL.recipe(f"{PLAIN} microbatch_tokens=4096"), sizes, cluster, workload)
    assert plain.peak_bytes <= usable_bytes(cluster.gpu.memory)
    assert plain.step_s <= AS_GOOD * chosen.prediction.step_s
    assert chosen.fits and chosen.choice.techniques == 0, chosen.choice


@pytest.mark.parametrize(("batch", "is_small"), [(64, True), (4096, False)])
def test_it_says_when_the_batch_is_too_small_for_the_devices(batch, is_small):
    setting = replace(SMALL, cluster="h100:64", batch=batch)
    _, _, cluster, workload = setting.problem(None)
    warning = small_batch_warning(workload.batches[0], predicted("", setting).plan, cluster)
    assert ("too small for 64 devices: a step has 64 samples" in warning) if is_small else warning is None
