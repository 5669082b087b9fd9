"""Converts the loss weights that a row gives its turns into a weight for each token."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from plait.core.errors import RowError
from plait.core.sample.conversation import Marks
from plait.core.sample.preprocessor import UNSUPERVISED, Weights
from plait.core.shapes import Ints
from plait.models.chat.answers import Span

_THINK_TAG = "</?think>"


def tokens_touching(offsets: Ints, characters: Span) -> Span:
    start, stop = characters
    return int(np.searchsorted(offsets[:, 1], start, "right")), int(np.searchsorted(offsets[:, 0], stop))


def weigh_tokens(
    marked: Sequence[tuple[Marks, Span]], text: str, offsets: Ints, input_ids: Ints, labels: Ints
) -> Weights | None:
    """Each token's weight, or None without marks. Labels are set and cleared in place to agree with it.

    `marked` has each marked turn's characters in `text`, through its end token, and `offsets` each token's.
    """
    if not marked:
        return None

    def tokens(characters: Span) -> slice:
        return slice(*tokens_touching(offsets, characters))

    weights = (labels != UNSUPERVISED).astype(np.float32)
    for marks, turn in marked:
        usual = float(weights[tokens(turn)].any())
        for characters, weight in _stretches(marks, usual, text, turn):
            weights[tokens(characters)] = weight
    labels[:] = np.where(weights > 0, input_ids, UNSUPERVISED)
    return weights


def _stretches(marks: Marks, usual: float, text: str, turn: Span) -> Iterator[tuple[Span, float]]:
    """Yield character spans with their weights. Where two share a token, the later one decides."""
    yield turn, usual if marks.weight is None else marks.weight
    passages = [passage for passage, _ in marks.passages]
    weights = [usual if weight is None else weight for _, weight in marks.passages]
    places = _find(passages, text, turn)
    for at in range(1, len(places)):
        # What lies between two passages is whitespace or a media placeholder.
        opens_later = passages[at][0].isspace() and not passages[at - 1][-1].isspace()
        yield (places[at - 1][1], places[at][0]), weights[at if opens_later else at - 1]
    # A token with letters of two passages has the lower weight, so that nothing masked gets a loss.
    yield from sorted(zip(places, weights, strict=True), key=lambda each: -each[1])


def _find(passages: Sequence[str], text: str, turn: Span) -> list[Span]:
    """Find where the template wrote each passage. It may have changed the whitespace."""
    places, (done, stop) = [], turn
    patterns = list(map(_pattern, passages))
    # A short passage may also occur in what the template writes before the text.
    if patterns and (together := re.compile(r"\s*".join(patterns)).search(text, done, stop)):
        done = together.start()
    for pattern in patterns:
        if not (found := re.compile(pattern).search(text, done, stop)):
            raise RowError("a part of a turn has a weight of its own, but is rewritten or left out")
        places.append(found.span())
        done = found.end()
    return places


def _pattern(passage: str) -> str:
    """Match a passage with its <think> tags optional, since a template may write those elsewhere."""
    words = re.sub(_THINK_TAG, r" \g<0> ", passage).split()
    return r"\s*".join(
        f"(?:{word})?" if re.fullmatch(_THINK_TAG, word) else re.escape(word) for word in words
    )
