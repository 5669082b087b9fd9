"""The loss weights that a row gives as a whole, or for its turns from outside them."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from plait.core.errors import RowError
from plait.core.sample.conversation import Role
from plait.data.fields.loss_keys import (
    SEPARATORS,
    as_number,
    is_null,
    loss_keys_of,
    meaning_of,
    product,
    stated_weight,
    weight_of,
)
from plait.data.files.rows import Row, brief, unpacked

FROM_ROW = "Row's weight"
"""The key under which a turn holds what its row says of it. A file's own keys are in lower case."""
_STRATEGIES = ("default", "last_round", "all")
"""ms-swift's loss strategies, which a row may name as its `loss_scale`."""
# A row's other columns are often notes about it, such as `hearing_loss` or `mask_path`.
_KIN_IN_ROW = re.compile(
    "trainon.+|.+totrain|.*loss(mask|scale|weight)s?|loss(on|turn).*|mask(history|prompt|input|turn|role)s?"
    "|(do|no|use|calc|calculate)(loss|train)|(train|trainable|masked|ignored?|skip|exclude)(turn|role)s?"
    "|(train|turn|message|token|label|assistant|completion|response)s?(mask|weight)s?"
)


def row_weight(row: Row, *, has_turns: bool) -> float:
    """The factor on all of a row's loss. With `has_turns`, the keys for single turns are read elsewhere."""
    loss_keys = {key: value for key, value in _row_loss_keys(row) if not (has_turns and _is_by_turn(value))}
    try:
        weight = stated_weight(loss_keys)
    except RowError as error:
        raise RowError(
            f"{error}; if that column is not about learning, set it to null in data.columns"
        ) from None
    if weight == 0:
        raise RowError(f"the row is marked as not to be learned ({', '.join(map(brief, loss_keys))})")
    return 1.0 if weight is None else weight


def refuse_unclear_weight(row: Row) -> None:
    """Beside a caption, `weight` may as well be that of the thing in the image."""
    if as_number(row.get("weight")) not in (None, 0, 1):
        raise RowError(
            "'weight' may weigh the loss or describe the media; "
            "say which in data.columns, as {loss_weight: weight} or {weight: null}"
        )


def with_row_loss_keys(turns: Sequence[Row], speakers: Iterable[Role | None], row: Row) -> list[Row]:
    """The turns, each with what the row says of it: in a list, by a strategy or by NeMo's `mask`."""
    if not (alike := loss_keys_of(row)):
        return list(turns)
    roles = list(speakers)
    masking = _by_speaker(row.get("mask"), roles)
    loss_keys = {key: value for key, value in _row_loss_keys(row) if _is_by_turn(value)}
    # A number for each turn or answer is no mere note, whatever the key.
    counts = len(roles), roles.count("assistant")
    loss_keys |= {key: unpacked(value) for key, value in alike.items() if _count_numbers(value) in counts}
    if not (columns := [*(_by_turn(*each, roles) for each in loss_keys.items()), *filter(None, [masking])]):
        return list(turns)
    return [{**turn, FROM_ROW: product(*said)} for turn, *said in zip(turns, *columns, strict=True)]


def _row_loss_keys(row: Row) -> Iterator[tuple[str, Any]]:
    for key, value in loss_keys_of(row).items():
        if meaning_of(key) != "unknown" or _KIN_IN_ROW.fullmatch(SEPARATORS.sub("", key)):
            yield key, unpacked(value)


def _is_by_turn(value: object) -> bool:
    return isinstance(value, list) or value in _STRATEGIES


def _count_numbers(value: object) -> int | None:
    """The length of a list of numbers or truth values, or None for anything else."""
    if isinstance(listed := unpacked(value), list) and listed and None not in map(as_number, listed):
        return len(listed)
    return None


def _by_turn(key: str, value: Any, roles: Sequence[Role | None]) -> list[float | None]:
    answers = [at for at, role in enumerate(roles) if role == "assistant"]
    if isinstance(value, str) and key == "loss_scale":
        if value == "all":
            return [1.0] * len(roles)
        asked = max((at for at, role in enumerate(roles) if role == "user"), default=0)
        return [0.0 if value == "last_round" and at < asked else None for at in range(len(roles))]
    given = value if isinstance(value, list) else []
    listed = [None if is_null(each) else weight_of(key, each) for each in given]
    places = range(len(roles)) if len(listed) == len(roles) else answers
    if len(listed) != len(places) or not listed:
        raise RowError(
            f"{brief(key)} must list a value for each turn ({len(roles)}) or each answer ({len(answers)})"
        )
    said = dict(zip(places, listed, strict=True))
    return [said.get(at) for at in range(len(roles))]


def _by_speaker(mask: object, roles: Sequence[Role | None]) -> list[float | None]:
    """NeMo's `mask` names the speakers who are not learned. Other rows hold a segmentation in it."""
    if _count_numbers(mask):
        raise RowError(
            "'mask' does not say whether 1 is learned or left out; name it 'loss_mask' or 'masked'"
        )
    masked = {name.strip().lower() for name in mask.split(",")} if isinstance(mask, str) else set()
    if not masked or not masked <= {"system", "user", "assistant"}:
        return []
    return [float(role not in masked) if role in ("user", "assistant") else None for role in roles]
