"""The real executor on eight ranks, with each computation replaced by a wait, beside the simulator.

All times are stretched alike, until sleeping can keep them. Messages are real but narrow, so the simulator is
told that they take no time.
"""

import argparse
import os
import sys
import time
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from benchmarks.ranks import run_ranks
from plait.core.parts import phase_of, projector_size, transformer_size
from plait.core.program import Backward, Forward, Update
from plait.core.shapes import BatchShape
from plait.cost.cluster import named_cluster
from plait.data.shapes_file import read_shapes
from plait.distributed.collectives import wait_for
from plait.distributed.world import join
from plait.executor.executor import Executor
from plait.loader.data_loader import PreparedStep
from plait.models.inputs import Activations, Inputs, TextInputs
from plait.parallel.optimizer import ParameterGroup, ShardedOptimizer
from plait.parallel.parallelize import PlacedModel
from plait.parallel.stage_module import StageModule
from plait.parallel.tensor.group import TensorParallelGroup
from plait.parallel.tensor.layers import TensorParallelContext
from plait.parallel.zero1 import STEM_PLACE, FlatParameters
from plait.planner.build import fill_in, make_plan
from plait.recipe import load_recipe
from plait.schedule.compiler import compile_all, compile_rank
from plait.simulator.play import Timing, play
from plait.simulator.timing import ClusterTiming
from tests.support.settings import seeded_shapes

RANKS, BATCH = 8, 48
# Seconds: of one pass, and of the busiest rank's. Eight ranks on two cores lose a tenth of one in each step.
SHORTEST_WAIT, LEAST_WORK = 0.005, 4.0
LAYOUTS = {
    "monolithic": "strategy=monolithic layout.backbone.pp=4",
    "monolithic, interleaved": "strategy=monolithic layout.backbone.pp=4 layout.backbone.virtual_stages=2",
    "disttrain": "strategy=disttrain layout.backbone.pp=3 layout.vision.dp=2",
    "monolithic, tp": "strategy=monolithic layout.backbone.tp=2 layout.backbone.pp=4",
    "disttrain, tp": "strategy=disttrain layout.backbone.tp=2 layout.backbone.pp=3 layout.vision.dp=2",
}


# An 8B Llama behind a 27-layer ViT.
SIZES = {
    "vision": transformer_size(27, 1152, 4304, 16),
    "vision_projector": projector_size(4 * 1152, 4096, 1 / 4),
    "backbone": transformer_size(32, 4096, 14336, 32, 8, gated=True, vocabulary=128_256),
}


def recipe_of(keys):
    settings = {"model": {"pretrained": "unused"}, "data": {"path": "unused"}, "output": "unused"}
    train = {"train": {"global_batch": BATCH, "precision": "bf16"}}
    return load_recipe(
        settings | train, [f"parallel.{key}" for key in f"microbatch_tokens=4096 {keys}".split()]
    )


class Waits(Timing):
    """A cluster's times, stretched."""

    def __init__(self, batch, plan, program):
        self.exact = ClusterTiming(batch, plan, named_cluster(f"h100:{RANKS}").with_kernels("megatron"))
        passes = [
            [self.exact.computing(action, 0) for action in actions if isinstance(action, Forward | Backward)]
            for actions in program
        ]
        self.scale = max(SHORTEST_WAIT / min(chain(*passes)), LEAST_WORK / max(map(sum, passes)))

    def computing(self, action, rank):
        return 0.0 if isinstance(action, Update) else self.scale * self.exact.computing(action, rank)

    def stalls(self, action, rank):
        return {cause: self.scale * seconds for cause, seconds in self.exact.stalls(action, rank).items()}


class Sleep(torch.autograd.Function):
    """A TP group's ranks meet, compute, and then wait as long as their collectives would stall them."""

    slept = 0.0

    @staticmethod
    def forward(context, rows, ranks, seconds):
        context.ranks, context.seconds = ranks, seconds
        Sleep.sleep(ranks, *seconds[0])
        return rows.clone()

    @staticmethod
    def backward(context, gradient):
        Sleep.sleep(context.ranks, *context.seconds[1])
        return gradient, None, None

    @staticmethod
    def sleep(ranks, computing, stalled):
        arrivals = torch.zeros(ranks.size, dtype=torch.float64)
        arrivals[ranks.index] = time.perf_counter()
        wait_for(ranks.start_summing(arrivals))
        # From the last arrival, since this collective stands for those whose time is in `stalled`.
        began = float(arrivals.max())
        time.sleep(max(0.0, began + computing + stalled - time.perf_counter()))
        Sleep.slept += time.perf_counter() - began - stalled


class Sleeper(StageModule):
    """Gives rows of the right number, one number wide. A projector's time is its encoder's."""

    def __init__(self, sleeps, ranks):
        super().__init__(None, TensorParallelContext(ranks))
        self.sleeps, self.weight = sleeps, torch.nn.Parameter(torch.ones(1, 1))

    def __call__(self, inputs, blocks, finish):
        if not self.sleeps:
            return Activations(inputs.features)
        count, seconds = inputs.lengths
        rows = self.weight + inputs.features.sum() if len(inputs.features) else self.weight
        hidden = Sleep.apply(rows.expand(count, 1), self.tp_context.group, seconds)
        return Activations(hidden) if blocks.stop else finish(hidden)


def sleepers(plan, world):
    stage_modules, param_groups = {}, []
    for part in SIZES:
        phase = plan.phases[phase_of(part)]
        if phase.stages_on(world.rank):
            group = world.group(phase.tp_group(world.rank)) if phase.tp > 1 else None
            stage_modules[part] = Sleeper(part in plan.phases, TensorParallelGroup(group))
            replicas = world.group(phase.dp_group(world.rank))
            store = FlatParameters(
                {stage_modules[part].weight: STEM_PLACE},
                lambda *_: None,
                torch.float32,
                world.device,
                replicas.rank(),
                replicas.size(),
            )
            param_groups.append(ParameterGroup(part, [], store, False, True, replicas, group))
    head = torch.nn.Linear(1, 2 * plan.backbone.tp)
    head.weight = torch.nn.Parameter(torch.ones(2, 1))
    return PlacedModel(stage_modules, param_groups, head, torch.empty(0, 1), 0.0)


def inputs_of(microbatch, batch):
    """Has only lengths, and one target for the backbone."""
    lengths = batch.tokens_of(microbatch.phase)[list(microbatch.members)].tolist()
    if microbatch.phase != "backbone":
        return Inputs(lengths=lengths)
    unused = dict.fromkeys(("input_ids", "position_ids", "cu_seqlens", "output_positions"))
    return TextInputs(lengths=lengths, targets=torch.zeros(1).long(), **unused)


def prepared(batch, plan, rank, waits):
    compiled, inputs = compile_rank(batch, plan, rank), {}
    for action in compiled.actions:
        if isinstance(action, Forward):
            each, members = action.microbatch, list(action.microbatch.members)
            phase = plan.phases[each.phase]
            rows = -(-int(batch.tokens_of(each.phase)[members].sum()) // phase.tp)
            if each.stage == len(phase.stages) - 1:
                rows = (
                    1
                    if each.phase == "backbone"
                    else int(batch.items[each.phase].backbone_tokens[members].sum())
                )
            seconds = [
                (waits.computing(way, rank), sum(waits.stalls(way, rank).values()))
                for way in (action, Backward(each))
            ]
            # A `Sleeper` reads these in place of lengths.
            inputs[each] = replace(inputs_of(each, batch), lengths=(rows, seconds))
    return PreparedStep(compiled, batch, batch, inputs, [])


def rehearse(keys, batches, world):
    devices = named_cluster(f"h100:{RANKS}").with_kernels("megatron")
    recipe = fill_in(recipe_of(keys), SIZES, devices)
    plan = make_plan(recipe, SIZES, devices, batches[0])
    narrow = replace(plan, phases={name: replace(phase, width=1) for name, phase in plan.phases.items()})
    world.form_groups(plan.process_groups())
    model = sleepers(plan, world)
    executor = Executor(
        model, ShardedOptimizer(model.param_groups, recipe.train, world.device), narrow, world
    )
    programs = [compile_all(batch, plan) for batch in batches]
    timings = [Waits(batch, plan, program) for batch, program in zip(batches, programs, strict=True)]
    scale = max(timing.scale for timing in timings)
    # A step without waits first, in which the groups connect.
    timings[0].scale = 0.0
    executor.run(prepared(batches[0], plan, world.rank, timings[0]), dict.fromkeys(SIZES, 0.0), seed="")
    totals = np.zeros(4)
    for batch, program, waits in zip(batches, programs, timings, strict=True):
        waits.scale = scale
        step, timeline = prepared(batch, plan, world.rank, waits), play(program, plan, waits)
        dist.barrier()
        Sleep.slept, began = 0.0, time.perf_counter()
        executor.run(step, dict.fromkeys(SIZES, 0.0), seed="")
        seconds, slept = np.array(world.gather((time.perf_counter() - began, Sleep.slept))).T
        busy = sum(
            waits.computing(action, 0)
            for actions in program
            for action in actions
            if isinstance(action, Forward | Backward)
        )
        totals += seconds.max(), slept.mean(), timeline.seconds, busy / RANKS
    took, slept, predicted, busy = totals / len(batches)
    times = f"{took:.2f} | {predicted:.2f} | {took / predicted - 1:+.1%}"
    return f"{times} | {1 - slept / took:.1%} | {1 - busy / predicted:.1%}"


def batches_of(shapes, size, count):
    return [BatchShape.of(shapes[step * size :][:size]) for step in range(count)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="?", type=Path, help="a shapes file of text and pictures")
    parser.add_argument("--steps", type=int, default=2, help="the timed steps of each layout")
    options = parser.parse_args()
    shapes = read_shapes(options.shapes) if options.shapes else seeded_shapes(8 * 512)
    if "RANK" in os.environ:
        with join(recipe_of("device_type=cpu").parallel) as world:
            for name, keys in LAYOUTS.items():
                line = rehearse(keys, batches_of(shapes, BATCH, options.steps), world)
                if world.rank == 0:
                    print(f"| {name} | {line} |", flush=True)
        return
    print(
        "| layout | rehearsed s | simulated s | error | rehearsed idle | simulated idle |\n"
        + "|---" * 6
        + "|",
        flush=True,
    )
    run_ranks(RANKS, "benchmarks.rehearsed.rehearse", *sys.argv[1:])


if __name__ == "__main__":
    main()
