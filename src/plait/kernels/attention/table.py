"""Which kernel each kind of attention gets in this process."""

from functools import cache

import torch

from plait.devices import describe
from plait.kernels.attention.base import Kernel, Kind
from plait.kernels.attention.cudnn import Cudnn
from plait.kernels.attention.flash import Flash2, Flash3
from plait.kernels.attention.per_sample import CpuFlash, Efficient, Plain
from plait.kernels.attention.triton_kernel import Triton

CONTENDERS: tuple[Kernel, ...] = (Flash2(), Flash3(), Cudnn(), Triton())
"""The kernels that are timed, and that `parallel.attention` can name. The first is the one to beat."""

BUILT_IN: tuple[Kernel, ...] = (CpuFlash(), Flash2(), Efficient(), Plain())
"""A kind for which no kernel was chosen gets the first of these that supports it."""

CHOSEN: dict[Kind, Kernel] = {}
"""Compiled graphs hold only tensors and constants, so their operators look the kernel up here."""


def kernel_for(kind: Kind, device: torch.device) -> Kernel:
    return CHOSEN.get(kind) or _built_in(kind, device)


@cache
def _built_in(kind: Kind, device: torch.device) -> Kernel:
    return next(each for each in BUILT_IN if not each.refusal(kind, describe(device)))
