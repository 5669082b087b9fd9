"""Times a model's real blocks: each phase's first, a few in the middle, and its last."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean, median

import numpy as np
import torch
from scipy.optimize import nnls

from plait.core.parts import BACKBONE, PartSize
from plait.core.phases import Cost
from plait.core.plan import Plan, has_backward
from plait.core.program import Backward, Forward, Microbatch
from plait.core.sample.preprocessor import Preprocessor
from plait.core.shape_table import ShapeTable, tabulate
from plait.core.shapes import Load, SampleShape
from plait.cost.measured import MeasuredPhase, PassCosts, fingerprint
from plait.devices import describe
from plait.distributed import hardware
from plait.distributed.world import World
from plait.executor.comm import Boundary
from plait.executor.forward_backward import Passes
from plait.loader.data_loader import PreparedStep
from plait.loader.dummy_inputs import dummy_inputs
from plait.models.interface import ModelSource
from plait.parallel.parallelize import PlacedModel, place
from plait.planner.budgets import AMPLE_TOKENS
from plait.planner.build import fill_in, make_plan
from plait.planner.stages import Partitioner
from plait.recipe import Layout, ParallelSettings, Recipe
from plait.schedule.compiler import CompiledStep

_MIDDLE_BLOCKS, _MOST_REPEATS = 2, 7
Timings = dict[tuple[str, int, bool], dict[Load, list[float]]]
"""Seconds for each load, keyed by phase, stage and whether the pass is backward."""


def measure_phases(
    recipe: Recipe, source: ModelSource, shapes: Sequence[SampleShape], world: World, seconds: float
) -> dict[str, MeasuredPhase]:
    """Returns each phase's costs by its fingerprint. All ranks compute at once, for about `seconds`."""
    plan, dtype = _thinned(recipe, source.sizes, world), hardware.DTYPES[recipe.train.precision]
    world.form_groups(plan.process_groups())
    with world.together():
        lazy = source.lazy_model(recipe.train.seed)
    model = place(lazy, source.split(lazy.module), plan, recipe.model.frozen, dtype, world)
    budget, preprocessor = min(AMPLE_TOKENS[describe(world.device).kind], 8192), source.preprocessor()
    steps = [_step(probe, plan, preprocessor, world.device) for probe in _probes(shapes, budget)]
    timings: Timings = defaultdict(lambda: defaultdict(list))
    began = time.perf_counter()
    # The first use of a shape allocates memory and picks kernels.
    for step in steps:
        _run(step, model, plan, world, defaultdict(lambda: defaultdict(list)))
    for _ in range(_MOST_REPEATS):
        for step in steps:
            _run(step, model, plan, world, timings)
        if max(world.gather(time.perf_counter() - began)) > seconds:
            break
    everyones = world.gather(
        {key: {load: median(each) for load, each in found.items()} for key, found in timings.items()}
    )
    costs = {
        key: fit({load: fmean(each[key][load] for each in everyones) for load in timings[key]})
        for key in timings
    }

    def found(name: str, stage: int) -> PassCosts:
        share = 1 / len(plan.phases[name].stages[stage].blocks)
        return PassCosts(*(costs.get((name, stage, way), Cost()) * share for way in (False, True)))

    trainable = [part for part in source.sizes if part not in recipe.model.frozen]
    return {
        fingerprint(name, source.sizes, trainable): MeasuredPhase(
            found(name, 0), found(name, last // 2), found(name, last)
        )
        for name, last in ((name, len(phase.stages) - 1) for name, phase in plan.phases.items())
        if (name, last, False) in costs
    }


def fit(seconds: Mapping[Load, float]) -> Cost:
    """Fits a cost by least relative error. If all items have one length, attention joins the linear term."""
    terms = (
        np.array([[*load, 1] for load in seconds], dtype=np.float64) / np.array([*seconds.values()])[:, None]
    )
    if len({load.squares / load.tokens for load in seconds}) == 1:
        terms[:, 1] = 0
    if len(seconds) == 1:
        terms[:, 3] = 0
    scale = terms.max(axis=0).clip(min=1e-30)
    cost = Cost(*(nnls(terms / scale, np.ones(len(terms)))[0] / scale).tolist())
    # Noise can leave a tiny block no time for its tokens, and then nothing could be balanced.
    return replace(
        cost, linear=max(cost.linear, 1e-3 * min(each / load.tokens for load, each in seconds.items()))
    )


def _thinned(recipe: Recipe, sizes: Mapping[str, PartSize], world: World) -> Plan:
    """A plan with the same few blocks on every rank, so a model far larger than a device can be measured."""
    plain = replace(recipe, parallel=ParallelSettings(strategy="monolithic"))
    plan = make_plan(fill_in(plain, sizes, world.cluster), sizes, world.cluster)
    trainable = [part for part in sizes if part not in recipe.model.frozen]
    partitioner = Partitioner(
        sizes, dict.fromkeys(plan.phases, Layout()), trainable, None, world.cluster.gpu, plan.element_bytes
    )

    def runs(blocks: int) -> list[range]:
        ahead = range(min(1, blocks - 1)), range(1, min(1 + _MIDDLE_BLOCKS, blocks - 1))
        return [*filter(None, ahead), range(blocks - 1, blocks)]

    phases = {
        name: replace(phase, stages=tuple(partitioner.stage(name, run) for run in runs(sizes[name].blocks)))
        for name, phase in plan.phases.items()
    }
    return replace(plan, phases=phases)


def _probes(shapes: Sequence[SampleShape], budget: int) -> list[list[SampleShape]]:
    """Microbatches that differ in tokens, in their members' lengths, and in how much is supervised."""
    items: dict[str, list[tuple[int, int]]] = {}
    for shape in shapes:
        for name, listed in shape.items.items():
            items.setdefault(name, []).extend(listed)

    def probe(
        samples: int, length: int, supervised: float, quantile: float, tokens: int
    ) -> list[SampleShape]:
        chosen = {}
        for name, listed in items.items():
            ordered = sorted(each for each in listed if each[0] <= 2 * budget) or sorted(listed)[:1]
            chosen[name] = [item := ordered[round(quantile * (len(ordered) - 1))]] * max(1, tokens // item[0])
        rows = sum(count for listed in chosen.values() for _, count in listed)
        texts = max(2, length - rows), max(2, length)
        first, other = (SampleShape(text, max(1, int(supervised * (text - 1)))) for text in texts)
        return [replace(first, items=chosen), *[other] * (samples - 1)]

    items = {name: listed for name, listed in items.items() if listed}
    longest = min(budget, max(shape.tokens for shape in shapes))
    count = min(4, budget // longest)
    return [
        probe(1, longest // 6, 0.5, 0.0, 0),
        probe(4 * count, longest // 4, 0.1, 0.2, budget),
        probe(2 * count, longest // 4, 0.8, 0.5, budget // 2),
        probe(1, longest, 0.3, 1.0, 0),
    ]


def _step(
    shapes: Sequence[SampleShape], plan: Plan, preprocessor: Preprocessor, device: torch.device
) -> PreparedStep:
    table = ShapeTable.of(tabulate({row: [shape] for row, shape in enumerate(shapes)}), range(len(shapes)))
    batch, passes = table.batch, plan.passes_gradients(table.batch)
    microbatches = [
        Microbatch(name, tuple(range(len(batch.tokens_of(name)))), stage)
        for name in (*batch.encoders, BACKBONE, *batch.generators)
        for stage in range(len(plan.phases[name].stages))
    ]
    inputs = dummy_inputs(microbatches, table, preprocessor, device)
    forwards = [Forward(each, has_backward(plan, passes, each)) for each in microbatches]
    backwards = [Backward(each.microbatch) for each in reversed(forwards) if each.keep]
    return PreparedStep(CompiledStep([*forwards, *backwards], ""), batch, batch, inputs, [])


def _run(step: PreparedStep, model: PlacedModel, plan: Plan, world: World, timings: Timings) -> None:
    boundary = Boundary(step.compiled.actions, step.batch, plan, model.no_features, world.tensors)
    passes = Passes(model, plan, step, boundary, seed="")
    for action in step.compiled.actions:
        assert isinstance(action, Forward | Backward)
        microbatch, backward = action.microbatch, isinstance(action, Backward)
        with torch.set_grad_enabled(isinstance(action, Forward) and action.keep):
            took = hardware.timed(
                partial(passes.backward if backward else passes.forward, microbatch), world.device
            )
        load = step.batch.load(microbatch.phase, microbatch.members)
        timings[microbatch.phase, microbatch.stage, backward][load].append(took)
