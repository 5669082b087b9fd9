"""Each rank writes its chunks as safetensors files, and rank 0 the index of them all.

`torch.distributed.checkpoint` is not used. One of its writers pickles its metadata, and so runs code as it
loads. The other holds a single chunk of a tensor in each file, and a second copy of that file in memory.
"""

import json
import math
import os
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch.distributed as dist

from plait.checkpoint.chunks import Chunk, file_of, key_of
from plait.checkpoint.manifest import INDEX, WEIGHTS, FileChecksum
from plait.distributed.world import gather_over
from plait.models.weights.tensor_files import Region, shape_of

Shapes = Mapping[str, Sequence[int]]
Finish = Callable[[dict[str, FileChecksum]], None]


def write_chunks(
    chunks: Sequence[Chunk],
    shapes: Shapes,
    folder: Path,
    group: dist.ProcessGroup,
    finish: Finish,
    moved: Callable[[], None],
) -> None:
    """Once every rank's files are on disk, rank 0 calls `finish`. All ranks raise the first failure."""
    files = {}
    with _failing_together(group):
        folder.mkdir(exist_ok=True)
        for kind in dict.fromkeys(chunk.kind for chunk in chunks):
            file, of_kind = file_of(kind, group.rank()), [chunk for chunk in chunks if chunk.kind == kind]
            files[file] = write_file(folder / file, _as_safetensors(of_kind, moved))
    # The moments are sharded as the weights are.
    regions = [(chunk.name, chunk.region) for chunk in chunks if chunk.kind == WEIGHTS]
    written: Any = [None] * group.size() if group.rank() == 0 else None
    dist.gather_object((files, regions), written, group=group, group_dst=0)
    with _failing_together(group):
        if written:
            index = json.dumps(index_of([regions for _, regions in written], shapes)).encode()
            files = {file: stamp for own, _ in written for file, stamp in own.items()}
            finish(files | {INDEX: write_file(folder / INDEX, [index])})


def write_file(path: Path, blocks: Iterable[Any]) -> FileChecksum:
    checksum = 0
    with path.open("wb") as file:
        for block in blocks:
            file.write(block)
            checksum = zlib.crc32(block, checksum)
        file.flush()
        os.fsync(file.fileno())
        return FileChecksum(file.tell(), checksum)


def index_of(regions_by_rank: Sequence[Sequence[tuple[str, Region]]], shapes: Shapes) -> dict[str, Any]:
    """Each tensor's shape, and its chunks' ranks, offsets and sizes."""
    index: dict[str, Any] = {}
    for rank, regions in enumerate(regions_by_rank):
        for name, region in regions:
            entry = index.setdefault(name, {"shape": list(shapes[name]), "chunks": []})
            entry["chunks"].append([rank, [span.start for span in region], list(shape_of(region))])
    for name, entry in index.items():
        if not _cover_once(entry["chunks"], entry["shape"]):
            raise RuntimeError(f"the ranks' chunks do not cover {name} exactly once")
    return index


def _cover_once(chunks: Sequence[Any], shape: Sequence[int]) -> bool:
    starts, sizes = (np.array([chunk[column] for chunk in chunks], np.int64) for column in (1, 2))
    stops = starts + sizes
    overlaps = ((starts[:, None] < stops) & (starts < stops[:, None])).all(axis=2).sum() - len(chunks)
    return bool(not overlaps and (stops <= shape).all() and sizes.prod(axis=1).sum() == math.prod(shape))


def _as_safetensors(chunks: Sequence[Chunk], moved: Callable[[], None]) -> Iterator[Any]:
    """Yields a chunk at a time, so that it is checksummed on its way, and only one leaves a GPU at once."""
    header, end = {}, 0
    for chunk in chunks:
        start, end = end, end + chunk.values.nbytes
        entry = {"dtype": "F32", "shape": list(chunk.values.shape), "data_offsets": [start, end]}
        header[key_of(chunk.name, chunk.region)] = entry
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    yield struct.pack("<Q", len(text)) + text
    for chunk in chunks:
        yield chunk.values.cpu().reshape(-1).numpy()
        moved()


@contextmanager
def _failing_together(group: dist.ProcessGroup) -> Iterator[None]:
    """Every rank waits for the others, and raises the error of the first that had one."""
    failure = None
    try:
        yield
    except Exception as error:
        failure = error
    if first := next(filter(None, gather_over(failure, group)), None):
        raise first
