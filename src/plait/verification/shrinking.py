"""A model with the same architecture, heads, tokenizer and processor, but narrow, shallow and random."""

import math
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch

from plait.core.parts import AUDIO, BACKBONE, GENERATORS, VISION
from plait.models.composed.composition import Composition
from plait.models.composed.config import ComposedConfig
from plait.models.composed.model import ComposedModel
from plait.models.composed.vocabulary import load_tokenizer
from plait.models.pretrained import Family
from plait.models.registry import open_model
from plait.models.weights.hub import quiet_transformers
from plait.recipe import ModelSettings

Json = dict[str, Any]

_HEAD = 8
_HEADS = ("num_attention_heads", "num_heads", "encoder_attention_heads")
_DEPTHS = ("num_hidden_layers", "depth", "encoder_layers")
_TOWERS = {VISION: "vision_config", AUDIO: "audio_config"}
_BLOCKS = {"unet": (32, 8), "vae": (8, 4)}
"""The channels and the GroupNorm groups in the generator's blocks."""


def save_shrunken(settings: ModelSettings, stages: Mapping[str, int], folder: Path) -> ModelSettings:
    """Each phase keeps enough blocks for its `stages`. No weight of the real model is read."""
    source = open_model(replace(settings, lora=None))
    with torch.random.fork_rng(devices=[]), quiet_transformers():
        torch.manual_seed(0)
        if isinstance(source, Composition):
            module = ComposedModel(_composed(source.config, stages))
            # Once saved, its projectors are no longer new.
            lora = settings.lora and replace(settings.lora, also_train=tuple(settings.fully_trained))
            shrunken = ModelSettings(
                str(folder), freeze=settings.freeze, lora=lora, train_new=settings.train_new
            )
        else:
            assert isinstance(source, Family)
            module = source.model_class()(_released(source.config, stages))
            shrunken = replace(settings, pretrained=str(folder))
        # Some begin at zero, where a wrong use of them would not show.
        for name, weight in module.float().named_parameters():
            spread = weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.1
            weight.data.normal_(weight.ndim == 1 and name.endswith("weight"), spread)
        folder.mkdir()
        source.save_processor(folder)
        if isinstance(source, Composition):
            # The new tokens are left out, so that they are new to the trial too.
            load_tokenizer(source.base, settings.chat_template).save_pretrained(folder)
        module.save_pretrained(folder)
    return shrunken


def _released(config: Any, stages: Mapping[str, int]) -> Any:
    values = config.to_dict()
    text = values["text_config"] = _transformer(values["text_config"], stages[BACKBONE])
    for phase in _TOWERS.keys() & stages.keys():
        # It gets one more block, since some take their features before the last block.
        tower = values[_TOWERS[phase]] = _transformer(values[_TOWERS[phase]], stages[phase] + 1)
        # Qwen's towers end in their projectors.
        output = "hidden_size" if "embed_dim" in tower else "out_hidden_size"
        _change(tower, {output: text["hidden_size"]})
        if taps := tower.get("deepstack_visual_indexes"):
            tower["deepstack_visual_indexes"] = [
                *range(min(len(taps), tower["depth"], text["num_hidden_layers"]))
            ]
    return type(config).from_dict(values)


def _composed(config: ComposedConfig, stages: Mapping[str, int]) -> ComposedConfig:
    pieces = deepcopy(config.pieces)
    for phase, piece in pieces.items():
        if phase not in GENERATORS:
            piece["config"] = _transformer(piece["config"], stages[phase])
            continue
        for name, (channels, groups) in _BLOCKS.items():
            widths = [channels] * len(piece[name]["block_out_channels"])
            piece[name] |= {"block_out_channels": widths, "norm_num_groups": groups, "layers_per_block": 1}
        piece["unet"] |= {"cross_attention_dim": 32, "attention_head_dim": 2, "dropout": 0.0}
    return ComposedConfig(_transformer(config.language_model, stages[BACKBONE]), pieces, config.token_ids)


def _transformer(real: Json, stages: int) -> Json:
    config = deepcopy(real)
    width = _HEAD * next(config[key] for key in _HEADS if key in config)
    depth = min(max(stages, 2), next(config[key] for key in _DEPTHS if key in config))
    _change(config, dict.fromkeys(("hidden_size", "embed_dim", "d_model", "output_hidden_size"), width))
    _change(config, dict.fromkeys(("intermediate_size", "encoder_ffn_dim"), 2 * width))
    _change(config, dict.fromkeys(_DEPTHS, depth) | {"head_dim": _HEAD, "fullatt_block_indexes": [depth - 1]})
    _change(config, {key: 0.0 for key in config if "drop" in key and isinstance(config[key], float)})
    _change(config.get("rope_parameters") or {}, {"mrope_section": [2, 1, 1]})
    if kinds := config.get("layer_types"):
        config["layer_types"] = list(islice(cycle(dict.fromkeys(kinds)), depth))
    if groups := config.get("num_conv_pos_embedding_groups"):
        config["num_conv_pos_embedding_groups"] = math.gcd(groups, width)
    # These name blocks that may be gone, and are worked out again.
    return {key: value for key, value in config.items() if not key.endswith(("out_features", "out_indices"))}


def _change(config: Json, values: Json) -> None:
    config.update({key: value for key, value in values.items() if config.get(key) is not None})
