"""GELU's tanh form for fp32 on a CPU, where a sigmoid costs a third of a tanh.

x (1 + tanh(u)) / 2 is x sigmoid(2u), so this is the same function, in half the time.
"""

import math
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import GELUTanh

# 2u = x (LINEAR + CUBIC x^2)
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR


def _odd_cubic(x: Tensor, cubic: float) -> Tensor:
    return torch.addcmul(x.new_tensor(_LINEAR), x, x, value=cubic).mul_(x)


class _GeluFunction(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        context.save_for_backward(x)
        return _odd_cubic(x, _CUBIC).sigmoid_().mul_(x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        (x,) = context.saved_tensors
        gate = _odd_cubic(x, _CUBIC).sigmoid_()
        slope = torch.ops.aten.sigmoid_backward(_odd_cubic(x, 3 * _CUBIC), gate)
        return slope.add_(gate).mul_(gradient)


class SigmoidGelu(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return _GeluFunction.apply(x)


def use_sigmoid_gelu(root: nn.Module, spared: Container[nn.Module] = ()) -> None:
    for name, module in list(root.named_modules()):
        if type(module) is GELUTanh and module not in spared:
            root.set_submodule(name, SigmoidGelu())
