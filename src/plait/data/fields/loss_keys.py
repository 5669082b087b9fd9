"""The keys that say what is learned, and their values: `loss`, `train`, `weight`, `loss_scale` and the like.

Each tool has its own names. A key that looks like one, but whose meaning is not certain, rejects its row.
"""

import math
import re
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from typing import Literal

from plait.core.errors import RowError
from plait.data.files.rows import Row, brief, is_filled, kind_of

Meaning = Literal["learn", "mask", "weight", "detail", "unknown"]

_NAMES: dict[Meaning, tuple[str, ...]] = {
    "learn": (
        *("loss", "has_loss", "with_loss", "compute_loss", "output_with_loss", "loss_mask", "step_loss_mask"),
        *("train", "training", "trainable", "is_trainable", "should_train", "train_on", "supervise", "learn"),
    ),
    "mask": ("masked", "no_loss", "ignore_loss", "skip_loss"),
    "weight": ("weight", "loss_weight", "loss_weights", "loss_scale", "sample_weight"),
    "detail": ("train_detail", "train_details", "training_detail", "training_details"),
}
SEPARATORS = re.compile("[-_ ]")
_MEANINGS = {SEPARATORS.sub("", name): meaning for meaning, names in _NAMES.items() for name in names}
_KIN_IN_TURN = re.compile("loss|(?<!cons)train|weight|mask|supervis|learn|^(ignore|skip|exclude)d?(turns?)?$")
_TRUTHS = {
    **dict.fromkeys(("true", "t", "yes", "y", "on"), 1.0),
    **dict.fromkeys(("false", "f", "no", "n", "off"), 0.0),
}
_LEAST_WEIGHT, _MOST_WEIGHT = 1e-9, 1e9
"""The product of a row's, a turn's and a part's weight then stays within float32."""


@lru_cache(4096)
def meaning_of(key: str) -> Meaning | None:
    """What a key says about the loss, or None if it is not about that."""
    name = SEPARATORS.sub("", key)
    return _MEANINGS.get(name) or ("unknown" if _KIN_IN_TURN.search(name) else None)


def loss_keys_of(fields: Row) -> Row:
    """The fields that set a loss weight or a loss mask, or look as if they did."""
    return {key: value for key, value in fields.items() if meaning_of(key) and not is_null(value)}


def stated_weight(loss_keys: Row) -> float | None:
    """The weight that these keys give together: a switch, a weight, or both."""
    switches: dict[str, float] = {}
    weights: dict[str, float] = {}
    for key, value in loss_keys.items():
        (weights if meaning_of(key) == "weight" else switches)[key] = weight_of(key, value)
    for alike in (switches, weights):
        if len(set(alike.values())) > 1:
            raise RowError(f"the loss keys {' and '.join(map(brief, alike))} disagree")
    return product(*set(switches.values()), *set(weights.values()))


def weight_of(key: str, value: object) -> float:
    """The weight that one loss key gives. Raises `RowError`."""
    meaning, number = meaning_of(key), as_number(value)
    if meaning in ("unknown", "detail"):
        raise RowError(
            f"{brief(key)} seems to say what is learned, but plait does not understand it here; "
            "use `loss: false` or `loss_weight`"
        )
    written = brief(str(value)) if isinstance(value, str | int | float) else kind_of(value)
    if meaning == "weight":
        if number is None or not (number == 0 or _LEAST_WEIGHT <= number <= _MOST_WEIGHT):
            raise RowError(
                f"{brief(key)} is {written}, not a weight: 0, or from {_LEAST_WEIGHT:g} to {_MOST_WEIGHT:g}"
            )
        return abs(number)
    if number is None or number not in (0, 1):
        raise RowError(f"{brief(key)} is {written}, not true or false")
    return abs(number) if meaning == "learn" else 1 - number


def is_null(value: object) -> bool:
    return not is_filled(value) or (isinstance(value, str) and value.strip().lower() in ("", "null"))


def is_false(value: object) -> bool:
    """Whether it is false, also as a table spells it. A 0 or a `no` may as well be a class."""
    return value is False or (isinstance(value, str) and value.strip().lower() == "false")


def as_number(value: object) -> float | None:
    """A number or a truth value, also as a table spells it."""
    if isinstance(value, str) and (word := value.strip().lower()) in _TRUTHS:
        return _TRUTHS[word]
    if isinstance(value, str | int | float | Decimal):
        with suppress(ValueError, OverflowError):
            return float(value)
    return None


def product(*weights: float | None) -> float | None:
    """Multiplies the weights that are stated. None if none is."""
    stated = [weight for weight in weights if weight is not None]
    return math.prod(stated) if stated else None
