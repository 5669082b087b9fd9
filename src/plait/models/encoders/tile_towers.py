"""SigLIP, CLIP, ViT and DINOv2, which differ only around their blocks."""

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import torch
import transformers
from PIL.Image import Resampling
from torch import Tensor, nn
from transformers.utils import constants

from plait.models.encoders.configs import Json
from plait.models.encoders.tiles import TileEncoder


class Siglip(TileEncoder):
    """Also SigLIP 2 at a fixed size, which has the same architecture."""

    config_overrides: ClassVar = {"vision_use_head": False}

    @property
    def leading_tokens(self) -> int:
        return 0

    def module_class(self) -> Any:
        return transformers.SiglipVisionModel

    def patch_convolution(self, module: Any) -> nn.Conv2d:
        return module.embeddings.patch_embedding

    def embed(self, module: Any, patches: Tensor) -> Tensor:
        return patches + module.embeddings.position_embedding.weight

    def blocks(self, module: Any) -> Sequence[nn.Module]:
        return module.encoder.layers

    def last_norm(self, module: Any) -> nn.Module:
        return module.post_layernorm


class Clip(TileEncoder):
    usual_mean = constants.OPENAI_CLIP_MEAN
    usual_deviation = constants.OPENAI_CLIP_STD

    def module_class(self) -> Any:
        return transformers.CLIPVisionModel

    def patch_convolution(self, module: Any) -> nn.Conv2d:
        return module.embeddings.patch_embedding

    def embed(self, module: Any, patches: Tensor) -> Tensor:
        tokens = _led_by(module.embeddings.class_embedding, patches)
        return module.pre_layrnorm(tokens + module.embeddings.position_embedding.weight)

    def blocks(self, module: Any) -> Sequence[nn.Module]:
        return module.encoder.layers

    def last_norm(self, module: Any) -> nn.Module:
        return nn.Identity()

    def fixed(self, module: Any) -> Iterable[nn.Parameter]:
        """CLIP's last norm is for its class token alone."""
        return module.post_layernorm.parameters()


class Vit(TileEncoder):
    module_options: ClassVar = {"add_pooling_layer": False}
    usual_resampling = Resampling.BILINEAR

    def module_class(self) -> Any:
        return transformers.ViTModel

    def patch_convolution(self, module: Any) -> nn.Conv2d:
        return module.embeddings.patch_embeddings.projection

    def embed(self, module: Any, patches: Tensor) -> Tensor:
        embeddings = module.embeddings
        return embeddings.dropout(_led_by(embeddings.cls_token, patches) + embeddings.position_embeddings)

    def blocks(self, module: Any) -> Sequence[nn.Module]:
        return module.layers

    def last_norm(self, module: Any) -> nn.Module:
        return module.layernorm


class Dinov2(TileEncoder):
    """Its tile is its processor's crop, to which the model interpolates its positions."""

    usual_mean = constants.IMAGENET_DEFAULT_MEAN
    usual_deviation = constants.IMAGENET_DEFAULT_STD
    # In transformers 5.17 its blocks take no mask.
    block_arguments: ClassVar[Json] = {}

    @classmethod
    def preprocessing(cls, saved: Json) -> Json:
        crop = saved.get("crop_size", 224)
        side = min(crop.values()) if isinstance(crop, dict) else crop
        return {**super().preprocessing(saved), "crop_size": int(side)}

    def module_class(self) -> Any:
        return transformers.Dinov2Model

    def patch_convolution(self, module: Any) -> nn.Conv2d:
        return module.embeddings.patch_embeddings.projection

    def embed(self, module: Any, patches: Tensor) -> Tensor:
        embeddings = module.embeddings
        tokens = _led_by(embeddings.cls_token, patches)
        tokens = tokens + embeddings.interpolate_pos_encoding(tokens, self.tile, self.tile)
        if self.leading_tokens > 1:
            tokens = torch.cat([tokens[:, :1], _led_by(embeddings.register_tokens, tokens[:, 1:])], dim=1)
        return embeddings.dropout(tokens)

    def blocks(self, module: Any) -> Sequence[nn.Module]:
        return module.encoder.layer

    def last_norm(self, module: Any) -> nn.Module:
        return module.layernorm

    def fixed(self, module: Any) -> Iterable[nn.Parameter]:
        return [tensor for name, tensor in module.embeddings.named_parameters() if name == "mask_token"]


class Dinov2WithRegisters(Dinov2):
    @property
    def leading_tokens(self) -> int:
        return 1 + self.config["num_register_tokens"]

    def module_class(self) -> Any:
        return transformers.Dinov2WithRegistersModel


def _led_by(learned: Tensor, tokens: Tensor) -> Tensor:
    images, _, width = tokens.shape
    return torch.cat([learned.view(1, -1, width).expand(images, -1, -1), tokens], dim=1)
