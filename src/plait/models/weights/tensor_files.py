"""A checkpoint's safetensors files, from which any part of a tensor can be read alone."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.utils.hub import cached_file

Region = tuple[slice, ...]
"""A start and a stop in each dimension."""

# What is read stays mapped, and so counts as the process's memory, until its file is closed.
_NUMBERS_PER_READ = 2**22


class Stored(Protocol):
    """A tensor, or a reference to one that has not been read."""

    @property
    def shape(self) -> Sequence[int]: ...

    def __getitem__(self, region: Region, /) -> Tensor: ...


@dataclass(frozen=True)
class FileTensor:
    file: str
    key: str
    shape: tuple[int, ...]

    def __getitem__(self, region: Region, /) -> Tensor:
        with safe_open(self.file, "pt") as file:
            return file.get_slice(self.key)[region] if region else file.get_tensor(self.key)


def find_tensors(name: str, revision: str, filename: str, subfolder: str = "") -> dict[str, FileTensor]:
    """List the tensors of a file, or of the shards that its index names. There may be neither."""

    def fetch(wanted: str, required: bool = False) -> str | None:
        return cached_file(
            name,
            wanted,
            revision=revision,
            subfolder=subfolder,
            _raise_exceptions_for_missing_entries=required,
        )

    files = [fetch(filename)]
    if not files[0] and (index := fetch(f"{filename}.index.json")):
        listing = json.loads(Path(index).read_bytes())
        shards = listing.get("weight_map") if isinstance(listing, dict) else None
        if not isinstance(shards, dict) or {type(shard) for shard in shards.values()} != {str}:
            raise ValueError(f"{filename}.index.json has no weight_map from tensors to files")
        files = [fetch(shard, required=True) for shard in sorted(set(shards.values()))]
    return {key: tensor for file in files if file for key, tensor in list_tensors(file).items()}


def list_tensors(path: str) -> dict[str, FileTensor]:
    try:
        with safe_open(path, "pt") as file:
            keys = file.keys()
            return {key: FileTensor(path, key, tuple(file.get_slice(key).get_shape())) for key in keys}
    except SafetensorError as error:
        raise ValueError(f"{Path(path).name} is damaged: {error}") from error


def whole(shape: Sequence[int]) -> Region:
    return tuple(slice(0, length) for length in shape)


def shape_of(region: Region) -> list[int]:
    return [span.stop - span.start for span in region]


def in_strips(region: Region) -> list[Region]:
    """Split a region along its first dimension into strips that are small enough to read at once."""
    rows, *others = region
    step = max(1, _NUMBERS_PER_READ // max(1, torch.Size(shape_of(region)[1:]).numel()))
    return [(slice(at, min(at + step, rows.stop)), *others) for at in range(rows.start, rows.stop, step)]


@torch.no_grad()
def read_into(target: Tensor, stored: Stored, region: Region) -> Tensor:
    if not region:
        return target.copy_(stored[region])
    for strip in in_strips(region):
        target[strip[0].start - region[0].start : strip[0].stop - region[0].start] = stored[strip]
    return target
