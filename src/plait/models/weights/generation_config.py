"""Makes generation stop at the tokens with which training ends answers."""

import json
from collections.abc import Sequence
from pathlib import Path

from transformers.utils import GENERATION_CONFIG_NAME


def with_ends(eos_token_id: int | Sequence[int] | None, end_ids: Sequence[int]) -> int | list[int] | None:
    """A generation config's `eos_token_id`, with those of `end_ids` that it lacks."""
    known = [eos_token_id] if isinstance(eos_token_id, int) else eos_token_id or []
    ids = list(dict.fromkeys([*known, *end_ids]))
    return ids[0] if len(ids) == 1 else ids or None


def save_ends(model: Path, end_ids: Sequence[int]) -> None:
    """Add the end tokens to the generation config in a model's folder."""
    file = model / GENERATION_CONFIG_NAME
    config = json.loads(file.read_bytes()) if file.exists() else {}
    config["eos_token_id"] = with_ends(config.get("eos_token_id"), end_ids)
    # With this mark, transformers may make the config anew from config.json, which lacks them.
    config.pop("_from_model_config", None)
    file.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")
