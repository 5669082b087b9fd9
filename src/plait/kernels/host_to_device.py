"""Copies to the device what a pass computes on the host, such as positions and noise."""

import torch
from torch import Tensor

from plait.devices import describe


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy through pinned memory, since any other copy may block the host until the device catches up."""
    return (describe(device).pinned(tensor) if tensor.is_cpu else tensor).to(device, non_blocking=True)
