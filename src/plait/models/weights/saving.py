"""Saves a model a few tensors at a time. transformers gives them their names on disk."""

import json
import shutil
from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path

from torch import Tensor
from transformers import GenerationConfig
from transformers.utils import GENERATION_CONFIG_NAME

from plait.models.weights.hub import quiet_transformers
from plait.models.weights.lazy_model import LazyModel
from plait.models.weights.tensor_files import list_tensors

_SHARD_BYTES = 2**30
_SINGLE_FILE = "model.safetensors"


class ShardWriter:
    def __init__(self, lazy_model: LazyModel, folder: Path) -> None:
        self.lazy_model, self.folder = lazy_model, folder
        self.parameters = dict(lazy_model.module.named_parameters())
        aliases = (
            dict(lazy_model.module.named_parameters(remove_duplicate=False)).keys() - self.parameters.keys()
        )
        self.state = {
            name: each for name, each in lazy_model.module.state_dict().items() if name not in aliases
        }
        self.shards = _cut({name: tensor.nbytes for name, tensor in self.state.items()})
        """The names of each shard's tensors."""
        self.files: list[str] = []

    def write(self) -> None:
        module = self.lazy_model.module
        # transformers refuses to save some generation configs that it reads, such as a temperature alone.
        if generation := getattr(module, "generation_config", None):
            module.generation_config = GenerationConfig()
        for names in self.shards:
            self._write_shard(names)
        self._write_index()
        if generation:
            module.generation_config = generation
            generation.to_json_file(self.folder / GENERATION_CONFIG_NAME)

    def _write_shard(self, names: Sequence[str]) -> None:
        tensors = {name: self._read(name) for name in names}
        count, scratch = len(self.shards), self.folder / "shard"
        self.files.append(
            f"model-{len(self.files) + 1:05}-of-{count:05}.safetensors" if count > 1 else _SINGLE_FILE
        )
        # `save_pretrained` deletes the shards that it finds, so it gets a folder of its own.
        with quiet_transformers():
            self.lazy_model.module.save_pretrained(scratch, state_dict=tensors, max_shard_size=2**60)
        for file in list(scratch.iterdir()):
            file.replace(self.folder / (self.files[-1] if file.name == _SINGLE_FILE else file.name))
        shutil.rmtree(scratch)

    def _write_index(self) -> None:
        if len(self.files) > 1:
            files = {key: file for file in self.files for key in list_tensors(str(self.folder / file))}
            size = sum(tensor.nbytes for tensor in self.state.values())
            index = {"metadata": {"total_size": size}, "weight_map": files}
            (self.folder / f"{_SINGLE_FILE}.index.json").write_text(
                json.dumps(index, indent=2, sort_keys=True) + "\n"
            )

    def _read(self, name: str) -> Tensor:
        return self.lazy_model.read(self.parameters[name]) if name in self.parameters else self.state[name]


def _cut(sizes: Mapping[str, int]) -> list[list[str]]:
    """Group tensors into shards. Sibling layers stay together, as transformers may fuse them on disk."""
    shards: list[list[str]] = []
    room = 0
    for _, group in groupby(sizes, key=lambda name: name.rsplit(".", 2)[0]):
        names = list(group)
        if (size := sum(sizes[name] for name in names)) > room or not shards:
            shards.append([])
            room = _SHARD_BYTES
        shards[-1] += names
        room -= size
    return shards
