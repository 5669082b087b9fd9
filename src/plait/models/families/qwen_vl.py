"""Qwen2-VL, Qwen2.5-VL and Qwen3-VL: images at their own size, and positions on three axes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from plait.core.parts import BACKBONE, VISION, PartSize, projector_of
from plait.core.sample.preprocessor import Sample
from plait.models.decoder import LlamaBackbone, llama_size
from plait.models.families.qwen_images import QwenPreprocessor
from plait.models.families.qwen_tower import Mergers, NativeTower, as_patches, taps_of, tower_sizes
from plait.models.inputs import Activations, TextInputs
from plait.models.interface import Model, Part
from plait.models.pretrained import Family
from plait.models.processing.pixels import Normalisation


class QwenVL(Family):
    backbone_types = ("qwen2_vl_text", "qwen2_5_vl_text", "qwen3_vl_text")

    def complaint(self) -> str | None:
        if len(taps := taps_of(self.config.vision_config)) > self.config.text_config.num_hidden_layers:
            return "has more deepstack features than its language model has blocks"
        if taps != sorted(set(taps)) or any(tap >= self.config.vision_config.depth for tap in taps):
            return "has deepstack_visual_indexes that are not ascending blocks of its tower"
        return None

    @property
    def sizes(self) -> Mapping[str, PartSize]:
        vision, text = self.config.vision_config, self.config.text_config
        tower, mergers = tower_sizes(vision, text.hidden_size)
        waiting = tuple(range(1, level + 1) for level in range(len(taps_of(vision))))
        backbone = replace(llama_size(text, tied=self.config.tie_word_embeddings), deepstack=waiting)
        return {VISION: tower, projector_of(VISION): mergers, BACKBONE: backbone}

    def make_preprocessor(self) -> QwenPreprocessor:
        return QwenPreprocessor(self.config, self.processor)

    def split(self, module: Any) -> Model:
        tower, levels = module.model.visual, len(taps_of(self.config.vision_config))
        parts: dict[str, Part] = {
            VISION: NativeTower(tower, self.processor.medium),
            projector_of(VISION): Mergers(tower),
            BACKBONE: QwenBackbone(module.model.language_model, module.lm_head, levels),
        }
        return Model(parts, vocabulary=module.lm_head)

    def forward_arguments(self, sample: Sample, items: Mapping[str, Sequence[Tensor]]) -> dict[str, Any]:
        arguments = QwenPreprocessor.layout_arguments(self.config, sample)
        normalised = Normalisation.of(self.processor.medium)
        for name, from_video in (("pixel_values", False), ("pixel_values_videos", True)):
            pairs = zip(sample.items[VISION], items[VISION], strict=True)
            if chosen := [frames for item, frames in pairs if bool(item.video_info) == from_video]:
                patches = [as_patches(normalised(frames), self.config.vision_config) for frames in chosen]
                arguments[name] = torch.cat(patches)
        return arguments


class QwenBackbone(LlamaBackbone):
    """An item's rows have its embedding and then its deepstack features, one for each of the first blocks."""

    def __init__(self, decoder: Any, lm_head: Any, levels: int) -> None:
        super().__init__(decoder, lm_head)
        self.levels = levels

    def stem(self, inputs: TextInputs) -> Activations:
        if not self.levels:
            return super().stem(inputs)
        # Zeros for text, so that they split over ranks and pass between stages as `hidden` does.
        if (positions := inputs.feature_positions) is None:
            state = super().stem(inputs)
            return replace(state, deepstack=[torch.zeros_like(state.hidden)] * self.levels)
        embedded, *deep = inputs.features.chunk(1 + self.levels, dim=1)
        state = super().stem(replace(inputs, features=embedded))
        zeros = torch.zeros_like(state.hidden)
        return replace(state, deepstack=[zeros.index_copy(1, positions, level[None]) for level in deep])

    def rotation(self, hidden: Tensor, positions: Tensor) -> Any:
        return self.decoder.rotary_emb(hidden, positions.expand(3, -1)[:, None])

    def run_block(self, number: int, block: Callable[..., Tensor], state: Activations) -> Activations:
        state = super().run_block(number, block, state)
        if not state.deepstack:
            return state
        return replace(state, hidden=state.hidden + state.deepstack[0], deepstack=state.deepstack[1:])

    def last_block(self, inputs: TextInputs, state: Activations) -> Tensor:
        hidden = super().last_block(inputs, state)
        return hidden + state.deepstack[0][0, inputs.output_positions] if state.deepstack else hidden
