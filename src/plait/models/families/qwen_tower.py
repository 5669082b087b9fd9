"""The Qwen-VL models' vision tower. Its items are packed, and each is (frames, channels, height, width)."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate, linear

from plait.core.parts import BlockStyle, PartSize, transformer_size
from plait.core.shapes import Ints
from plait.kernels.attention.packed import Packing, attend_at_once
from plait.kernels.host_to_device import to_device
from plait.models.inputs import Activations, ItemInputs
from plait.models.interface import Part
from plait.models.processing.pixels import Normalisation


def taps_of(config: Any) -> list[int]:
    """The blocks whose output is also a deepstack feature."""
    return list(getattr(config, "deepstack_visual_indexes", ()))


def _width(config: Any) -> int:
    return getattr(config, "embed_dim", config.hidden_size)


def _is_windowed(config: Any) -> bool:
    return hasattr(config, "fullatt_block_indexes")


def tower_sizes(config: Any, backbone_width: int) -> tuple[PartSize, PartSize]:
    """Its own, and its mergers'."""
    width, merged, windowed = _width(config), config.spatial_merge_size**2, _is_windowed(config)
    ffn = int(width * config.mlp_ratio) if hasattr(config, "mlp_ratio") else config.intermediate_size
    patch = config.in_channels * config.temporal_patch_size * config.patch_size**2
    tower = replace(
        transformer_size(
            config.depth, width, ffn, config.num_heads, gated=windowed, stem_weights=patch * width
        ),
        deepstack=tuple(range(tap + 2, config.depth) for tap in taps_of(config)),
        style=BlockStyle(
            "rms_norm" if windowed else "layer_norm",
            "gated" if windowed else "quick_gelu" if config.hidden_act == "quick_gelu" else "gelu",
            "fp32_rotary",
            fused_qkv=True,
        ),
    )
    if windowed:
        # A window's attention is small, and does not grow with the square of an image.
        attention = len(config.fullatt_block_indexes) * width
        tower = replace(
            tower, attention_width=attention, activation_width=config.depth * (8 * width + 4 * ffn)
        )
    count, inner = 1 + len(tower.deepstack), merged * width
    return tower, PartSize(
        parameters=count * inner * (inner + backbone_width),
        stem_weights=count * inner * inner // merged,
        block_weights=count * inner * backbone_width // merged,
        activation_width=count * 4 * width,
    )


def as_patches(frames: Tensor, config: Any) -> Tensor:
    """A row each, with those that are merged side by side. An image's one frame is repeated."""
    patch, merge = config.patch_size, config.spatial_merge_size
    frames = frames.expand(config.temporal_patch_size, -1, -1, -1)
    cut = frames.unflatten(3, (-1, merge, patch)).unflatten(2, (-1, merge, patch))
    return cut.permute(2, 5, 3, 6, 1, 0, 4, 7).flatten(4).flatten(0, 3)


class NativeTower(Part[ItemInputs]):
    def __init__(self, tower: Any, image_processor: Any) -> None:
        self.tower, self.config, self.taps = tower, tower.config, taps_of(tower.config)
        learned = [tower.pos_embed] if hasattr(tower, "pos_embed") else []
        super().__init__([tower.patch_embed, *learned, *tower.blocks], tower.blocks)
        for block in tower.blocks:
            attend_at_once(block.attn)
        self.normalised, self.merge = Normalisation.of(image_processor), self.config.spatial_merge_size
        half = _width(self.config) // self.config.num_heads // 2
        base = (getattr(self.config, "rope_parameters", None) or {}).get("rope_theta", 10_000.0)
        self.modules.register_buffer("frequencies", 1.0 / base ** (torch.arange(0, half, 2).float() / half))

    def stem(self, inputs: ItemInputs) -> Activations:
        projection = self.tower.patch_embed.proj
        patches = torch.cat([as_patches(self.normalised(item), self.config) for item in inputs.items])
        hidden = linear(patches.to(projection.weight.dtype), projection.weight.flatten(1), projection.bias)
        if hasattr(self.tower, "pos_embed"):
            grids = self._grids(inputs)
            learned = {grid: self._learned_positions(grid) for grid in dict.fromkeys(grids)}
            hidden = hidden + torch.cat([learned[grid] for grid in grids]).to(hidden.dtype)
        state = self.resume(inputs, hidden)
        return state if state.order is None else replace(state, hidden=hidden[state.order])

    def resume(self, inputs: ItemInputs, hidden: Tensor) -> Activations:
        device, places = hidden.device, [self._places(grid) for grid in self._grids(inputs)]
        whole = windows = Packing.of(list(map(len, places)), device, causal=False)
        positions, permutation = np.concatenate(places), None
        if _is_windowed(self.config):
            order, lengths = self._windows(places)
            positions, windows = positions[order], Packing.of(lengths, device, causal=False)
            permutation = to_device(torch.from_numpy(order), device)
        angles = to_device(torch.from_numpy(positions), device)[..., None].float()
        angles = (angles * self.modules.get_buffer("frequencies")).flatten(1).repeat(1, 2)
        # The last two are only handed on to the attention function, which goes by the `packing`.
        shared = {"position_embeddings": (angles.cos(), angles.sin()), "cu_seqlens": None, "max_seqlen": 0}
        seeing_all = getattr(self.config, "fullatt_block_indexes", ())
        arguments = [
            shared | {"packing": whole if number in seeing_all else windows}
            for number in range(len(self.blocks))
        ]
        return Activations(hidden, arguments, order=permutation)

    def run_block(self, number: int, block: Callable[..., Tensor], state: Activations) -> Activations:
        # Taken on the way in, where a sliced pass has already cut the graph.
        if number - 1 in self.taps:
            state = replace(state, deepstack=[*state.deepstack, state.hidden])
        return super().run_block(number, block, state)

    def head(self, inputs: ItemInputs, state: Activations) -> Tensor:
        hidden, tapped = state.hidden, state.deepstack
        if state.order is not None:
            hidden = hidden[state.order.argsort()]
        # A tap on the last block has not been taken yet.
        return torch.stack([hidden, *tapped, *[hidden] * (len(self.taps) - len(tapped))])

    def _grids(self, inputs: ItemInputs) -> list[tuple[int, int]]:
        patch = self.config.patch_size
        return [(item.shape[2] // patch, item.shape[3] // patch) for item in inputs.items]

    def _places(self, grid: tuple[int, int]) -> Ints:
        """Each patch's row and column."""
        rows, columns = grid
        cut = np.indices(grid).reshape(2, rows // self.merge, self.merge, columns // self.merge, self.merge)
        return cut.transpose(1, 3, 2, 4, 0).reshape(-1, 2)

    def _windows(self, places: list[Ints]) -> tuple[Ints, list[int]]:
        """The order that brings each window's patches together, and the windows' lengths."""
        side = self.config.window_size // self.config.patch_size // self.merge * self.merge
        numbers, count = [], 0
        for rows, columns in (each.T // side for each in places):
            numbers.append(count + rows * (columns[-1] + 1) + columns)
            count = numbers[-1][-1] + 1
        window = np.concatenate(numbers)
        return np.argsort(window, kind="stable"), np.bincount(window).tolist()

    def _learned_positions(self, grid: tuple[int, int]) -> Tensor:
        side = self.tower.num_grid_per_side
        table = self.tower.pos_embed.weight.float().view(1, side, side, -1).permute(0, 3, 1, 2)
        stretched = interpolate(table, grid, mode="bilinear", align_corners=True)[0]
        cut = stretched.unflatten(2, (-1, self.merge)).unflatten(1, (-1, self.merge))
        return cut.permute(1, 3, 2, 4, 0).flatten(0, 3)


class Mergers(Part[ItemInputs]):
    def __init__(self, tower: Any) -> None:
        super().__init__([tower.merger, *getattr(tower, "deepstack_merger_list", ())])

    def stem(self, inputs: ItemInputs) -> Activations:
        levels = zip(self.modules, inputs.features, strict=True)
        return Activations(torch.cat([merger(level) for merger, level in levels], dim=1))
