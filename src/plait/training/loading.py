"""Loads a rank's shard of the model and of the optimizer, new or from a checkpoint."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod

from plait.checkpoint.base_fingerprint import base_change, fingerprint_new_weights, fingerprint_stored_weights
from plait.checkpoint.reading import Checkpoint
from plait.core.plan import Plan
from plait.distributed import hardware
from plait.distributed.world import World
from plait.executor.executor import Executor
from plait.models.interface import ModelSource
from plait.models.lora.linear import peft_layers
from plait.parallel.allocation import making_room
from plait.parallel.optimizer import ShardedOptimizer
from plait.parallel.parallelize import place
from plait.recipe import Recipe
from plait.training.resume.resuming import refusal


@dataclass(frozen=True)
class Loaded:
    executor: Executor
    shapes: Mapping[str, Sequence[int]]
    """The unsharded shape of each trainable tensor, on whichever rank it is."""
    base: dict[str, float]
    base_checksums: dict[str, int]
    """Together with `base`, the fingerprint of the base model's weights."""
    adapted: Mapping[str, Sequence[str]]

    @property
    def trainable_parameters(self) -> int:
        return sum(map(prod, self.shapes.values()))


def load(
    recipe: Recipe, source: ModelSource, plan: Plan, world: World, checkpoint: Checkpoint | None = None
) -> Loaded:
    with world.together():
        base = initial = source.lazy_model(recipe.train.seed)
        if checkpoint:
            if world.rank == 0 and (change := base_change(checkpoint.manifest.run, base)):
                raise refusal(checkpoint, change)
            initial = checkpoint.over(base)
    # Parallelizing swaps layers, and with them the parameters' names and shapes.
    stored = {name: base.stored[weight] for name, weight in base.module.named_parameters()}
    shapes = {name: tuple(each.shape) for name, each in stored.items()}
    world.form_groups(plan.process_groups())
    dtype = hardware.DTYPES[recipe.train.precision]
    parts = source.split(initial.module)
    adapted = {
        name: list(found) for name, part in parts.parts.items() if (found := peft_layers(part.modules))
    }
    compiling = recipe.parallel.compile is True
    model = place(initial, parts, plan, recipe.model.frozen, dtype, world, compiling=compiling)
    with making_room(world.rank, "the optimizer's state"):
        optimizer = ShardedOptimizer(model.param_groups, recipe.train, world.device)
    trainable = set[str]().union(
        *world.gather({name for param_group in model.param_groups for name, _ in param_group.weights})
    )
    if checkpoint:
        with world.together():
            checkpoint.restore(optimizer)
    if checkpoint and checkpoint.manifest.run.base_checksums:
        fingerprint = checkpoint.manifest.run.base, checkpoint.manifest.run.base_checksums
    else:
        fingerprint = world.from_rank0(
            lambda: (fingerprint_new_weights(stored, trainable), fingerprint_stored_weights(stored))
        )
    return Loaded(
        Executor(model, optimizer, plan, world),
        {name: shapes[name] for name in trainable},
        *fingerprint,
        adapted,
    )
