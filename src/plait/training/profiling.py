"""Measures the devices at hand and their links, and caches the result."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean, median

import torch
import torch.distributed as dist

from plait.core.caches import cache_folder
from plait.core.shapes import SampleShape
from plait.cost.cluster import Cluster, Link
from plait.cost.memory import FP32_BYTES, UPDATE_BYTES
from plait.devices import describe
from plait.distributed import hardware
from plait.distributed.collectives import all_gather, reduce_scatter, wait_for
from plait.distributed.world import World
from plait.models.interface import ModelSource
from plait.recipe import Recipe
from plait.training.probes import measure_phases

# In elements: enough to leave the caches, and to drown a collective's latency.
_LARGE = {"cpu": 2**22, "cuda": 2**26}
_REPEATS = 5


def cache_file(recipe: Recipe, source: ModelSource, world: World) -> Path:
    """The profile's path, which depends on the machine, the number of ranks, the precision and the model."""
    device = describe(world.device)
    sizes = sorted((name, size.parameters, size.blocks) for name, size in source.sizes.items())
    facts = (
        device.name,
        torch.__version__,
        torch.get_num_threads(),
        world.node_of_rank,
        sizes,
        sorted(recipe.model.frozen),
    )
    checksum = zlib.crc32(repr(facts).encode())
    return cache_folder() / f"{device.kind}-{world.size}-{recipe.train.precision}-{checksum:08x}.json"


def measure(
    recipe: Recipe, source: ModelSource, shapes: Sequence[SampleShape], world: World, seconds: float
) -> Cluster:
    """Times the links, and the blocks for about `seconds`. Every rank must call this, and all agree."""
    nodes, typical = world.node_of_rank, world.cluster.gpu
    by_node = [[rank for rank in range(world.size) if nodes[rank] == node] for node in dict.fromkeys(nodes)]
    # A ring through one rank of each node has one network card to itself.
    across = [list(ranks) for ranks in zip(*by_node, strict=False)]
    world.form_groups([*by_node, *across])
    with world.watchdog.timed("measures the links"):
        inside, between = (_link(groups, world) for groups in (by_node, across))
    gpu = replace(
        typical,
        flops=fmean(world.gather(hardware.peak_rate(world.device, hardware.DTYPES[recipe.train.precision]))),
        memory_bandwidth=fmean(world.gather(_memory_bandwidth(world.device))),
        inside=inside or between or typical.inside,
        between=between or typical.between,
        precision="bf16" if recipe.train.precision == "bf16" else "fp32",
        measured=measure_phases(recipe, source, shapes, world, seconds),
    )
    describe(world.device).release_memory()
    return Cluster(gpu, nodes)


def _typical_seconds(run: Callable[[], object], device: torch.device) -> float:
    run()
    return median(hardware.timed(run, device) for _ in range(_REPEATS))


def _link(groups: Sequence[Sequence[int]], world: World) -> Link | None:
    """Measures a link with the executor's own reduce-scatter and all-gather, in all the groups at once."""
    own = next((group for group in groups if world.rank in group and len(group) > 1), None)
    link = None
    if own:
        hops, group = len(own) - 1, world.group(own)
        small, large = (
            torch.zeros(len(own), elements, device=world.device)
            for elements in (1, _LARGE[describe(world.device).kind] // len(own))
        )
        latency, seconds = (
            _typical_seconds(partial(_exchange, rows, group), world.device) / 2 for rows in (small, large)
        )
        link = Link(FP32_BYTES * large.shape[1] * hops / max(seconds - latency, seconds / 2), latency / hops)
    found = [each for each in world.gather(link) if each]
    return (
        Link(fmean(each.bandwidth for each in found), fmean(each.latency for each in found))
        if found
        else None
    )


def _exchange(rows: torch.Tensor, group: dist.ProcessGroup) -> None:
    wait_for(reduce_scatter(rows, group))
    wait_for(all_gather(rows, group))


def _memory_bandwidth(device: torch.device) -> float:
    """The bytes per second that an optimizer step reaches."""
    weights = torch.ones(2 * _LARGE[describe(device).kind], device=device)
    gradient = weights.grad = torch.ones_like(weights)
    optimizer = torch.optim.AdamW([weights], fused=True)

    def update() -> None:
        gradient.mul_(gradient.norm().clamp(max=1))
        optimizer.step()

    return UPDATE_BYTES * len(weights) / _typical_seconds(update, device)
