"""plait's own kernel for encoders. Triton is imported only where it is to be used."""

from importlib import import_module
from typing import Any

from torch import Tensor

from plait.devices import Description
from plait.kernels.attention.base import Call, Gradients, Kernel, Kind, hopper_refusal, import_fault

_PROGRAMS = "plait.kernels.attention.triton_programs"


class Triton(Kernel):
    name = "triton"

    def version(self) -> str:
        return import_module("triton").__version__

    def refusal(self, kind: Kind, device: Description) -> str | None:
        if reason := hopper_refusal(kind, device, 128):
            return reason
        if kind.causal or kind.grouped or kind.width <= 16:
            return "is for an encoder's attention, with heads wider than 16"
        return import_fault("triton") or import_fault(_PROGRAMS)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, call: Call) -> tuple[Tensor, Tensor]:
        return import_module(_PROGRAMS).forward(query, key, value, call)

    def backward(self, *arguments: Any) -> Gradients:
        return import_module(_PROGRAMS).backward(*arguments)
