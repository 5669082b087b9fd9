"""OrchMLLM's post-balancing for any training loop. docs/guides/own-loop.md has examples."""

import math
import operator
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Generic, NamedTuple, TypeVar, cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from plait.core.errors import PlaitError
from plait.core.shapes import Ints
from plait.cost.rank_load import phase_cost
from plait.distributed.all_to_all import all_to_all_objects
from plait.distributed.launchers import node_name
from plait.distributed.world import gather_over
from plait.schedule.assign.nodewise import place_near
from plait.schedule.assign.solvers import balance

__all__ = ["Balanced", "post_balance"]

Item = TypeVar("Item")
Result = TypeVar("Result")

_TICKS_A_TOKEN = 10**9


class _Offer(NamedTuple):
    lengths: list[int]
    costs: tuple[float, bool]
    node: str
    error: str | None


class Balanced(Generic[Item]):
    """The result of `post_balance`: this rank's items, and the way back to their owners."""

    items: list[Item]
    """The items that this rank is to compute."""

    def __init__(
        self, own: Sequence[Item], owner: Ints, worker: Ints, group: dist.ProcessGroup | None
    ) -> None:
        self._owner, self._worker, self._group = owner, worker, group
        self._buffers: list[Tensor] = []
        self.items = self._move(own, owner, worker)

    def restore(self, results: Sequence[Result]) -> list[Result]:
        """Takes a result for each of `items`, and returns one for each item given. All ranks must call it."""
        if len(results) != len(self.items):
            raise PlaitError(
                f"restore takes a result for each of the {len(self.items)} items, not {len(results)}"
            )
        return self._move(results, self._worker, self._owner)

    def tie(self, loss: Tensor) -> Tensor:
        """The same loss, whose backward pass serves the other ranks even if nothing came to this one."""
        return sum((each[:0].sum().to(loss) for each in self._buffers), loss)

    def _move(self, values: Sequence[Any], sources: Ints, targets: Ints) -> list[Any]:
        if self._group is None or (sources == targets).all():
            return list(values)
        rank, payloads = self._group.rank(), defaultdict[int, dict[int, Any]](dict)
        for number, value in zip(np.flatnonzero(sources == rank).tolist(), values, strict=True):
            payloads[int(targets[number])][number] = value
        held = payloads.pop(rank, {})
        arrived, buffers = all_to_all_objects(payloads, self._group)
        self._buffers += buffers
        for payload in arrived.values():
            held |= payload
        return [held[number] for number in sorted(held)]


def post_balance(
    items: Sequence[Item],
    lengths: Sequence[int],
    *,
    attention: float = 0.0,
    padded: bool = False,
    group: dist.ProcessGroup | None = None,
) -> Balanced[Item]:
    """Redistribute all ranks' items, so that the slowest finishes soonest. Every rank must call this.

    An item is anything that pickles; its tensors travel as tensors, and their gradients come back.
    One of length n costs n + `attention` * n**2. If `padded`, each costs as much as its rank's longest.
    No rank is left without an item unless there are too few.
    """
    if torch.utils.data.get_worker_info():
        raise PlaitError("post_balance cannot run in a DataLoader's worker; set its num_workers to 0")
    group = group or (_own_group(dist.group.WORLD) if dist.is_initialized() else None)
    offer = _offer(items, lengths, attention, padded)
    offers = gather_over(offer, group) if group else [offer]
    for rank, each in enumerate(offers):
        if each.error or each.costs != offers[0].costs:
            raise PlaitError(
                f"post_balance on rank {rank}: {each.error or 'its costs differ from the first'}"
            )
    owner = np.repeat(np.arange(len(offers)), [len(each.lengths) for each in offers])
    return Balanced(items, owner, _workers(offers, owner), group)


@lru_cache(1)
def _own_group(world: object) -> dist.ProcessGroup:
    """On DDP's group, ranks would order their gradients' return and its all-reduce differently, and hang."""
    return cast(dist.ProcessGroup, dist.new_group())


def _offer(items: Sequence[Any], lengths: Sequence[int], attention: float, padded: bool) -> _Offer:
    """Describes this rank's items. An error is sent to all ranks, so that none is left waiting."""
    try:
        whole = list(map(operator.index, lengths))
        error = None
    except TypeError:
        whole, error = [], "lengths must be whole numbers"
    if not error and (len(whole) != len(items) or not all(0 <= each < 2**31 for each in whole)):
        error = f"each of the {len(items)} items needs a length of 0 or more, but lengths is {whole[:8]}"
    if not (math.isfinite(attention) and 0 <= attention <= 1):
        error = f"attention is {attention}; it must be from 0 to 1"
    return _Offer(whole, (attention, padded), node_name(), error)


def _workers(offers: Sequence[_Offer], owner: Ints) -> Ints:
    if len(offers) == 1 or not len(owner):
        return owner
    lengths = np.array([length for each in offers for length in each.lengths], np.int64).clip(min=1)
    attention, padded = offers[0].costs
    cost = phase_cost(
        "padded" if padded else "quadratic", lengths, _TICKS_A_TOKEN, round(attention * _TICKS_A_TOKEN)
    )
    worker = balance(cost, owner, len(offers)).copy()
    # A rank without a backward pass would hang DDP. An item alone costs no more than beside others.
    for idle in np.setdiff1d(np.arange(len(offers)), worker):
        if len(spare := np.flatnonzero(np.bincount(worker)[worker] > 1)):
            worker[spare[lengths[spare].argmin()]] = idle
    if (worker == owner).all():
        return owner
    nodes = np.unique([each.node for each in offers], return_inverse=True)[1]
    return place_near(worker, lengths, owner, lengths, nodes)
