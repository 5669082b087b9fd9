"""Longest processing time first (LPT), the greedy rule that every balancer here starts from."""

import heapq
import math
from collections.abc import Iterable, Sequence
from typing import TypeVar

_Cost = TypeVar("_Cost", int, float)


def lpt(
    costs: Iterable[_Cost], loads: list[_Cost], *, capacity: float = math.inf, padding: Sequence[_Cost] = ()
) -> list[int]:
    """Puts each of the costs, given largest first, in the least loaded bin. Returns their bins.

    Updates `loads`. Ties go to the first bin. A cost that would take a used bin beyond `capacity` opens a
    new one. `padding` has, for each bin, what any cost adds there beyond itself.
    """
    heap, bins = sorted(zip(loads, range(len(loads)), strict=True)), []
    for cost in costs:
        load, at = heap[0]
        if load and load + cost > capacity:
            at = len(loads)
            loads.append(cost)
            heapq.heappush(heap, (cost, at))
        else:
            loads[at] += cost + padding[at] if padding else cost
            heapq.heapreplace(heap, (loads[at], at))
        bins.append(at)
    return bins
