"""InternVL, in the form that transformers ships: a grid of tiles, a pixel shuffle and an MLP."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from torch import Tensor
from transformers.models.got_ocr2.image_processing_pil_got_ocr2 import get_optimal_tiled_canvas

from plait.core.errors import PlaitError
from plait.core.parts import BACKBONE, VISION, PartSize, projector_of, projector_size
from plait.core.sample.boxes import BoxConvention
from plait.core.sample.preprocessor import Payload, Sample
from plait.core.sample.video_info import VideoInfo
from plait.models.decoder import LlamaBackbone, llama_size
from plait.models.interface import Model, Part
from plait.models.pretrained import Family
from plait.models.processing.pixels import grid_and_overview, processed
from plait.models.processing.placeholders import Piece, Spelled
from plait.models.processing.processor_files import ProcessorFiles
from plait.models.processing.video import VideoTilePreprocessor
from plait.models.tiled import (
    PlainProjector,
    TilePreprocessor,
    TileTower,
    pixel_values,
    side_of,
    tile_tower_size,
)
from plait.models.weights.hub import Origin
from plait.recipe import ModelSettings


class InternVL(Family):
    processor_defaults: ClassVar = {"image_seq_length": 256}

    def __init__(self, origin: Origin, config: Any, settings: ModelSettings) -> None:
        # The releases say it only of their language model, and the class's default is the opposite.
        if "tie_word_embeddings" not in origin.json("config.json"):
            config.tie_word_embeddings = config.text_config.tie_word_embeddings
        # The processor crops whatever its file says, so only this carries over to an export.
        if settings.processor.get("crop_to_patches") is False:
            if max(settings.processor.get(key, 1) for key in ("min_patches", "max_patches")) > 1:
                raise PlaitError("model.processor.crop_to_patches is false, but more patches are asked for")
            settings = replace(settings, processor=settings.processor | {"max_patches": 1})
        super().__init__(origin, config, settings)

    def complaint(self) -> str | None:
        if (self.config.vision_feature_layer, self.config.vision_feature_select_strategy) != (-1, "default"):
            return "must take its features from its tower's last block, without the class token"
        return None

    @property
    def sizes(self) -> Mapping[str, PartSize]:
        vision, text, kept = (
            self.config.vision_config,
            self.config.text_config,
            self.config.downsample_ratio**2,
        )
        tower = tile_tower_size(vision)
        return {
            # The large tower's norm spans all its heads, so they cannot be split over ranks.
            VISION: replace(tower, heads=1, num_kv_heads=1) if vision.use_qk_norm else tower,
            projector_of(VISION): projector_size(round(vision.hidden_size / kept), text.hidden_size, kept),
            BACKBONE: llama_size(text, tied=self.config.tie_word_embeddings),
        }

    def make_preprocessor(self) -> TilePreprocessor:
        return CanvasPreprocessor(self.config, self.processor)

    def split(self, module: Any) -> Model:
        model, tower = module.model, module.model.vision_tower

        def shuffled(hidden: Tensor) -> Tensor:
            side = math.isqrt(hidden.shape[1])
            square = hidden[:, 1:].reshape(len(hidden), side, side, -1)
            return model.pixel_shuffle(square, scale_factor=self.config.downsample_ratio)

        unused = [weight for name, weight in tower.embeddings.named_parameters() if name == "mask_token"]
        parts: dict[str, Part] = {
            VISION: TileTower(
                [tower.embeddings],
                tower.encoder.layer,
                [tower.layernorm],
                self.processor.medium,
                fixed=unused,
                block_arguments={},
            ),
            projector_of(VISION): PlainProjector(model.multi_modal_projector, shuffled),
            BACKBONE: LlamaBackbone(model.language_model, module.lm_head),
        }
        return Model(parts, vocabulary=module.lm_head)

    def forward_arguments(self, sample: Sample, items: Mapping[str, Sequence[Tensor]]) -> dict[str, Any]:
        return pixel_values(items[VISION], self.processor.medium)


class CanvasPreprocessor(VideoTilePreprocessor):
    """An image is its grid row by row, then the whole scaled down. A frame is only the last."""

    boxes = BoxConvention(
        box="[[{}, {}, {}, {}]]",
        point="[[{}, {}]]",
        around_box=("<box>", "</box>"),
        around_name=("<ref>", "</ref>"),
    )

    def __init__(self, config: Any, processor: ProcessorFiles) -> None:
        tokenizer = processor.tokenizer
        super().__init__(
            processor, [config.image_token_id], tokenizer.context_image_token, tokenizer.video_token
        )
        self.tile = processor.medium.size["height"]
        patches = self.tile // side_of(config.vision_config.patch_size)
        self.piece = Piece(patches**2 + 1, round((patches * config.downsample_ratio) ** 2))
        if (expected := processor.settings["image_seq_length"]) != self.piece.rows:
            raise PlaitError(
                f"a tile of {self.tile} pixels gives {self.piece.rows} tokens, but the processor expects "
                f"{expected}; set model.processor.image_seq_length={self.piece.rows}"
            )
        if (least := processor.medium.min_patches) > (most := processor.medium.max_patches):
            raise PlaitError(f"model.processor: min_patches ({least}) exceeds max_patches ({most})")
        self.crops = processor.medium.max_patches > 1

    def spell_medium(self, extent: tuple[int, int], alone: bool) -> Spelled:
        tiles = math.prod(self._grid(extent))
        return Spelled(self._wrapped(tiles + (tiles > 1)), [self.piece] * (tiles + (tiles > 1)))

    def spell_video(self, video_info: VideoInfo) -> Spelled:
        lines = [f"Frame{number + 1}: {self._wrapped(1)}" for number in range(len(video_info.frames))]
        return Spelled("\n".join(lines), [self.piece] * len(lines))

    def cut(self, phase: str, medium: Any) -> Sequence[Payload]:
        tiles = processed(self.processor.medium, [medium], crop_to_patches=self.crops)
        return [np.asarray(tile, np.uint8) for tile in tiles]

    def scaled_size(self, phase: str, size: tuple[int, int]) -> tuple[int, int]:
        columns, rows = self._grid(size)
        return columns * self.tile, rows * self.tile

    def cut_scaled(self, phase: str, image: Any) -> Sequence[Payload]:
        return grid_and_overview(image, self.tile)

    def _grid(self, size: tuple[int, int]) -> tuple[int, int]:
        limits = self.processor.medium.min_patches, self.processor.medium.max_patches
        return get_optimal_tiled_canvas(size[::-1], (self.tile, self.tile), *limits) if self.crops else (1, 1)

    def _wrapped(self, tiles: int) -> str:
        tokenizer = self.processor.tokenizer
        filled = tokenizer.context_image_token * (tiles * self.piece.rows)
        return tokenizer.start_image_token + filled + tokenizer.end_image_token
