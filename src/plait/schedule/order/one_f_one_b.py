"""The order of passes at each position of a pipeline: 1F1B, and its interleaved form."""

import heapq
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from plait.core.plan import Pipeline


class Slot(NamedTuple):
    """One microbatch's forward or backward pass at one position of the pipeline."""

    backward: bool
    position: int
    mb_index: int


def one_f_one_b(
    num_microbatches: int, pipeline: Pipeline, device: int, beyond: int = 0, short: bool = False
) -> list[Slot]:
    """One device's slots, with `beyond` more devices behind the last. `short` is Optimus's warm-up.

    Interleaving needs a multiple of `depth` microbatches. The missing ones are scheduled and then left
    out: what remains of an order that cannot deadlock cannot either.
    """
    depth, chunks = pipeline.depth, pipeline.chunks

    def passes(backward: bool) -> list[Slot]:
        return [
            Slot(backward, chunk * depth + device, mb_index)
            for first in range(0, num_microbatches, depth)
            for chunk in (reversed(range(chunks)) if backward else range(chunks))
            for mb_index in range(first, first + depth)
        ]

    later = depth - 1 - device + beyond
    warm_up = later if chunks == 1 else (1 if short else 2) * later + (chunks - 1) * depth
    forwards, backwards = passes(False), passes(True)
    steady = [slot for pair in zip(forwards[warm_up:], backwards, strict=False) for slot in pair]
    slots = [*forwards[:warm_up], *steady, *backwards[len(steady) // 2 :]]
    return [slot for slot in slots if slot.mb_index < num_microbatches]


def ahead_of(first_device: list[Slot], position: int, num_microbatches: int) -> Iterator[Slot]:
    """The slots of an encoder ahead of the backbone: position 0's, a microbatch earlier for each position."""
    yield from (Slot(False, position, mb_index) for mb_index in range(min(-position, num_microbatches)))
    for slot in first_device:
        mb_index = slot.mb_index if slot.backward else slot.mb_index - position
        if slot.position == 0 and mb_index < num_microbatches:
            yield Slot(slot.backward, position, mb_index)


def behind(position: int, num_microbatches: int) -> list[Slot]:
    """The slots of a generator behind the backbone, which runs each backward pass at once."""
    return [Slot(backward, position, at) for at in range(num_microbatches) for backward in (False, True)]


def play_1f1b(
    num_microbatches: int,
    pipeline: Pipeline,
    run: Callable[[int, Slot, float], float],
    beyond: int = 0,
    short: bool = False,
) -> dict[Slot, float]:
    """A list scheduler for all devices' slots. Returns when each ends.

    It calls `run(device, slot, ready)` in the order of time, where `ready` is when the slot's input has
    been made. `run` returns when the slot ends.
    """
    depth, positions = pipeline.depth, pipeline.depth * pipeline.chunks
    queues = [deque(one_f_one_b(num_microbatches, pipeline, at, beyond, short)) for at in range(depth)]
    free, blocked = [0.0] * depth, set(range(depth))
    runnable: list[tuple[float, int, float]] = []
    ends: dict[Slot, float] = {}

    def wake(device: int) -> None:
        if device in blocked and queues[device]:
            backward, position, mb_index = queues[device][0]
            before = position + (1 if backward else -1)
            # At the last position a backward pass follows its own forward pass.
            source = Slot(backward and before < positions, min(before, positions - 1), mb_index)
            if before < 0 or source in ends:
                blocked.remove(device)
                ready = ends.get(source, 0.0)
                heapq.heappush(runnable, (max(ready, free[device]), device, ready))

    wake(0)
    while runnable:
        _, device, ready = heapq.heappop(runnable)
        slot = queues[device].popleft()
        free[device] = ends[slot] = run(device, slot, ready)
        blocked.add(device)
        for step in (-1, 0, 1):
            wake((device + step) % depth)
    return ends
