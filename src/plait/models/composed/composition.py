"""Putting a model together from a recipe's pieces, or from an earlier stage and what the recipe changes."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from torch import Tensor, nn

from plait.core.errors import PlaitError
from plait.core.parts import AUDIO, BACKBONE, GENERATORS, IMAGE_GENERATOR, VISION, PartSize, projector_of
from plait.core.sample.preprocessor import Sample
from plait.models.composed.config import ComposedConfig
from plait.models.composed.model import ARGUMENT_OF_PHASE, ComposedModel, make_projectors
from plait.models.composed.preprocessor import ComposedPreprocessor, chat_tokenizer
from plait.models.composed.projector import ConditionPart, ProjectorPart, seeded
from plait.models.composed.vocabulary import END, add_tokens, embed_new_tokens, load_tokenizer
from plait.models.decoder import LlamaBackbone, check_backbone, llama_size
from plait.models.diffusion import describe_diffusion
from plait.models.encoders import Spec, describe_encoder
from plait.models.interface import Model, Part
from plait.models.lora.new_tokens import all_but_new_rows, separate_new_rows
from plait.models.weights.hub import Origin, quiet_transformers
from plait.models.weights.lazy_model import LazyModel
from plait.recipe import (
    PIECE_KEYS,
    AudioSettings,
    EncoderSettings,
    GeneratorSettings,
    ImageGeneratorSettings,
    ModelSettings,
    PieceSettings,
    VisionSettings,
)


class Composition:
    def __init__(
        self,
        base: Origin,
        base_config: Any,
        backbone: Any,
        saved: Mapping[str, Spec],
        settings: ModelSettings,
    ) -> None:
        """`base` holds the backbone and the tokenizer, and any `saved` pieces."""
        self.base, self.base_config = base, base_config
        self.added = {
            phase: Origin(PIECE_KEYS[phase], piece.pretrained)
            for phase, piece in settings.pieces.items()
            if piece.pretrained
        }
        self.settings = settings
        self.outline = ComposedConfig(_language_model(backbone), self._gather_pieces(saved, settings))
        """The config but for the new tokens. Sizes need no more, and so no tokenizer."""
        self.encoders, self.generators = self.outline.open_encoders(), self.outline.open_generators()

    @cached_property
    def _completed(self) -> tuple[ComposedConfig, Any, int]:
        """The config, the tokenizer, and the number of tokens that the backbone already knows."""
        tokenizer, config = load_tokenizer(self.base, self.settings.chat_template), deepcopy(self.outline)
        rows = config.language_model["vocab_size"]
        known = min(len(tokenizer), rows)
        config.token_ids = add_tokens(tokenizer, config.pieces) | {END: chat_tokenizer(tokenizer).end_ids}
        config.language_model["vocab_size"] = max(rows, len(tokenizer))
        return config, tokenizer, known

    @property
    def config(self) -> ComposedConfig:
        return self._completed[0]

    @property
    def tokenizer(self) -> Any:
        return self._completed[1]

    @property
    def new_tokens(self) -> range:
        return range(self._completed[2], len(self.tokenizer))

    @property
    def has_tokens_to_learn(self) -> bool:
        """An input's placeholder is never read or said: its features take its place."""
        placeholders = {token for phase in self.encoders for token in self.config.token_ids[phase]}
        return not placeholders.issuperset(self.new_tokens)

    def _gather_pieces(self, saved: Mapping[str, Spec], settings: ModelSettings) -> dict[str, Spec]:
        """The saved pieces and the added ones, with the recipe's settings."""
        pieces = deepcopy(dict(saved)) | {phase: _describe(phase, self.added[phase]) for phase in self.added}
        for phase, piece in settings.pieces.items():
            if phase not in pieces:
                raise self.base.error(f"has no {phase} piece; name one in {PIECE_KEYS[phase]}.pretrained")
            _apply(piece, pieces[phase]["settings"], PIECE_KEYS[phase], trained=phase not in self.added)
        return pieces

    @classmethod
    def around_backbone(cls, settings: ModelSettings) -> Self:
        assert settings.backbone and settings.backbone.pretrained
        origin = Origin(PIECE_KEYS[BACKBONE], settings.backbone.pretrained)
        config = origin.config()
        if isinstance(config, ComposedConfig):
            raise origin.error("is a composed model; to continue from it, name it as model.pretrained")
        check_backbone(config, origin)
        return cls(origin, config, config, {}, settings)

    @classmethod
    def continued(cls, origin: Origin, config: ComposedConfig, settings: ModelSettings) -> Self:
        if settings.processor:
            raise origin.error(
                "is a composed model, which takes no model.processor; "
                "use its pieces' settings, such as model.encoders.vision.max_tiles"
            )
        with origin.reading("config"):
            backbone = config.backbone_config()
        return cls(origin, config, backbone, config.pieces, settings)

    @classmethod
    def sizes_for_width(cls, width: int, settings: ModelSettings) -> Mapping[str, PartSize]:
        """Of the pieces and their projectors, with a stand-in for a backbone that has only dimensions."""
        config = transformers.LlamaConfig(hidden_size=width, num_attention_heads=1, head_dim=2)
        return cls(Origin(PIECE_KEYS[BACKBONE], "its dimensions"), config, config, {}, settings).sizes

    @cached_property
    def sizes(self) -> Mapping[str, PartSize]:
        backbone = self.outline.backbone_config()
        sizes = {BACKBONE: llama_size(backbone, tied=backbone.tie_word_embeddings)}
        with torch.device("meta"):
            projectors = make_projectors(self.outline)
        for phase, encoder in self.encoders.items():
            sizes |= {phase: encoder.size(), projector_of(phase): projectors[phase].size(1 / encoder.merged)}
        for phase, generator in self.generators.items():
            rows_per_token = generator.queries / generator.tokens
            sizes |= {phase: generator.size(), projector_of(phase): projectors[phase].size(rows_per_token)}
        return self.settings.with_new_rows(sizes)

    def resolved(self, settings: ModelSettings) -> ModelSettings:
        def piece(phase: str, kind: type[PieceSettings]) -> Any:
            if phase not in self.config.pieces:
                return None
            name = self.added[phase].name if phase in self.added else None
            settings = self.encoders[phase].settings if phase in self.encoders else None
            return kind(name, **settings or self.config.pieces[phase]["settings"])

        present = {"projectors": bool(self.added), "tokens": self.has_tokens_to_learn}
        wanted: Any = present if settings.train_new is None else settings.train_new
        return replace(
            settings,
            train_new=tuple(each for each in wanted if present[each]),
            encoders=EncoderSettings(piece(VISION, VisionSettings), piece(AUDIO, AudioSettings)),
            generators=GeneratorSettings(piece(IMAGE_GENERATOR, ImageGeneratorSettings)),
        )

    def preprocessor(self) -> ComposedPreprocessor:
        return ComposedPreprocessor(self.config, self.tokenizer)

    def lazy_model(self, seed: int = 0, dtype: torch.dtype = torch.float32) -> LazyModel:
        children: dict[str, nn.Module]
        if isinstance(self.base_config, ComposedConfig):
            base = self.base.weights(ComposedModel, self.base_config, dtype)
            children = dict(base.module.named_children())
        else:
            model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(self.base_config)]
            base = self.base.weights(model_class, self.base_config, dtype)
            children = {BACKBONE: base.module}
        stored = base.stored
        backbone = LazyModel(children[BACKBONE], stored)
        if self.new_tokens:
            embed_new_tokens(backbone, self.config.language_model["vocab_size"], self.new_tokens, seed)
        if self.resolved(self.settings).trains_new_tokens:
            separate_new_rows(backbone, self.new_tokens)
        for phase, projector in make_projectors(self.config).items():
            if origin := self.added.get(phase):
                projector.initialise(seeded(seed, projector_of(phase)))
                piece = (self.encoders | self.generators)[phase].lazy_model(origin, dtype)
                children |= {phase: piece.module, projector_of(phase): projector.to(dtype)}
                stored |= piece.stored | LazyModel.of_loaded(projector).stored
        with torch.device("meta"), quiet_transformers():
            module = ComposedModel(deepcopy(self.config))
        for name, child in children.items():
            module.add_module(name, child)
        for phase in self.generators:
            module.get_submodule(f"{phase}.vae").requires_grad_(False)
        # Sampling settings that came with the backbone would be lost on saving, so none are kept.
        module.backbone.generation_config = transformers.GenerationConfig()
        return LazyModel(module.eval(), stored)

    def split(self, module: Any) -> Model:
        backbone = module.backbone
        parts: dict[str, Part] = {BACKBONE: LlamaBackbone(backbone.model, backbone.lm_head)}
        if BACKBONE in self.settings.frozen_base:
            parts[BACKBONE].fixed, parts[BACKBONE].has_dropout = all_but_new_rows(backbone), False
        for phase, piece in (self.encoders | self.generators).items():
            parts[phase] = piece.part(module.get_submodule(phase))
            projector_part = ConditionPart if phase in GENERATORS else ProjectorPart
            parts[projector_of(phase)] = projector_part(module.get_submodule(projector_of(phase)))
        weight = sum(generator.loss_weight for generator in self.generators.values())
        return Model(parts, vocabulary=backbone.lm_head, generator_weight=weight)

    def forward_arguments(self, sample: Sample, items: Mapping[str, Sequence[Tensor]]) -> dict[str, Any]:
        return {ARGUMENT_OF_PHASE[phase]: list(listed) for phase, listed in items.items() if listed}

    def save_processor(self, folder: Path) -> None:
        with quiet_transformers():
            self.tokenizer.save_pretrained(folder)


def _language_model(backbone: Any) -> dict[str, Any]:
    return {key: value for key, value in backbone.to_dict().items() if not key.startswith("_")}


def _describe(phase: str, origin: Origin) -> Spec:
    return describe_diffusion(origin) if phase in GENERATORS else describe_encoder(phase, origin)


def _apply(piece: PieceSettings, settings: dict[str, Any], key: str, *, trained: bool) -> None:
    """Whether a setting suits the architecture is checked when the piece is opened."""
    for name, value in asdict(piece).items():
        if value is None or name == "pretrained":
            continue
        if trained and name == "merge" and value != settings[name]:
            raise PlaitError(
                f"{key}.merge is {value}, but the saved projector was trained with {settings[name]}; "
                f"leave it out, or set {key}.pretrained to start this piece afresh"
            )
        settings[name] = value
