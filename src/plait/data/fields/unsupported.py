"""Keys that change what a row teaches. Ignoring one would train on something else, so the row is rejected."""

from collections.abc import Mapping

from plait.core.errors import RowError
from plait.data.fields.loss_keys import is_false
from plait.data.fields.sizes import is_size_key
from plait.data.files.rows import Row, as_list, is_filled

_ROW_FEATURES = {
    "preference data": ("chosen", "rejected", "rejected_response", "rejected_messages", "kto_tag"),
}
_TURN_FEATURES = {
    "an image outside the content": ("image", "images"),
    "a video outside the content": ("video", "videos", "video_path"),
    "audio outside the content": ("audio", "audios", "audio_path", "speech"),
}


def refuse_row_features(row: Row) -> None:
    _refuse(row, _ROW_FEATURES)
    if is_false(row.get("label")):
        raise RowError(
            "preference data is not supported ('label' is false, which marks a bad answer); "
            "if that column is only a note, set it to null in data.columns"
        )


def refuse_turn_features(turn: Row) -> None:
    _refuse(turn, _TURN_FEATURES)
    for key in filter(is_size_key, turn):
        if is_filled(turn[key]):
            raise RowError(f"'{key}' is not supported on a turn; put it in the row, or in a media part")


def _refuse(fields: Row, features: Mapping[str, tuple[str, ...]]) -> None:
    for feature, keys in features.items():
        for key in keys:
            if as_list(fields.get(key)):
                raise RowError(f"{feature} is not supported (the key '{key}')")
