"""What the families that transformers ships whole have in common: a processor, loading and saving."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor

from plait.core.errors import PlaitError, RowError
from plait.core.parts import AUDIO, VISION, PartSize
from plait.core.sample.preprocessor import Preprocessor, Sample
from plait.models.decoder import BACKBONE_TYPES, check_backbone
from plait.models.interface import Model
from plait.models.processing.processor_files import ProcessorFiles
from plait.models.tiled import TilePreprocessor
from plait.models.weights.hub import Origin
from plait.models.weights.lazy_model import LazyModel
from plait.recipe import PIECE_KEYS, ModelSettings


class Family(ABC):
    """A model of one `model_type`, opened as far as its `config`."""

    encoder: ClassVar[str] = VISION
    processor_defaults: ClassVar[dict[str, Any]] = {}
    """The settings of its processor that are not its image processor's."""
    backbone_types: ClassVar[Sequence[str]] = BACKBONE_TYPES
    """The language models that its `split` can take."""
    has_tokens_to_learn = False

    def __init__(self, origin: Origin, config: Any, settings: ModelSettings) -> None:
        if settings.pieces:
            key = PIECE_KEYS[next(iter(settings.pieces))]
            raise origin.error(
                f"is a whole {config.model_type} model, which takes no {key}; "
                "remove that, or compose a model around model.backbone"
            )
        check_backbone(config.get_text_config(), origin, self.backbone_types, whole=config)
        self._origin, self.config, self._settings = origin, config, settings
        if complaint := self.complaint():
            raise origin.error(complaint)

    @property
    @abstractmethod
    def sizes(self) -> Mapping[str, PartSize]:
        """Each part's size, worked out from the config alone."""

    @abstractmethod
    def make_preprocessor(self) -> Preprocessor: ...

    @abstractmethod
    def split(self, module: Any) -> Model: ...

    @abstractmethod
    def forward_arguments(self, sample: Sample, items: Mapping[str, Sequence[Tensor]]) -> dict[str, Any]: ...

    def complaint(self) -> str | None:
        """Why this config cannot be trained exactly, as the rest of a sentence about the model."""
        return None

    def model_class(self) -> Any:
        return transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(self.config)]

    def default_template(self) -> str | None:
        return None

    @cached_property
    def processor(self) -> ProcessorFiles:
        return ProcessorFiles(
            self._origin,
            self._settings,
            self.processor_defaults,
            is_audio=self.encoder == AUDIO,
            template=self.default_template(),
        )

    @property
    def tokenizer(self) -> Any:
        return self.processor.tokenizer

    def resolved(self, settings: ModelSettings) -> ModelSettings:
        return settings

    def preprocessor(self) -> Preprocessor:
        # Tried once here, or a bad setting would show as every row being rejected.
        self.processor.refuse_ignored()
        try:
            made = self.make_preprocessor()
            is_audio = self.encoder == AUDIO
            pieces = made.cut(
                self.encoder,
                np.zeros(made.sampling_rate, np.float32) if is_audio else Image.new("RGB", (64, 48)),
            )
        except (RowError, TypeError, KeyError, AttributeError) as error:
            plain = "sound" if self.encoder == AUDIO else "image"
            raise PlaitError(f"model.processor: these settings fail on a plain {plain} ({error})") from error
        if isinstance(made, TilePreprocessor) and (size := pieces[0].shape[-2:]) != (made.tile, made.tile):
            raise PlaitError(
                f"model.processor: these settings give tiles of {size[1]}x{size[0]} pixels, "
                f"but the model takes {made.tile}x{made.tile}"
            )
        return made

    def lazy_model(self, seed: int = 0, dtype: torch.dtype = torch.float32) -> LazyModel:
        return self._origin.weights(self.model_class(), self.config, dtype)

    def save_processor(self, folder: Path) -> None:
        """With the base's own config, since other tools may not know the form that transformers writes."""
        self.processor.save(folder)
        (folder / "config.json").write_text(
            json.dumps(_in_fp32(self._origin.json("config.json")), indent=2) + "\n"
        )


def _in_fp32(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: "float32"
        if key in ("dtype", "torch_dtype")
        else _in_fp32(value)
        if isinstance(value, dict)
        else value
        for key, value in config.items()
    }
