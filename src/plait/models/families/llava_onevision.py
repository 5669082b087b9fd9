"""LLaVA-OneVision: LLaVA with a grid of tiles for a lone image, and pooled frames for a video.

Its features are resampled across a grid's tiles, so an item is a whole image. An item's note is an image's
(height, width), or for a frame only whether it is its video's last.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.image_processing_utils import select_best_resolution
from transformers.models.llava_onevision.modeling_llava_onevision import unpad_image

from plait.core.errors import PlaitError
from plait.core.parts import VISION
from plait.core.sample.boxes import WHOLE, Window
from plait.core.sample.preprocessor import Payload, Sample
from plait.core.sample.video_info import VideoInfo
from plait.models.families.llava import LLAVA_BOXES, Llava, centred, tile_piece
from plait.models.inputs import Activations, ItemInputs
from plait.models.interface import Part
from plait.models.processing.pixels import Normalisation, processed
from plait.models.processing.placeholders import Piece, Spelled
from plait.models.processing.processor_files import ProcessorFiles
from plait.models.processing.video import VideoTilePreprocessor
from plait.models.tiled import TilePreprocessor, as_tiles, pixel_values

# Up to this ratio of sides, a grid is left larger than `vision_aspect_ratio` allows.
_SLACK = 1.1


class LlavaOnevision(Llava):
    def make_preprocessor(self) -> TilePreprocessor:
        return AnyResolutionPreprocessor(self.config, self.processor)

    def projector(self, model: Any) -> Part:
        return GridProjector(model, tile_piece(self.config).rows)

    def forward_arguments(self, sample: Sample, items: Mapping[str, Sequence[Tensor]]) -> dict[str, Any]:
        pairs = list(zip(sample.items[VISION], items[VISION], strict=True))
        arguments: dict[str, Any] = {}
        if images := [(item.note, tiles) for item, tiles in pairs if not item.video_info]:
            arguments = pixel_values([tiles for _, tiles in images], self.processor.medium)
            arguments["image_sizes"] = torch.tensor([size for size, _ in images])
            arguments["batch_num_images"] = torch.tensor([len(images)])
        frames = [(item.source, frame) for item, frame in pairs if item.video_info]
        if videos := [
            as_tiles([frame for _, frame in run]) for _, run in groupby(frames, lambda each: each[0])
        ]:
            arguments["pixel_values_videos"] = Normalisation.of(self.processor.medium)(_stacked(videos))
        return arguments


def _stacked(videos: Sequence[Tensor]) -> Tensor:
    if len({len(video) for video in videos}) > 1:
        raise PlaitError(
            "transformers' LLaVA-OneVision takes several videos only if they have equally many frames"
        )
    return torch.stack(list(videos))


class GridProjector(Part[ItemInputs]):
    def __init__(self, model: Any, tile_rows: int) -> None:
        self.model, self.tile_rows = model, tile_rows
        self.newline = nn.ParameterList([model.image_newline])
        super().__init__([model.multi_modal_projector, self.newline])

    def stem(self, inputs: ItemInputs) -> Activations:
        features = self.model.multi_modal_projector(inputs.features[:, -self.tile_rows :])
        pieces = features.split([item.shape[:-3].numel() for item in inputs.items])
        return Activations(torch.cat(list(map(self._rows, pieces, inputs.notes, inputs.backbone_tokens))))

    def _rows(self, tiles: Tensor, note: tuple[int, ...], rows: int) -> Tensor:
        newline, ratio = self.newline[0], self.model.config.vision_aspect_ratio
        if len(note) == 2:
            return self.model.pack_image_features([tiles], [note], newline, ratio)[0][0]
        if note:
            return torch.cat([self.model.apply_pooling(tiles)[0], newline[None][: note[0]]])
        # A blank, which has only to fill its place.
        return tiles[0, :1].expand(rows, -1)


class AnyResolutionPreprocessor(VideoTilePreprocessor):
    """An image is cut both ways: as its overview and grid, and as the one square that it is among others."""

    boxes = LLAVA_BOXES

    def __init__(self, config: Any, processor: ProcessorFiles) -> None:
        fillers = [config.image_token_id, config.video_token_id]
        self.image_token, self.video_token = processor.tokenizer.convert_ids_to_tokens(fillers)
        super().__init__(processor, fillers, self.image_token, self.video_token)
        self.tile, self.piece = config.vision_config.image_size, tile_piece(config)
        self.side, self.resolutions = math.isqrt(self.piece.rows), config.image_grid_pinpoints
        self.most_tiles = int(config.vision_aspect_ratio.removeprefix("anyres_max_"))
        if list(map(list, processor.medium.image_grid_pinpoints)) != list(map(list, self.resolutions)):
            raise TypeError("its image_grid_pinpoints differ from those of the model's config")

    def spell_medium(self, extent: tuple[int, int], alone: bool) -> Spelled:
        size, (tokens, rows, _) = extent[::-1], self.piece
        if not alone:
            return Spelled(self.image_token * (rows + 1), [Piece(tokens, rows + 1, size)], first=1)
        down, across = (side // self.tile for side in select_best_resolution(size, self.resolutions))
        _, height, width = unpad_image(np.empty((0, down * self.side, across * self.side)), size).shape
        if (ratio := math.sqrt(height * width / (self.most_tiles * rows))) > _SLACK:
            height, width = int(height // ratio), int(width // ratio)
        rows += height * (width + 1)
        return Spelled(self.image_token * rows, [Piece(tokens * (1 + down * across), rows, size)])

    def window(self, size: tuple[int, int], alone: bool) -> Window:
        return WHOLE if alone else centred(max(size) / size[0], max(size) / size[1])

    def spell_video(self, video_info: VideoInfo) -> Spelled:
        rows = math.ceil(self.side / 2) ** 2
        ends = [int(frame == video_info.frames[-1]) for frame in video_info.frames]
        pieces = [Piece(self.piece.tokens, rows + last, (last,)) for last in ends]
        return Spelled(self.video_token * (rows * len(pieces) + 1), pieces)

    def cut(self, phase: str, medium: Any) -> Sequence[Payload]:
        # The processor makes squares only where it is given several images.
        ways = [medium], [medium, medium.crop((0, 0, 4, 4))]
        return [np.asarray(processed(self.processor.medium, way, do_pad=False)[0], np.uint8) for way in ways]

    def scaled_size(self, phase: str, size: tuple[int, int]) -> tuple[int, int]:
        """Just within its grid, unless it would then get another."""
        height, width = best = select_best_resolution(size[::-1], self.resolutions)
        shrinking = min(1.0, width / size[0], height / size[1])
        scaled = max(1, round(size[0] * shrinking)), max(1, round(size[1] * shrinking))
        return scaled if select_best_resolution(scaled[::-1], self.resolutions) == best else size

    def blank(self, phase: str, tokens: int) -> Payload:
        return np.zeros((tokens // self.piece.tokens, 3, self.tile, self.tile), np.uint8)
