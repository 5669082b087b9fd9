"""Tiny seeded encoders, saved the way real ones are published: whole, with their heads and text towers.

A tile is 16 pixels a side in 4 x 4 patches; DINOv2's is 20, in 5 x 5. Sound is at 16 kHz with 320 samples
to a token, and Whisper's window is 1 s.
"""

import json
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

from plait.core.parts import AUDIO, VISION
from plait.models.encoders import describe_encoder, open_encoder
from plait.models.weights.hub import Origin, quiet_transformers
from plait.recipe.pieces import PIECE_KEYS

VISION_KINDS = ("siglip", "siglip2", "clip", "vit", "dinov2", "dinov2_registers")
AUDIO_KINDS = ("whisper", "wav2vec2", "wav2vec2_stable")
KINDS = VISION_KINDS + AUDIO_KINDS

_BLOCKS = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
_TOWER = {**_BLOCKS, "intermediate_size": 24}
_TILE = {"image_size": 16, "patch_size": 4}
_TOKEN_IDS = {"vocab_size": 8, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_TEXT = {**_TOWER, **_TOKEN_IDS, "max_position_embeddings": 4}
# Different in each channel, so that mixing them up shows.
_PIXELS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25], "resample": 3}
_SQUARE = {"height": 16, "width": 16}


def save_encoder(kind: str, folder: Path) -> Path:
    with torch.random.fork_rng(devices=[]), torch.no_grad(), quiet_transformers():
        torch.manual_seed(KINDS.index(kind))
        model, preprocessor = _MAKERS[kind]()
        # Biases start at zero and norms at one, which would hide a missing one.
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
        model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(preprocessor))
    return folder


def _siglip():
    config = transformers.SiglipConfig(text_config=_TEXT, vision_config={**_TOWER, **_TILE})
    preprocessor = {"image_processor_type": "SiglipImageProcessor", "size": _SQUARE, **_PIXELS}
    return transformers.SiglipModel(config), preprocessor


def _siglip2():
    vision = {**_TOWER, "patch_size": 4, "num_patches": 16}
    config = transformers.Siglip2Config(text_config=_TEXT, vision_config=vision)
    preprocessor = {"image_processor_type": "Siglip2ImageProcessor", "patch_size": 4, **_PIXELS}
    return transformers.Siglip2Model(config), preprocessor


def _clip():
    config = transformers.CLIPConfig(text_config=_TEXT, vision_config={**_TOWER, **_TILE}, projection_dim=8)
    sizes = {"size": {"shortest_edge": 16}, "crop_size": _SQUARE}
    return transformers.CLIPModel(config), {"image_processor_type": "CLIPImageProcessor", **sizes, **_PIXELS}


def _vit():
    model = transformers.ViTForImageClassification(transformers.ViTConfig(**_TOWER, **_TILE))
    return model, {"image_processor_type": "ViTImageProcessor", "size": _SQUARE, **_PIXELS}


def _dinov2(model_class, **settings):
    config = model_class.config_class(**_BLOCKS, image_size=28, patch_size=4, mlp_ratio=2, **settings)
    sizes = {"size": {"shortest_edge": 20}, "crop_size": {"height": 20, "width": 20}}
    return model_class(config), {"image_processor_type": "BitImageProcessor", **sizes, **_PIXELS}


def _whisper():
    config = transformers.WhisperConfig(
        **_TOKEN_IDS,
        decoder_start_token_id=1,
        begin_suppress_tokens=None,
        num_mel_bins=8,
        d_model=16,
        encoder_layers=2,
        encoder_attention_heads=2,
        encoder_ffn_dim=24,
        decoder_layers=1,
        decoder_attention_heads=2,
        decoder_ffn_dim=8,
        max_source_positions=50,
        max_target_positions=4,
    )
    extractor = transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=1)
    return transformers.WhisperForConditionalGeneration(config), extractor.to_dict()


def _wav2vec2(**settings):
    """LayerDrop and SpecAugment keep their stock rates: switching them off is plait's job."""
    dropouts = ("hidden_dropout", "activation_dropout", "attention_dropout", "feat_proj_dropout")
    config = transformers.Wav2Vec2Config(
        **_TOWER,
        **_TOKEN_IDS,
        **dict.fromkeys(dropouts, 0.0),
        conv_dim=(8, 8, 8),
        conv_kernel=(20, 8, 4),
        conv_stride=(10, 8, 4),
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
        **settings,
    )
    return transformers.Wav2Vec2ForCTC(config), transformers.Wav2Vec2FeatureExtractor().to_dict()


_MAKERS = {
    "siglip": _siglip,
    "siglip2": _siglip2,
    "clip": _clip,
    "vit": _vit,
    "dinov2": lambda: _dinov2(transformers.Dinov2Model),
    "dinov2_registers": lambda: _dinov2(
        transformers.Dinov2WithRegistersModel, num_register_tokens=2, use_swiglu_ffn=True
    ),
    "whisper": _whisper,
    "wav2vec2": _wav2vec2,
    "wav2vec2_stable": lambda: _wav2vec2(
        do_stable_layer_norm=True, feat_extract_norm="layer", conv_bias=True
    ),
}


def described(kind, name, **settings):
    """The spec of a checkpoint, and its origin."""
    phase = AUDIO if kind in AUDIO_KINDS else VISION
    origin = Origin(PIECE_KEYS[phase], str(name))
    spec = describe_encoder(phase, origin)
    spec["settings"].update(settings)
    return spec, origin


def opened(kind, name, **settings):
    """The encoder of a checkpoint, and its origin."""
    spec, origin = described(kind, name, **settings)
    return open_encoder(spec), origin


def noise(extent, seed=0):
    """A picture of this (width, height), or a clip of this many samples."""
    rng = np.random.default_rng(seed)
    if isinstance(extent, int):
        return rng.uniform(-0.5, 0.7, extent).astype(np.float32)
    return Image.fromarray(rng.integers(256, size=(extent[1], extent[0], 3), dtype=np.uint8))


def items_of(encoder, extents):
    media = [noise(extent, seed) for seed, extent in enumerate(extents)]
    return [torch.from_numpy(payload) for medium in media for payload in encoder.cut(medium)]
