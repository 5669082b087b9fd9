"""A grid of ranks with named axes, as in torch's `DeviceMesh`, but plain data that needs no process group.

This is the only module that knows how ranks are numbered. Others ask it for coordinates and groups.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, TypeVar, get_args

import numpy as np
from numpy.typing import NDArray

from plait.core.shapes import Ints

# Outermost first. As in Megatron-LM, a TP group is consecutive ranks, which keeps it inside a node.
Axis = Literal["pp", "dp", "tp"]
AXES: tuple[Axis, ...] = get_args(Axis)

_Index = TypeVar("_Index", int, Ints)


@dataclass(frozen=True, kw_only=True)
class Mesh:
    """The consecutive ranks from `first_rank` on, with a degree for each axis of parallelism."""

    pp: int = 1
    dp: int = 1
    tp: int = 1
    first_rank: int = 0

    @cached_property
    def ranks(self) -> range:
        return range(self.first_rank, self.first_rank + math.prod(self._degrees.values()))

    def coordinate(self, rank: _Index, axis: Axis) -> _Index:
        """The position of a rank, or of each in an array, along an axis."""
        return (rank - self.first_rank) // self._strides[axis] % self._degrees[axis]

    def rank_at(self, **coordinates: _Index) -> _Index:
        """The rank at these coordinates, and at 0 along the other axes. Arrays of them broadcast."""
        offsets = [at * self._strides[axis] for axis, at in coordinates.items()]
        return sum(offsets[1:], self.first_rank + offsets[0])

    def group(self, rank: int, *axes: Axis) -> range:
        """The ranks that differ from this one only along these axes, which must be adjacent and in order."""
        outer, inner = axes[0], axes[-1]
        if axes != AXES[AXES.index(outer) : AXES.index(inner) + 1]:
            raise ValueError(f"a group lies along adjacent axes of {AXES}, not along {axes}")
        step, span = self._strides[inner], self._strides[outer] * self._degrees[outer]
        offset = rank - self.first_rank
        first = rank - offset % span + offset % step
        return range(first, first + span, step)

    def groups(self, *axes: Axis) -> list[range]:
        """All the groups along these axes. Each rank is in exactly one."""
        return list(dict.fromkeys(self.group(rank, *axes) for rank in self.ranks))

    def subgroup(self, rank: int, axis: Axis, size: int) -> range:
        """The piece that holds this rank, when its group along an axis is cut into pieces of `size`."""
        first = self.coordinate(rank, axis) // size * size
        return self.group(rank, axis)[first : first + size]

    def sender(self, source: _Index, target: _Index) -> _Index:
        """The rank in `source`'s TP group that sends `target` a tensor which the whole group holds.

        Consecutive targets get different senders, so that the group's ranks share the traffic.
        """
        return source - self.coordinate(source, "tp") + target % self.tp

    def loads(self, rank_of: Ints, costs: NDArray[np.float64] | Ints) -> NDArray[np.float64]:
        """Each rank's summed costs, where every rank of a TP group bears those of the group's items."""
        per_group = np.bincount((rank_of - self.first_rank) // self.tp, costs, len(self.ranks) // self.tp)
        return per_group.repeat(self.tp).astype(np.float64)

    @cached_property
    def _degrees(self) -> dict[str, int]:
        return {axis: getattr(self, axis) for axis in AXES}

    @cached_property
    def _strides(self) -> dict[str, int]:
        degrees = list(self._degrees.values())
        return {axis: math.prod(degrees[at + 1 :]) for at, axis in enumerate(AXES)}


def side_by_side(meshes: Iterable[Mesh]) -> Iterator[Mesh]:
    """The same meshes on ranks of their own, one after another from rank 0."""
    first_rank = 0
    for mesh in meshes:
        placed = replace(mesh, first_rank=first_rank)
        yield placed
        first_rank = placed.ranks.stop
