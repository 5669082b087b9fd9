"""What may differ between the recipe that a run began with and the one that resumes it."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from plait.recipe.loading import load_recipe, redacted_recipe, without_secrets
from plait.recipe.settings import Recipe

# These say how and where the steps run, not what they compute.
FREE = (
    "parallel",
    "checkpoint",
    "monitor",
    "output",
    "data.workers",
    "data.scheduler",
    "data.cache_gb",
    "data.shapes",
    "data.max_rejected",
    "data.allow_changes",
    "data.validation",
    "train.validate_every",
    "train.max_nonfinite",
    "train.precision",
)
LENGTH = ("train.steps", "train.epochs")
_PLACE = re.compile(r"model(\.\w+)*\.pretrained|data(\.path\[\d+\])?\.(path|media_root|split)")


class Change(NamedTuple):
    key: str
    before: Any
    now: Any

    @property
    def is_move(self) -> bool:
        """Whether it may be the same model or data, named otherwise."""
        return bool(_PLACE.fullmatch(self.key))

    def __str__(self) -> str:
        before, now = (json.dumps(value, ensure_ascii=False)[:200] for value in self[1:])
        return f"{self.key} was {before} and is now {now}"


def stored_recipe(values: Mapping[str, Any]) -> Recipe:
    """Loads a stored recipe without its model's folders, which may be gone."""
    return load_recipe({**values, "model": _without_folders(values.get("model"))})


def changes(stored: Mapping[str, Any], recipe: Recipe) -> list[Change]:
    """The changes outside the `FREE` keys. A key that the `stored` recipe lacks had its default there."""
    before, now = _flat(stored_recipe(stored)), _flat(recipe)
    before |= {key: value for key, value in _leaves(stored["model"], "model") if key.endswith(".pretrained")}
    return [each for each in _between(before, now) if not any(_is_under(each.key, free) for free in FREE)]


def differences(one: Recipe, other: Recipe) -> list[Change]:
    return _between(_flat(one), _flat(other))


def _between(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[Change]:
    found = (Change(key, before.get(key), now.get(key)) for key in {**now, **before})
    return [change for change in found if change.before != change.now]


def _flat(recipe: Recipe) -> dict[str, Any]:
    """The recipe by dotted keys, with its sources and frozen parts normalized and its URLs unsigned."""
    values = redacted_recipe(recipe)
    values["model"]["freeze"] = sorted(set(recipe.model.freeze))
    sources = [without_secrets(vars(source)) for source in recipe.data.sources]
    values["data"] = {key: value for key, value in values["data"].items() if key not in sources[0]}
    values["data"]["path"] = {"sources": len(sources)}
    for at, source in enumerate(json.loads(json.dumps(sources, default=str))):
        values |= {f"data.path[{at}]": source} if sources[1:] else {"data": values["data"] | source}
    return dict(leaf for key, value in values.items() for leaf in _leaves(value, key))


def _leaves(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    if not isinstance(value, Mapping):
        yield key, value
        return
    for name, inner in value.items():
        yield from _leaves(inner, f"{key}.{name}")


def _is_under(key: str, section: str) -> bool:
    return f"{key}.".startswith(f"{section}.")


def _without_folders(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    return {
        key: "some/model" if key == "pretrained" and inner else _without_folders(inner)
        for key, inner in value.items()
    }
