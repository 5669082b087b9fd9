"""Idefics3, SmolVLM and SmolVLM2: SigLIP over square tiles, a pixel-shuffle projector and a Llama."""

import math
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from plait.core.errors import PlaitError, RowError
from plait.core.parts import BACKBONE, VISION, PartSize, projector_of
from plait.core.sample.preprocessor import Payload, Sample
from plait.core.sample.video_info import VideoInfo
from plait.models.decoder import LlamaBackbone, llama_size
from plait.models.interface import Model, Part
from plait.models.pretrained import Family
from plait.models.processing.pixels import grid_and_overview, processed
from plait.models.processing.placeholders import Piece, Spelled
from plait.models.processing.processor_files import ProcessorFiles
from plait.models.processing.video import own_sampling, resized_frames
from plait.models.tiled import PlainProjector, TilePreprocessor, TileTower, pixel_values, tile_tower_size

_LONGEST_EDGE = 4096  # The image processor's own ceiling.
_IMAGE, _AROUND = "<image>", "<fake_token_around_image>"


class Idefics3(Family):
    processor_defaults: ClassVar = {"image_seq_len": 169}

    @property
    def sizes(self) -> Mapping[str, PartSize]:
        hidden, text = self.config.vision_config.hidden_size, self.config.text_config
        return {
            VISION: tile_tower_size(self.config.vision_config),
            projector_of(VISION): PartSize(
                parameters=self.config.scale_factor**2 * hidden * text.hidden_size,
                stem_weights=hidden * text.hidden_size,
                block_weights=0,
                activation_width=hidden,
            ),
            BACKBONE: llama_size(text, tied=self.config.tie_word_embeddings),
        }

    def make_preprocessor(self) -> "GridPreprocessor":
        return GridPreprocessor(self.config, self.processor)

    def split(self, module: Any) -> Model:
        parts: dict[str, Part] = {
            VISION: BucketedTower(module.model.vision_model, self.processor.medium),
            projector_of(VISION): PlainProjector(module.model.connector),
            BACKBONE: LlamaBackbone(module.model.text_model, module.lm_head),
        }
        return Model(parts, vocabulary=module.lm_head)

    def forward_arguments(self, sample: Sample, items: Mapping[str, Sequence[Tensor]]) -> dict[str, Any]:
        return {
            name: tiles[None] for name, tiles in pixel_values(items[VISION], self.processor.medium).items()
        }


class BucketedTower(TileTower):
    def __init__(self, tower: Any, image_processor: Any) -> None:
        positions = _tile_positions(tower, image_processor.max_image_size["longest_edge"])
        super().__init__([tower.embeddings], tower.encoder.layers, [tower.post_layernorm], image_processor)
        self.embeddings = tower.embeddings
        # As a buffer, so that it moves to the device with the weights.
        self.modules.register_buffer("positions", positions)

    def embed(self, pixels: Tensor) -> Tensor:
        patches = self.embeddings.patch_embedding(pixels).flatten(2).transpose(1, 2)
        return patches + self.embeddings.position_embedding(self.modules.get_buffer("positions"))


@torch.no_grad()
def _tile_positions(tower: Any, tile: int) -> Tensor:
    """The position buckets that the model gives a whole tile. Asked once, as that can wait for the device."""
    seen, patches = [], tile // tower.patch_size
    with tower.embeddings.position_embedding.register_forward_pre_hook(lambda _, ids: seen.append(ids[0])):
        pixels = torch.zeros(1, 3, tile, tile, device=tower.device)
        tower.embeddings(pixels, pixels.new_ones((1, patches, patches), dtype=torch.bool))
    return seen[0]


class GridPreprocessor(TilePreprocessor):
    """An image is its grid row by row, then the whole scaled down. A frame is only the last."""

    def __init__(self, config: Any, processor: ProcessorFiles) -> None:
        super().__init__(processor, [config.image_token_id], _IMAGE)
        self.tile = processor.medium.max_image_size["longest_edge"]
        patches, merge = self.tile // config.vision_config.patch_size, config.scale_factor
        self.piece = Piece(patches**2, (patches // merge) ** 2)
        if not patches or patches % merge:
            raise PlaitError(
                f"model.processor.max_image_size: {self.tile} is not a multiple of "
                f"{merge * config.vision_config.patch_size} pixels, which this model's projector merges"
            )
        if (expected := processor.settings["image_seq_len"]) != self.piece.rows:
            raise PlaitError(
                f"a tile of {self.tile} pixels gives {self.piece.rows} tokens, but the processor expects "
                f"{expected}; set model.processor.image_seq_len={self.piece.rows}"
            )
        self.video = processor.video if config.model_type == "smolvlm" else None
        self.sampling = own_sampling(self.video)
        self.overview = f"{_AROUND}<global-img>{_IMAGE * self.piece.rows}{_AROUND}"

    def spell_medium(self, extent: tuple[int, int], alone: bool) -> Spelled:
        (rows, columns), filled = self._grid(*extent), _IMAGE * self.piece.rows
        lines = [
            "".join(f"{_AROUND}<row_{row + 1}_col_{column + 1}>{filled}" for column in range(columns))
            for row in range(rows)
        ]
        text = "\n".join(lines) + ("\n\n" if lines else "") + self.overview
        return Spelled(text, [self.piece] * (rows * columns + 1))

    def spell_video(self, video_info: VideoInfo) -> Spelled:
        """Describes a video in the words that SmolVLM2 was trained on."""
        from num2words import num2words

        count, duration = len(video_info.frames), timedelta(seconds=int(video_info.seconds))
        text = f"You are provided the following series of {num2words(count)} frames "
        text += f"from a {duration} [H:MM:SS] video.\n"
        for frame in video_info.frames:
            minutes, seconds = divmod(int(video_info.time_of(frame)), 60)
            text += f"\nFrame from {minutes:02}:{seconds:02}:{self.overview}"
        return Spelled(text + "\n\n", [self.piece] * count)

    def choose_frames(self, video_info: VideoInfo, fps: float, most: int) -> Sequence[int]:
        """As its video processor does, which leaves out a long video's first and last second."""
        first, last = 0, video_info.length - 1
        if video_info.seconds - 2 > most * fps:
            first, last = int(video_info.rate), min(last, int(video_info.length - video_info.rate))
        count = max(1, min(round(fps * video_info.seconds), most))
        return np.unique(np.linspace(first, last, count, dtype=int)).tolist()

    def cut_frames(self, video_info: VideoInfo, frames: Sequence[Any]) -> Payload:
        settings = self.video or self.processor.medium
        resized = frames[0].resize(_resized(*video_info.size, settings.size), int(settings.resample))
        if self.video:
            return resized_frames(self.processor, [resized], (self.tile, self.tile))[0]
        return super().cut_frames(video_info, [resized])

    def cut(self, phase: str, medium: Any) -> Sequence[Payload]:
        (tiles,) = processed(self.processor.medium, [medium], do_pad=False)
        if len(tiles) != (expected := math.prod(self._grid(*medium.size)) + 1):
            raise RowError(f"the processor cut an image into {len(tiles)} tiles instead of {expected}")
        return [np.asarray(tile, np.uint8) for tile in tiles]

    def scaled_size(self, phase: str, size: tuple[int, int]) -> tuple[int, int]:
        rows, columns = self._grid(*size)
        return max(columns, 1) * self.tile, max(rows, 1) * self.tile

    def cut_scaled(self, phase: str, image: Any) -> Sequence[Payload]:
        return grid_and_overview(image, self.tile)

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        """The (rows, columns) that the processor will cut, or (0, 0) for an image that stays whole.

        Its own `get_number_of_image_patches` ignores `do_resize` and skips a rounding step.
        """
        settings = self.processor.medium
        if not settings.do_image_splitting:
            return 0, 0
        if settings.do_resize:
            width, height = _resized(width, height, settings.size)
        width, height = _with_longest_edge(
            width, height, self.tile * math.ceil(max(width, height) / self.tile)
        )
        grid = math.ceil(height / self.tile), math.ceil(width / self.tile)
        return (0, 0) if grid == (1, 1) else grid


def _resized(width: int, height: int, size: Any) -> tuple[int, int]:
    if not (edge := size.get("longest_edge")):
        return size["width"], size["height"]
    scaled_width, scaled_height = _with_longest_edge(width, height, edge)
    if width >= height:
        width, height = edge, max(scaled_height + scaled_height % 2, 1)
    else:
        width, height = max(scaled_width + scaled_width % 2, 1), edge
    if max(width, height) > _LONGEST_EDGE:
        width, height = _with_longest_edge(width, height, _LONGEST_EDGE)
    return max(width, 1), max(height, 1)


def _with_longest_edge(width: int, height: int, edge: int) -> tuple[int, int]:
    aspect = width / height
    return (edge, int(edge / aspect)) if width >= height else (int(edge * aspect), edge)
