"""For what a pass works out on the host, such as positions and noise."""

import torch
from torch import Tensor

from plait.devices import describe


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy from memory that is not pinned may hold the host until the device has caught up."""
    return (describe(device).pinned(tensor) if tensor.is_cpu else tensor).to(device, non_blocking=True)
