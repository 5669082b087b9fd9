"""wav2vec 2.0, with its norms after each sublayer or, in the "stable" variant, before."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import transformers
from torch import Tensor, nn
from torch.nn.utils import parametrize

from plait.core.parts import PartSize
from plait.core.sample.preprocessor import Payload, Sound
from plait.models.encoders.base import Spec
from plait.models.encoders.configs import Json
from plait.models.encoders.joining import join_runs
from plait.models.encoders.windows import WindowEncoder

_WINDOW_SECONDS = 20  # The longest crop that these models were pretrained on.
_VARIANCE_FLOOR = 1e-7  # The feature extractor's own.


class Wav2Vec2(WindowEncoder):
    """A payload is a window's samples. A clip is normalised as a whole, before it is cut."""

    # Without masking the module has no `masked_spec_embed`, which many checkpoints lack.
    config_overrides: ClassVar = {
        "layerdrop": 0.0,
        "apply_spec_augment": False,
        "mask_time_prob": 0.0,
        "mask_feature_prob": 0.0,
        "add_adapter": False,
    }

    def __init__(self, spec: Spec) -> None:
        config, preprocessing = spec["config"], spec["preprocessing"]
        self.normalise: bool = preprocessing["do_normalize"]
        # In samples: what one token is computed from, and how far apart tokens are.
        self.span = self.stride = 1
        for kernel, stride in zip(config["conv_kernel"], config["conv_stride"], strict=True):
            self.span += (kernel - 1) * self.stride
            self.stride *= stride
        window = preprocessing["window_seconds"] * preprocessing["sampling_rate"]
        super().__init__(spec, width=config["hidden_size"], window=window)
        if self.settings["pad"]:
            raise self.bad_setting(
                "pad", "is for Whisper; wav2vec2 was trained on clips as they are. Remove it."
            )

    @classmethod
    def preprocessing(cls, saved: Json) -> Json:
        return {
            "sampling_rate": int(saved.get("sampling_rate", 16_000)),
            "do_normalize": bool(saved.get("do_normalize", True)),
            "window_seconds": _WINDOW_SECONDS,
        }

    def module_class(self) -> Any:
        return transformers.Wav2Vec2Model

    def blocks(self, module: Any) -> Sequence[nn.Module]:
        return module.encoder.layers

    def stem_size(self, module: Any) -> PartSize:
        weights, activations = [], 0
        for index, layer in enumerate(module.feature_extractor.conv_layers):
            steps_per_token = math.prod(self.config["conv_stride"][index + 1 :])
            weights.append(steps_per_token * layer.conv.weight.numel())
            activations += steps_per_token * layer.conv.out_channels * (2 + hasattr(layer, "layer_norm"))
        projection, positional = module.feature_projection.projection, module.encoder.pos_conv_embed.conv
        return PartSize(
            parameters=0,
            stem_weights=weights[0],
            block_weights=sum(weights[1:]) + projection.weight.numel() + positional.weight.numel(),
            activation_width=activations + projection.in_features + 3 * projection.out_features,
        )

    def tokens_of(self, samples: int) -> int:
        return max(0, samples - self.span) // self.stride + 1

    def cut(self, medium: Sound) -> Sequence[Payload]:
        if self.normalise and len(medium):
            medium = (medium - medium.mean()) / np.sqrt(medium.var() + np.float32(_VARIANCE_FLOOR))
        return [np.pad(window, (0, max(0, self.span - len(window)))) for window in self.windows(medium)]

    def blank(self, tokens: int) -> Payload:
        return np.zeros(self.span + (tokens - 1) * self.stride, dtype=np.float32)

    def embed(self, module: Any, items: Sequence[Tensor]) -> list[Tensor]:
        """One by one, since GroupNorm would see padding and the convolutions would see neighbours."""
        # Or the positional convolution would normalise its weight again for each window.
        with parametrize.cached():
            return [self._embed_window(module, item) for item in items]

    def last_norm(self, module: Any) -> nn.Module:
        return module.encoder.layer_norm if self.config["do_stable_layer_norm"] else nn.Identity()

    def features(self, module: Any, item: Tensor) -> Tensor:
        return join_runs(module(item[None].to(module.dtype)).last_hidden_state[0], self.merged)

    def _embed_window(self, module: Any, item: Tensor) -> Tensor:
        hidden = item.to(module.feature_projection.projection.weight.dtype)[None, None]
        # Not the extractor's own `forward`: it makes its input require a gradient, even when frozen.
        for layer in module.feature_extractor.conv_layers:
            hidden = layer(hidden)
        hidden, _ = module.feature_projection(hidden.transpose(1, 2))
        hidden = hidden + module.encoder.pos_conv_embed(hidden)
        if not self.config["do_stable_layer_norm"]:
            hidden = module.encoder.layer_norm(hidden)
        return module.encoder.dropout(hidden).squeeze(0)
