"""The keys with which a row or a part sets the size or frames of its media. Each is obeyed or refused."""

import math
import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

from plait.core.errors import RowError
from plait.core.sample.conversation import Conversation
from plait.core.sample.media_source import MediaSource, sized
from plait.core.sample.sizing import UNSIZED, Sizing
from plait.data import limits
from plait.data.files.json_rows import parse_object_cell
from plait.data.files.rows import Row, brief, is_filled, with_plain_keys
from plait.data.media.opening import Kind

_OF_IMAGES = ("min_pixels", "max_pixels", "resized_width", "resized_height")
_OF_VIDEOS = (*_OF_IMAGES, "total_pixels", "fps", "nframes", "min_frames", "max_frames")
_FIELDS: dict[Kind, dict[str, str]] = {
    "image": {prefix + name: name for name in _OF_IMAGES for prefix in ("", "image_")},
    "video": {
        **{prefix + name: name for name in _OF_VIDEOS for prefix in ("", "video_")},
        **{"sample_fps": "fps", "num_frames": "nframes", "video_maxlen": "max_frames"},
        **{"fps_min_frames": "min_frames", "fps_max_frames": "max_frames", "max_num_frames": "max_frames"},
        **dict.fromkeys(("frame_rate", "target_fps"), "fps"),
    },
}
for _names in _FIELDS.values():
    # Keys come in lower case, so this is `maxPixels`.
    _names |= {key.replace("_", ""): name for key, name in _names.items()}
# Other tools' settings, which would need another processor for each row.
_REFUSED = (
    *("do_resize", "do_center_crop", "crop_size", "shortest_edge", "longest_edge", "max_image_size"),
    *("do_image_splitting", "do_pan_and_scan", "crop_to_patches", "min_patches", "max_patches"),
    *("min_dynamic_patch", "max_dynamic_patch", "max_num", "max_num_tiles", "max_tiles", "max_num_patches"),
    *("max_slice_nums", "max_soft_tokens", "image_max_token_num", "video_max_token_num", "media_resolution"),
    *("do_sample_frames", "raw_fps", "frames_indices", "video_metadata", "use_audio_in_video"),
    *("min_image_tokens", "max_image_tokens", "max_video_tokens", "cap_pixels_per_frame", "max_crops"),
    *("image_grid_pinpoints", "vision_aspect_ratio", "pad_size", "resize", "target_size", "frame_interval"),
)
_KEYS = frozenset((*_FIELDS["image"], *_FIELDS["video"], *_REFUSED, "size", "detail"))
# OpenAI's. Its low detail is an image of 512 by 512 pixels, and the others leave the size to the model.
_DETAILS = {"low": 512 * 512, "high": None, "original": None, "auto": None}
_FOR_TEMPLATE = "chat_template_kwargs"
# Objects of settings, each with the kinds of media that it is for. The later outrank the earlier.
_GROUPS: dict[str, tuple[Kind, ...]] = {
    **dict.fromkeys((_FOR_TEMPLATE, "processor_kwargs"), ("image", "video")),
    **dict.fromkeys(("mm_processor_kwargs", "media_io_kwargs"), ("image", "video")),
    **dict.fromkeys(("images_kwargs", "image_kwargs"), ("image",)),
    **dict.fromkeys(("videos_kwargs", "video_kwargs"), ("video",)),
    "audio_kwargs": (),
}
_LIKE_A_SIZE = re.compile("pixel|patch|tile|crop|resiz|resolution|_size|frames|fps|sampl.*rate|_kwargs")
_MOST = 1e12


def is_size_key(key: str) -> bool:
    return key in _KEYS or key in _GROUPS


def with_row_sizes(conversation: Conversation, row: Row) -> Conversation:
    """The row's settings apply to each of its images and videos, where that has none of its own."""
    # A spreadsheet's header may have spaces.
    row = {key.replace(" ", "_"): value for key, value in row.items()}
    if _KEYS.isdisjoint(row) and _GROUPS.keys().isdisjoint(row):
        return conversation
    if conversation.audios:
        for name in filter(row.get, _GROUPS):
            _group(name, row[name])
    columns = {key: value for key, value in row.items() if not _only_describes(key, value)}

    def each_sized(sources: tuple[MediaSource, ...], kind: Kind) -> tuple[MediaSource, ...]:
        sizing = sizing_in(columns, kind, may_describe=True) if sources else UNSIZED
        return tuple(sized(source, sizing) for source in sources)

    images, videos = each_sized(conversation.images, "image"), each_sized(conversation.videos, "video")
    return replace(conversation, images=images, videos=videos)


def sizing_in(fields: Row, kind: Kind, *, may_describe: bool = False) -> Sizing:
    """What these keys, and the objects of settings among them, ask of media of this kind."""
    if kind == "audio" or (_KEYS.isdisjoint(fields) and _GROUPS.keys().isdisjoint(fields)):
        return UNSIZED
    sizing = _own_sizing(fields, kind)
    if may_describe and (sizing.fps or sizing.nframes):
        sizing = replace(sizing, may_describe=True)
    for name, kinds in _GROUPS.items():
        if kind in kinds and is_filled(fields.get(name)):
            sizing = sizing_in(_group(name, fields[name]), kind).over(sizing)
    return sizing


def require_room(sizing: Sizing, cap: int | None, setting: str) -> None:
    """`cap` is the value of the recipe's `setting`, which no row outranks."""
    bounds = {"its 'max_pixels'": sizing.max_pixels, setting: cap, "the limit": limits.ENLARGED_PIXELS}
    for name, most in bounds.items():
        if most and sizing.least_pixels > most:
            raise RowError(f"the row asks for {sizing.least_pixels:,} pixels, more than {name} ({most:,})")
    if sizing.resized and sizing.least_pixels > math.prod(sizing.resized):
        raise RowError("the row's 'resized_height' and 'resized_width' give fewer than its 'min_pixels'")


def _only_describes(key: str, value: object) -> bool:
    """As columns, these more often tell of the file, or hold a caption, than set anything."""
    if key == "size":
        return not any(edge in str(value) for edge in ("shortest_edge", "longest_edge"))
    return key == "video_metadata" or (key == "detail" and str(value).strip().lower() not in _DETAILS)


def _group(name: str, written: Any) -> Row:
    group = parse_object_cell(written, name)
    settings = {key: value for key, value in with_plain_keys(group).items() if is_filled(value)}
    if name == "media_io_kwargs":
        settings = {f"{key}_kwargs": value for key, value in settings.items()}
    unknown = [key for key in settings if not is_size_key(key)]
    # The others there are the chat template's variables.
    if unknown := list(filter(_LIKE_A_SIZE.search, unknown)) if name == _FOR_TEMPLATE else unknown:
        raise RowError(f"{brief(unknown[0])} in '{name}' is not supported; remove it, or set model.processor")
    return settings


def _own_sizing(fields: Row, kind: Kind) -> Sizing:
    for key in (*_REFUSED, "size"):
        if is_filled(fields.get(key)):
            raise RowError(
                f"a row's own '{key}' is not supported; remove it (a column by setting it to null in "
                "data.columns), and give 'max_pixels', or set model.processor or data.video for all rows"
            )
    found: dict[str, Any] = {}
    for key, name in _FIELDS[kind].items():
        if is_filled(fields.get(key)):
            number = _number(key, fields[key], whole=name != "fps")
            # `video_max_pixels` outranks `max_pixels`, but two names for one setting must agree.
            if found.setdefault(name, number) != number and key != f"{kind}_{name}":
                raise RowError(f"'{key}' and '{name}' differ; keep one")
            found[name] = number
    if is_filled(detail := fields.get("detail")):
        if (level := str(detail).strip().lower()) not in _DETAILS:
            raise RowError(f"'detail' is {brief(str(detail))}; it must be low, high, original or auto")
        found["detail_pixels"] = _DETAILS[level]
    if ("resized_width" in found) != ("resized_height" in found):
        raise RowError("'resized_height' and 'resized_width' must be given together")
    return Sizing(**found)


def _number(key: str, value: Any, *, whole: bool) -> float:
    # A CSV file holds numbers as text, and pandas makes floats of a column with gaps.
    with suppress(ValueError, TypeError, OverflowError):
        if not isinstance(value, bool) and 1 / _MOST < (number := float(value)) < _MOST:
            if not whole:
                return number
            if number.is_integer():
                return int(number)
    raise RowError(f"'{key}' is {brief(str(value))}, not a positive {'whole ' if whole else ''}number")
