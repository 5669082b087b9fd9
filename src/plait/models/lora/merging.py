"""Saves trained adapters in peft's format, and merges them into the model that they adapt."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from peft import LoraConfig
from peft.utils import SAFETENSORS_WEIGHTS_NAME
from safetensors.torch import save_file
from torch import Tensor

from plait.models.lora.adapters import adapter_names
from plait.models.lora.new_tokens import merge_new_rows
from plait.models.weights.lazy_model import LazyModel
from plait.models.weights.tensor_files import Region, Stored, whole

# Where a PeftModel keeps the model that it wraps.
_PREFIX = "base_model.model."


@dataclass(frozen=True)
class _Merged:
    base: Stored
    down: Stored
    up: Stored
    scale: float

    @property
    def shape(self) -> Sequence[int]:
        return self.base.shape

    def __getitem__(self, region: Region, /) -> Tensor:
        (rows, columns), rank = region, slice(0, self.down.shape[0])
        return (
            self.base[region].float().addmm(self.up[rows, rank], self.down[rank, columns], alpha=self.scale)
        )


def merged(base: LazyModel, trained: Mapping[str, Stored], config: LoraConfig) -> LazyModel:
    """`trained` has the adapters and the fully trained parts, by their names in the adapted model."""
    parameters = dict(base.module.named_parameters())
    stored = base.stored | {parameters[name]: trained[name] for name in trained.keys() & parameters}
    for layer in config.target_modules or ():
        weight, (down, up) = parameters[f"{layer}.weight"], adapter_names(layer)
        stored[weight] = _Merged(stored[weight], trained[down], trained[up], config.lora_alpha / config.r)
    return merge_new_rows(replace(base, stored=stored))


def save_adapter(model: LazyModel, trained: Mapping[str, Stored], config: LoraConfig, folder: Path) -> None:
    """New tokens' rows and the fully trained parts are taken from the merged `model`."""
    tensors = {
        f"{layer}.{matrix}.weight": trained[name][whole(trained[name].shape)]
        for layer in config.target_modules or ()
        for matrix, name in zip(("lora_A", "lora_B"), adapter_names(layer), strict=True)
    }
    for owner in config.modules_to_save or ():
        state = model.module.get_submodule(owner).state_dict(prefix=f"{owner}.", keep_vars=True)
        tensors |= {name: model.read(each) if each in model.stored else each for name, each in state.items()}
    for owner, ids in dict(config.trainable_token_indices or {}).items():  # type: ignore[arg-type]
        matrix = model.stored[model.module.get_submodule(owner).weight]
        rows = slice(ids[0], ids[-1] + 1), slice(0, matrix.shape[1])
        tensors[f"{owner}.token_adapter.trainable_tokens_delta"] = matrix[rows]
    folder.mkdir()
    save_file(
        {_PREFIX + name: tensor.detach() for name, tensor in tensors.items()},
        folder / SAFETENSORS_WEIGHTS_NAME,
        {"format": "pt"},
    )
    replace(config, inference_mode=True).save_pretrained(str(folder))
