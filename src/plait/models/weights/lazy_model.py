"""A model whose weights have not been read, so that each rank can read only its own.

transformers does the loading, with its renamings and checks, but is handed dummy tensors that take no
memory. Where each dummy ends up says which of the files' tensors a parameter is.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from plait.models.weights.tensor_files import FileTensor, Stored, in_strips, read_into, whole


@dataclass(frozen=True)
class LazyModel:
    module: Any
    """The module's parameters have their shapes, but not their values."""
    stored: dict[nn.Parameter, Stored]

    @classmethod
    def of_loaded(cls, module: nn.Module) -> Self:
        return cls(module, {parameter: parameter.data for parameter in module.parameters()})

    @classmethod
    def trace(
        cls, tensors: Mapping[str, FileTensor], dtype: torch.dtype, load: Callable[[dict[str, Tensor]], Any]
    ) -> Self:
        """`load` makes a module from a state dict. Buffers are read, and so are tensors that it converts."""
        given = {
            key: dummy_tensor(each.shape, dtype, value) for value, (key, each) in enumerate(tensors.items())
        }
        key_of = {_identity(tensor): key for key, tensor in given.items()}

        def unread(module: nn.Module) -> dict[nn.Parameter, str]:
            return {weight: key for weight in module.parameters() if (key := key_of.get(_identity(weight)))}

        module = load(dict(given))
        kept = set(unread(module).values())
        if any(key_of.get(_identity(tensor)) not in kept for tensor in module.state_dict().values()):
            module = load({key: given[key] if key in kept else tensors[key][()] for key in tensors})
        in_files = {weight: tensors[key] for weight, key in unread(module).items()}
        return cls(module, cls.of_loaded(module).stored | in_files)

    def read(self, parameter: nn.Parameter) -> Tensor:
        stored = self.stored[parameter]
        return read_into(parameter.new_empty(stored.shape), stored, whole(stored.shape))

    def filled(self) -> Any:
        for parameter in self.module.parameters():
            parameter.data = self.read(parameter)
        return self.module

    def are_equal(self, one: nn.Parameter, other: nn.Parameter) -> bool:
        first, second = self.stored[one], self.stored[other]
        return all(
            torch.equal(first[strip].float(), second[strip].float()) for strip in in_strips(whole(one.shape))
        )


def dummy_tensor(shape: Sequence[int], dtype: torch.dtype, value: int = 0) -> Tensor:
    """A tensor that overlapping strides keep small. They all differ, so no permutation can pass for it."""
    strides = range(1, len(shape) + 1)
    elements = 1 + sum(length * stride for length, stride in zip(shape, strides, strict=True))
    storage = torch.zeros(elements, dtype=dtype)
    # Its first elements encode the value, or transformers would find any two equal, and tie them unchecked.
    storage[:3] = torch.tensor([value % 128, value // 128 % 128, value // 128**2])[:elements]
    return storage.as_strided(tuple(shape), tuple(strides))


def _identity(tensor: Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride()
