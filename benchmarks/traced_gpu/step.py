"""Plans a run, loads one rank of it, and runs a step of it, all with plait's own code."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

from torch.utils._python_dispatch import _disable_current_modes

from benchmarks.traced_gpu.device import placing_unread, traced_h100
from benchmarks.traced_gpu.ledger import Ledger
from benchmarks.traced_gpu.mode import Tracing
from benchmarks.traced_gpu.peers import busiest_rank, waits_for_peers
from benchmarks.traced_gpu.world import lone_rank
from plait.core.plan import Plan
from plait.core.program import Action, Wait
from plait.core.shapes import BatchShape
from plait.cost.cluster import Cluster
from plait.cost.flops import step_flops
from plait.data.dataset import open_datasets
from plait.distributed.world import World
from plait.executor import executor
from plait.loader import data_loader
from plait.loader.shapes import begin_shape_table
from plait.loader.workers import Workers
from plait.models.interface import ModelSource
from plait.models.registry import open_model
from plait.planner.prediction import Prediction, predict
from plait.recipe import Recipe
from plait.training.loading import load
from plait.training.planning import Planning
from plait.training.setup import start_workers


@dataclass(frozen=True)
class Traced:
    ledger: Ledger
    rank: int
    batch: BatchShape
    prediction: Prediction
    """The simulator's, for the same plan and batch."""
    mfu: float
    eager_blocks: int


def trace(recipe: Recipe, step: int = 1) -> Traced:
    """The steps before it run too, so that blocks are compiled as far as they would be by then."""
    ledger, devices, source = Ledger(), recipe.parallel.devices, open_model(recipe.model)
    recipe = replace(recipe, model=source.resolved(recipe.model))
    workers = start_workers(open_datasets(recipe.data), source, recipe.data, 0)
    batches = workers.reader.batches(
        recipe.train.global_batch, recipe.train.seed, shuffle=recipe.data.shuffle
    )
    with traced_h100(ledger):
        with lone_rank(0, devices) as world:
            recipe, plan, cluster = _plan(recipe, source, workers, world, batches.rows)
            shape_tables = [
                begin_shape_table(workers, batches.indices(at), _alone(world))() for at in range(step)
            ]
        batch = shape_tables[-1][0].batch
        prediction = predict(recipe, source.sizes, cluster, [batch])
        rank = busiest_rank(prediction.timeline)
        with (
            lone_rank(rank, devices) as world,
            Tracing(ledger, recipe.parallel.attention),
            mock.patch.object(
                data_loader, "begin_shape_table", side_effect=[(lambda c=c: c) for c in shape_tables]
            ),
            # No first stage is there to send its pictures' sizes.
            mock.patch.object(data_loader, "_reads_rows", return_value=True),
            _following(ledger, waits_for_peers(prediction.timeline, rank)),
        ):
            with placing_unread():
                rank_executor = load(recipe, source, plan, world).executor
            steps = data_loader.DataLoader(workers, batches, plan, world, recipe.train.steps)
            rates = {part: 1e-5 for phase in plan.phases.values() for part in phase.trainable}
            for index in range(step):
                with _disable_current_modes():
                    prepared = steps.begin(index)()
                ledger.begin_step()
                with _counting_eager_blocks(rank_executor) as eager:
                    rank_executor.run(prepared, rates, seed=str(index)).read()
    mfu = step_flops(batch, plan) / (ledger.seconds * devices * cluster.gpu.flops)
    return Traced(ledger, rank, batch, prediction, mfu, eager[0])


def _alone(world: World) -> World:
    """Measures all ranks' shares of the rows."""
    return replace(world, rank=0, node_of_rank=(0,))


def _plan(
    recipe: Recipe, source: ModelSource, workers: Workers, world: World, rows: int
) -> tuple[Recipe, Plan, Cluster]:
    # Neither the attention kernels nor the compiler can be tried on meta tensors.
    with mock.patch("plait.training.planning.choose_attention", return_value={}):
        shapes = Planning(recipe, source, _alone(world), _ignore).sample_shapes(workers)
        planning = Planning(recipe, source, world, _ignore)
    # A run on several devices would first time its blocks. This one plans as `plait plan` does.
    with (
        mock.patch.object(planning, "_measure", return_value=world.cluster),
        mock.patch("plait.training.planning.compiler_fault", return_value=None),
    ):
        recipe, plan = planning.plan(shapes, rows, recipe.train.steps)
    return recipe, plan, planning.cluster


def _ignore(_: object) -> None:
    pass


@contextmanager
def _following(ledger: Ledger, waits: Mapping[Action, float]) -> Iterator[None]:
    """Tells the ledger of each action, and of its wait for other ranks."""
    perform = executor._Step._perform

    def perform_and_wait(step: Any, action: Action) -> None:
        microbatch, began = getattr(action, "microbatch", None), ledger.device
        ledger.action = f"{type(action).__name__.lower()} {microbatch.phase if microbatch else ''}".strip()
        perform(step, action)
        ledger.stall("peers", "wait", (began if isinstance(action, Wait) else ledger.device) + waits[action])

    with mock.patch.object(executor._Step, "_perform", perform_and_wait):
        yield


@contextmanager
def _counting_eager_blocks(rank: executor.Executor) -> Iterator[list[int]]:
    """Gives a list, in which it leaves the count."""
    stage_modules, count = list(rank.model.stage_modules.values()), [0]

    def count_call(*_: object) -> None:
        count[0] += 1

    def fallbacks() -> int:
        return sum(
            getattr(stage_module.compiled, "eager_calls", 0)
            for stage_module in stage_modules
            if stage_module.compiled
        )

    before = fallbacks()
    blocks = [
        block
        for stage_module in stage_modules
        if not stage_module.compiled
        for block in stage_module.part.blocks
    ]
    hooks = [block.register_forward_pre_hook(count_call) for block in blocks]
    yield count
    count[0] += fallbacks() - before
    for hook in hooks:
        hook.remove()
