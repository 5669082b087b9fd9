"""What a composed model needs from each kind of encoder."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from plait.core.parts import PartSize
from plait.core.sample.preprocessor import Payload
from plait.models.interface import Part
from plait.models.weights.hub import Origin
from plait.models.weights.lazy_model import LazyModel

Spec = dict[str, Any]
"""All that defines a piece but its weights, as plain JSON. It is stored in a composed model's config."""


class Encoder(ABC):
    """An architecture with its settings. Picklable, and holds no weights.

    Neighbouring tokens are joined side by side into a row, which the projector makes a backbone token.
    """

    settings: dict[str, int]
    row_width: int
    merged: int
    """Tokens in a row."""
    sampling_rate: int = 0

    @abstractmethod
    def size(self) -> PartSize: ...

    @abstractmethod
    def build(self) -> nn.Module:
        """The stock module, for weights that are loaded later."""

    @abstractmethod
    def lazy_model(self, origin: Origin, dtype: torch.dtype = torch.float32) -> LazyModel:
        """The same module, with its weights from a checkpoint of its own."""

    @abstractmethod
    def measure(self, extent: Any) -> list[tuple[int, int]]:
        """The (tokens, rows) of each item of an image's (width, height), or of a clip's samples."""

    @abstractmethod
    def cut(self, medium: Any) -> Sequence[Payload]:
        """An upright RGB image or a `Sound`, as the items that `measure` promised."""

    def measure_frame(self, size: tuple[int, int]) -> tuple[int, int]:
        """The one item of a video's frame: the last of a picture's, which shows it whole."""
        return self.measure(size)[-1]

    def cut_frame(self, frame: Any) -> Payload:
        return self.cut(frame)[-1]

    def scaled_size(self, size: tuple[int, int]) -> tuple[int, int]:
        """The least (width, height) that gives an image's items, and in as much detail."""
        return size

    @abstractmethod
    def blank(self, tokens: int) -> Payload: ...

    @abstractmethod
    def rows(self, module: Any, item: Tensor) -> Tensor:
        """One item's rows the plain way, through the module's own `forward` wherever that can take it."""

    @abstractmethod
    def part(self, module: Any) -> Part:
        """The fast way, for many items at once. It may alter the module, and must equal `rows`."""
