"""The loss weights of a turn and its parts. The weights of a part, its turn and its row multiply."""

import re
from collections.abc import Iterator, Sequence

from plait.core.errors import RowError
from plait.core.sample.conversation import Marks, Role
from plait.data.fields.loss_keys import as_number, is_false, loss_keys_of, meaning_of, product, stated_weight
from plait.data.fields.placeholders import DraftTurn
from plait.data.fields.reasoning import reasoning_in
from plait.data.fields.row_weights import FROM_ROW
from plait.data.fields.tools import CALL_KEYS
from plait.data.files.rows import Row, first_filled, parsed, records, with_plain_keys
from plait.data.media.opening import KINDS

_TEXT_KEYS = ("text", "value", "thinking", "reasoning")
_BESIDE_CONTENT = (*CALL_KEYS, "reasoning_content", "reasoning", "thinking")
_NOTES = ("metadata", "meta", "extra", "extra_info", "info", "additional_kwargs")
_MEDIA_TAG = re.compile("|".join(f"<{kind}>" for kind in KINDS))


def turn_marks(turn: Row, role: Role) -> Marks | None:
    """The loss weights of a turn and its parts, or None if they are the usual ones. Raises `RowError`."""
    loss_keys, content = dict(loss_keys_of(turn)), first_filled(turn, ("content", "value"))
    if is_false(turn.get("label")):
        raise RowError("'label' is false, which marks a bad answer; mask the turn with `loss: false`")
    _refuse_nested_loss_keys(turn, role)
    if not loss_keys and not (isinstance(content, list) and any(map(_has_loss_keys, content))):
        return None
    if role != "assistant" and as_number(loss_keys.get("step_loss_mask")) == 1:
        del loss_keys["step_loss_mask"]  # slime only ever masks with it.
    details = [loss_keys.pop(key) for key in list(loss_keys) if meaning_of(key) == "detail"]
    weight = product(loss_keys.pop(FROM_ROW, None), stated_weight(loss_keys))
    own = _detailed(content, details) if details else list(_parts(content, role))
    if role == "assistant" and weight is None:
        weight = 1.0
    passages = [
        (text, product(weight, said))
        for whole, said in own
        for text in _MEDIA_TAG.split(whole)
        if text.strip()
    ]
    weights = {each for _, each in passages}
    # The end token goes with the text, if all of it is weighed alike.
    is_all_text = not isinstance(content, list) or len(own) == len(content)
    if len(weights) == 1 and is_all_text and not first_filled(turn, _BESIDE_CONTENT):
        (weight,) = weights
    if weights <= {weight}:
        return None if weight is None or (weight == 1 and role == "assistant") else Marks(weight)
    # Listed too, so that words of the answer are not looked for in it.
    if (reasoning := reasoning_in(turn, [])) and not any("</think>" in text for text, _ in own):
        passages.insert(0, (_closed(reasoning), weight))
    return Marks(weight, tuple(passages))


def joined_marks(first: DraftTurn, second: DraftTurn) -> Marks | None:
    """The loss weights of the one answer that a turn makes with the tool call in the turn after it."""
    if first.marks == second.marks:
        return first.marks
    said, call = (draft.marks or Marks(1.0) for draft in (first, second))
    if first.calls and said.weight != call.weight:
        raise RowError("the tool calls of one answer are marked differently; mark them alike")
    pieces = [_closed(first.reasoning), *first.pieces]
    texts = [(piece, said.weight) for piece in pieces if isinstance(piece, str) and piece.strip()]
    return Marks(call.weight, (*(said.passages or texts), *call.passages))


def _refuse_nested_loss_keys(turn: Row, role: Role) -> None:
    """Among a turn's notes, `loss` may be meant as a mask or be a figure that some run logged."""
    for name in turn.keys() & _NOTES:
        notes = parsed(turn[name])
        for key, value in loss_keys_of(with_plain_keys(notes) if isinstance(notes, dict) else {}).items():
            is_usual = as_number(value) == ((role == "assistant") != (meaning_of(key) == "mask"))
            if meaning_of(key) != "unknown" and not is_usual:
                raise RowError(
                    f"'{name}.{key}' seems to say what is learned; move it into the turn, or leave it out "
                    f"in data.columns, as in {{messages.{name}: null}}"
                )


def _closed(reasoning: str) -> str:
    """Adds the tag that templates write after reasoning, which is then not searched for the next passage."""
    return reasoning and f"{reasoning}</think>\n"


def _has_loss_keys(part: object) -> bool:
    return isinstance(part, dict) and bool(loss_keys_of(with_plain_keys(part)))


def _parts(content: object, role: Role) -> Iterator[tuple[str, float | None]]:
    """The text of each part that has one, with the weight that it states. A tool's own JSON has none."""
    for part in content if isinstance(content, list) else ():
        if isinstance(part, str):
            yield part, None
        elif isinstance(part, dict) and (role != "tool" or part.get("type") == "text"):
            part = with_plain_keys(part)
            weight = stated_weight(loss_keys_of(part))
            if (text := _text_of(part)) is not None:
                yield text, weight
            elif role == "assistant" and weight not in (None, 1):
                raise RowError("only a part of text can have a weight of its own; mark its turn instead")


def _text_of(part: Row) -> str | None:
    text = first_filled(part, _TEXT_KEYS)
    kind = str(part.get("type") or "text").strip().lower()
    return text if isinstance(text, str) and kind.endswith(("text", "thinking", "reasoning")) else None


def _detailed(content: object, details: Sequence[object]) -> list[tuple[str, float | None]]:
    """Axolotl's ranges of characters, which include their `end_offset`. What none covers is not learned."""
    ranges = records(details[0])
    if details[1:] or not isinstance(content, str) or not isinstance(ranges, list):
        raise RowError("'train_detail' must be one list of ranges, in a turn whose content is a string")
    passages: list[tuple[str, float | None]] = []
    done = 0
    for start, stop, weight in sorted(map(_range, ranges)):
        if not done <= start < stop <= len(content) + 1:
            raise RowError("the ranges in 'train_detail' overlap, or lie outside the content")
        passages += [(content[done:start], 0.0), (content[start:stop], weight)]
        done = stop
    return [*passages, (content[done:], 0.0)]


def _range(detail: object) -> tuple[int, int, float]:
    fields = with_plain_keys(detail) if isinstance(detail, dict) else {}
    first, last = (as_number(fields.get(key)) for key in ("begin_offset", "end_offset"))
    weight = stated_weight(loss_keys_of(fields))
    if first is None or last is None or weight is None or not (first.is_integer() and last.is_integer()):
        raise RowError("each range in 'train_detail' needs 'begin_offset', 'end_offset' and 'train'")
    return int(first), int(last) + 1, weight
