"""Writes chunks through `torch.distributed.checkpoint`, which gathers the plans, the results and any failure.

Its own writers are not used. One pickles its metadata, and so runs code as it loads. The other holds a
single chunk of a tensor in each file, and a second copy of that file in memory.
"""

import json
import os
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import (
    SavePlan,
    SavePlanner,
    TensorWriteData,
    WriteItem,
    WriteItemType,
)
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.checkpoint.storage import StorageWriter, WriteResult
from torch.futures import Future

from plait.runtime.checkpoints.chunks import Chunk, file_of, key_of, region_at
from plait.runtime.checkpoints.manifest import INDEX, WEIGHTS, Stamp

Shapes = Mapping[str, Sequence[int]]
Finish = Callable[[dict[str, Stamp]], None]


def write_chunks(
    chunks: Sequence[Chunk],
    shapes: Shapes,
    folder: Path,
    group: dist.ProcessGroup,
    finish: Finish,
    moved: Callable[[], None],
) -> None:
    """Once every rank's files are on disk, rank 0 calls `finish`. All ranks raise the first failure."""
    planner, writer = _Planner(chunks, shapes), _Writer(folder, group.rank(), finish, moved)
    try:
        save({}, storage_writer=writer, planner=planner, process_group=group)
    except CheckpointException as failed:
        raise failed.failures[min(failed.failures)][0] from None


def write_file(path: Path, blocks: Iterable[Any]) -> Stamp:
    checksum = 0
    with path.open("wb") as file:
        for block in blocks:
            file.write(block)
            checksum = zlib.crc32(block, checksum)
        file.flush()
        os.fsync(file.fileno())
        return Stamp(file.tell(), checksum)


class _Planner(DefaultSavePlanner):
    """Its parent checks that the ranks' chunks cover every tensor, and never overlap."""

    def __init__(self, chunks: Sequence[Chunk], shapes: Shapes) -> None:
        super().__init__(flatten_state_dict=False)
        self.shapes = shapes
        self.chunks = {
            MetadataIndex(f"{chunk.kind}/{chunk.name}", [span.start for span in chunk.region]): chunk
            for chunk in chunks
        }

    def create_local_plan(self) -> SavePlan:
        def item(index: MetadataIndex, chunk: Chunk) -> WriteItem:
            box = ChunkStorageMetadata(torch.Size(index.offset or ()), chunk.values.shape)
            data = TensorWriteData(box, TensorProperties(torch.float32), torch.Size(self.shapes[chunk.name]))
            return WriteItem(index, WriteItemType.SHARD, tensor_data=data)

        return SavePlan([item(*each) for each in self.chunks.items()])

    def resolve_data(self, write_item: WriteItem) -> Tensor:
        return self.chunks[write_item.index].values


class _Writer(StorageWriter):
    def __init__(self, folder: Path, rank: int, finish: Finish, moved: Callable[[], None]) -> None:
        self.folder, self.rank, self.on_finish, self.moved = folder, rank, finish, moved

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        self.folder.mkdir(exist_ok=True)
        kinds: dict[str, list[WriteItem]] = {}
        for item in plan.items:
            kinds.setdefault(item.index.fqn.partition("/")[0], []).append(item)
        results = []
        for kind, items in kinds.items():
            file = file_of(kind, self.rank)
            stamp = write_file(self.folder / file, self._as_safetensors(items, planner))
            results += [WriteResult(each.index, _size(each), (file, stamp)) for each in items]
        done: Future[list[WriteResult]] = Future()
        done.set_result(results)
        return done

    def _as_safetensors(self, items: Sequence[WriteItem], planner: Any) -> Iterator[Any]:
        """A chunk at a time, so that it is checksummed on its way, and only one leaves a GPU at once."""
        header, end = {}, 0
        for item in items:
            assert item.tensor_data
            box, start = item.tensor_data.chunk, end
            end += _size(item)
            key = key_of(item.index.fqn.partition("/")[2], region_at(box.offsets, box.sizes))
            header[key] = {"dtype": "F32", "shape": list(box.sizes), "data_offsets": [start, end]}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        yield struct.pack("<Q", len(text)) + text
        for item in items:
            yield planner.resolve_data(item).cpu().reshape(-1).numpy()
            self.moved()

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        writers = {each.index: rank for rank, own in enumerate(results) for each in own}
        tensors: Mapping[str, Any] = metadata.state_dict_metadata
        # The moments are cut as the weights are.
        index = {
            name: {
                "shape": list(tensor.size),
                "chunks": [
                    [writers[MetadataIndex(key, box.offsets)], list(box.offsets), list(box.sizes)]
                    for box in tensor.chunks
                ],
            }
            for key, tensor in tensors.items()
            if (name := key.removeprefix(f"{WEIGHTS}/")) != key
        }
        files = dict(each.storage_data for own in results for each in own)
        self.on_finish(files | {INDEX: write_file(self.folder / INDEX, [json.dumps(index).encode()])})

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        return plans

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        """Every rank writes alike."""

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        """It serves one save."""

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return False


def _size(item: WriteItem) -> int:
    assert item.tensor_data
    return torch.float32.itemsize * item.tensor_data.chunk.sizes.numel()
