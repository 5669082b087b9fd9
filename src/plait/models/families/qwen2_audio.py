"""Qwen2-Audio: Whisper's encoder, pooled by two, and a Qwen2. An item is a window, without its padding."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn.functional import dropout, gelu, pad

from plait.core.arithmetic import ceil_div
from plait.core.errors import PlaitError, RowError
from plait.core.parts import AUDIO, BACKBONE, PartSize, projector_of, transformer_size
from plait.core.sample.preprocessor import Payload, Sample, Sound
from plait.kernels.attention.packed import Packing, use_packed_attention
from plait.models.decoder import LlamaBackbone, llama_size
from plait.models.inputs import Activations, ItemInputs
from plait.models.interface import Model, Part
from plait.models.pretrained import Family
from plait.models.processing.placeholders import Piece, Spelled, SpellingPreprocessor
from plait.models.processing.processor_files import ProcessorFiles
from plait.models.tiled import PlainProjector

_OPENING, _FILLER, _CLOSING = "<|audio_bos|>", "<|AUDIO|>", "<|audio_eos|>"


class Qwen2Audio(Family):
    encoder = AUDIO

    def model_class(self) -> Any:
        return transformers.Qwen2AudioForConditionalGeneration

    def default_template(self) -> str | None:
        processor: Any = transformers.Qwen2AudioProcessor
        return processor.default_chat_template.fget(None)

    @property
    def sizes(self) -> Mapping[str, PartSize]:
        audio, text = self.config.audio_config, self.config.text_config
        width, heads = audio.d_model, audio.encoder_attention_heads
        # The weights per token of the stem's two convolutions, and of the projector.
        first, second, matrix = 6 * audio.num_mel_bins * width, 3 * width**2, width * text.hidden_size
        tower = transformer_size(
            audio.encoder_layers, width, audio.encoder_ffn_dim, heads, stem_weights=first
        )
        return {
            AUDIO: replace(
                tower, parameters=tower.parameters + second, block_weights=tower.block_weights + second
            ),
            projector_of(AUDIO): PartSize(matrix, 0, stem_weights=matrix // 2, activation_width=width // 2),
            BACKBONE: llama_size(text, tied=False),
        }

    def make_preprocessor(self) -> SpellingPreprocessor:
        return WindowPreprocessor(self.config, self.processor)

    def split(self, module: Any) -> Model:
        parts: dict[str, Part] = {
            AUDIO: PooledWhisper(module.model.audio_tower),
            projector_of(AUDIO): PlainProjector(module.model.multi_modal_projector),
            BACKBONE: LlamaBackbone(module.model.language_model, module.lm_head),
        }
        return Model(parts, vocabulary=module.lm_head)

    def forward_arguments(self, sample: Sample, items: Mapping[str, Sequence[Tensor]]) -> dict[str, Any]:
        if not items[AUDIO]:
            return {}
        whole = self.processor.medium.nb_max_frames
        heard = torch.tensor([item.note for item in sample.items[AUDIO]])
        return {
            "input_features": torch.stack([pad(item, (0, whole - item.shape[1])) for item in items[AUDIO]]),
            "feature_attention_mask": (torch.arange(whole) < heard).int(),
        }


class PooledWhisper(Part[ItemInputs]):
    def __init__(self, tower: Any) -> None:
        super().__init__([tower], tower.layers, tower.embed_positions.parameters(), [tower.layer_norm])
        use_packed_attention(tower)
        self.tower = tower

    def stem(self, inputs: ItemInputs) -> Activations:
        tower, windows = self.tower, []
        for item, length in zip(inputs.items, inputs.lengths, strict=True):
            tokens = gelu(tower.conv2(gelu(tower.conv1(item.to(tower.conv1.weight.dtype))))).T
            windows.append(tokens[:length] + tower.embed_positions.weight.detach()[:length])
        return self.resume(inputs, dropout(torch.cat(windows), tower.dropout, tower.training))

    def resume(self, inputs: ItemInputs, hidden: Tensor) -> Activations:
        packing = Packing.of(inputs.lengths, hidden.device, causal=False)
        return Activations(hidden[None], {"attention_mask": packing})

    def head(self, inputs: ItemInputs, state: Activations) -> Tensor:
        windows = state.hidden.squeeze(0).split(list(inputs.lengths))
        pairs = torch.cat([window[: len(window) // 2 * 2] for window in windows]).unflatten(0, (-1, 2))
        return self.tower.layer_norm(pairs.mean(dim=1))


class WindowPreprocessor(SpellingPreprocessor):
    """The processor would drop all after a clip's first window. Here the others follow it.

    An item's note is the frames that hold sound. Its payload has the two more that the convolutions reach.
    """

    phases = (AUDIO,)

    def __init__(self, config: Any, processor: ProcessorFiles) -> None:
        super().__init__(processor, [config.audio_token_id], _OPENING + _FILLER + _CLOSING)
        self.extractor, self.sampling_rate = processor.medium, processor.medium.sampling_rate
        made = self.extractor.feature_size, self.extractor.nb_max_frames
        taken = config.audio_config.num_mel_bins, 2 * config.audio_config.max_source_positions
        if made != taken:
            raise PlaitError(
                f"model.processor: these settings give windows of {made[1]} frames of {made[0]} mel bins, "
                f"but the model takes {taken[1]} of {taken[0]}"
            )

    def spell_medium(self, extent: int, alone: bool) -> Spelled:
        if not (pieces := self._pieces(extent)):
            raise RowError(f"a clip of {extent} samples is too short to give this model a token")
        return Spelled(_OPENING + _FILLER * sum(piece.rows for piece in pieces) + _CLOSING, pieces)

    def cut(self, phase: str, medium: Sound) -> Sequence[Payload]:
        window = self.extractor.n_samples
        return [
            self._log_mel(medium[number * window :][:window], piece.tokens)
            for number, piece in enumerate(self._pieces(len(medium)))
        ]

    def blank(self, phase: str, tokens: int) -> Payload:
        return np.zeros((self.extractor.feature_size, 2 * tokens), np.float32)

    def _pieces(self, samples: int) -> list[Piece]:
        window, hop = self.extractor.n_samples, self.extractor.hop_length
        frames = [ceil_div(min(window, samples - start), hop) for start in range(0, samples, window)]
        return [Piece((count + 1) // 2, (count + 1) // 4, (count,)) for count in frames if count > 2]

    def _log_mel(self, sound: Sound, tokens: int) -> Payload:
        extractor, frames = self.extractor, 2 * tokens + 2
        # Silence beyond the last frame that is used changes nothing, so little is added.
        padded = min(extractor.n_samples, frames * extractor.hop_length + 2 * extractor.n_fft)
        features = extractor(sound, sampling_rate=self.sampling_rate, max_length=padded)["input_features"]
        return np.ascontiguousarray(features[0][:, :frames])
