"""A checkpoint's config files, as plain JSON."""

import json
from dataclasses import fields
from typing import Any

from transformers import PreTrainedConfig

from plait.models.weights.hub import Origin

Json = dict[str, Any]

# Models read these although their config classes do not declare them.
_UNDECLARED = {"model_type", "head_dim"}


def tower_config(config: Any) -> Json:
    """What defines the architecture, without the labels, paths and leftovers of the run that saved it."""
    own = {field.name for field in fields(config)} - {field.name for field in fields(PreTrainedConfig)}
    kept = {
        key: value
        for key, value in config.to_dict().items()
        if key in own | _UNDECLARED and not key.endswith("suppress_tokens")
    }
    return json.loads(json.dumps(kept))


def read_preprocessor_config(origin: Origin) -> Json:
    """Empty if there is none. A whole processor saves it as a section of its own file, which wins."""
    processor = origin.json("processor_config.json")
    section = processor.get("image_processor") or processor.get("feature_extractor")
    saved = dict(section or origin.json("preprocessor_config.json"))
    return {key: value for key, value in saved.items() if value is not None}
