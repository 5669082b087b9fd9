"""Gemma 3: a tile through SigLIP, and a decoder with sliding windows, where an image sees all of itself."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from plait.core.errors import PlaitError
from plait.core.parts import BACKBONE, VISION, PartSize, projector_of
from plait.core.sample.preprocessor import Sample
from plait.models.decoder import LlamaBackbone, llama_size
from plait.models.inputs import TextInputs
from plait.models.interface import Model, Part
from plait.models.pretrained import Family
from plait.models.processing.placeholders import Piece, Spelled
from plait.models.processing.processor_files import ProcessorFiles
from plait.models.tiled import PlainProjector, TilePreprocessor, TileTower, pixel_values, tile_tower_size


class Gemma3(Family):
    backbone_types = ("gemma3_text",)

    def complaint(self) -> str | None:
        if getattr(self.config.text_config, "use_bidirectional_attention", False):
            return "attends in both directions, so it cannot learn to predict the next token"
        return None

    @property
    def sizes(self) -> Mapping[str, PartSize]:
        vision, text = self.config.vision_config, self.config.text_config
        matrix, (tokens, rows, _) = vision.hidden_size * text.hidden_size, _piece(self.config)
        return {
            VISION: tile_tower_size(vision),
            projector_of(VISION): PartSize(
                matrix, 0, stem_weights=matrix * rows // tokens, activation_width=vision.hidden_size
            ),
            BACKBONE: llama_size(text, tied=self.config.tie_word_embeddings),
        }

    def make_preprocessor(self) -> TilePreprocessor:
        return GemmaPreprocessor(self.config, self.processor)

    def split(self, module: Any) -> Model:
        tower = module.model.vision_tower
        parts: dict[str, Part] = {
            VISION: TileTower(
                [tower.embeddings], tower.encoder.layers, [tower.post_layernorm], self.processor.medium
            ),
            projector_of(VISION): PlainProjector(module.model.multi_modal_projector),
            BACKBONE: GemmaBackbone(module.model.language_model, module.lm_head),
        }
        return Model(parts, vocabulary=module.lm_head)

    def forward_arguments(self, sample: Sample, items: Mapping[str, Sequence[Tensor]]) -> dict[str, Any]:
        in_images = torch.from_numpy(sample.input_ids == self.config.image_token_id).long()
        return {"token_type_ids": in_images[None], **pixel_values(items[VISION], self.processor.medium)}


def _piece(config: Any) -> Piece:
    vision = config.vision_config
    return Piece((vision.image_size // vision.patch_size) ** 2, config.mm_tokens_per_image)


class GemmaBackbone(LlamaBackbone):
    def __init__(self, decoder: Any, lm_head: Any) -> None:
        # A plain one can be split over a TP group, and its gradient added in place.
        stock = decoder.embed_tokens
        vocabulary, width = stock.weight.shape
        decoder.embed_tokens = nn.Embedding(vocabulary, width, stock.padding_idx, device="meta")
        decoder.embed_tokens.weight = stock.weight
        super().__init__(decoder, lm_head)

    def embed(self, input_ids: Tensor) -> Tensor:
        config = self.decoder.config
        # The image token may lie beyond the vocabulary. Its rows are replaced anyway.
        rows = super().embed(input_ids.clamp(max=config.vocab_size - 1))
        return rows * torch.tensor(config.hidden_size**0.5, dtype=rows.dtype)

    def block_arguments(self, inputs: TextInputs, hidden: Tensor) -> list[dict[str, Any]]:
        kinds = self.decoder.config.layer_types
        packing = replace(inputs.packing(), bidirectional_spans=inputs.item_spans)
        rotations = {
            kind: self.decoder.rotary_emb(hidden, inputs.position_ids[None], kind) for kind in set(kinds)
        }
        return [{"position_embeddings": rotations[kind], "attention_mask": packing} for kind in kinds]

    def after_attention(self, block: Any, hidden: Tensor, attended: Tensor) -> Tensor:
        hidden = hidden + block.post_attention_layernorm(attended)
        return hidden + block.post_feedforward_layernorm(block.mlp(block.pre_feedforward_layernorm(hidden)))


class GemmaPreprocessor(TilePreprocessor):
    def __init__(self, config: Any, processor: ProcessorFiles) -> None:
        tokenizer = processor.tokenizer
        super().__init__(processor, [config.image_token_id], tokenizer.boi_token)
        if processor.medium.do_pan_and_scan:
            raise PlaitError("pan and scan is not supported; set model.processor.do_pan_and_scan=false")
        self.tile, piece = config.vision_config.image_size, _piece(config)
        text = f"\n\n{tokenizer.boi_token}{tokenizer.image_token * piece.rows}{tokenizer.eoi_token}\n\n"
        self.spelled = Spelled(text, [piece])

    def spell_medium(self, extent: tuple[int, int], alone: bool) -> Spelled:
        return self.spelled

    def scaled_size(self, phase: str, size: tuple[int, int]) -> tuple[int, int]:
        return self.tile, self.tile
