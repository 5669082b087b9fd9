"""Towers that see square tiles of one size. Those are batched rather than packed, and nothing is padded."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from plait.core.parts import PartSize, transformer_size
from plait.core.sample.preprocessor import Payload
from plait.core.sample.video_info import VideoInfo
from plait.models.inputs import Activations, ItemInputs
from plait.models.interface import Part
from plait.models.processing.pixels import Normalisation, PatchEmbedding, as_bytes, processed
from plait.models.processing.placeholders import SpellingPreprocessor


def tile_tower_size(config: Any, layers: int | None = None) -> PartSize:
    """From a config with SigLIP's keys. `layers` is for a model that runs only the first of them."""
    return transformer_size(
        layers or config.num_hidden_layers,
        config.hidden_size,
        config.intermediate_size,
        config.num_attention_heads,
        stem_weights=config.num_channels * side_of(config.patch_size) ** 2 * config.hidden_size,
    )


def side_of(square: int | Sequence[int]) -> int:
    return square if isinstance(square, int) else square[0]


class TileTower(Part[ItemInputs]):
    """Runs `stem_layers`, `blocks` and `head_layers` in turn. What the tower has besides is never loaded.

    Its `hidden` is (tiles, tokens, width), and an item may have several tiles.
    """

    def __init__(
        self,
        stem_layers: Sequence[nn.Module],
        blocks: Sequence[nn.Module],
        head_layers: Sequence[nn.Module],
        image_processor: Any,
        *,
        fixed: Iterable[nn.Parameter] = (),
        block_arguments: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__([*stem_layers, *blocks, *head_layers], blocks, fixed, head_layers)
        self.stem_layers, self.normalised = stem_layers, Normalisation.of(image_processor)
        self.block_arguments = {"attention_mask": None} if block_arguments is None else block_arguments
        for name, module in list(stem_layers[0].named_modules()):
            if type(module) is nn.Conv2d:
                stem_layers[0].set_submodule(name, PatchEmbedding(module))

    def embed(self, pixels: Tensor) -> Tensor:
        for layer in self.stem_layers:
            pixels = layer(pixels)
        return pixels

    def stem(self, inputs: ItemInputs) -> Activations:
        return self.resume(inputs, self.embed(self.normalised(as_tiles(inputs.items))).contiguous())

    def resume(self, inputs: ItemInputs, hidden: Tensor) -> Activations:
        tiles = sum(item.shape[:-3].numel() for item in inputs.items)
        return Activations(hidden.view(tiles, -1, hidden.shape[-1]), self.block_arguments)

    def head(self, inputs: ItemInputs, state: Activations) -> Tensor:
        hidden = state.hidden
        for layer in self.head_modules:
            hidden = layer(hidden)
        return hidden


def as_tiles(items: Sequence[Tensor]) -> Tensor:
    return torch.cat([item.view(-1, *item.shape[-3:]) for item in items])


def pixel_values(items: Sequence[Tensor], image_processor: Any) -> dict[str, Tensor]:
    """Returns the tiles as the unmodified model's argument, or nothing if there are none."""
    return {"pixel_values": Normalisation.of(image_processor)(as_tiles(items))} if items else {}


class PlainProjector(Part[ItemInputs]):
    def __init__(self, module: nn.Module, before: Callable[[Tensor], Tensor] | None = None) -> None:
        """`before` arranges the tower's output for it."""
        super().__init__([module])
        self.module, self.before = module, before

    def stem(self, inputs: ItemInputs) -> Activations:
        hidden = self.before(inputs.features) if self.before else inputs.features
        return Activations(self.module(hidden).flatten(0, -2))


class TilePreprocessor(SpellingPreprocessor):
    """An item is one of the tiles that the model's own image processor gives."""

    tile: int
    """Its side, in pixels."""

    def cut(self, phase: str, medium: Any) -> Sequence[Payload]:
        return [np.asarray(tile, np.uint8) for tile in processed(self.processor.medium, [medium])]

    def blank(self, phase: str, tokens: int) -> Payload:
        return np.zeros((3, self.tile, self.tile), np.uint8)

    def cut_frames(self, video_info: VideoInfo, frames: Sequence[Any]) -> Payload:
        return as_bytes(frames[0].resize((self.tile, self.tile), int(self.processor.medium.resample)))
