"""A recipe's `model.processor`, applied so that each setting takes effect or is refused.

transformers drops, without a word, settings that it does not know or that another one outranks.
"""

import difflib
import inspect
from collections.abc import Collection
from typing import Any

from plait.core.errors import PlaitError

Json = dict[str, Any]

# Qwen's processors have two names for each bound on an image's pixels, and the first outranks the second.
_BOUNDS = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}
_SWITCHES = {
    **dict.fromkeys(("size", "min_pixels", "max_pixels"), "do_resize"),
    **dict.fromkeys(("image_mean", "image_std"), "do_normalize"),
    **{"crop_size": "do_center_crop", "pad_size": "do_pad", "rescale_factor": "do_rescale"},
    **{f"pan_and_scan_{key}": "do_pan_and_scan" for key in ("min_crop_size", "max_num_crops")},
    "pan_and_scan_min_ratio_to_activate": "do_pan_and_scan",
}
_OF_VIDEOS = (
    "fps",
    "nframes",
    "num_frames",
    "min_frames",
    "max_frames",
    "do_sample_frames",
    "video_sampling",
)


def refuse_unknown(given: Json, base: Any, own: Collection[str]) -> None:
    """`base` is the image processor or feature extractor as it was saved. `own` are the processor's keys."""
    known = {*_options(base), *base.to_dict(), *own}
    if unknown := given.keys() - known:
        key = min(unknown)
        nearest = difflib.get_close_matches(key, known, n=1, cutoff=0)[0]
        advice = "data.video chooses a video's frames" if key in _OF_VIDEOS else f"did you mean {nearest}?"
        raise PlaitError(f"model.processor.{key} is not a setting of this processor; {advice}")


def changed(saved: Json, given: Json, base: Any) -> Json:
    """The saved settings of an image or video processor, with those that are given."""
    if "max_pixels" not in _options(base) or given.get("size") is None:
        return saved | given
    size = given["size"]
    edges = {_BOUNDS.get(key, key): value for key, value in size.items()} if isinstance(size, dict) else {}
    if not edges or edges.keys() - _BOUNDS.values():
        raise PlaitError(
            "model.processor.size takes shortest_edge and longest_edge, "
            "which in this model are an image's least and most pixels"
        )
    settings = saved | given
    for name, edge in _BOUNDS.items():
        if edge in edges and given.get(name) not in (None, edges[edge]):
            raise PlaitError(f"model.processor.{name} and model.processor.size.{edge} differ; keep one")
        if edge in edges and name in saved:
            settings[name] = edges[edge]
    usual = {edge: (saved.get("size") or {}).get(edge) or base.size[edge] for edge in _BOUNDS.values()}
    return settings | {"size": usual | edges}


def outranked_edges(settings: Json) -> list[str]:
    """Those of `size` that transformers passes over, since the same bound is there under its other name."""
    return [edge for name, edge in _BOUNDS.items() if settings.get(name) is not None]


def ignored(given: Json, base: Any, made: Any) -> dict[str, str]:
    """Each with the reason. `made` is `base` with the given settings, which may repeat the saved values."""
    before, after = base.to_dict(), made.to_dict()
    return {
        key: reason
        for key, value in given.items()
        if value != before.get(key) and (reason := _why_ignored(key, value, made, after))
    }


def refuse_ignored(given: Json, base: Any, made: Any) -> None:
    for key, reason in ignored(given, base, made).items():
        raise PlaitError(f"model.processor.{key} would have no effect, since {reason}; remove it")
    if "max_pixels" in _options(made):
        least, most = (made.size[edge] for edge in _BOUNDS.values())
        if not all(type(bound) in (int, float) and bound > 0 for bound in (least, most)):
            raise PlaitError(f"model.processor: bounds on pixels must be positive, not {least} and {most}")
        if least > most and least != base.size["shortest_edge"]:
            raise PlaitError(f"model.processor: the least pixels ({least}) exceed the most ({most})")


def _why_ignored(key: str, value: Any, made: Any, settings: Json) -> str | None:
    if key in _OF_VIDEOS:
        return "data.video chooses a video's frames"
    if not hasattr(made, "_preprocess"):
        return None if settings.get(key) == value else "the feature extractor works it out from others"
    if key not in (*inspect.signature(made._preprocess).parameters, *_BOUNDS, "do_convert_rgb"):
        return "this model's image processor does not use it"
    if key in _SWITCHES and value is not None and not getattr(made, _SWITCHES[key], None):
        return f"{_SWITCHES[key]} is off"
    return None


def _options(processor: Any) -> Collection[str]:
    return getattr(getattr(processor, "valid_kwargs", None), "__annotations__", ())
