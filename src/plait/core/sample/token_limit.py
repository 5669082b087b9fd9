"""Lets a tokenizer give up on a row that is going to be rejected for its length.

The limit is in a context variable, so that it reaches the tokenizer through any family's preprocessor.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

TOKEN_LIMIT = ContextVar[int | None]("token_limit", default=None)
"""`data.max_length`, where a longer row is rejected."""


@contextmanager
def token_limit(most: int | None) -> Iterator[None]:
    before = TOKEN_LIMIT.set(most)
    try:
        yield
    finally:
        TOKEN_LIMIT.reset(before)
