"""The released families, by `model_type`: plait's own, and those that installed packages register."""

import pkgutil
from importlib.metadata import entry_points

from plait.core.errors import PlaitError
from plait.models.pretrained import Family

ENTRY_POINTS = "plait.families"
_OWN = {
    "idefics3": "idefics3:Idefics3",
    "smolvlm": "idefics3:Idefics3",
    "qwen2_vl": "qwen_vl:QwenVL",
    "qwen2_5_vl": "qwen_vl:QwenVL",
    "qwen3_vl": "qwen_vl:QwenVL",
    "gemma3": "gemma3:Gemma3",
    "internvl": "internvl:InternVL",
    "llava": "llava:Llava",
    "llava_onevision": "llava_onevision:LlavaOnevision",
    "qwen2_audio": "qwen2_audio:Qwen2Audio",
}


def families() -> dict[str, str]:
    """Where each is. A registered one wins, so that a family which plait gains later displaces nobody's."""
    own = {name: f"{__name__}.{place}" for name, place in _OWN.items()}
    return own | {each.name: each.value for each in entry_points(group=ENTRY_POINTS)}


def load_family(model_type: str) -> type[Family] | None:
    if (place := families().get(model_type)) is None:
        return None
    try:
        family = pkgutil.resolve_name(place)
    except (ImportError, AttributeError, ValueError) as error:
        raise PlaitError(f"the family {model_type} cannot be imported from {place} ({error})") from error
    if not (isinstance(family, type) and issubclass(family, Family)):
        raise PlaitError(f"the family {model_type}, at {place}, is not a subclass of plait.families.Family")
    return family
