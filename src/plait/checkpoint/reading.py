"""Reads any slice of a checkpoint's tensors, however they were sharded when saved."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from plait.checkpoint.chunks import chunks_of, file_of, key_of, region_at
from plait.checkpoint.manifest import INDEX, WEIGHTS, Manifest
from plait.core.errors import PlaitError, cause_of
from plait.models.weights.lazy_model import LazyModel
from plait.models.weights.tensor_files import FileTensor, Region, read_into, shape_of
from plait.parallel.optimizer import ShardedOptimizer


@dataclass(frozen=True)
class SavedTensor:
    folder: Path
    kind: str
    name: str
    shape: Sequence[int]
    chunks: Sequence[tuple[int, Region]]
    """The rank that wrote each chunk, and its region."""

    def __getitem__(self, region: Region, /) -> Tensor:
        values = torch.empty(shape_of(region))
        for rank, chunk in self.chunks:
            common = tuple(
                slice(max(one.start, other.start), min(one.stop, other.stop))
                for one, other in zip(region, chunk, strict=True)
            )
            if all(length > 0 for length in shape_of(common)):
                values[_within(region, common)] = self._read(rank, chunk, _within(chunk, common))
        return values

    def _read(self, rank: int, chunk: Region, part: Region) -> Tensor:
        file = self.folder / file_of(self.kind, rank)
        try:
            return FileTensor(str(file), key_of(self.name, chunk), tuple(shape_of(chunk)))[part]
        except (OSError, SafetensorError) as error:
            raise PlaitError(
                f"cannot read {file} ({cause_of(error)}). A running job may have pruned it; try again."
            ) from None


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint whose files have passed their checksums."""

    folder: Path
    manifest: Manifest

    def over(self, model: LazyModel) -> LazyModel:
        """The model with the saved weights in place of those that it began with."""
        parameters = dict(model.module.named_parameters())
        for name, entry in self._index.items():
            if name not in parameters or list(parameters[name].shape) != entry["shape"]:
                raise PlaitError(
                    f"{self.folder} has {name} of shape {entry['shape']}, which this model lacks; "
                    "use the model, and the version of transformers, that the run began with"
                )
        saved = {parameters[name]: tensor for name, tensor in self.weights.items()}
        return replace(model, stored=model.stored | saved)

    @property
    def weights(self) -> dict[str, SavedTensor]:
        return {name: self._tensor(WEIGHTS, name) for name in self._index}

    def restore(self, optimizer: ShardedOptimizer) -> None:
        """Restores the optimizer's moments and step counts. The weights are loaded through `over`."""
        for chunk in chunks_of(optimizer, copies=True):
            if chunk.name not in self._index:
                raise PlaitError(f"{self.folder} lacks {chunk.name}, which is trainable in this model")
            if chunk.kind != WEIGHTS:
                read_into(chunk.values, self._tensor(chunk.kind, chunk.name), chunk.region)
        optimizer.set_updates(self.manifest.updates)

    @cached_property
    def _index(self) -> dict[str, Any]:
        return json.loads((self.folder / INDEX).read_bytes())

    def _tensor(self, kind: str, name: str) -> SavedTensor:
        entry = self._index[name]
        chunks = [(rank, region_at(offsets, sizes)) for rank, offsets, sizes in entry["chunks"]]
        return SavedTensor(self.folder, kind, name, entry["shape"], chunks)


def _within(outer: Region, inner: Region) -> Region:
    return tuple(
        slice(span.start - whole.start, span.stop - whole.start)
        for whole, span in zip(outer, inner, strict=True)
    )
