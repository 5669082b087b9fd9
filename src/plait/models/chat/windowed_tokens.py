"""Tokenizes a long text a window at a time, since a tokenizer takes over 100 bytes for each character."""

from collections.abc import Iterator
from itertools import chain

import numpy as np
from tokenizers import Tokenizer
from tokenizers.models import Unigram

from plait.core.errors import RowError
from plait.core.sample.token_limit import TOKEN_LIMIT
from plait.core.shapes import Ints

# Both count characters. Two windows are joined where both give the same tokens for `_AGREED` to either side.
WINDOW, _AGREED = 2**16, 2**10
# A text with fewer characters per token of the limit may well fit, and is not worth counting twice.
_CHARACTERS_PER_TOKEN = 8


def refuse_if_far_too_long(backend: Tokenizer, text: str) -> None:
    """Raises `RowError` as soon as the text has given twice the tokens of `TOKEN_LIMIT`."""
    if (most := TOKEN_LIMIT.get()) is None or len(text) <= _CHARACTERS_PER_TOKEN * most:
        return
    count = 0
    for stop in range(WINDOW, len(text), WINDOW):
        # Twice, since each cut may add a token or two.
        if (count := count + len(_window(backend, text, stop - WINDOW, stop))) > 2 * most:
            raise RowError(
                f"the row has {count} tokens in the first {stop} of its {len(text)} characters, more than "
                f"data.max_length ({most}); raise that, or set data.overlong to truncate or split"
            )


def tokenize(backend: Tokenizer, text: str) -> tuple[Ints, Ints]:
    """Return the ids, and the (start, stop) of each in `text`."""
    # A unigram model's choice between equally likely tokens can depend on text that is far away.
    is_whole = len(text) <= WINDOW or isinstance(backend.model, Unigram)
    tokens = _window(backend, text, 0, len(text)) if is_whole else np.concatenate([*_pieces(backend, text)])
    return tokens[:, 0].copy(), tokens[:, 1:]


def _pieces(backend: Tokenizer, text: str) -> Iterator[Ints]:
    start, stop, kept_from = 0, WINDOW, 0
    tokens = _window(backend, text, start, stop)
    while stop < len(text):
        seam = stop - 2 * _AGREED
        # From a token's start, so that a run of digits or dashes is grouped as it was.
        restart = int(tokens[tokens[:, 1] <= seam - 2 * _AGREED, 1].max(initial=start))
        following = _window(backend, text, restart, seam + WINDOW)
        ours, theirs = (_between(each, seam - _AGREED, seam + _AGREED) for each in (tokens, following))
        if len(ours) and np.array_equal(ours, theirs):
            yield _between(tokens, kept_from, seam)
            tokens, start, stop, kept_from = following, restart, seam + WINDOW, seam
        else:
            stop += stop - start
            tokens = _window(backend, text, start, stop)
    yield _between(tokens, kept_from, len(text) + 1)


def _window(backend: Tokenizer, text: str, start: int, stop: int) -> Ints:
    """Return the id, start and stop of each token."""
    encoding = backend.encode(text[start:stop], add_special_tokens=False)
    tokens = np.empty((len(encoding), 3), np.int64)
    tokens[:, 0] = encoding.ids
    spans = np.fromiter(chain.from_iterable(encoding.offsets), np.int64, 2 * len(tokens))
    tokens[:, 1:] = spans.reshape(-1, 2) + start
    return tokens


def _between(tokens: Ints, start: int, stop: int) -> Ints:
    return tokens[(tokens[:, 1] >= start) & (tokens[:, 1] < stop)]
