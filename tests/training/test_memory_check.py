"""The heaviest step is tried before the first: it finds what would not fit, and leaves no trace."""

import json
import shutil
from collections import Counter
from unittest import mock

import pytest
import torch

from plait.checkpoint.manifest import read_manifest
from plait.core.errors import RankError
from plait.cost.memory import PROCESS_BYTES
from plait.data.largest import largest_shapes
from plait.distributed.events import Started, Stepped, Warned
from plait.distributed.world import World
from plait.executor.forward_backward import Passes
from plait.launch import launcher
from plait.loader import heaviest_step
from plait.models.registry import open_model
from plait.parallel.allocation import is_out_of_memory
from plait.parallel.compiled_blocks import CompiledBlocks
from plait.recipe import load_recipe
from plait.training import main
from plait.training.oom_retry import StepTooLarge
from plait.training.output.folder import Output
from tests.support import spies
from tests.support import tiny as support
from tests.support.cases import SMALL, Case, ComposedCase, slow_but_for
from tests.support.compiling import every_block_compiled
from tests.support.layouts import FamilyCase, keys_of, medium_of
from tests.support.models.families import FAMILIES
from tests.support.ranks import run_recipes
from tests.support.runs import assert_same_run, history, train_here

CHECKED = "parallel.memory_check=true"
LEARNING = (
    "train.optimizer=adamw train.lr=0.01 train.weight_decay=0.1 train.global_batch=3 data.max_length=300"
)
WOVEN = f"{SMALL} parallel.strategy=auto parallel.schedule.overlap=false"
LAYOUTS = {
    "replicas": (Case(f"{LEARNING} parallel.strategy=auto"), "steps"),
    "tp": (Case(f"{LEARNING} {WOVEN} {keys_of(backbone='tp=2 recompute=selective')}"), "bound"),
    "pp and slices": (Case(f"{LEARNING} {WOVEN} {keys_of(backbone='pp=2')}", model="deep_tied"), "steps"),
    "a cut encoder": (Case(f"{LEARNING} {WOVEN} {keys_of(backbone='pp=2', vision='pp=2')}"), "bound"),
    "FSDP2": (Case(f"{LEARNING} {keys_of(backbone='sharding=full', vision='sharding=full')}"), "bound"),
    "every kind of part": (ComposedCase(f"{LEARNING} train.precision=bf16"), "bound"),
}


@pytest.mark.parametrize("layout", slow_but_for(LAYOUTS, "pp and slices", "FSDP2"))
def test_it_leaves_no_trace(request, tmp_path, layout):
    """It checks at the start, and again on resuming."""
    case, tried = LAYOUTS[layout]
    models = request.getfixturevalue("omni" if isinstance(case, ComposedCase) else "tiny")
    plain = case.recipe(models, tmp_path / "plain")
    checked = case.recipe(models, tmp_path / "checked", CHECKED)
    jobs = [(plain, {}), (checked, {"tried": tried, "last": 1}), (checked, {"tried": tried})]
    run_recipes(2, jobs, tmp_path)
    assert len(history(plain.output)) > 1
    assert_same_run(checked.output, plain.output)


@pytest.fixture(scope="module")
def late(tiny, tmp_path_factory):
    """1,000 short rows, but for one of 150 words that planning does not sample."""
    folder = tmp_path_factory.mktemp("late")
    shutil.copytree(tiny / "untied", folder / "untied")
    rows = [[support.WORDS[0]] * (150 if row == 900 else 3) for row in range(1000)]
    lines = (json.dumps({"text": " ".join(words)}) + "\n" for words in rows)
    (folder / "rows.jsonl").write_text("".join(lines))
    return folder


def recipe_of(late, output, *keys):
    usual = [CHECKED, "train.lr=0.1", "train.global_batch=100", "data.max_length=1000"]
    return load_recipe(support.recipe(late, output, "rows"), [*usual, *keys])


def with_room_for(tokens):
    forward = Passes.forward

    def limited(passes, microbatch, **options):
        if passes.batch.load(microbatch.phase, microbatch.members).tokens > tokens:
            raise torch.OutOfMemoryError
        forward(passes, microbatch, **options)

    return mock.patch.object(Passes, "forward", limited)


def launched(recipe):
    """As the launcher does, but with its one rank in this process. Gives the events."""
    events = []

    def run(job, listener):
        train = main.train_rank
        with mock.patch.object(
            main, "train_rank", lambda *given, **options: train(*given, **(options | job.options))
        ):
            events.extend(train_here(job.recipe))

    with mock.patch.object(launcher, "_run", run):
        launcher.train(recipe, events.append, restart=False)
    return events


def warnings(events):
    return [event.text for event in events if isinstance(event, Warned)]


def test_a_late_row_that_does_not_fit_stops_the_run_at_once(late, tmp_path):
    pattern = r"shapes of step 10, rank 0 ran out of memory .*rows.jsonl, row 900.*data.max_length"
    with with_room_for(100), pytest.raises(StepTooLarge, match=pattern):
        train_here(recipe_of(late, tmp_path, "parallel.microbatch_tokens=50"))
    assert not Output(tmp_path).metrics.exists()


def test_a_lack_of_memory_is_recognised_inside_the_compilers_error():
    def backend(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    with pytest.raises(RuntimeError) as raised:
        torch.compile(lambda rows: rows + 1, backend=backend)(torch.ones(2))
    assert is_out_of_memory(raised.value)


def test_it_is_off_on_a_cpu_unless_it_is_asked_for(late, tmp_path):
    with with_room_for(100), pytest.raises(RankError, match=r"^rank 0 ran out of memory"):
        train_here(recipe_of(late, tmp_path, "parallel.microbatch_tokens=50", "parallel.memory_check=auto"))
    assert len(history(tmp_path)) == 9


def test_the_limits_stand_for_many_rows_but_stop_no_run_whose_rows_fit(late, tmp_path, monkeypatch):
    monkeypatch.setattr(heaviest_step, "_FEW_ROWS", 0)
    with with_room_for(900):
        events = launched(recipe_of(late, tmp_path, "parallel.microbatch_tokens=500"))
    (warning,) = warnings(events)
    assert "the data's own rows" in warning and "data.max_length (1,000)" in warning
    assert sum(isinstance(event, Stepped) for event in events) == 10


def test_it_warns_where_the_limits_would_not_fit_and_rows_are_left_unmeasured(late, tmp_path, monkeypatch):
    monkeypatch.setattr(heaviest_step, "_MEASURING_S", 0)
    monkeypatch.setattr(heaviest_step, "usable_bytes", lambda _: 0)
    (warning,) = warnings(train_here(recipe_of(late, tmp_path, "train.steps=2")))
    assert "data.max_length (1,000 tokens) may not fit" in warning and "Steps 1 to 1 were" in warning


def on_a_device_of(memory):
    return mock.patch("plait.distributed.hardware.host_memory", return_value=PROCESS_BYTES + memory)


def planned(events):
    (started,) = (event for event in events if isinstance(event, Started))
    return started.recipe.parallel


def test_an_open_plan_gives_way_to_a_lighter_one(late, tmp_path):
    keys = "train.steps=1", "train.global_batch=400", "parallel.strategy=monolithic"
    with mock.patch("plait.training.memory_check._GIVEN_UP", 0.5), on_a_device_of(30 * 10**6):
        first = planned(train_here(recipe_of(late, tmp_path / "roomy", *keys))).microbatch_tokens
        with with_room_for(0.8 * first):
            events = launched(recipe_of(late, tmp_path / "tight", *keys))
    assert planned(events).microbatch_tokens <= 0.8 * first and "a plan for" in warnings(events)[0]


def test_retreating_ends_with_the_setting_to_change(late, tmp_path):
    with with_room_for(0), pytest.raises(StepTooLarge, match=r"parallel.microbatch_tokens"):
        launched(recipe_of(late, tmp_path, "train.steps=1"))


@pytest.mark.parametrize(
    ("left", "plans_again"), [(2**40, False), (2**32, False), (PROCESS_BYTES + 4 * 10**6, True)]
)
def test_it_plans_again_if_the_communicators_leave_too_little(late, tmp_path, left, plans_again):
    keys = "train.steps=1", "train.global_batch=400", "parallel.memory_check=false"
    with on_a_device_of(2**33), mock.patch.object(World, "memory_left", return_value=left):
        events = train_here(recipe_of(late, tmp_path, *keys))
    assert len(warnings(events)) == plans_again
    memory = read_manifest(Output(tmp_path).checkpoints.of(1)).run.devices.memory
    assert memory == (left if plans_again else PROCESS_BYTES + 2**33)


@pytest.mark.parametrize("family", slow_but_for(FAMILIES, "qwen2_vl"))
def test_the_bound_has_each_familys_largest_item_and_runs(released, family, tmp_path):
    case = FamilyCase("data.max_length=400", medium_of(family).data, family)
    recipe = case.recipe(released, tmp_path, CHECKED)
    with spies.tried("bound"), spies.spy(heaviest_step.Scales, "_bound") as bound:
        train_here(recipe)
    typical, preprocessor = bound.call_args.args[1], open_model(recipe.model).preprocessor()
    largest = largest_shapes(preprocessor, 400, 100, typical)
    assert {shape.tokens for shape in largest} == {400}

    def most(shapes, measure):
        return max(
            measure(tokens for tokens, _ in items)
            for each in shapes
            for items in each.items.values()
            if items
        )

    assert most(largest, sum) >= most(typical, sum)


@pytest.mark.slow
def test_it_is_one_more_step_to_compiled_blocks_and_leaves_no_trace_there(tiny, tmp_path):
    def run(name, *keys):
        torch.compiler.reset()
        train_here(Case(f"{LEARNING} parallel.compile=true").recipe(tiny, tmp_path / name, *keys))

    with every_block_compiled(kernels=False), spies.spy(CompiledBlocks, "begin_step") as begin:
        run("checked", CHECKED)
    assert set(Counter(call.args[0] for call in begin.call_args_list).values()) == {
        1 + len(history(tmp_path / "checked"))
    }
    with every_block_compiled(kernels=False):
        run("plain")
    assert_same_run(tmp_path / "checked", tmp_path / "plain")
