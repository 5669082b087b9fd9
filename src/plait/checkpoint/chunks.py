"""A rank's shard of the training state, as boxes within the unsharded tensors."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from plait.checkpoint.manifest import WEIGHTS
from plait.models.weights.tensor_files import Region, shape_of
from plait.parallel.optimizer import ShardedOptimizer


@dataclass(frozen=True, eq=False)
class Chunk:
    kind: str
    """Either the weights, or one of AdamW's moments."""
    name: str
    region: Region
    values: Tensor


def key_of(name: str, region: Region) -> str:
    """A chunk's key in its file, such as `lm_head.weight[0:512,0:64]`."""
    return f"{name}[{','.join(f'{span.start}:{span.stop}' for span in region)}]"


def file_of(kind: str, rank: int) -> str:
    return f"{kind}-{rank:05}.safetensors"


def chunks_of(optimizer: ShardedOptimizer, *, copies: bool) -> Iterator[Chunk]:
    """Yields views of the live state. Without `copies`, all ranks' chunks cover each tensor exactly once."""
    for param_group in (
        param_group for param_group in optimizer.param_groups if copies or param_group.counts
    ):
        for fragment in param_group.store.fragments():
            name, region = param_group.weights[fragment.parameter]
            kinds: Mapping[str, Tensor] = {
                WEIGHTS: fragment.bucket.master,
                **optimizer.moments(fragment.bucket),
            }
            found = list(boxes(region, fragment.start, fragment.start + len(fragment.place)))
            for kind, flat in kinds.items():
                runs = flat[fragment.place.start : fragment.place.stop].split([_count(box) for box in found])
                yield from (
                    Chunk(kind, name, box, run.view(shape_of(box)))
                    for box, run in zip(found, runs, strict=True)
                )


def boxes(region: Region, start: int, stop: int) -> Iterator[Region]:
    """The fewest boxes that cover a region's elements from `start` to `stop`, in row-major order."""
    if start == stop:
        return
    if not region:
        yield ()
        return
    rows, row = region[0], region[1:]
    (first, begin), (last, end) = divmod(start, _count(row)), divmod(stop, _count(row))

    def within(at: int, start: int, stop: int) -> Iterator[Region]:
        return ((slice(rows.start + at, rows.start + at + 1), *box) for box in boxes(row, start, stop))

    if first == last:
        yield from within(first, begin, end)
        return
    if begin:
        yield from within(first, begin, _count(row))
        first += 1
    if first < last:
        yield slice(rows.start + first, rows.start + last), *row
    yield from within(last, 0, end)


def region_at(offsets: Sequence[int], sizes: Sequence[int]) -> Region:
    return tuple(slice(offset, offset + size) for offset, size in zip(offsets, sizes, strict=True))


def _count(region: Region) -> int:
    return math.prod(shape_of(region))
