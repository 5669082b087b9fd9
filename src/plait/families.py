"""What a package needs to add a model family of its own. docs/reference/families.md walks through one."""

from plait.conformance.checks import check_family
from plait.core.parts import PartSize, projector_size
from plait.core.sample.boxes import BoxConvention
from plait.models.decoder import LlamaBackbone, llama_size
from plait.models.inputs import Activations, ItemInputs, TextInputs
from plait.models.interface import Model, Part
from plait.models.pretrained import Family
from plait.models.processing.placeholders import Piece, Spelled, SpellingPreprocessor
from plait.models.tiled import PlainProjector, TilePreprocessor, TileTower, pixel_values, tile_tower_size

__all__ = [
    "Activations",
    "BoxConvention",
    "Family",
    "ItemInputs",
    "LlamaBackbone",
    "Model",
    "Part",
    "PartSize",
    "Piece",
    "PlainProjector",
    "Spelled",
    "SpellingPreprocessor",
    "TextInputs",
    "TilePreprocessor",
    "TileTower",
    "check_family",
    "llama_size",
    "pixel_values",
    "projector_size",
    "tile_tower_size",
]
