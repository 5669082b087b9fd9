"""`plait plan` and `plait profile`, and training without a layout."""

import json
import subprocess
import sys

import pytest
import transformers
import yaml

import plait as api
from plait.cost.dimensions import GENERATORS_LIKE
from plait.recipe import load_recipe
from plait.reporting.subject import sizes_of
from tests.support import reference
from tests.support.cases import assert_equals_one_process
from tests.support.command import assert_one_clear_message, plait
from tests.support.ranks import ENVIRONMENT
from tests.support.tiny import recipe

BACKBONE = {"layers": 8, "hidden": 8192, "ffn": 28672, "heads": 64, "kv_heads": 8, "vocab": 32000}
VISION = {"layers": 12, "hidden": 768, "ffn": 3072, "heads": 12}


@pytest.fixture
def inline(tmp_path):
    rows = [{"text": 900 + row, "supervised": 99, "vision": [[196, 49]] * (row % 5)} for row in range(40)]
    (tmp_path / "shapes.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = {
        "model": {"backbone": BACKBONE, "encoders": {"vision": VISION}},
        "data": {"shapes": "shapes.jsonl"},
        "train": {"global_batch": 16},
        "output": "run",
    }
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(settings))
    return tmp_path / "recipe.yaml"


def test_a_plans_lines_can_be_pasted_and_simulate_to_the_same(inline):
    result = plait("plan", inline, "parallel.schedule.stage_split=even", "--cluster", "h100:4")
    assert (result.returncode, result.stderr) == (0, "")
    assert "Runners-up" in result.stdout and "slower, with" in result.stdout
    found = api.plan(inline, ["parallel.schedule.stage_split=even"], cluster="h100:4")
    assert result.stdout.endswith(found["recipe"]) and '"stage_split": "even"' in found["recipe"]
    for each in (each for each in found["runners_up"] if each["fits"] and each["step_s"] < found["step_s"]):
        assert "less plain" in each["lost"] and found["step_s"] <= 1.05 * each["step_s"]
    inline.write_text(inline.read_text() + found["recipe"])
    assert api.simulate(inline, cluster="h100:4").items() <= found.items()


@pytest.mark.slow
def test_plan_and_simulate_say_which_kernels_they_priced(inline):
    result = plait("simulate", inline, "parallel.attention=fa3", "train.steps=2", "--cluster", "h100:4")
    assert "Kernels: plait, eager, with fa3 attention. Checked against traced" in result.stdout
    own, fused = (api.plan(inline, cluster="h100:4", kernels=each) for each in ("plait", "megatron"))
    assert (own["kernels"], own["compiled"], own["attention"]) == ("plait", True, "fa2")
    assert (fused["kernels"], fused["compiled"], fused["attention"]) == ("megatron", None, None)
    assert "published" in fused["checked_against"]
    assert_one_clear_message(plait("plan", inline, "--cluster", "h100:4", "--kernels", "apex"), "apex")


def test_planning_from_dimensions_never_imports_torch(inline):
    code = "import sys, plait; plait.plan(sys.argv[1], cluster='h200:2'); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, inline], env=ENVIRONMENT, check=True)


def test_plan_says_when_nothing_fits(inline):
    result = plait("plan", inline, "--cluster", "a100:1", "--json")
    assert_one_clear_message(
        result, "no plan fits", "backbone's weights", "fewest devices that would do are 2"
    )
    assert not result.stdout


def test_dimensions_and_configs_give_the_same_sizes_and_can_be_mixed(inline, tmp_path):
    transformers.LlamaConfig(
        vocab_size=32000,
        hidden_size=8192,
        intermediate_size=28672,
        num_hidden_layers=8,
        num_attention_heads=64,
        num_key_value_heads=8,
    ).save_pretrained(tmp_path / "llama")
    transformers.ViTConfig().save_pretrained(tmp_path / "vit")
    settings, expected = yaml.safe_load(inline.read_text()), sizes_of(load_recipe(inline).model)
    for backbone, vision in (("llama", VISION), (BACKBONE, "vit")):
        inline.write_text(
            yaml.safe_dump(settings | {"model": {"backbone": backbone, "encoders": {"vision": vision}}})
        )
        for name, size in sizes_of(load_recipe(inline).model).items():
            assert size.parameters == pytest.approx(expected[name].parameters, rel=0.02), name


def test_stable_diffusions_dimensions_are_those_that_its_configs_give():
    pytest.importorskip("diffusers")
    from plait.models.diffusion import Diffusion

    vae = {
        "block_out_channels": [128, 256, 512, 512],
        "down_block_types": ["DownEncoderBlock2D"] * 4,
        "up_block_types": ["UpDecoderBlock2D"] * 4,
        "layers_per_block": 2,
        "latent_channels": 4,
    }
    second = {
        "cross_attention_dim": 1024,
        "attention_head_dim": [5, 10, 20, 20],
        "use_linear_projection": True,
    }
    settings = {"loss_weight": 1, "condition_dropout": 0, "queries": 64, "size": 512}
    for unet, expected in zip(({"cross_attention_dim": 768}, second), GENERATORS_LIKE.values(), strict=True):
        found = Diffusion({"unet": unet, "vae": vae, "settings": settings})
        assert (found.size(), found.tokens, found.condition_width) == expected


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.backbone.pretrained=a/b", "has both pretrained and layers"),
        ("model.backbone.hidden=null", "needs layers and hidden"),
        ("model.backbone.kv_heads=5", "kv_heads must divide it"),
    ],
)
def test_a_mistake_in_dimensions_is_named(inline, override, message):
    with pytest.raises(api.PlaitError, match=message):
        api.plan(inline, [override], cluster="h100:8")


def test_shapes_that_training_would_reject_are_not_planned_for(inline):
    expected = api.simulate(inline, ["data.shuffle=false"], cluster="h200:2")
    with inline.with_name("shapes.jsonl").open("a") as file:
        file.write('\n{"text": 900000, "supervised": 1}')
    assert api.simulate(inline, ["data.shuffle=false"], cluster="h200:2") == expected
    with pytest.raises(api.PlaitError, match=r"shortest sample .* has 900 tokens"):
        api.simulate(inline, ["data.max_length=5"], cluster="h200:2")


def test_dimensions_cannot_be_trained(inline):
    with pytest.raises(api.PlaitError, match=r"model.backbone has only dimensions"):
        api.train(inline, [f"data.path={inline.with_name('shapes.jsonl')}"])


@pytest.mark.slow
def test_training_plans_from_the_profile_and_says_what_it_chose(tiny, tmp_path):
    file, cluster, cache = tmp_path / "recipe.yaml", tmp_path / "cluster.json", str(tmp_path / "cache")
    file.write_text(yaml.safe_dump(recipe(tiny, tmp_path / "run", model="deep")))
    result = plait("profile", file, "parallel.devices=2", "--to", cluster, PLAIT_CACHE=cache)
    assert (result.returncode, result.stderr) == (0, "") and str(cluster) in result.stdout
    assert [key.split("-")[0] for key in json.loads(cluster.read_text())["phases"]] == ["vision", "backbone"]
    assert not (tmp_path / "run").exists()

    result = plait("train", file, "parallel.devices=2", PLAIT_CACHE=cache)
    assert (result.returncode, result.stderr) == (0, "")
    assert "Measuring" not in result.stdout and "Planned " in result.stdout and "s a step" in result.stdout
    replay = load_recipe(tmp_path / "run" / "recipe.yaml")
    assert replay.parallel.layout.backbone.dp and api.simulate(replay, cluster=cluster)["fits"]
    assert_equals_one_process(replay, reference.train(replay))
