"""The encoders that a composed model is made from."""

from collections.abc import Mapping

from plait.core.errors import PlaitError
from plait.core.parts import AUDIO, VISION
from plait.models.encoders.base import Encoder, Spec
from plait.models.encoders.configs import read_preprocessor_config, tower_config
from plait.models.encoders.naflex import NaFlex
from plait.models.encoders.tile_towers import Clip, Dinov2, Dinov2WithRegisters, Siglip, Vit
from plait.models.encoders.wav2vec2 import Wav2Vec2
from plait.models.encoders.whisper import Whisper
from plait.models.weights.hub import Origin

__all__ = ["Encoder", "Spec", "describe_encoder", "open_encoder"]

# By the model type of the tower's own config.
_ARCHITECTURES: Mapping[str, type[Encoder]] = {
    "siglip_vision_model": Siglip,
    "siglip2_vision_model": NaFlex,
    "clip_vision_model": Clip,
    "vit": Vit,
    "dinov2": Dinov2,
    "dinov2_with_registers": Dinov2WithRegisters,
    "whisper": Whisper,
    "wav2vec2": Wav2Vec2,
}
_WITH_TEXT_TOWER = ("siglip", "siglip2", "clip")
_EXAMPLES = {VISION: "google/siglip-base-patch16-224", AUDIO: "openai/whisper-tiny"}


def describe_encoder(phase: str, origin: Origin) -> Spec:
    """A checkpoint's encoder with default settings. Reads no weights."""
    whole = origin.config()
    config = whole.vision_config if whole.model_type in _WITH_TEXT_TOWER else whole
    supported = {name: kind for name, kind in _ARCHITECTURES.items() if kind.phase == phase}
    if config.model_type not in supported:
        names = ", ".join(name.removesuffix("_vision_model") for name in supported)
        raise origin.error(
            f"is a {whole.model_type} model; the {phase} encoders that plait supports are {names}, "
            f"such as {_EXAMPLES[phase]}"
        )
    kind = supported[config.model_type]
    described = tower_config(config) | kind.config_overrides
    with origin.reading("preprocessor config", "Repair it, or remove it to use the usual defaults."):
        preprocessing = kind.preprocessing(read_preprocessor_config(origin))
    if complaint := kind.complaint(described, preprocessing):
        raise origin.error(complaint)
    return {"config": described, "preprocessing": preprocessing, "settings": kind.first_settings(described)}


def open_encoder(spec: Spec) -> Encoder:
    if (model_type := spec["config"]["model_type"]) not in _ARCHITECTURES:
        raise PlaitError(
            f"model.pretrained has a {model_type} encoder, which this version of plait lacks; upgrade plait"
        )
    return _ARCHITECTURES[model_type](spec)
