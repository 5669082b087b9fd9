"""Keys that change what a row teaches. Ignoring one would train on something else, so the row is rejected."""

from collections.abc import Mapping

from plait.core.conversation import Role
from plait.core.errors import RowError
from plait.data.rows import Row, as_list

_ROW_FEATURES = {
    "preference data": ("chosen", "rejected", "rejected_response", "rejected_messages", "kto_tag"),
    "loss scaling": ("loss_scale",),
}
_TURN_FEATURES = {
    "reasoning outside the content": ("reasoning_content", "reasoning", "thinking"),
    "an image outside the content": ("image", "images"),
    "a video outside the content": ("video", "videos", "video_path"),
    "audio outside the content": ("audio", "audios", "audio_path", "speech"),
}
_LOSS_FLAGS = ("loss", "weight", "loss_scale", "loss_weight", "loss_mask", "train", "training")


def refuse_row_features(row: Row) -> None:
    _refuse(row, _ROW_FEATURES)
    if row.get("label") is False:
        raise RowError("preference data is not supported ('label' is false, which marks a bad answer)")


def refuse_turn_features(turn: Row, role: Role) -> None:
    _refuse(turn, _TURN_FEATURES)
    # A flag that asks for what happens anyway is harmless.
    weight = int(role == "assistant")
    for key in _LOSS_FLAGS:
        if turn.get(key) not in (None, weight):
            raise RowError(
                f"the per-turn flag '{key}' is not supported: answers have weight 1 and other turns weight 0"
            )


def _refuse(fields: Row, features: Mapping[str, tuple[str, ...]]) -> None:
    for feature, keys in features.items():
        for key in keys:
            if as_list(fields.get(key)):
                raise RowError(f"{feature} is not supported (the key '{key}')")
