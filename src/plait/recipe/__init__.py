"""The recipe: what to train, on what, and how."""

from plait.core.phases import AttentionKernel
from plait.recipe.conflicts import is_consistent
from plait.recipe.data import DataSettings, ImageSettings, SourceSettings, VideoSettings
from plait.recipe.layouts import Layout, LayoutSettings
from plait.recipe.loading import dump_recipe, load_recipe, plain_recipe, redacted_recipe
from plait.recipe.lora import LoraSettings
from plait.recipe.part_checks import check_length, check_parts, check_shapes, stays_random
from plait.recipe.pieces import (
    PIECE_KEYS,
    AudioSettings,
    BackboneSettings,
    EncoderSettings,
    GeneratorSettings,
    ImageGeneratorSettings,
    PieceSettings,
    TransformerSettings,
    VisionSettings,
)
from plait.recipe.settings import (
    CheckpointSettings,
    ModelSettings,
    ParallelSettings,
    Recipe,
    ScheduleSettings,
    TrainSettings,
)

__all__ = [
    "PIECE_KEYS",
    "AttentionKernel",
    "AudioSettings",
    "BackboneSettings",
    "CheckpointSettings",
    "DataSettings",
    "EncoderSettings",
    "GeneratorSettings",
    "ImageGeneratorSettings",
    "ImageSettings",
    "Layout",
    "LayoutSettings",
    "LoraSettings",
    "ModelSettings",
    "ParallelSettings",
    "PieceSettings",
    "Recipe",
    "ScheduleSettings",
    "SourceSettings",
    "TrainSettings",
    "TransformerSettings",
    "VideoSettings",
    "VisionSettings",
    "check_length",
    "check_parts",
    "check_shapes",
    "dump_recipe",
    "is_consistent",
    "load_recipe",
    "plain_recipe",
    "redacted_recipe",
    "stays_random",
]
