"""No command deletes or overwrites a file that plait did not write."""

import json
import random
import shutil
from contextlib import suppress
from dataclasses import replace

import pytest

import plait
from plait.core.errors import PlaitError
from plait.distributed.events import Warned
from plait.recipe import load_recipe
from plait.reporting.rows import show_rows
from plait.training.output.folder import Output
from tests.support import tiny as support
from tests.support.runs import train_here

KEYS = [
    "train.epochs=null",
    "train.steps=2",
    "train.lr=0.01",
    "checkpoint.every=1",
    "checkpoint.keep=1",
    "parallel.strategy=orchmllm",
    "parallel.microbatch_tokens=256",
]
LORA = "model.lora.rank=2"
NAMES = [
    *("recipe.yaml", "metrics.jsonl", "rejected.jsonl", "trace.json", "report.html", "simulation.json"),
    *("timeline.json", "model/README.md", "adapter/notes.txt", "base/config.json", "export-2/config.json"),
    *(
        "checkpoints/step-00000002/scores.json",
        "checkpoints/step-00000009/index.json",
        "kept-files/base/config.json",
    ),
    *(
        "replaced-run/model/config.json",
        "replaced-run/metrics.jsonl",
        "profiler/rank-0.json",
        ".plait-partial-notes/a",
    ),
]


@pytest.fixture(scope="module")
def recipe_at(tiny):
    return lambda output, *keys: load_recipe(support.recipe(tiny, output, "epoch", "tied"), [*KEYS, *keys])


@pytest.fixture(scope="module")
def finished_once(recipe_at, tmp_path_factory):
    train_here(recipe_at(output := tmp_path_factory.mktemp("finished"), LORA))
    return output


@pytest.fixture
def finished(finished_once, tmp_path):
    return shutil.copytree(finished_once, tmp_path / "run")


def contents(folder):
    return {file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_a_run_that_nobody_touched_leaves_nothing_behind(finished, recipe_at):
    train_here(recipe_at(finished, LORA, "train.steps=3"))
    train_here(recipe_at(finished), restart=True)
    folders = {each.name for each in finished.iterdir() if each.is_dir()}
    assert folders == {"model", "checkpoints"}


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))])
def test_the_users_files_outlast_any_course_of_runs(finished, recipe_at, seed):
    rng, planted, steps = random.Random(seed), set(), 2

    def plant():
        folders = [
            each
            for each in finished.rglob("*")
            if each.is_dir() and "kept" not in str(each.relative_to(finished))
        ]
        places = [folder / f"mine-{len(planted)}" / "model.safetensors" for folder in rng.sample(folders, 2)]
        places += [finished / "base" / f"scores-{len(planted)}.json"]
        for file in (*places, *finished.glob("model/generation_config.json")):
            if not (file.exists() and file.read_bytes() in planted):
                file.parent.mkdir(exist_ok=True)
                file.write_text(json.dumps({"mine": len(planted)}))
                planted.add(file.read_bytes())

    for _ in range(3):
        plant()
        steps += 3
        recipe = recipe_at(finished, LORA, f"train.steps={steps}")
        train_here(recipe, restart=rng.random() < 0.5, last=steps - 1)
        plant()
        events = train_here(recipe)
        assert planted <= contents(finished)
        assert any("kept-files" in event.text for event in events if isinstance(event, Warned))
        assert Output(finished).checkpoints.steps() == [steps]


def _commands(recipe, run, to):
    """Every command but `generate`, with `to` as its destination. `verify` is slow, and comes last."""
    cluster = {"cluster": "h100:1"}
    return [
        lambda: train_here(replace(recipe, output=to)),
        lambda: train_here(replace(recipe, output=to), restart=True),
        lambda: train_here(recipe, restart=True),
        lambda: plait.export(run),
        lambda: plait.export(run, to=to),
        lambda: plait.report(run),
        lambda: plait.report(to),
        lambda: plait.check_data(recipe, shapes=to),
        lambda: plait.simulate(recipe, to=to, **cluster),
        lambda: plait.profile(recipe, to=to) if to.exists() else None,
        lambda: plait.demo(to) if to.is_file() or any(to.glob("*")) else None,
        lambda: plait.plan(replace(recipe, output=to), **cluster),
        lambda: show_rows(replace(recipe, output=to), 1, as_json=True),
        lambda: plait.verify(replace(recipe, output=to)),
    ]


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 12))]
)
def test_no_command_changes_a_file_that_plait_did_not_write(finished, recipe_at, tmp_path, seed):
    """The user's files bear the names of plait's own. One inside a result may move, and no other."""
    rng, mine = random.Random(seed), {}
    folders = [tmp_path / name for name in "abcd"]
    places = [folder / name for folder in folders for name in rng.sample(NAMES, 2)]
    places += [finished / name for name in rng.sample(NAMES, 8)]
    for file in places:
        if not file.exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps({"mine": len(mine)}))
            mine[file] = file.read_bytes()
    results = [finished / name for name in ("model", "adapter", "base", "checkpoints", "replaced-run")]
    staying = [file for file in mine if not any(map(file.is_relative_to, results))]
    count = len(_commands(None, None, None)) - (seed != 2)
    for number in rng.sample(range(count), count) * 2:
        to = rng.choice([rng.choice(folders), rng.choice(staying)])
        with suppress(PlaitError):
            _commands(recipe_at(finished, LORA), finished, to)[number]()
        assert [file.read_bytes() for file in staying] == [mine[file] for file in staying], (number, to)
        assert set(mine.values()) <= contents(tmp_path), (number, to)


def test_a_linked_model_is_not_deleted(finished, recipe_at, tmp_path):
    (finished / "model").symlink_to((finished / "model").rename(tmp_path / "elsewhere"))
    before = contents(tmp_path / "elsewhere")
    train_here(recipe_at(finished), restart=True)
    assert contents(finished / "kept-files" / "model") == contents(tmp_path / "elsewhere") == before


def test_an_adapter_alone_is_a_result(finished, recipe_at):
    for name in ("model", "checkpoints"):
        shutil.rmtree(finished / name)
    before = contents(finished / "adapter")
    with pytest.raises(PlaitError, match=r"the adapter of a finished run.*--restart"):
        train_here(recipe_at(finished))
    train_here(recipe_at(finished), restart=True, last=1)
    assert contents(finished / "replaced-run" / "adapter") == before


@pytest.mark.parametrize("key", ["path", "validation"])
@pytest.mark.parametrize(
    ("data", "output", "overlaps"),
    [
        ("set", "set", True),
        ("set", "set/runs/first", True),
        ("set/*.jsonl", "set", True),
        ("set/**/*.jsonl", "set/runs/first", True),
        ("run/rejected.jsonl", "run", True),
        ("set/*.jsonl", "set/runs/first", False),
        ("run/train.jsonl", "run", False),
        ("set", "set-run", False),
    ],
)
def test_an_output_inside_the_data_is_refused(recipe_at, tmp_path, key, data, output, overlaps):
    (tmp_path / "set").mkdir()
    recipe = recipe_at(tmp_path / output, f"data.{key}={tmp_path / data}")
    if overlaps:
        with pytest.raises(PlaitError, match="overlaps the data"):
            Output(recipe.output).check_usable(recipe)
    else:
        Output(recipe.output).check_usable(recipe)
    assert recipe.output.exists() == (not overlaps or output == "set")


def _simulate(folder):
    (shapes := folder / "shapes.jsonl").write_text('{"text": 60, "supervised": 20}\n')
    recipe = {
        "model": {"backbone": {"layers": 2, "hidden": 128}},
        "data": {"shapes": str(shapes)},
        "output": "run",
    }
    plait.simulate(recipe, cluster="h100:1", to=folder)
    plait.report(folder)


@pytest.mark.parametrize("name", ["simulation.json", "timeline.json", "report.html"])
def test_a_simulation_and_its_report_replace_only_their_own_kind(tmp_path, name):
    _simulate(tmp_path)
    _simulate(tmp_path)
    (tmp_path / name).write_text('{"mine": 1}')
    with pytest.raises(PlaitError, match=f"{name} exists"):
        _simulate(tmp_path)
    assert (tmp_path / name).read_text() == '{"mine": 1}'


def test_a_profile_does_not_replace_the_recipe(finished):
    with pytest.raises(PlaitError, match="is not a profile"):
        plait.profile(finished / "recipe.yaml", to=finished / "recipe.yaml")
