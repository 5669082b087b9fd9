"""Looks for a batch that reaches every part, since a part without an item is not checked."""

from dataclasses import replace

from plait.core.errors import PlaitError, RowError
from plait.data.samples import SampleReader
from plait.recipe import Recipe

_SEEDS = 50


def with_telling_batch(recipe: Recipe, reader: SampleReader, longest: int) -> Recipe:
    """Choose the seed whose last step reaches most phases. Rows get `longest` only if that reaches more."""
    # Each seed would fetch other shards.
    seeds = 1 if any(source.blocks.need_windows for source in reader.dataset.sources) else _SEEDS
    best, most, reason = None, 0, ""
    for length in dict.fromkeys((recipe.data.max_length, longest)):
        for seed in range(seeds):
            batches, samples = reader.batches(recipe.train.global_batch, seed, shuffle=True), []
            for row in batches.indices((recipe.train.steps or 1) - 1):
                try:
                    samples += replace(reader, max_length=length).samples(row)
                except RowError as error:
                    reason = str(error)
            reached = bool(samples) + len(
                {name for each in samples for name in each.items if each.items[name]}
            )
            if reached > most:
                data = replace(recipe.data, max_length=length, shuffle=True)
                best, most = replace(recipe, data=data, train=replace(recipe.train, seed=seed)), reached
            if best and most > len(reader.preprocessor.phases):
                return best
    if not best:
        raise PlaitError(f"data.path: every row that was tried is rejected, the last since {reason}")
    return best
