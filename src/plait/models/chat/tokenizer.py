"""Turns a conversation into token ids, with labels on exactly the answers and their end tokens.

Before the template is rendered, each control token in a row's text is escaped with a separator that the row
does not use. Removing the separators gives the template's own text, and the positions that must stay text.
A document takes no template, and is labelled throughout.
"""

from __future__ import annotations

import json
import re
from bisect import bisect_right
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from plait.core.errors import RowError
from plait.core.sample.conversation import AudioSlot, ImageSlot, Marks, Slot, Turn, VideoSlot
from plait.core.sample.preprocessor import UNSUPERVISED, Weights
from plait.core.shapes import Ints
from plait.models.chat.answers import AnswerFinder, Span, shared_length
from plait.models.chat.audit import require_nothing_lost
from plait.models.chat.control_tokens import control_tokens
from plait.models.chat.encoder import ChatEncoder
from plait.models.chat.escaping import TokenEscaper, any_of, unused_separator
from plait.models.chat.template import ChatTemplate
from plait.models.chat.token_weights import tokens_touching, weigh_tokens
from plait.models.chat.tool_tags import ToolTags

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast


@dataclass(frozen=True)
class _Rendered:
    """A rendered chat, with character positions in it."""

    text: str
    turns: list[tuple[Turn, Span]]
    """The supervised answers and the weighted turns, each through its end token."""
    media: list[Span]
    literals: list[int]
    postponed: tuple[int, ...] = ()


class Encoded(NamedTuple):
    input_ids: Ints
    labels: Ints
    """The labels are not shifted."""
    media: list[Span]
    """The token span of each image, video and audio clip."""
    weights: Weights | None = None
    postponed: tuple[int, ...] = ()
    """The turns whose answers must be supervised in a sample of their own."""


class ChatTokenizer:
    """Tokenizes conversations as the model's own processor does, except that users' text stays text."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerFast,
        template: str,
        slot_token: str,
        *,
        strings_only: bool = False,
        video_token: str | None = None,
        media_tokens: Collection[str] = (),
    ) -> None:
        """`slot_token` is the template's placeholder for media, and `video_token` its own one for videos.

        `media_tokens` are the tokens that placeholders expand to, whose names may not show it.
        """
        self._tokens: dict[type, str] = {ImageSlot: slot_token, AudioSlot: slot_token}
        self._tokens[VideoSlot] = video_token or slot_token
        self.template = ChatTemplate(template, tokenizer.special_tokens_map, self._tokens, strings_only)
        self._slot = any_of(self._tokens.values())
        self._reserved_text = template + "".join(self._tokens.values())

        backend = tokenizer.backend_tokenizer
        added = [token for token in backend.get_added_tokens_decoder().values() if token.content.strip()]
        self.answers = AnswerFinder(self.template, any_of(token.content for token in added))
        self.end_token = self.answers.end_token
        ends = [self.end_token] if self.end_token else []
        self._ending = re.compile(rf"\s*(?:{any_of(ends).pattern})")
        reserved = [*self._tokens.values(), *filter(None, media_tokens), *ends]
        self.controls = control_tokens(added, tokenizer.special_tokens_map, self.template, reserved)
        self._control = TokenEscaper(self.controls)
        self.tool_tags = ToolTags(self.template, {token.content for token in added} - self.controls)
        self._encoder = ChatEncoder(backend, self.controls | self.tool_tags.tokens)
        self._bos: int | None = next(iter(self._encoder.opening), tokenizer.bos_token_id)
        self._eos: int | None = backend.token_to_id(tokenizer.eos_token or self.end_token or "")
        ids = (*map(backend.token_to_id, [*ends, self.answers.end_of_calls or ""]), self._eos)
        self.end_ids = [each for each in dict.fromkeys(ids) if each is not None]
        """The tokens with which training ends an answer or a document."""
        # Without a first token of its own, a model has seen texts begin after the end of another.
        self.opening_token = (self._eos or 0) if self._bos is None else self._bos

    def encode(
        self,
        turns: Sequence[Turn],
        media_prompts: Sequence[str],
        *,
        as_prompt: bool = False,
        supervise_all: bool = False,
    ) -> Encoded:
        """Tokenize the turns, with the n-th media slot written as the n-th of `media_prompts`."""
        if document := [turn.role for turn in turns] == ["document"]:
            chat = self._render_document(turns[0].content, media_prompts)
            input_ids, spans = self._encode_document(chat, close=not as_prompt)
        else:
            chat = self._render(turns, media_prompts, as_prompt, supervise_all)
            input_ids, spans = self._encoder.encode(chat.text, chat.literals, close=not as_prompt)
        framed = list(self._framed(chat, spans))
        if document or supervise_all:
            labels = input_ids.copy()
            labels[: int(input_ids[:1].tolist() == [self._bos])] = UNSUPERVISED
        else:
            labels = np.full_like(input_ids, UNSUPERVISED)
            for first, last in (
                tokens_touching(spans, at) for turn, at in framed if turn.role == "assistant"
            ):
                labels[first:last] = input_ids[first:last]
        marked = [(turn.marks, at) for turn, at in framed if turn.marks]
        if document and turns[0].marks:
            marked = [(turns[0].marks, (0, len(chat.text) + 1))]
        weights = weigh_tokens(marked, chat.text, spans, input_ids, labels)
        media = [tokens_touching(spans, span) for span in chat.media]
        for start, stop in media:
            labels[start:stop] = UNSUPERVISED
        return Encoded(input_ids, labels, media, weights, chat.postponed)

    def _render_document(self, content: Sequence[str | Slot], media_prompts: Sequence[str]) -> _Rendered:
        _require_unicode(typed := "".join(part for part in content if isinstance(part, str)))
        self._encoder.refuse_if_far_too_long(typed)
        pieces, media, literals = [], [], []
        prompts, length = iter(media_prompts), 0
        for is_text, run in groupby(content, key=lambda part: isinstance(part, str)):
            for piece in ["".join(map(str, run))] if is_text else [next(prompts) for _ in run]:
                if is_text:
                    literals += [length + place for place in self._control.places(piece)]
                else:
                    media.append((length, length + len(piece)))
                pieces.append(piece)
                length += len(piece)
        return _Rendered("".join(pieces), [], media, literals)

    def _encode_document(self, chat: _Rendered, *, close: bool) -> tuple[Ints, Ints]:
        """BOS and EOS are added as ids, since SentencePiece treats text after a written token differently."""
        if self._eos is None:
            raise RowError("the tokenizer has no eos_token to end a document with")
        input_ids, spans = self._encoder.encode(chat.text, chat.literals, close=False)
        if self._bos is not None and not self._encoder.opening:
            input_ids, spans = np.insert(input_ids, 0, self._bos), np.insert(spans, 0, 0, axis=0)
        if close:
            end = len(chat.text)
            input_ids, spans = np.append(input_ids, self._eos), np.vstack([spans, (end, end + 1)])
        return input_ids, spans

    def _framed(self, chat: _Rendered, spans: Ints) -> Iterator[tuple[Turn, Span]]:
        """Yield each supervised answer and weighted turn, with the characters that get a loss."""
        for turn, (start, stop) in chat.turns:
            first, last = tokens_touching(spans, (start, stop))
            # A control token that ends the generation prompt may swallow the whitespace after it.
            if first < last and self._control.pattern.search(chat.text, spans[first, 0], start):
                start = int(spans[first, 1])
            yield turn, (start, stop)

    def _render(
        self, turns: Sequence[Turn], media_prompts: Sequence[str], as_prompt: bool, supervise_all: bool
    ) -> _Rendered:
        turns, separator = self._escaped(turns)
        rendered = self.template.render(turns, as_prompt)
        # Before the answers are found, which may render the chat again for each.
        self._encoder.refuse_if_far_too_long(rendered.replace(separator, ""))
        slots = [
            self._tokens[type(part)] for turn in turns for part in turn.content if not isinstance(part, str)
        ]
        if sorted(written := self._slot.findall(rendered)) != sorted(slots):
            raise RowError(
                f"the chat template wrote {len(written)} placeholders for {len(slots)} images and clips"
            )

        answers = [] if as_prompt else [at for at, turn in enumerate(turns) if turn.role == "assistant"]
        wanted = [at for at in answers if turns[at].is_learned()]
        places = self.answers.find(turns, rendered, answers if supervise_all else wanted)
        require_nothing_lost(self.template, turns, rendered, places.keys() & wanted, as_prompt)
        postponed = tuple(at for at in wanted if at not in places)
        spans = []
        for at, turn in enumerate(turns):
            if at in places:
                spans.append((turn, places[at]))
            elif supervise_all and at in answers:
                spans.append((replace(turn, marks=Marks(0.0)), self._locate(turns, at, rendered, separator)))
            elif turn.marks and turn.role != "assistant" and (supervise_all or turn.is_learned()):
                spans.append((turn, self._locate(turns, at, rendered, separator, as_prompt)))
        return replace(self._expand(rendered, separator, slots, media_prompts, spans), postponed=postponed)

    def _escaped(self, given: Sequence[Turn]) -> tuple[list[Turn], str]:
        """Return the turns as the template takes them, and the separator that escapes their tokens."""
        turns = list(map(self.template.adapted, given))
        # Stripped, since a template may trim each part before it joins them.
        _require_unicode(typed := "".join(text.strip() for turn in turns for text in _texts(turn)))
        separator = unused_separator(self._reserved_text + typed)
        if self.tool_tags.pattern.search(typed):
            turns = list(map(self.template.adapted, self.tool_tags.escaped(given, separator)))
        if self._control.pattern.search(typed):
            turns = [
                Turn(**{name: self._control.escaped(value, separator) for name, value in vars(turn).items()})
                for turn in turns
            ]
        return turns, separator

    def _locate(
        self, turns: Sequence[Turn], at: int, rendered: str, separator: str, prompt: bool = False
    ) -> Span:
        """Find a turn's text and end token, as what changes when that text is replaced."""
        slots = [part for part in turns[at].content if not isinstance(part, str)]
        blank = replace(turns[at], content=(separator, *slots, separator), reasoning="", calls=None)
        other = self.template.render([*turns[:at], blank, *turns[at + 1 :]], prompt)
        start = shared_length(rendered, other)
        stop = max(start, len(rendered) - shared_length(rendered[::-1], other[::-1]))
        ending = self._ending.match(rendered, stop)
        return start, ending.end() if ending else stop

    def _expand(
        self,
        rendered: str,
        separator: str,
        slots: Sequence[str],
        media_prompts: Sequence[str],
        spans: Sequence[tuple[Turn, Span]],
    ) -> _Rendered:
        """Replace each placeholder by its prompt, and remove the separators."""
        # A template may write a turn's images before its videos.
        waiting = {
            token: iter([at for at, each in enumerate(slots) if each == token]) for token in set(slots)
        }
        pieces, media, literals = [], [(0, 0)] * len(slots), []
        stops, shifts = [0], [0]
        for found in re.finditer(f"{self._slot.pattern}|{separator}", rendered):
            start, prompt = found.start() + shifts[-1], ""
            if found[0] == separator:
                literals.append(start - 1)
            else:
                prompt = media_prompts[at := next(waiting[found[0]])]
                media[at] = start, start + len(prompt)
            pieces += [rendered[stops[-1] : found.start()], prompt]
            stops.append(found.end())
            shifts.append(shifts[-1] + len(prompt) - len(found[0]))

        def moved(place: int) -> int:
            return place + shifts[bisect_right(stops, place) - 1]

        turns = [(turn, (moved(start), moved(stop))) for turn, (start, stop) in spans]
        return _Rendered("".join(pieces) + rendered[stops[-1] :], turns, media, literals)


def _texts(turn: Turn) -> Iterator[str]:
    """Yield all the text that a row gives the template in this turn."""
    yield from (part for part in turn.content if isinstance(part, str))
    yield from filter(None, (turn.reasoning, turn.call_id, turn.name))
    if functions := turn.calls or turn.tools:
        yield json.dumps(functions.entries, ensure_ascii=False)
    if turn.template_variables:
        yield json.dumps(turn.template_variables, ensure_ascii=False)


def _require_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RowError("the text holds half of a surrogate pair, which is not valid Unicode") from None
