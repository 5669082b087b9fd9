"""The order of passes at each position of a pipeline: 1F1B, and its interleaved form."""

import heapq
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple


class Slot(NamedTuple):
    backward: bool
    position: int
    mb_index: int


def one_f_one_b(
    num_microbatches: int, depth: int, chunks: int, device: int, beyond: int = 0, short: bool = False
) -> list[Slot]:
    """One device's slots, with `beyond` more devices behind the last. `short` is Optimus's warm-up.

    Interleaving needs rounds in sets of `depth`. A short last set is filled up with empty rounds, which
    are then left out: what remains of an order that cannot deadlock cannot either.
    """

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
    """For a device at a negative position: position 0's order, a round earlier for each step ahead."""
    yield from (Slot(False, position, mb_index) for mb_index in range(min(-position, num_microbatches)))
    for slot in first_device:
        mb_index = slot.mb_index if slot.backward else slot.mb_index - position
        if slot.position == 0 and mb_index < num_microbatches:
            yield Slot(slot.backward, position, mb_index)


def behind(position: int, num_microbatches: int) -> list[Slot]:
    return [
        Slot(backward, position, mb_index)
        for mb_index in range(num_microbatches)
        for backward in (False, True)
    ]


def in_time_order(
    devices: Sequence[Sequence[Slot]], positions: int, ends: Mapping[Slot, float]
) -> Iterator[tuple[int, Slot, float]]:
    """Each device's slots, with when their inputs are made. The caller notes each one's end in `ends`."""
    queues, free = list(map(deque, devices)), [0.0] * len(devices)
    runnable: list[tuple[float, int, float]] = []
    blocked = set(range(len(devices)))

    def wake(device: int) -> None:
        if device in blocked and queues[device]:
            backward, position, mb_index = queues[device][0]
            before = position + (1 if backward else -1)
            source = (
                Slot(backward, before, mb_index) if before < positions else Slot(False, position, mb_index)
            )
            if before < 0 or source in ends:
                blocked.remove(device)
                ready = ends.get(source, 0.0)
                heapq.heappush(runnable, (max(ready, free[device]), device, ready))

    wake(0)
    while runnable:
        _, device, ready = heapq.heappop(runnable)
        slot = queues[device].popleft()
        yield device, slot, ready
        free[device] = ends[slot]
        blocked.add(device)
        for step in (-1, 0, 1):
            wake((device + step) % len(devices))
