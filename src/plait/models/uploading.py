"""For what a pass works out on the host, such as positions and noise."""

import torch
from torch import Tensor


def uploaded(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy from memory that is not pinned may hold the host until the device has caught up."""
    pins = device.type == "cuda" and tensor.is_cpu
    return (tensor.pin_memory() if pins else tensor).to(device, non_blocking=True)
