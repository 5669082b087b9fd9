"""Simulates every plan, as the reference for the planner's search."""

import math
from collections import Counter
from dataclasses import replace
from itertools import product
from statistics import fmean

from plait.core.parts import BACKBONE
from plait.planner.build import fill_in, make_plan
from plait.planner.layouts import devices_of
from plait.planner.prediction import fit_to
from plait.planner.search.choice import Choice


def every_choice(search, strategy):
    """All degrees, chunks, savings and microbatches of a backbone and one encoder, if the weights fit."""
    space = search.spaces[strategy]
    options, devices, (name,) = space.options, len(search.cluster), space.options.others

    def layouts(part):
        for tp, pp in product(options.widths(part), options.depths(part)):
            chunks = options.chunks(pp) if part == BACKBONE else [1]
            for layout, each in product(options.layouts(part, strategy, tp, pp, True), chunks):
                replicas = range(1, devices // (tp * pp) + 1)
                yield from (replace(layout, dp=dp, virtual_stages=each) for dp in replicas)

    for backbone in layouts(BACKBONE):
        if strategy.placement == "separate":
            left = devices - devices_of(backbone)
            others = [each for each in layouts(name) if left - each.tp * each.pp < devices_of(each) <= left]
        else:
            others = space.of_part(name, backbone.tp, backbone.pp) * (devices_of(backbone) == devices)
        for other, tokens in product(others, options.tokens()):
            choice = Choice.of(strategy, {BACKBONE: backbone, name: other}, tokens)
            if search.estimator(choice).state < search.room:
                yield choice


def least_seconds(search, recipe):
    """No step is shorter than a stage's computing, shared evenly among its replicas."""
    cluster, recipe = fit_to(search.cluster, recipe)
    batches = search.workload.batches
    plan = make_plan(fill_in(recipe, search.sizes, cluster), search.sizes, cluster, batches[0])

    def busiest(batch):
        seconds = Counter()
        for name in (BACKBONE, *batch.items):
            phase = plan.phases[name]
            for stage in phase.stages:
                work = (stage.forward + stage.backward).of_each(batch, name).sum()
                seconds[name, stage.pp_rank] += work / phase.dp
        return max(seconds.values())

    return fmean(map(busiest, batches))


def quickest_of_all(search, strategies=(), best=math.inf):
    """Not simulated are those that recompute more than one that fits, or must be slower than the `best`."""
    count, fitted = 0, {}
    for choice in (
        each for strategy in strategies or search.spaces for each in every_choice(search, strategy)
    ):
        if any(map(choice.recomputes_no_less, fitted.setdefault(choice.but_for_recomputation, []))):
            continue
        if not (recipe := search._runnable(choice)):
            continue
        count += 1
        if (least := least_seconds(search, recipe)) < best:
            prediction = search.simulate(choice)
            assert least <= prediction.step_s, choice
            if prediction.step_s < best:
                prediction = prediction.with_room_for(search.workload.heavy, search.cluster)
            if prediction.peak_bytes <= search.room:
                fitted[choice.but_for_recomputation].append(choice)
                best = min(best, prediction.step_s)
    return best, count
