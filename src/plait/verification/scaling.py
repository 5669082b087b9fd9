"""Scales a layout down to fewer devices, by changing only its data parallelism."""

import math
from dataclasses import replace

from plait.planner.layouts import Layouts, devices_of
from plait.recipe import LayoutSettings, ParallelSettings


def with_replicas(parallel: ParallelSettings, layouts: Layouts, most: int) -> ParallelSettings:
    """`layouts` are the completed ones. On shared devices a part with smaller replicas has more of them."""
    assert isinstance(parallel.devices, int)
    strategy = parallel.settled_strategy
    if strategy.placement == "separate":
        fewer = {name: replace(each, dp=min(each.dp or 1, most)) for name, each in layouts.items()}
        devices = sum(map(devices_of, fewer.values()))
    else:
        fewer = {name: replace(each, dp=None) for name, each in parallel.layout.given.items()}
        devices = min(parallel.devices, most * math.lcm(*(each.tp * each.pp for each in layouts.values())))
    return replace(parallel, strategy=strategy.name, devices=devices, layout=LayoutSettings(**fewer))
