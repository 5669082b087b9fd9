"""The new layers between a composed model's pieces."""

import math
import zlib
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from plait.core.parts import PartSize, projector_size
from plait.models.inputs import Activations, ItemInputs
from plait.models.interface import Part


def seeded(seed: int, name: str) -> np.random.Generator:
    """A stream for one named thing, which neither the ranks nor the other pieces can disturb."""
    return np.random.default_rng([seed, zlib.crc32(name.encode())])


class Projector(nn.Module):
    """A two-layer MLP. Its input is normalised, since pieces' outputs differ in scale a hundredfold."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.first, self.second = nn.Linear(inputs, outputs), nn.Linear(outputs, outputs)

    def forward(self, rows: Tensor) -> Tensor:
        return self.second(functional.gelu(self.first(functional.layer_norm(rows, rows.shape[-1:]))))

    def initialise(self, rng: np.random.Generator) -> None:
        for parameter in self.parameters():
            nn.init.zeros_(parameter)
        for layer in (self.first, self.second):
            bound = 1 / math.sqrt(layer.in_features)
            layer.weight.detach().copy_(torch.from_numpy(rng.uniform(-bound, bound, layer.weight.shape)))

    def size(self, rows_per_token: float) -> PartSize:
        size = projector_size(self.first.in_features, self.first.out_features, rows_per_token)
        return replace(size, parameters=sum(parameter.numel() for parameter in self.parameters()))


class ConditionProjector(Projector):
    """Also learns the condition that stands for none, which classifier-free guidance steers away from."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs)
        self.unconditional = nn.Parameter(torch.zeros(outputs))


class ProjectorPart(Part[ItemInputs]):
    def __init__(self, projector: Projector) -> None:
        super().__init__([projector])
        self.projector = projector

    def stem(self, inputs: ItemInputs) -> Activations:
        return Activations(self.projector(inputs.features))


class ConditionPart(Part[ItemInputs]):
    def __init__(self, projector: ConditionProjector) -> None:
        super().__init__([projector])
        self.projector = projector

    def stem(self, inputs: ItemInputs) -> Activations:
        """Returns the conditions, followed by the unconditional embedding."""
        return Activations(torch.cat([self.projector(inputs.features), self.projector.unconditional[None]]))
