"""Lists of exchanges: the_cauldron's and FineVision's `texts`, and ms-swift's `conversation`."""

from plait.core.errors import RowError
from plait.core.sample.conversation import Conversation
from plait.data.fields.loss_keys import loss_keys_of
from plait.data.fields.reasoning import reasoning_columns
from plait.data.files.rows import Row, first_key, is_filled, name_keys, records, with_plain_keys
from plait.data.formats import chat
from plait.data.formats.context import Context

LISTS = ("texts", *chat.TURN_LISTS)
_QUESTIONS = ("user", "human", "question", "input", "query")
_ANSWERS = ("assistant", "gpt", "answer", "output", "response")


def matches(row: Row) -> bool:
    return _pairs(row) is not None


def read(row: Row, context: Context) -> Conversation:
    if (pairs := _pairs(row)) is None:
        raise RowError(f"the row has no user and assistant pairs in 'texts'; its keys are {name_keys(row)}")
    turns: list[Row] = []
    for number, pair in enumerate(pairs, start=1):
        pair = with_plain_keys(pair) if isinstance(pair, dict) else {}
        question, answer = first_key(pair, _QUESTIONS), first_key(pair, _ANSWERS)
        if not (question and answer):
            raise RowError(f"pair {number} needs 'user' and 'assistant', and has the keys {name_keys(pair)}")
        if is_filled(pair.get("system")):
            turns.append({"role": "system", "content": pair["system"]})
        asked, answered = chat.exchange(pair[question], pair[answer])
        turns += [asked, {**answered, **loss_keys_of(pair), **reasoning_columns(pair)}]
    return chat.read_turns(turns, row, context)


def _pairs(row: Row) -> list[object] | None:
    for key in LISTS:
        pairs = records(row.get(key))
        first = pairs[0] if isinstance(pairs, list) and pairs else None
        if isinstance(pairs, list) and isinstance(first, dict):
            return pairs if first_key(with_plain_keys(first), _ANSWERS) else None
    return None
