"""What a rank does first, whether it is to train or to profile."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from uuid import uuid4

from plait.core.errors import PlaitError
from plait.core.parts import BACKBONE
from plait.data.dataset import Dataset, open_datasets
from plait.data.samples import SampleReader
from plait.distributed.events import Listener
from plait.distributed.world import World, join
from plait.loader.workers import Workers
from plait.models.interface import ModelSource
from plait.models.registry import open_model
from plait.recipe import DataSettings, Recipe, check_length, check_parts
from plait.training.planning import Planning


def start_workers(
    datasets: Sequence[Dataset], source: ModelSource, data: DataSettings, count: int
) -> Workers:
    preprocessor = source.preprocessor()
    # Beside a cluster, a local worker only compiles.
    count = min(count, 1) if data.scheduler else count
    return Workers([SampleReader.of(each, preprocessor, data) for each in datasets], count)


@contextmanager
def set_up(
    recipe: Recipe, listener: Listener, rendezvous: Path | None
) -> Iterator[tuple[Recipe, ModelSource, Workers, World]]:
    with ExitStack() as stack:
        failure = None
        try:
            datasets = open_datasets(recipe.data)
            source = open_model(recipe.model)
            recipe = replace(recipe, model=source.resolved(recipe.model))
            check_parts(recipe, source.sizes)
            check_length(recipe, source.sizes[BACKBONE])
            workers = start_workers(datasets, source, recipe.data, recipe.data.workers)
            stack.callback(workers.close)
        except PlaitError as error:
            # Workers must start before the rendezvous, so the other ranks can be told only afterwards.
            failure = error
        world = stack.enter_context(join(recipe.parallel, rendezvous, listener))
        with world.together():
            if failure:
                raise failure
        if recipe.data.scheduler:
            run = world.gather(uuid4().hex)[0]
            with world.together():
                workers.move_to_cluster(recipe.data.scheduler, run, world.rank, world.size)
        yield recipe, source, workers, world


def profile_rank(
    recipe: Recipe, listener: Listener, *, file: Path | None, rendezvous: Path | None = None
) -> None:
    if recipe.data.path:
        with set_up(recipe, listener, rendezvous) as (recipe, source, workers, world):
            planning = Planning(recipe, source, world, listener)
            if not (shapes := planning.sample_shapes(workers)):
                raise PlaitError("data.path: every row that was tried is rejected; plait data show says why")
            planning.profile(shapes, file)
        return
    with join(recipe.parallel, rendezvous, listener) as world:
        with world.together():
            source = open_model(recipe.model)
            check_parts(recipe, source.sizes)
        planning = Planning(recipe, source, world, listener)
        planning.profile(planning.listed_shapes(), file)
