"""From an image to bytes, which are small to pass around, and from bytes to a model's input."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor, nn
from torch.nn.functional import linear

from plait.core.errors import RowError
from plait.core.sample.preprocessor import Payload
from plait.kernels.host_to_device import to_device


def as_bytes(image: Image) -> Payload:
    """Returns an image's bytes with the channels first."""
    return np.asarray(image).transpose(2, 0, 1).copy()


def processed(image_processor: Any, images: Sequence[Image], **options: Any) -> Any:
    """One sample's `pixel_values`, cut and resized by the model's own processor, but not yet normalised."""
    try:
        return image_processor([list(images)], do_rescale=False, do_normalize=False, **options)[
            "pixel_values"
        ]
    except ValueError as error:
        raise RowError(
            f"the processor refused a {images[0].width}x{images[0].height} image: {error}"
        ) from error


def grid_and_overview(image: Image, side: int) -> list[Payload]:
    """The tiles in reading order, and then the whole image. Its sides are multiples of a tile's."""
    columns, rows = image.width // side, image.height // side
    tiles = [image.reduce((columns, rows))]
    if rows * columns > 1:
        corners = ((column * side, row * side) for row in range(rows) for column in range(columns))
        tiles[:0] = [image.crop((left, top, left + side, top + side)) for left, top in corners]
    return list(map(as_bytes, tiles))


@dataclass(frozen=True)
class Normalisation:
    scale: float
    moments: Tensor
    """The mean and the deviation of each channel."""

    @classmethod
    def of(cls, image_processor: Any) -> Self:
        normalises = image_processor.do_normalize
        moments = (image_processor.image_mean, image_processor.image_std) if normalises else (0.0, 1.0)
        return cls(
            image_processor.rescale_factor if image_processor.do_rescale else 1.0,
            torch.stack([torch.tensor(moment, dtype=torch.float32).expand(3) for moment in moments]),
        )

    def emulating(self, other: "Normalisation", pixels: Payload) -> Payload:
        """Values that this normalises to what `other` makes of the pixels. They stay bytes if they can."""
        if self.scale == other.scale and torch.equal(self.moments, other.moments):
            return pixels
        mean, deviation = self.moments.view(2, 3, 1, 1)
        return ((other(torch.from_numpy(pixels)) * deviation + mean) / self.scale).numpy()

    def __call__(self, pixels: Tensor) -> Tensor:
        mean, deviation = to_device(self.moments, pixels.device).view(2, 3, 1, 1)
        return (pixels * self.scale).sub_(mean).div_(deviation)


class PatchEmbedding(nn.Module):
    """Patches do not overlap, so their convolution is a product: faster, and never in TF32."""

    def __init__(self, stock: nn.Conv2d) -> None:
        super().__init__()
        self.weight, self.bias, self.patch = stock.weight, stock.bias, stock.stride[0]

    def forward(self, pixels: Tensor) -> Tensor:
        patch = self.patch
        patches = pixels.to(self.weight.dtype).unfold(2, patch, patch).unfold(3, patch, patch)
        rows = linear(patches.permute(0, 2, 3, 1, 4, 5).flatten(3), self.weight.flatten(1), self.bias)
        return rows.permute(0, 3, 1, 2)
