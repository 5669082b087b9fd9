"""From a recipe's `model` section to the family that implements it."""

import os.path
from pathlib import Path

from plait.core.errors import PlaitError
from plait.models.composed.composition import Composition
from plait.models.composed.config import ComposedConfig
from plait.models.decoder import BACKBONE_TYPES, refuse_experts
from plait.models.families import families, load_family
from plait.models.interface import ModelSource
from plait.models.weights.hub import Origin
from plait.recipe import ModelSettings


def open_model(settings: ModelSettings, key: str = "model.pretrained") -> ModelSource:
    """`key` is what messages call `settings.pretrained`."""
    base = _open_base(settings, key)
    if settings.lora is None:
        return base
    from plait.models.lora.adapters import LoraSource  # peft takes a while to import.

    return LoraSource(base, settings)


def _open_base(settings: ModelSettings, key: str) -> ModelSource:
    if settings.inline:
        raise PlaitError(
            f"{settings.inline[0]} has only dimensions, which serve to plan and simulate; "
            "give it a hub name or a folder"
        )
    if settings.pretrained is None:
        return Composition.around_backbone(settings)
    origin = Origin(key, settings.pretrained)
    _refuse_output_folder(origin)
    config = origin.config()
    if isinstance(config, ComposedConfig):
        return Composition.continued(origin, config, settings)
    if family := load_family(config.model_type):
        return family(origin, config, settings)
    refuse_experts(config, origin)
    is_backbone = config.model_type in BACKBONE_TYPES
    advice = "; a language model goes in a recipe's model.backbone" if is_backbone else ""
    raise origin.error(
        f"is a {config.model_type} model; plait supports {', '.join(families())}, such as "
        f"HuggingFaceTB/SmolVLM-256M-Instruct, and the models that it has composed{advice}"
    )


def _refuse_output_folder(origin: Origin) -> None:
    folder = Path(origin.name)
    # Unlike Path.exists, lexists never raises for a folder that cannot be read.
    if os.path.lexists(folder / "config.json"):
        return
    if os.path.lexists(folder / "model" / "config.json"):
        raise origin.error(f"is a run's output folder; name its model, {folder / 'model'}")
    if os.path.lexists(folder / "recipe.yaml"):
        raise origin.error(
            "has a recipe.yaml but no model/, so its run has not finished; train it to the end"
        )
