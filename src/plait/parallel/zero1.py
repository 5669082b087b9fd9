"""Trainable weights and their gradients in flat buffers, of which each rank owns a shard."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from plait.core.arithmetic import ceil_div
from plait.devices import describe

# Every tensor and shard starts on a multiple of this many numbers, as vectorised kernels like.
ALIGNMENT = 128
# Numbers per collective. gloo needs scratch memory of this size; NCCL works in place and likes them large.
_BUCKET_NUMBERS = {"cpu": 2**22, "cuda": 2**27}
# A pass's places are its stem, its blocks by their numbers, and then its head.
STEM_PLACE = -1


@dataclass(frozen=True, eq=False)
class Bucket:
    """A stretch of the flat buffers, as one row per rank."""

    weights: Tensor
    gradients: Tensor
    master: Tensor
    """This rank's row of the weights in fp32. When training in fp32 it is that row itself."""
    rank: int
    first_place: int = STEM_PLACE
    """The block at which a forward pass first reads any of its weights."""

    @property
    def own_gradients(self) -> Tensor:
        return self.gradients[self.rank]


class ShardFragment(NamedTuple):
    """The elements of one parameter that this rank updates."""

    parameter: int
    start: int
    """The offset of the first element in the flattened parameter."""
    bucket: Bucket
    place: range
    """The elements' positions in the bucket's `master`."""


class FlatParameters:
    """Reads parameters into one buffer of the compute type, and gives each an fp32 `grad`."""

    def __init__(
        self,
        first_places: Mapping[nn.Parameter, int],
        read: Callable[[nn.Parameter, Tensor], object],
        dtype: torch.dtype,
        device: torch.device,
        rank: int,
        ranks: int,
    ) -> None:
        self.parameters = parameters = list(first_places)
        self.starts = [0]
        for parameter in parameters:
            self.starts.append(self.starts[-1] + _round_up(parameter.numel(), ALIGNMENT))
        exact = torch.zeros(_round_up(self.starts[-1], ALIGNMENT * ranks), device=device)
        for parameter, view in zip(parameters, self.views(exact), strict=True):
            read(parameter, view)
        weights = exact.to(dtype)
        for parameter, view in zip(parameters, self.views(weights), strict=True):
            parameter.data = view

        size = _round_up(_BUCKET_NUMBERS[describe(device).kind], ALIGNMENT * ranks)
        masters = [stretch.view(ranks, -1)[rank] for stretch in exact.split(size)]
        if weights is exact:
            self.gradients = torch.zeros_like(exact)
        else:
            masters = [master.clone() for master in masters]
            self.gradients = exact.zero_()
        for parameter, view in zip(parameters, self.views(self.gradients), strict=True):
            parameter.grad_dtype = torch.float32
            parameter.grad = view
        places: list[list[int]] = [[] for _ in masters]
        for place, (start, stop) in zip(first_places.values(), pairwise(self.starts), strict=True):
            for touched in places[start // size : ceil_div(stop, size)]:
                touched.append(place)
        self.buckets = [
            Bucket(stretch.view(ranks, -1), gradients.view(ranks, -1), master, rank, min(touched))
            for stretch, gradients, master, touched in zip(
                weights.split(size), self.gradients.split(size), masters, places, strict=True
            )
        ]

    def fragments(self) -> Iterator[ShardFragment]:
        offset = 0
        for bucket in self.buckets:
            first, offset = offset + bucket.rank * len(bucket.master), offset + bucket.weights.numel()
            for index, (parameter, start) in enumerate(zip(self.parameters, self.starts, strict=False)):
                common = range(max(first, start), min(first + len(bucket.master), start + parameter.numel()))
                if common:
                    place = range(common.start - first, common.stop - first)
                    yield ShardFragment(index, common.start - start, bucket, place)

    def views(self, flat: Tensor) -> list[Tensor]:
        """Each parameter's place in a buffer of this layout."""
        return [
            flat[start : start + parameter.numel()].view(parameter.shape)
            for parameter, start in zip(self.parameters, self.starts, strict=False)
        ]


def _round_up(number: int, multiple: int) -> int:
    return ceil_div(number, multiple) * multiple
