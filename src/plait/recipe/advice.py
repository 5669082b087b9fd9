"""What to tell someone who wrote a key that does not exist."""

from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from typing import Any

from plait.recipe.data import DataSettings, SourceSettings
from plait.recipe.pieces import PIECE_KEYS, EncoderSettings, GeneratorSettings
from plait.recipe.schema import is_piece, keys_of
from plait.recipe.settings import Recipe

# Other trainers' names, which are too unlike plait's for fuzzy matching.
_OTHER_TRAINERS_NAMES = {
    "learning_rate": "lr",
    "batch_size": "global_batch",
    "max_grad_norm": "grad_clip",
    "num_train_epochs": "epochs",
    "model_name_or_path": "pretrained",
    "llm": "backbone",
    "language_model": "backbone",
    "vision_tower": "vision",
    "vision_encoder": "vision",
    "audio_encoder": "audio",
    "image_generator": "image",
    "resolution": "size",
}
_OTHER_NAMES_OF_PRETRAINED = ("name", "path", "model")
_OTHER_NAMES_OF_MODALITIES = {
    EncoderSettings: {"image": "vision", "images": "vision", "speech": "audio", "sound": "audio"},
    GeneratorSettings: {"vision": "image", "image_generator": "image", "diffusion": "image"},
}


def nearest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    return next(iter(get_close_matches(word.lower(), list(known), n=1, cutoff=cutoff)), None)


def advise_on_unknown_key(name: str, section: Any, prefix: str) -> str:
    """The key that was probably meant, in this section or in another."""
    siblings, everywhere = keys_of(section), _keys_by_name(prefix)
    if section is DataSettings and name in keys_of(SourceSettings):
        return f"It belongs to a source: write data.path as [{{path: ..., {name}: ...}}]."
    if "." in name and name.rpartition(".")[2] in everywhere:
        return "Nest it under its section: dots are only for overrides."
    if section in _OTHER_NAMES_OF_MODALITIES:
        return _advise_on_modality(name, section, prefix)
    if is_piece(section) and name in _OTHER_NAMES_OF_PRETRAINED:
        return f"Did you mean {prefix}pretrained?"
    if name not in everywhere and (sibling := nearest(name, siblings, cutoff=0.75)):
        return f"Did you mean {prefix}{sibling}?"
    meant = _OTHER_TRAINERS_NAMES.get(name) or nearest(name, everywhere, cutoff=0.7)
    if meant in siblings:
        return f"Did you mean {prefix}{meant}?"
    if meant in everywhere:
        return f"Did you mean {' or '.join(_shallowest(everywhere[meant]))}?"
    guess = f"Did you mean {prefix}{sibling}? " if (sibling := nearest(name, siblings)) else ""
    return f"{guess}The keys here are {', '.join(siblings)}."


def _advise_on_modality(name: str, section: Any, prefix: str) -> str:
    supported = keys_of(section)
    meant = _OTHER_NAMES_OF_MODALITIES[section].get(name) or nearest(name, supported)
    guess = f"Did you mean {prefix}{meant}? " if meant else ""
    return f"{guess}Under {prefix.rstrip('.')}, plait supports {' and '.join(supported)}."


def _keys_by_name(prefix: str) -> dict[str, list[str]]:
    """The dotted keys that one written under `prefix` may stand for, by their last name."""
    section = prefix.partition(".")[0]
    # Under another section, `image` or `size` is no attempt at a piece.
    unrelated = () if section in ("", "model") else tuple(PIECE_KEYS.values())
    if section not in ("", "parallel"):
        unrelated += ("parallel.layout.",)
    unrelated += ("data.",) if section == "model" else ("data.validation.",)
    keys: dict[str, list[str]] = {}
    for key in _dotted_keys(Recipe):
        if not key.startswith(unrelated):
            keys.setdefault(key.rpartition(".")[2], []).append(key)
    return keys


def _shallowest(keys: list[str]) -> list[str]:
    depth = min(key.count(".") for key in keys)
    return [key for key in keys if key.count(".") == depth]


def _dotted_keys(section: Any, prefix: str = "") -> Iterator[str]:
    for name, hint in keys_of(section).items():
        yield prefix + name
        yield from _dotted_keys(hint, f"{prefix}{name}.")
