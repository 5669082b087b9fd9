"""Tokenizes a rendered chat in which some occurrences of control tokens are plain text."""

import json
import uuid
from collections.abc import Collection, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from tokenizers import AddedToken, Tokenizer

from plait.core.errors import RowError
from plait.core.shapes import Ints
from plait.models.chat.windowed_tokens import refuse_if_far_too_long, tokenize


class ChatEncoder:
    def __init__(self, backend: Tokenizer, control_tokens: Collection[str]) -> None:
        # A private copy: a post-processor would trim the offsets, and truncation would cut the row.
        self._backend = Tokenizer.from_str(backend.to_str())
        self._backend.no_truncation()
        self._backend.no_padding()
        wrapped = self._backend.encode("a")
        self._backend.post_processor = None
        own = [index for index, sequence in enumerate(wrapped.sequence_ids) if sequence is not None]
        self.opening: list[int] = wrapped.ids[: own[0]] if own else []
        self._closing: list[int] = wrapped.ids[own[-1] + 1 :] if own else []

        added = self._backend.get_added_tokens_decoder()
        self._controls = {
            id_: token.content for id_, token in added.items() if token.content in control_tokens
        }
        self._unknown = getattr(self._backend.model, "unk_token", None)

    def __getstate__(self) -> dict[str, Any]:
        # A pickled tokenizer forgets `encode_special_tokens`.
        return {name: value for name, value in vars(self).items() if name != "_literal_backend"}

    def refuse_if_far_too_long(self, text: str) -> None:
        refuse_if_far_too_long(self._backend, text)

    def encode(self, text: str, literals: Sequence[int], *, close: bool) -> tuple[Ints, Ints]:
        """Return ids and their offsets in `text`. No control token covers a position in `literals`."""
        ids, spans = tokenize(self._backend, text)
        if literals:
            ids, spans = self._retokenize_literals(text, ids, spans, literals)
        # What the tokenizer puts around a text is added unless the template has written it.
        if ids[: len(self.opening)].tolist() != self.opening:
            ids, spans = np.append(self.opening, ids), np.vstack([[(0, 0)] * len(self.opening), spans])
        if close and self._closing and ids[-len(self._closing) :].tolist() != self._closing:
            ends = [(len(text), len(text))] * len(self._closing)
            ids, spans = np.append(ids, self._closing), np.vstack([spans, ends])
        return ids, spans

    def _retokenize_literals(
        self, text: str, ids: Ints, spans: Ints, literals: Sequence[int]
    ) -> tuple[Ints, Ints]:
        """Tokenize again each stretch between true control tokens that holds a literal one."""
        is_literal = np.zeros(len(text), bool)
        is_literal[literals] = True
        true_controls = [
            index
            for index in np.flatnonzero(np.isin(ids, list(self._controls))).tolist()
            if self._controls[ids[index]] in text[slice(*spans[index])]
            and not is_literal[slice(*spans[index])].any()
        ]
        stretches, kept = [], 0
        for left, right in pairwise([-1, *true_controls, len(ids)]):
            start = spans[left, 1] if left >= 0 else 0
            stop = spans[right, 0] if right < len(ids) else len(text)
            if is_literal[start:stop].any():
                stretches.append((ids[kept : left + 1], spans[kept : left + 1]))
                stretches.append(self._encode_literally(text, start, stop))
                kept = right
        all_ids, all_spans = zip(*stretches, (ids[kept:], spans[kept:]), strict=True)
        return np.concatenate(all_ids), np.concatenate(all_spans)

    def _encode_literally(self, text: str, start: int, stop: int) -> tuple[Ints, Ints]:
        backend, anchor = self._literal_backend
        # The anchor replaces the control token before: SentencePiece adds a space at a text's start.
        lead, skipped = (anchor, 1) if start else ("", 0)
        ids, spans = (each[skipped:] for each in tokenize(backend, lead + text[start:stop]))
        for id_ in np.unique(ids).tolist():
            if self._controls.get(id_, self._unknown) != self._unknown:
                raise RowError(f"the text holds {self._controls[id_]}, which this tokenizer cannot spell out")
        return ids, spans + start - len(lead)

    @cached_property
    def _literal_backend(self) -> tuple[Tokenizer, str]:
        """A tokenizer that ignores control tokens, and an added token of it that no text holds."""
        saved = json.loads(self._backend.to_str())
        for token in saved["added_tokens"]:
            token["special"] = token["id"] in self._controls
        backend, anchor = Tokenizer.from_str(json.dumps(saved)), uuid.uuid4().hex
        backend.add_tokens([AddedToken(anchor, normalized=False)])
        backend.encode_special_tokens = True
        return backend, anchor
