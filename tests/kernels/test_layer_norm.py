import torch
from torch import nn

from plait.kernels.layer_norm import use_fp32_layer_norm


def test_bf16_gradients_are_right_over_a_long_packed_sequence():
    torch.manual_seed(0)
    inputs, gradient = torch.randn(8000, 64), torch.randn(8000, 64) + 0.3
    exact, rounded = nn.LayerNorm(64), nn.LayerNorm(64).bfloat16()
    use_fp32_layer_norm(rounded)
    exact(inputs).backward(gradient)
    rounded(inputs.bfloat16()).backward(gradient.bfloat16())
    for expected, found in zip(exact.parameters(), rounded.parameters(), strict=True):
        assert (found.grad - expected.grad).norm() < 0.01 * expected.grad.norm()
