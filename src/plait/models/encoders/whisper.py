"""Whisper's encoder. It hears each window padded to 30 s, and the tokens that cover the sound are kept.

With `pad: false` a short window takes only the first positions. That is cheaper, but gives other features.
"""

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, gelu
from transformers import WhisperFeatureExtractor
from transformers.models.whisper.modeling_whisper import WhisperEncoder

from plait.core.arithmetic import ceil_div
from plait.core.parts import PartSize
from plait.core.sample.preprocessor import Payload, Sound
from plait.models.encoders.base import Spec
from plait.models.encoders.configs import Json
from plait.models.encoders.joining import join_runs
from plait.models.encoders.windows import WindowEncoder
from plait.models.weights.hub import Origin
from plait.models.weights.lazy_model import LazyModel

_FRAMES_PER_TOKEN = 2
_USUAL_PREPROCESSING = {"sampling_rate": 16_000, "hop_length": 160, "n_fft": 400}


class Whisper(WindowEncoder):
    """A payload is a window's log-mel spectrogram, (mel bins, frames).

    That of a padded window ends with its first silent frame, since all later ones are the same.
    """

    default_settings: ClassVar = {"merge": 4, "pad": True}
    config_overrides: ClassVar = {"encoder_layerdrop": 0.0, "apply_spec_augment": False}

    def __init__(self, spec: Spec) -> None:
        config = spec["config"]
        self.extractor = WhisperFeatureExtractor(config["num_mel_bins"], **spec["preprocessing"])
        self.token_samples: int = _FRAMES_PER_TOKEN * self.extractor.hop_length
        super().__init__(
            spec, width=config["d_model"], window=config["max_source_positions"] * self.token_samples
        )
        self.frames: int = _FRAMES_PER_TOKEN * config["max_source_positions"]
        fading = ceil_div(self.extractor.n_fft // 2, self.extractor.hop_length)
        self.tail: int = fading + 1 if self.settings["pad"] else 0
        """The frames of a payload after those of its tokens."""

    @classmethod
    def preprocessing(cls, saved: Json) -> Json:
        return {key: int(saved.get(key, usual)) for key, usual in _USUAL_PREPROCESSING.items()}

    def module_class(self) -> Any:
        return WhisperEncoder

    def lazy_model(self, origin: Origin, dtype: torch.dtype = torch.float32) -> LazyModel:
        lazy_model = origin.weights(
            WhisperEncoder, self.stock_config(), dtype, key_mapping={r"^(model\.)?encoder\.": ""}
        )
        lazy_model.module.embed_positions.requires_grad_(False)
        return lazy_model

    def blocks(self, module: Any) -> Sequence[nn.Module]:
        return module.layers

    def fixed(self, module: Any) -> Iterable[nn.Parameter]:
        return module.embed_positions.parameters()

    def stem_size(self, module: Any) -> PartSize:
        width, bins, _ = module.conv1.weight.shape
        return PartSize(
            parameters=0,
            stem_weights=_FRAMES_PER_TOKEN * module.conv1.weight.numel(),
            block_weights=module.conv2.weight.numel(),
            activation_width=_FRAMES_PER_TOKEN * (bins + 2 * width) + width,
        )

    def tokens_of(self, samples: int) -> int:
        return max(1, ceil_div(samples, self.token_samples))

    def computed(self, heard: int) -> int:
        return self.config["max_source_positions"] if self.settings["pad"] else heard

    def cut(self, medium: Sound) -> Sequence[Payload]:
        return [self._log_mel(window) for window in self.windows(medium)]

    def blank(self, tokens: int) -> Payload:
        return np.zeros(
            (self.config["num_mel_bins"], _FRAMES_PER_TOKEN * tokens + self.tail), dtype=np.float32
        )

    def embed(self, module: Any, items: Sequence[Tensor]) -> list[Tensor]:
        positions, windows = module.embed_positions.weight.detach(), []
        for item in map(self._padded, items):
            tokens = gelu(module.conv2(gelu(module.conv1(item.to(module.conv1.weight.dtype))))).T
            windows.append(dropout(tokens + positions[: len(tokens)], module.dropout, module.training))
        return windows

    def last_norm(self, module: Any) -> nn.Module:
        return module.layer_norm

    def features(self, module: Any, item: Tensor) -> Tensor:
        heard, item = (item.shape[1] - self.tail) // _FRAMES_PER_TOKEN, self._padded(item)
        if item.shape[1] == self.frames:
            # The class freezes its positions, but loading or unfreezing a whole model undoes that.
            positions = {"embed_positions.weight": module.embed_positions.weight.detach()}
            features = item[None].to(module.conv1.weight.dtype)
            hidden = torch.func.functional_call(module, positions, (features,)).last_hidden_state
        else:
            # The module's own `forward` refuses anything but a full window.
            hidden = self.embed(module, [item])[0][None]
            for block in module.layers:
                hidden = block(hidden, attention_mask=None)
            hidden = self.last_norm(module)(hidden)
        return join_runs(hidden[0], self.merged)[: ceil_div(heard, self.merged)]

    def _padded(self, item: Tensor) -> Tensor:
        if not self.settings["pad"]:
            return item
        silence = item[:, -1:].expand(-1, max(0, self.frames - item.shape[1]))
        return torch.cat([item[:, : self.frames], silence], dim=1)

    def _log_mel(self, window: Sound) -> Payload:
        tokens = self.tokens_of(len(window))
        # Silence beyond the last frame that overlaps the sound changes nothing, so little is added.
        padded = min(self.window, tokens * self.token_samples + 2 * self.extractor.n_fft)
        features = self.extractor(window, sampling_rate=self.sampling_rate, max_length=padded)
        # At the end of a whole window the tail repeats its last frame, and is not used.
        frames = np.arange(_FRAMES_PER_TOKEN * tokens + self.tail).clip(max=self.frames - 1)
        return features["input_features"][0].take(frames, axis=1)
