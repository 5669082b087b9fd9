"""LayerNorm for bf16 on a CPU.

PyTorch's CPU kernel sums the gradients of the weight and the bias in bf16, where a long sum stops growing.
Over 8,000 packed tokens they can be wrong by half. Its CUDA kernel and compiled blocks sum in fp32.
"""

from collections.abc import Container

from torch import Tensor, nn
from torch.nn import functional


class Fp32LayerNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        weight, bias = (None if each is None else each.float() for each in (self.weight, self.bias))
        return functional.layer_norm(x.float(), self.normalized_shape, weight, bias, self.eps).to(x.dtype)


def use_fp32_layer_norm(root: nn.Module, spared: Container[nn.Module] = ()) -> None:
    for module in root.modules():
        if type(module) is nn.LayerNorm and module not in spared:
            module.__class__ = Fp32LayerNorm
