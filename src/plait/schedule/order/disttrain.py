"""DistTrain's inter-microbatch reordering, for one backbone replica.

Under 1F1B the first device idles between a backward pass and the next gradient, and has one forward
pass to run in that interval. So each interval gets the microbatch that fills it best. The smallest
microbatches go first and last, where nothing can hide them.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from plait.core.parts import BACKBONE
from plait.core.program import Microbatch
from plait.schedule.assign.pipeline import ReplicaGroup

Times = NDArray[np.float64]


def reordered(queue: Sequence[Microbatch], group: ReplicaGroup) -> list[Microbatch]:
    if len(queue) < 2:
        return list(queue)
    forward, backward = (
        np.array([_times(each, group, direction) for each in queue]) for direction in (False, True)
    )
    return [queue[index] for index in fill_intervals(forward, backward)]


def fill_intervals(forward: Times, backward: Times) -> list[int]:
    """An order of the rows, given each microbatch's times on each device."""
    devices, size = forward.shape[1], forward[:, 0].tolist()
    pool = sorted(range(len(forward)), key=size.__getitem__)
    chosen, tail, pool = pool[:1], pool[1:devices], pool[devices:]

    def fill(interval: float, count: int) -> None:
        for left in range(min(count, len(pool)), 0, -1):
            chosen.append(min(pool, key=lambda index: abs(size[index] - interval / left)))
            pool.remove(chosen[-1])
            interval -= size[chosen[-1]]

    # The first interval ends when the first microbatch has been to the end and back.
    fill(forward[chosen[0], 1:].sum() + backward[chosen[0], 1:].sum(), devices - 1)
    free, made = [0.0] * devices, dict[tuple[int, int], float]()

    def run_forward(device: int, place: int) -> None:
        start = max(free[device], made.get((device - 1, place), 0.0))
        free[device] = made[device, place] = start + forward[chosen[place], device]

    for place in range(devices - 1 if pool else 0):
        for device in range(devices - 1 - place):
            run_forward(device, place)
    cycle = 0
    while pool:
        # In a cycle each device runs one forward pass and one backward. The first device's is open.
        gradient = 0.0
        for device in range(devices - 1, 0, -1):
            run_forward(device, cycle + devices - 1 - device)
            gradient = free[device] = max(free[device], gradient) + backward[chosen[cycle], device]
        if len(chosen) < cycle + devices:
            fill(gradient - free[0], 1)
        run_forward(0, cycle + devices - 1)
        free[0] = max(free[0], gradient) + backward[chosen[cycle], 0]
        cycle += 1
    return chosen + tail[::-1]


def _times(microbatch: Microbatch, group: ReplicaGroup, backward: bool) -> list[float]:
    """A microbatch's time on each device along the pipeline, with its items spread over their replicas."""
    depth, batch = group.pipeline.depth, group.batch
    members = {BACKBONE: microbatch.members} | {
        name: tuple(table.of_samples(microbatch.members)) for name, table in batch.items.items()
    }
    times: dict[int, float] = {}
    for name, phase in group.phases.items():
        for at, stage in enumerate(phase.stages):
            shared = 0 <= stage.position < depth * group.pipeline.chunks
            device = stage.position % depth if shared else stage.position
            work = (
                group.work(Microbatch(name, members[name], at), backward) * group.plan.backbone.dp / phase.dp
            )
            # Encoders on devices of their own run side by side.
            times[device] = times.get(device, 0.0) + work if shared else max(times.get(device, 0.0), work)
    return [times[device] for device in sorted(times)]
