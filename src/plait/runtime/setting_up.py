"""What a rank does first, whether it is to train or to profile."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from plait.core.errors import PlaitError
from plait.data.dataset import open_dataset
from plait.data.samples import SampleReader
from plait.models.family import Source
from plait.models.sources import open_model
from plait.recipe import Recipe, check_parts
from plait.runtime.events import Listener
from plait.runtime.planning import Planning
from plait.runtime.workers import Workers
from plait.runtime.world import World, join


@contextmanager
def set_up(recipe: Recipe, rendezvous: Path | None) -> Iterator[tuple[Recipe, Source, Workers, World]]:
    with ExitStack() as stack:
        mistake = None
        try:
            dataset = open_dataset(recipe.data.sources, recipe.data)
            source = open_model(recipe.model)
            recipe = replace(recipe, model=source.resolved(recipe.model))
            check_parts(recipe, source.sizes)
            reader = SampleReader(dataset, source.preprocessor(), recipe.data.max_length)
            workers = Workers(reader, recipe.data.workers)
            stack.callback(workers.close)
        except PlaitError as error:
            # Workers must start before the ranks meet, so the others can be told only afterwards.
            mistake = error
        world = stack.enter_context(join(recipe.parallel, rendezvous))
        with world.together():
            if mistake:
                raise mistake
        yield recipe, source, workers, world


def profile_rank(
    recipe: Recipe, listener: Listener, *, file: Path | None, rendezvous: Path | None = None
) -> None:
    if recipe.data.path:
        with set_up(recipe, rendezvous) as (recipe, source, workers, world):
            planning = Planning(recipe, source, world, listener)
            if not (shapes := planning.sample_shapes(workers)):
                raise PlaitError("data.path: every row that was tried is rejected; plait data show says why")
            planning.profile(shapes, file)
        return
    with join(recipe.parallel, rendezvous) as world:
        with world.together():
            source = open_model(recipe.model)
            check_parts(recipe, source.sizes)
        planning = Planning(recipe, source, world, listener)
        planning.profile(planning.listed_shapes(), file)
