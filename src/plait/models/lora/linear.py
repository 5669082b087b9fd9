"""A frozen Linear with a low-rank adapter beside it, in a plain form that the runtime can split."""

from typing import Any

from torch import Tensor, nn
from torch.nn.functional import linear

ADAPTER = "default"
"""peft's name for a model's only one."""


class Adapter(nn.Module):
    def __init__(self, down: nn.Parameter, up: nn.Parameter, scale: float) -> None:
        super().__init__()
        self.down, self.up, self.scale = down, up, scale


class AdaptedLinear(nn.Module):
    def __init__(self, stock: Any, adapter: Adapter) -> None:
        super().__init__()
        self.weight, self.bias, self.adapter = stock.weight, stock.bias, adapter
        self.in_features, self.out_features = stock.in_features, stock.out_features

    def forward(self, inputs: Tensor) -> Tensor:
        low = linear(inputs, self.adapter.down) * self.adapter.scale
        return linear(inputs, self.weight, self.bias) + linear(low, self.adapter.up)


def peft_layers(root: nn.Module) -> dict[str, Any]:
    """They are known by their attributes, so that a run without any need not import peft."""
    return {name: each for name, each in root.named_modules() if hasattr(each, "lora_A")}


def make_adapters_plain(root: nn.Module) -> None:
    for name, layer in peft_layers(root).items():
        adapter = Adapter(layer.lora_A[ADAPTER].weight, layer.lora_B[ADAPTER].weight, layer.scaling[ADAPTER])
        root.set_submodule(name, AdaptedLinear(layer.base_layer, adapter))


def adapter_of(layer: nn.Module) -> Adapter | None:
    return layer.adapter if isinstance(layer, AdaptedLinear) else None
