"""Encoders of one fixed size, which see a large image as tiles."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor, nn
from torch.nn.functional import linear

from plait.core.arithmetic import ceil_div
from plait.core.parts import PartSize
from plait.core.sample.preprocessor import Payload
from plait.models.encoders.base import Spec
from plait.models.encoders.configs import Json
from plait.models.encoders.images import ImageEncoder, side_of
from plait.models.encoders.joining import join_squares
from plait.models.inputs import Activations, ItemInputs
from plait.models.interface import Part


def tile_grid(width: int, height: int, tile: int, max_tiles: int) -> tuple[int, int]:
    """The (across, down) closest to the image's aspect, and of those the finest.

    A side gets no more tiles than its length rounds to, since enlarging an image adds only cost.
    """
    most_across, most_down = (max(1, (side + tile // 2) // tile) for side in (width, height))
    grids = [
        (across, down)
        for across in range(1, min(most_across, max_tiles) + 1)
        for down in range(1, min(most_down, max_tiles // across) + 1)
    ]

    def distortion_then_coarseness(grid: tuple[int, int]) -> tuple[float, int]:
        across, down = grid
        less, more = sorted((across * height, down * width))
        return more / less, -across * down

    return min(grids, key=distortion_then_coarseness)


class TileEncoder(ImageEncoder):
    """An item is one tile: those of an image's grid in reading order, then the whole image scaled down."""

    default_settings: ClassVar = {"merge": 2, "max_tiles": 4}
    block_arguments: ClassVar[Json] = {"attention_mask": None}

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.tile: int = spec["preprocessing"].get("crop_size") or side_of(self.config["image_size"])
        self.side = self.tile // self.patch
        if self.merge > self.side:
            raise self.bad_setting(
                "merge", f"is {self.merge}, but a tile is only {self.side} patches a side; lower it"
            )

    @property
    def leading_tokens(self) -> int:
        """Class and register tokens, which are computed and then dropped."""
        return 1

    @abstractmethod
    def patch_convolution(self, module: Any) -> nn.Conv2d: ...

    @abstractmethod
    def embed(self, module: Any, patches: Tensor) -> Tensor:
        """Turns projected patches into the first block's input."""

    @abstractmethod
    def last_norm(self, module: Any) -> nn.Module:
        """From the last block's output to the module's `last_hidden_state`."""

    def fixed(self, module: Any) -> Iterable[nn.Parameter]:
        return ()

    def stem_size(self, module: Any) -> PartSize:
        kernel = self.patch_convolution(module).weight
        per_token = kernel.numel() * self.side**2 // (self.side**2 + self.leading_tokens)
        return PartSize(0, 0, stem_weights=per_token, activation_width=kernel[0].numel())

    def measure(self, extent: tuple[int, int]) -> list[tuple[int, int]]:
        across, down = tile_grid(*extent, self.tile, self.settings["max_tiles"])
        count = across * down + (across * down > 1)
        return [(self.side**2 + self.leading_tokens, ceil_div(self.side, self.merge) ** 2)] * count

    def scaled_size(self, size: tuple[int, int]) -> tuple[int, int]:
        across, down = tile_grid(*size, self.tile, self.settings["max_tiles"])
        return across * self.tile, down * self.tile

    def cut(self, medium: Image) -> Sequence[Payload]:
        across, down = tile_grid(*medium.size, self.tile, self.settings["max_tiles"])
        overview = self.resized(medium, self.tile, self.tile)
        if across * down == 1:
            return [overview]
        strips = np.split(self.resized(medium, across * self.tile, down * self.tile), down, axis=1)
        return [*(tile.copy() for strip in strips for tile in np.split(strip, across, axis=2)), overview]

    def cut_frame(self, frame: Image) -> Payload:
        return self.resized(frame, self.tile, self.tile)

    def blank(self, tokens: int) -> Payload:
        return np.zeros((3, self.tile, self.tile), dtype=np.uint8)

    def features(self, module: Any, item: Tensor) -> Tensor:
        pixels = self.normalised(item[None], self.patch_convolution(module).weight.dtype)
        return self.joined(module(pixel_values=pixels).last_hidden_state)

    def part(self, module: Any) -> Part:
        return TilePart(self, module)

    def joined(self, hidden: Tensor) -> Tensor:
        return join_squares(hidden[:, self.leading_tokens :].unflatten(1, (self.side, self.side)), self.merge)


class TilePart(Part[ItemInputs]):
    """Tiles are batched rather than packed: they are all of one size, so nothing is padded."""

    def __init__(self, encoder: TileEncoder, tower: Any) -> None:
        super().__init__([tower], encoder.blocks(tower), encoder.fixed(tower), [encoder.last_norm(tower)])
        self.encoder, self.tower = encoder, tower

    def stem(self, inputs: ItemInputs) -> Activations:
        convolution, patch = self.encoder.patch_convolution(self.tower), self.encoder.patch
        pixels = self.encoder.normalised(torch.stack(inputs.items), convolution.weight.dtype)
        # Patches do not overlap, so their convolution is a product: faster, and never in TF32.
        patches = pixels.unfold(2, patch, patch).unfold(3, patch, patch).permute(0, 2, 3, 1, 4, 5)
        projected = linear(patches.flatten(3).flatten(1, 2), convolution.weight.flatten(1), convolution.bias)
        return self.resume(inputs, self.encoder.embed(self.tower, projected))

    def resume(self, inputs: ItemInputs, hidden: Tensor) -> Activations:
        tiles = hidden.view(len(inputs.items), -1, hidden.shape[-1])
        return Activations(tiles, self.encoder.block_arguments)

    def head(self, inputs: ItemInputs, state: Activations) -> Tensor:
        return self.encoder.joined(self.encoder.last_norm(self.tower)(state.hidden))
