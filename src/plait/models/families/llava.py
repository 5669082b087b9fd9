"""LLaVA: one tile of an image through CLIP or SigLIP, an MLP, and a language model of Llama's build."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from plait.core.parts import BACKBONE, VISION, PartSize, projector_of, projector_size
from plait.core.sample.boxes import BoxConvention, Window
from plait.core.sample.preprocessor import Payload, Sample
from plait.core.sample.video_info import VideoInfo
from plait.models.decoder import LlamaBackbone, llama_size
from plait.models.interface import Model, Part
from plait.models.pretrained import Family
from plait.models.processing.placeholders import Piece, Spelled
from plait.models.processing.processor_files import ProcessorFiles
from plait.models.tiled import PlainProjector, TilePreprocessor, TileTower, pixel_values, tile_tower_size

LLAVA_BOXES = BoxConvention(scale=1, decimals=2, box="[{}, {}, {}, {}]", point="[{}, {}]")
_CLASS_TOKENS = {"clip_vision_model": 1, "siglip_vision_model": 0}


def tile_piece(config: Any) -> Piece:
    vision = config.vision_config
    tokens = (vision.image_size // vision.patch_size) ** 2 + _CLASS_TOKENS[vision.model_type]
    return Piece(tokens, tokens - (config.vision_feature_select_strategy == "default"))


def centred(across: float, down: float) -> Window:
    """A window with these shares of an image's width and height."""
    return (1 - across) / 2, (1 - down) / 2, (1 + across) / 2, (1 + down) / 2


class Llava(Family):
    def complaint(self) -> str | None:
        if (tower := self.config.vision_config.model_type) not in _CLASS_TOKENS:
            return f"has a {tower} tower; plait supports LLaVA with CLIP or SigLIP"
        if not isinstance(self.config.vision_feature_layer, int) or not self._depth:
            return "must take its features after one of its tower's blocks; see its vision_feature_layer"
        return None

    @property
    def sizes(self) -> Mapping[str, PartSize]:
        vision, text = self.config.vision_config, self.config.text_config
        return {
            VISION: tile_tower_size(vision, self._depth),
            projector_of(VISION): projector_size(vision.hidden_size, text.hidden_size, 1),
            BACKBONE: llama_size(text, tied=self.config.tie_word_embeddings),
        }

    def make_preprocessor(self) -> TilePreprocessor:
        return OneTilePreprocessor(self.config, self.processor)

    def split(self, module: Any) -> Model:
        tower = module.model.vision_tower
        stem = [tower.embeddings, *([tower.pre_layrnorm] if hasattr(tower, "pre_layrnorm") else [])]
        parts: dict[str, Part] = {
            VISION: TileTower(stem, tower.encoder.layers[: self._depth], [], self.processor.medium),
            projector_of(VISION): self.projector(module.model),
            BACKBONE: LlamaBackbone(module.model.language_model, module.lm_head),
        }
        return Model(parts, vocabulary=module.lm_head)

    def projector(self, model: Any) -> Part:
        rows = tile_piece(self.config).rows
        return PlainProjector(model.multi_modal_projector, lambda hidden: hidden[:, -rows:])

    def forward_arguments(self, sample: Sample, items: Mapping[str, Sequence[Tensor]]) -> dict[str, Any]:
        return pixel_values(items[VISION], self.processor.medium)

    @property
    def _depth(self) -> int:
        """The blocks that lead to its features."""
        return self.config.vision_feature_layer % (self.config.vision_config.num_hidden_layers + 1)


class OneTilePreprocessor(TilePreprocessor):
    boxes = LLAVA_BOXES

    def __init__(self, config: Any, processor: ProcessorFiles) -> None:
        self.token = processor.tokenizer.convert_ids_to_tokens(config.image_token_id)
        super().__init__(processor, [config.image_token_id], self.token)
        self.tile, self.piece = config.vision_config.image_size, tile_piece(config)

    def spell_medium(self, extent: tuple[int, int], alone: bool) -> Spelled:
        return Spelled(self.token * self.piece.rows, [self.piece])

    def window(self, size: tuple[int, int], alone: bool) -> Window:
        """The processor may pad an image to a square, then resizes it, and may crop its centre."""
        settings = self.processor.medium
        padded = (max(size),) * 2 if settings.do_pad and hasattr(settings, "pad_to_square") else size
        resized: Sequence[float] = padded
        if settings.do_resize and (edge := settings.size.get("shortest_edge")):
            resized = [side * edge / min(padded) for side in padded]
        elif settings.do_resize:
            resized = settings.size.get("width", self.tile), settings.size.get("height", self.tile)
        across, down = (padded[axis] / size[axis] * self.tile / resized[axis] for axis in (0, 1))
        return centred(across, down)

    def cut_frames(self, video_info: VideoInfo, frames: Sequence[Any]) -> Payload:
        return self.cut(VISION, frames[0])[0]

    def scaled_size(self, phase: str, size: tuple[int, int]) -> tuple[int, int]:
        """Of the same shape, since the processor may crop or pad it."""
        settings = self.processor.medium
        edge = max(self.tile, *dict(settings.size).values()) if settings.do_resize else min(size)
        (width, height), shrinking = size, min(1.0, edge / min(size))
        return round(width * shrinking), round(height * shrinking)
