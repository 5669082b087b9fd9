"""SigLIP 2 NaFlex, which sees an image whole, at its own aspect and, within bounds, its own size."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
import transformers
from PIL.Image import Image, Resampling
from torch import Tensor, nn
from torch.nn.functional import interpolate
from transformers.models.siglip2.image_processing_siglip2 import get_image_size_for_max_num_patches

from plait.core.parts import PartSize
from plait.core.sample.preprocessor import Payload
from plait.kernels.attention.packed import Packing, use_packed_attention
from plait.models.encoders.base import Spec
from plait.models.encoders.configs import Json
from plait.models.encoders.images import ImageEncoder
from plait.models.encoders.joining import join_squares
from plait.models.inputs import Activations, ItemInputs
from plait.models.interface import Part


def native_grid(width: int, height: int, cell: int, max_cells: int) -> tuple[int, int]:
    """The (across, down) nearest to the image's own size, scaled down if that is too many cells."""
    across, down = (max(1, (side + cell // 2) // cell) for side in (width, height))
    if across * down <= max_cells:
        return across, down
    # The short side first, as rounding changes it most; the long side then follows the aspect.
    short, long = sorted((width, height))
    few = max(1, math.isqrt(max_cells * short // long))
    many = min(max_cells // few, max(across, down), (few * long + short // 2) // short)
    return (many, few) if width >= height else (few, many)


class NaFlex(ImageEncoder):
    """An item is an image, resized to whole squares of `merge` patches so that its tokens fix its rows."""

    default_settings: ClassVar = {"merge": 2, "max_patches": 1024, "min_patches": 256}
    earlier_settings: ClassVar = {"min_patches": 1}
    config_overrides: ClassVar = {"vision_use_head": False}
    usual_resampling = Resampling.BILINEAR

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.square = self.merge * self.patch
        self.max_rows = self.settings["max_patches"] // self.merged
        if not self.max_rows:
            raise self.bad_setting(
                "max_patches",
                f"is {self.settings['max_patches']}, but a merge of {self.merge} joins {self.merged} "
                "patches; raise it, or lower merge",
            )
        self.min_rows = min(self.settings["min_patches"] // self.merged, self.max_rows)

    @classmethod
    def first_settings(cls, config: Json) -> dict[str, int]:
        return {**cls.default_settings, "min_patches": config["num_patches"]}

    def module_class(self) -> Any:
        return transformers.Siglip2VisionModel

    def blocks(self, module: Any) -> Sequence[nn.Module]:
        return module.encoder.layers

    def stem_size(self, module: Any) -> PartSize:
        weight = module.embeddings.patch_embedding.weight
        return PartSize(0, 0, stem_weights=weight.numel(), activation_width=weight.shape[1])

    def measure(self, extent: tuple[int, int]) -> list[tuple[int, int]]:
        rows = math.prod(self.scaled_size(extent)) // self.square**2
        return [(rows * self.merged, rows)]

    def scaled_size(self, size: tuple[int, int]) -> tuple[int, int]:
        across, down = native_grid(*size, self.square, self.max_rows)
        if across * down < self.min_rows:
            # Enlarged by the stock rule, which counts in patches as well as in pixels.
            down, across = get_image_size_for_max_num_patches(size[1], size[0], 1, self.min_rows)
        return across * self.square, down * self.square

    def cut(self, medium: Image) -> Sequence[Payload]:
        return [self.resized(medium, *self.scaled_size(medium.size))]

    def blank(self, tokens: int) -> Payload:
        return np.zeros((3, self.square, tokens // self.merged * self.square), dtype=np.uint8)

    def features(self, module: Any, item: Tensor) -> Tensor:
        patches, grid = self.patches(module, [item])[None], self.grid_of(item)
        hidden = module(
            pixel_values=patches,
            pixel_attention_mask=patches.new_ones(patches.shape[:2], dtype=torch.int32),
            spatial_shapes=torch.tensor([grid], device=item.device),
        ).last_hidden_state
        return join_squares(hidden.unflatten(1, grid), self.merge)

    def part(self, module: Any) -> Part:
        return NaFlexPart(self, module)

    def grid_of(self, item: Tensor) -> tuple[int, int]:
        """Its patches, (down, across)."""
        return item.shape[1] // self.patch, item.shape[2] // self.patch

    def patches(self, module: Any, items: Sequence[Tensor]) -> Tensor:
        """One line of normalised pixels for each patch, channels last as the model expects."""
        patch = self.patch
        squares = [item.unfold(1, patch, patch).unfold(2, patch, patch) for item in items]
        pixels = torch.cat([square.permute(1, 2, 3, 4, 0).flatten(0, 1) for square in squares])
        dtype = module.embeddings.patch_embedding.weight.dtype
        return self.normalised(pixels, dtype, channel_axis=-1).flatten(1)


class NaFlexPart(Part[ItemInputs]):
    def __init__(self, encoder: NaFlex, tower: Any) -> None:
        super().__init__([tower], encoder.blocks(tower), head_modules=[tower.post_layernorm])
        use_packed_attention(tower)
        self.encoder, self.tower = encoder, tower

    def stem(self, inputs: ItemInputs) -> Activations:
        grids = [self.encoder.grid_of(item) for item in inputs.items]
        hidden = self.tower.embeddings.patch_embedding(self.encoder.patches(self.tower, inputs.items))
        return self.resume(inputs, hidden + self._positions(grids).to(hidden.dtype))

    def resume(self, inputs: ItemInputs, hidden: Tensor) -> Activations:
        grids = [self.encoder.grid_of(item) for item in inputs.items]
        packing = Packing.of([math.prod(grid) for grid in grids], hidden.device, causal=False)
        return Activations(hidden[None], {"attention_mask": packing})

    def head(self, inputs: ItemInputs, state: Activations) -> Tensor:
        grids = [self.encoder.grid_of(item) for item in inputs.items]
        hidden = self.tower.post_layernorm(state.hidden)
        images = hidden.split([math.prod(grid) for grid in grids], dim=1)
        rows = [
            join_squares(image.unflatten(1, grid), self.encoder.merge)
            for image, grid in zip(images, grids, strict=True)
        ]
        return torch.cat(rows)

    def _positions(self, grids: Sequence[tuple[int, int]]) -> Tensor:
        """The model's own resizing pads every image to the longest, and waits for the device."""
        embeddings = self.tower.embeddings
        side = embeddings.position_embedding_size
        table = embeddings.position_embedding.weight.float().view(1, side, side, -1).permute(0, 3, 1, 2)
        resized = {
            grid: interpolate(table, grid, mode="bilinear", antialias=True).permute(0, 2, 3, 1).flatten(0, 2)
            for grid in dict.fromkeys(grids)
        }
        return torch.cat([resized[grid] for grid in grids])
